-- The statements that follow a node's stored rows: its views, and the privileges on its collections.
SELECT format('CREATE VIEW %s AS%s', oid::regclass,
              regexp_replace(rtrim(pg_get_viewdef(oid), ';'), '\s+', ' ', 'g'))
FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'v' ORDER BY relname;

-- The library that loads these would take a GRANT for a new declaration.
SELECT format('UPDATE pg_class SET relacl = %L WHERE oid = %L::regclass', relacl, oid::regclass)
FROM pg_class WHERE (relkind = 'f' OR relam = (SELECT oid FROM pg_am WHERE amname = 'ring'))
  AND relacl IS NOT NULL ORDER BY relname;

-- 0.1.0 has the role's object id here, and later releases have its name.
SELECT format('INSERT INTO ring_store.applied_grants VALUES (%L::regclass, %s, %L, %s)', relation::regclass,
              CASE WHEN pg_typeof(role) = 'oid'::regtype THEN format('%L::regrole', role::text::regrole)
                   ELSE quote_literal(role) END,
              privilege, epoch)
FROM ring_store.applied_grants ORDER BY 1
