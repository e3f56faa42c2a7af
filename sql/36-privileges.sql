-- Which of the cluster's grants and revocations this node has made. By name, so that a role which
-- later takes the name of one that was dropped or renamed does not get them.
CREATE TABLE ring_store.applied_grants (
    relation oid,
    role name,
    privilege text,
    epoch bigint NOT NULL,
    PRIMARY KEY (relation, role, privilege)
);
ALTER TABLE ring_store.applied_grants OWNER TO ring_owner;

-- For a superuser. Makes each change once, as soon as this server has its role.
--
-- A grant is of no use without USAGE on the schema. The table's owner gives that, once it may. So must
-- the collection's, because a node that lacks that role has given the table to a superuser. The
-- caller runs those statements, since a function cannot always change its role.
CREATE FUNCTION ring_store.apply_grants(
    its_table oid, owner text,
    roles text[], privileges text[], are_granted boolean[], epochs bigint[]
) RETURNS TABLE (grantor oid, statement text) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner_id oid := (SELECT oid FROM pg_roles WHERE rolname = owner);
    change record;
    class pg_class;
BEGIN
    FOR change IN
        WITH declared (role, privilege, is_granted, epoch) AS (
            SELECT * FROM unnest(roles, privileges, are_granted, epochs)
        ), due (step, role, privilege, is_granted, epoch) AS (
            -- Until this server has the new owner, the table is the superuser's.
            SELECT 1, CASE WHEN owner_id IS NULL THEN '' ELSE owner END, privilege, true, epoch
            FROM declared WHERE privilege IN ('OWNER', 'ALL')
            UNION ALL
            SELECT 2, * FROM declared
            WHERE privilege IN (SELECT privilege_type FROM aclexplode(acldefault('r', 10)))
            UNION ALL
            SELECT 3, role, 'USAGE', true, max(epoch) FROM declared GROUP BY role
            HAVING bool_or(is_granted AND privilege NOT IN ('USAGE', 'OWNER', 'ALL'))
               AND bool_and(is_granted OR privilege <> 'USAGE')
        )
        SELECT * FROM due
        WHERE (step = 1 OR role = 'public' OR EXISTS (SELECT FROM pg_roles WHERE rolname = role))
          AND NOT EXISTS (SELECT FROM ring_store.applied_grants applied
              WHERE relation = its_table AND applied.privilege = due.privilege
                AND (applied.role = due.role OR step = 1 AND applied.role = owner)
                AND applied.epoch >= due.epoch)
        ORDER BY step
    LOOP
        class := (SELECT c FROM pg_class c WHERE oid = its_table);
        IF change.privilege = 'OWNER' THEN
            IF class.relowner <> coalesce(owner_id, 10) THEN
                EXECUTE format('ALTER TABLE %s OWNER TO %s',
                    its_table::regclass, coalesce(owner_id, 10)::regrole);
            END IF;
        ELSIF change.privilege = 'ALL' THEN
            IF class.relowner <> coalesce(owner_id, 10) THEN
                EXECUTE format('REVOKE ALL ON %1$s FROM %2$s; GRANT ALL ON %1$s TO %3$s',
                    its_table::regclass, class.relowner::regrole, coalesce(owner_id, 10)::regrole);
            END IF;
        ELSIF change.privilege <> 'USAGE' THEN
            -- What the former owner is given before the table changes hands would go with it.
            CONTINUE WHEN 'ALL' = ANY (privileges) AND change.role = pg_get_userbyid(class.relowner)
                AND change.role <> owner;
            EXECUTE format(
                CASE WHEN change.is_granted THEN 'GRANT %s ON %s TO %I' ELSE 'REVOKE %s ON %s FROM %I CASCADE' END,
                change.privilege, its_table::regclass, change.role);
        ELSIF NOT has_schema_privilege(change.role, class.relnamespace, 'USAGE') THEN
            CONTINUE WHEN (has_schema_privilege(class.relowner, class.relnamespace, 'USAGE WITH GRANT OPTION')
                AND has_schema_privilege(owner_id, class.relnamespace, 'USAGE WITH GRANT OPTION')) IS NOT TRUE;
            grantor := class.relowner;
            statement := format('GRANT USAGE ON SCHEMA %s TO %I', class.relnamespace::regnamespace, change.role);
            RETURN NEXT;
        END IF;
        INSERT INTO ring_store.applied_grants
        VALUES (its_table, change.role, change.privilege, change.epoch)
        ON CONFLICT (relation, role, privilege) DO UPDATE SET epoch = excluded.epoch;
    END LOOP;
END
$$;

CREATE FUNCTION ring.grant(c regclass, privileges text[], role text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'grant_wrapper';

CREATE FUNCTION ring.revoke(c regclass, privileges text[], role text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'revoke_wrapper';
