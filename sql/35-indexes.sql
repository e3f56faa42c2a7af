-- Why an index could not be built or dropped on this node, until it can.
CREATE TABLE ring_store.job_failures (
    index text PRIMARY KEY,
    message text NOT NULL
);
ALTER TABLE ring_store.job_failures OWNER TO ring_owner;

-- For ring.create_index. Tries the definition on an empty table, with the caller's own rights.
CREATE FUNCTION ring.check_index(
    definition text, partition_fields text[], OUT columns text, OUT predicate text
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on AS $$
DECLARE
    trial oid;
    leading_columns text;
    leading_paths text[];
BEGIN
    CREATE TEMP TABLE pg_ring_trial (id uuid, doc jsonb);
    BEGIN
        EXECUTE 'CREATE INDEX pg_ring_trial_index ON pg_temp.pg_ring_trial ' || definition;
    EXCEPTION WHEN undefined_function THEN
        RAISE undefined_function USING MESSAGE = SQLERRM,
            HINT = 'An index may use only built-in functions and operators. If this is one, cast its arguments.';
    END;
    trial := 'pg_temp.pg_ring_trial_index'::regclass;
    -- Nothing is recorded as depending on a built-in object. Only a superuser can make the others that pass.
    IF EXISTS (
        WITH base_types AS (SELECT oid FROM pg_type WHERE typtype = 'b' AND typcategory <> 'A')
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = trial AND refobjid >= 16384
          AND refclassid NOT IN ('pg_class'::regclass, 'pg_opclass'::regclass)
          AND (refclassid, refobjid) NOT IN (
              SELECT 'pg_type'::regclass::oid, oid FROM base_types UNION ALL
              SELECT 'pg_proc'::regclass, castfunc FROM pg_cast WHERE casttarget IN (TABLE base_types))
    ) THEN
        RAISE invalid_parameter_value
            USING MESSAGE = 'an index may use only built-in objects, and extensions'' operator classes and types';
    END IF;
    predicate := (SELECT pg_get_expr(indpred, indrelid) FROM pg_index WHERE indexrelid = trial);
    columns := substring(pg_get_indexdef(trial) FROM ' (USING .*)');
    columns := left(columns, length(columns) - coalesce(length(' WHERE ' || predicate), 0));
    -- Replicas know a partition by its token, so that takes the place of its fields at the head of a
    -- B-tree. A column's path is its text constants, each a name or an array of names.
    SELECT string_agg(text, ', ' ORDER BY position),
           array_agg(array_to_string(ARRAY(SELECT translate(constant[1], ',{}', '.')
                                           FROM regexp_matches(text, $r$'([^']*)'::text$r$, 'g') AS constant), '.'))
    INTO leading_columns, leading_paths
    FROM generate_series(1, cardinality(partition_fields)) AS position, pg_get_indexdef(trial, position, false) AS text;
    IF starts_with(columns, format('USING btree (%s, ', leading_columns)) AND leading_paths @> partition_fields THEN
        columns := 'USING btree (token' || substr(columns, length('USING btree (' || leading_columns) + 1);
    END IF;
    DROP TABLE pg_temp.pg_ring_trial;
END
$$;

CREATE FUNCTION ring.create_index(c regclass, name text, definition text) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'create_index_wrapper';

CREATE FUNCTION ring.drop_index(c regclass, name text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'drop_index_wrapper';

CREATE FUNCTION ring.await_job(id bigint, timeout interval = '1 hour') RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'await_job_wrapper';

CREATE FUNCTION ring.cancel_job(id bigint) RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'cancel_job_wrapper';

CREATE FUNCTION ring.job_list()
    RETURNS TABLE (id bigint, kind text, collection text, state text, done bigint, total bigint,
                   errors bigint, detail text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'job_list_wrapper';

CREATE VIEW ring.jobs AS SELECT * FROM ring.job_list();
GRANT SELECT ON ring.jobs TO PUBLIC;
