-- The statements of a node's fixture, in order. Object ids belong to one server, so none is in them.
CREATE FUNCTION pg_temp.rows_of(heap regclass, columns text) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY EXECUTE format('SELECT concat_ws('', '', %s) FROM %s', columns, heap);
END
$$;

WITH collection AS (
    SELECT *, 'copies_' || lpad(to_hex(id), 16, '0') AS copies FROM ring_store.collections
), stored AS (
    SELECT oid::regclass AS heap,
           (SELECT string_agg(format('quote_nullable(%I)', attname), ', ' ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = oid AND attnum > 0 AND NOT attisdropped) AS columns
    FROM pg_class
    WHERE relnamespace = 'ring_store'::regnamespace AND relkind = 'r'
      AND relname NOT IN ('node', 'collections', 'applied_grants')
)
SELECT statement FROM (
    SELECT 1, format('UPDATE ring_store.node SET id = %s, state = %L, acceptor = %L', id, state, acceptor)
    FROM ring_store.node
    UNION ALL
    SELECT 2, format('SET ROLE ring_owner; SELECT ring_store.register(%L, %L, %L, %L), ring_store.create_heap(%L); RESET ROLE',
                     ARRAY[id], ARRAY[origin], ARRAY[schema], ARRAY[name], copies)
    FROM collection
    UNION ALL
    SELECT 3, format('SELECT ring_store.create_table(%s, %L)', id, 'postgres')
    FROM collection WHERE relation IS NOT NULL
    UNION ALL
    SELECT 4, format('INSERT INTO %s VALUES (%s)', heap, pg_temp.rows_of(heap, columns)) FROM stored
    UNION ALL
    SELECT 5, pg_get_indexdef(oid) FROM pg_class
    WHERE relnamespace = 'ring_store'::regnamespace AND relname LIKE 'index\_%'
) AS script (step, statement)
ORDER BY step, statement
