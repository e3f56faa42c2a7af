-- pg_dump gets no rows from a collection's table, and leaves out the tables of an extension. It makes one
-- exception: for a registered table it runs SELECT with the text that was registered after it, and
-- restores the result into that table. So ring.dump stays empty, while its rows come from a
-- function and go to a trigger. They are described in core/src/admin/dump.

CREATE TABLE ring.dump (
    format integer,
    entry text,
    doc text,
    -- With --disable-triggers, the rows would stay here and the restore would seem to have worked.
    CONSTRAINT restore_needs_triggers_enabled CHECK (false)
) USING heap;
COMMENT ON TABLE ring.dump IS 'Always empty. Its data in a dump is every collection, and loading that restores them';

-- The installing role's default privileges may have opened it further.
DO $$
DECLARE
    role text;
BEGIN
    FOR role IN SELECT grantee::regrole FROM pg_class, aclexplode(relacl)
                WHERE oid = 'ring.dump'::regclass AND grantee NOT IN (0, relowner) LOOP
        EXECUTE format('REVOKE ALL ON ring.dump FROM %s', role);
    END LOOP;
END
$$;
REVOKE ALL ON ring.dump FROM PUBLIC;
GRANT SELECT ON ring.dump TO PUBLIC;

CREATE FUNCTION ring.dump_rows(tables oid[]) RETURNS TABLE (format integer, entry text, doc text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'dump_rows_wrapper';
COMMENT ON FUNCTION ring.dump_rows IS 'For pg_dump: every collection''s definition and documents, read at quorum';

-- In FROM, the function would be run to its end first, into a temporary file. Its argument is read
-- under pg_dump's own snapshot, so it lists the tables that the dump defines.
SELECT pg_extension_config_dump('ring.dump',
    'WHERE false UNION ALL SELECT (dumped).* FROM (SELECT ring.dump_rows(ARRAY('
    'SELECT class.oid FROM pg_catalog.pg_class class JOIN pg_catalog.pg_am method ON method.oid = relam '
    'WHERE amname = ''ring''))) AS rows (dumped)');

-- The collections of a restore whose last row has yet to come. Each has a heap that nothing else knows of.
CREATE TABLE ring_store.arrivals (
    collection bigint PRIMARY KEY,
    copies text NOT NULL,
    identity bytea NOT NULL
);
ALTER TABLE ring_store.arrivals OWNER TO ring_owner;

-- What an interrupted restore has left of this collection is dropped.
CREATE FUNCTION ring_store.begin_arrival(id bigint, heap text, its_identity bytea)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET default_tablespace = '' AS $$
BEGIN
    -- The dump has set it for its own last table.
    SET LOCAL default_tablespace TO DEFAULT;
    DELETE FROM ring_store.arrivals WHERE collection = id;
    IF FOUND THEN
        PERFORM ring_store.drop_heap(heap);
    END IF;
    PERFORM ring_store.create_heap(heap);
    INSERT INTO ring_store.arrivals VALUES (id, heap, its_identity);
END
$$;

CREATE FUNCTION ring_store.abandon_arrivals() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heap text;
BEGIN
    FOR heap IN DELETE FROM ring_store.arrivals RETURNING copies LOOP
        PERFORM ring_store.drop_heap(heap);
    END LOOP;
END
$$;

-- The collection takes over the table that the dump has made, on which users' views depend.
CREATE FUNCTION ring_store.end_arrival(
    new_id bigint, first_id bigint, its_schema text, its_name text, has_table boolean
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    made record;
BEGIN
    SELECT class.oid, relkind INTO made FROM pg_class class
    JOIN pg_namespace namespace ON namespace.oid = relnamespace
    LEFT JOIN pg_am method ON method.oid = relam
    LEFT JOIN pg_foreign_table ON ftrelid = class.oid
    LEFT JOIN pg_foreign_server server ON server.oid = ftserver
    WHERE has_table AND nspname = its_schema AND relname = its_name AND (amname = 'ring' OR srvname = 'pg_ring')
      AND ring_store.has_collection_shape(class.oid);
    IF made.relkind = 'f' THEN
        PERFORM ring_store.convert_table(made.oid);
    END IF;
    DELETE FROM ring_store.arrivals WHERE collection = new_id;
    INSERT INTO ring_store.collections VALUES (new_id, first_id, its_schema, its_name, made.oid);
END
$$;

CREATE FUNCTION ring_store.restore_row(format integer, entry text, doc text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'restore_row_wrapper';

-- It runs with the caller's rights, and only a superuser has the right to that function.
CREATE FUNCTION ring_store.restore() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM ring_store.restore_row(NEW.format, NEW.entry, NEW.doc);
    RETURN NULL;
END
$$;
CREATE TRIGGER restore BEFORE INSERT ON ring.dump FOR EACH ROW EXECUTE FUNCTION ring_store.restore();
ALTER TABLE ring.dump ENABLE ALWAYS TRIGGER restore;
