\echo Use "CREATE EXTENSION pg_ring" to load this file. \quit

-- Fails with a hint unless the library is preloaded.
LOAD 'MODULE_PATHNAME';

DO $$
DECLARE
    role name;
BEGIN
    IF getdatabaseencoding() <> 'UTF8' THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            format('pg_ring needs a UTF8 database, and this one is %s', getdatabaseencoding());
    END IF;

    -- Whoever owns the schema could replace what is in it.
    IF NOT (SELECT rolsuper FROM pg_namespace JOIN pg_roles ON pg_roles.oid = nspowner
            WHERE nspname = 'ring') THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'schema "ring" already exists, and is not owned by a superuser',
            HINT = 'Rename it or drop it.';
    END IF;

    -- Roles belong to the server, so another database may have made them.
    FOREACH role IN ARRAY '{ring_owner, ring_peer, ring_admin, ring_monitor}'::name[] LOOP
        IF to_regrole(role) IS NULL THEN
            EXECUTE format('CREATE ROLE %I', role);
        END IF;
    END LOOP;
END
$$;
