-- Which of the cluster's grants and revocations this node has made. By role id, so that a role
-- which is dropped and made again gets them anew.
CREATE TABLE ring_store.applied_grants (
    relation oid,
    role oid,
    privilege text,
    epoch bigint NOT NULL,
    PRIMARY KEY (relation, role, privilege)
);
ALTER TABLE ring_store.applied_grants OWNER TO ring_owner;

-- A grant is of no use without USAGE on the schema. The table's owner gives that, once it may. So must
-- the creator, because a node that lacks the creator's role has given the table to a superuser.
CREATE FUNCTION ring_store.grant_usage(foreign_table oid, creator text, grantee text)
    RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET role = none AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class c WHERE oid = foreign_table);
BEGIN
    IF has_schema_privilege(grantee, class.relnamespace, 'USAGE') THEN
        RETURN true;
    END IF;
    IF has_schema_privilege(class.relowner, class.relnamespace, 'USAGE WITH GRANT OPTION')
       AND has_schema_privilege((SELECT oid FROM pg_roles WHERE rolname = creator),
                                class.relnamespace, 'USAGE WITH GRANT OPTION') THEN
        PERFORM set_config('role', pg_get_userbyid(class.relowner), true);
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO %I', class.relnamespace::regnamespace, grantee);
        SET LOCAL role = none;
        RETURN true;
    END IF;
    RETURN false;
END
$$;

-- For the keeper. Makes each change once, as soon as this server has its role.
CREATE FUNCTION ring_store.apply_grants(
    foreign_table oid, creator text,
    roles text[], privileges text[], are_granted boolean[], epochs bigint[]
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    change record;
BEGIN
    FOR change IN
        WITH on_table (role, privilege, is_granted, epoch) AS (
            SELECT * FROM unnest(roles, privileges, are_granted, epochs) AS each (role, privilege)
            WHERE privilege IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
        )
        SELECT declared.*, coalesce(pg_roles.oid, 0) AS role_id
        FROM (TABLE on_table UNION ALL
              SELECT role, 'USAGE', true, max(epoch) FROM on_table WHERE is_granted GROUP BY role) AS declared
        LEFT JOIN pg_roles ON rolname = declared.role
        WHERE (pg_roles.oid IS NOT NULL OR declared.role = 'public')
          AND NOT EXISTS (SELECT FROM ring_store.applied_grants applied
              WHERE (relation, applied.role, applied.privilege)
                  = (foreign_table, coalesce(pg_roles.oid, 0), declared.privilege)
                AND applied.epoch >= declared.epoch)
    LOOP
        IF change.privilege = 'USAGE' THEN
            CONTINUE WHEN NOT ring_store.grant_usage(foreign_table, creator, change.role);
        ELSE
            EXECUTE format(
                CASE WHEN change.is_granted THEN 'GRANT %s ON %s TO %I' ELSE 'REVOKE %s ON %s FROM %I CASCADE' END,
                change.privilege, foreign_table::regclass, change.role);
        END IF;
        INSERT INTO ring_store.applied_grants
        VALUES (foreign_table, change.role_id, change.privilege, change.epoch)
        ON CONFLICT (relation, role, privilege) DO UPDATE SET epoch = excluded.epoch;
    END LOOP;
END
$$;

CREATE FUNCTION ring.grant(c regclass, privileges text[], role text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'grant_wrapper';

CREATE FUNCTION ring.revoke(c regclass, privileges text[], role text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'revoke_wrapper';
