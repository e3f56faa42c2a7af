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

-- For the keeper. Makes each change once, as soon as this server has its role.
CREATE FUNCTION ring_store.apply_grants(
    foreign_table oid, roles text[], privileges text[], are_granted boolean[], epochs bigint[]
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    change record;
BEGIN
    FOR change IN
        SELECT declared.*, coalesce(pg_roles.oid, 0) AS role_id
        FROM unnest(roles, privileges, are_granted, epochs) AS declared (role, privilege, is_granted, epoch)
        LEFT JOIN pg_roles ON rolname = declared.role
        WHERE (pg_roles.oid IS NOT NULL OR declared.role = 'public')
          AND declared.privilege IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
          AND NOT EXISTS (SELECT FROM ring_store.applied_grants applied
              WHERE (relation, applied.role, applied.privilege, applied.epoch)
                  = (foreign_table, coalesce(pg_roles.oid, 0), declared.privilege, declared.epoch))
    LOOP
        EXECUTE format(
            CASE WHEN change.is_granted THEN 'GRANT %s ON %s TO %I' ELSE 'REVOKE %s ON %s FROM %I CASCADE' END,
            change.privilege, foreign_table::regclass, change.role);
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
