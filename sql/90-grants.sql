-- The installing role's default privileges may have opened these to others.
DO $$
DECLARE
    opened record;
BEGIN
    FOR opened IN
        SELECT object, grantee FROM (
            SELECT 'FUNCTION ' || oid::regprocedure, proacl, proowner FROM pg_proc
            WHERE pronamespace = 'ring_store'::regnamespace OR pronamespace = 'ring'::regnamespace
              AND proname IN ('init', 'join', 'leave', 'remove_node', 'set_address', 'force_new_cluster',
                              'node_list', 'health_list', 'stat_list', 'lease_list', 'metrics', 'picture',
                              'serve')
            UNION ALL
            SELECT 'TABLE ' || oid::regclass, relacl, relowner FROM pg_class
            WHERE relnamespace = 'ring_store'::regnamespace
               OR oid = ANY ('{ring.nodes, ring.health, ring.stats, ring.leases}'::regclass[])
            UNION ALL
            SELECT 'SCHEMA ' || nspname, nspacl, nspowner FROM pg_namespace
            WHERE nspname IN ('ring', 'ring_store')
        ) AS objects (object, acl, owner), aclexplode(acl)
        WHERE grantee <> owner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', opened.object,
            CASE opened.grantee WHEN 0 THEN 'PUBLIC' ELSE opened.grantee::regrole::text END);
    END LOOP;
END
$$;

GRANT USAGE ON SCHEMA ring TO PUBLIC;
REVOKE ALL ON FUNCTION ring.init, ring.join, ring.leave, ring.remove_node, ring.set_address,
    ring.force_new_cluster, ring.node_list, ring.health_list, ring.stat_list, ring.lease_list,
    ring.metrics, ring.picture, ring.serve FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring.init, ring.join, ring.leave, ring.remove_node, ring.set_address,
    ring.force_new_cluster TO ring_admin;
GRANT EXECUTE ON FUNCTION ring.node_list, ring.health_list, ring.stat_list, ring.lease_list, ring.metrics,
    ring.picture TO ring_admin, ring_monitor;
GRANT SELECT ON ring.nodes, ring.health, ring.stats, ring.leases TO ring_admin, ring_monitor;
GRANT EXECUTE ON FUNCTION ring.serve TO ring_peer;
-- Any SELECT may call these, even where default privileges close new functions.
GRANT EXECUTE ON FUNCTION ring.copy_clock, ring.copy_expiry, ring.check_copy TO PUBLIC;
-- The schema is closed, but not to members of pg_read_all_data.
REVOKE ALL ON ALL FUNCTIONS IN SCHEMA ring_store FROM PUBLIC;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA ring_store TO ring_owner;
