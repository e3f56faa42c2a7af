-- A collection's two tables on one node: a heap with its copies, and a table that uses ring, which
-- stands for the whole cluster. The maintenance worker calls these functions as the cluster's state changes.

CREATE FUNCTION ring_store.table_handler(internal) RETURNS table_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME', 'table_handler_wrapper';
-- A table that uses it, and that is no collection's, refuses queries.
CREATE ACCESS METHOD ring TYPE TABLE HANDLER ring_store.table_handler;

-- Dumps of release 0.1.0 define foreign tables on this server, which a restore converts. And
-- pg_dump takes its name for --include-foreign-data.
CREATE FOREIGN DATA WRAPPER pg_ring;
CREATE SERVER pg_ring FOREIGN DATA WRAPPER pg_ring;
GRANT USAGE ON FOREIGN SERVER pg_ring TO PUBLIC;

-- Turns a foreign table into one that uses ring, under the same OID, so that its privileges and all
-- that depends on it stay. No command can do that, so it trades places with a new table in the catalogs.
CREATE FUNCTION ring_store.trade_places(old regclass) RETURNS void
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET default_tablespace = '' AS $$
DECLARE
    spare_name text := 'converting_' || old::oid;
    spare regclass;
BEGIN
    -- On any other kind of table, this would read all rows.
    EXECUTE format('ALTER FOREIGN TABLE %s ALTER id SET NOT NULL', old);
    EXECUTE format('CREATE TABLE ring_store.%I (id uuid, doc jsonb, expires_at timestamptz) USING ring', spare_name);
    spare := format('ring_store.%I', spare_name);
    UPDATE pg_foreign_table SET ftrelid = spare WHERE ftrelid = old;
    UPDATE pg_depend SET objid = CASE objid WHEN old THEN spare ELSE old END
    WHERE classid = 'pg_class'::regclass AND objid IN (old, spare)
      AND refclassid IN ('pg_foreign_server'::regclass, 'pg_am'::regclass);
    UPDATE pg_attribute SET attfdwoptions = NULL WHERE attrelid = old AND attfdwoptions IS NOT NULL;
    UPDATE pg_class class
    SET relkind = other.relkind, relam = other.relam, relfilenode = other.relfilenode,
        reltablespace = other.reltablespace, relreplident = other.relreplident
    FROM pg_class other WHERE (class.oid, other.oid) IN ((old, spare), (spare, old));
    EXECUTE format('DROP FOREIGN TABLE %s', spare);
    EXECUTE format('ALTER TABLE %s ADD PRIMARY KEY (id)', old);
END
$$;

CREATE FUNCTION ring_store.convert_table(old regclass) RETURNS void
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'convert_table_wrapper';

-- pg_dump leaves out the extension's members, and would otherwise pass this node's share off as a
-- backup. pg_upgrade still carries them over. Only the extension's owner may change them.
CREATE FUNCTION ring_store.set_member(heap regclass, is_member boolean)
    RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('ALTER EXTENSION pg_ring %s TABLE %s', CASE WHEN is_member THEN 'ADD' ELSE 'DROP' END, heap);
END
$$;

CREATE FUNCTION ring_store.drop_heap(name text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heap regclass := to_regclass(format('ring_store.%I', name));
BEGIN
    IF heap IS NOT NULL THEN
        PERFORM ring_store.set_member(heap, false);
        EXECUTE format('DROP TABLE %s', heap);
    END IF;
END
$$;

-- The default_tablespace that a new session would have, if it exists. A session's own SET does not count.
CREATE FUNCTION ring_store.default_tablespace()
    RETURNS name LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET default_tablespace = '' AS $$
BEGIN
    SET LOCAL default_tablespace TO DEFAULT;
    RETURN (SELECT spcname FROM pg_tablespace WHERE spcname <> 'pg_global' AND spcname = coalesce(
        (SELECT substring(setting FROM '^default_tablespace=(.*)')
         FROM pg_db_role_setting JOIN pg_database ON pg_database.oid = setdatabase, unnest(setconfig) AS setting
         WHERE datname = current_database() AND setrole = 0 AND starts_with(setting, 'default_tablespace=')),
        current_setting('default_tablespace')));
END
$$;

-- For the maintenance worker. A database's owner can name any tablespace, so it must be one that is open to them.
CREATE FUNCTION ring_store.open_default_tablespace()
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted text := ring_store.default_tablespace();
BEGIN
    IF NOT has_tablespace_privilege('ring_owner', wanted, 'CREATE') AND has_tablespace_privilege(
        (SELECT datdba FROM pg_database WHERE datname = current_database()), wanted, 'CREATE') THEN
        EXECUTE format('GRANT CREATE ON TABLESPACE %I TO ring_owner', wanted);
    END IF;
END
$$;

-- Where new heaps and their indexes go. The empty string is the database's own tablespace.
CREATE FUNCTION ring_store.tablespace() RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN has_tablespace_privilege('ring_owner', wanted, 'CREATE') THEN wanted ELSE '' END
    FROM ring_store.default_tablespace() AS wanted
$$;

CREATE FUNCTION ring_store.create_heap(copies text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET default_tablespace = '' AS $$
BEGIN
    PERFORM set_config('default_tablespace', ring_store.tablespace(), true);
    -- The four times follow from versions, in microseconds since 1970, and the greatest bigint is
    -- never. doc is what a reader sees before visible_until. operated has a hash for each field that
    -- has operations which are not folded, or whose parts were written by path.
    EXECUTE format(
        'CREATE TABLE ring_store.%I (
            token bigint,
            id uuid,
            visible_until bigint NOT NULL,
            dead_at bigint NOT NULL,
            written_at bigint NOT NULL,
            operated_at bigint NOT NULL,
            operated bigint[] NOT NULL,
            versions bytea NOT NULL,
            doc jsonb NOT NULL,
            indexed boolean NOT NULL,
            PRIMARY KEY (token, id)
        ) USING heap', copies);
    -- For ordinary plans, which know no tokens. It is unique in effect, but ON CONFLICT heeds one index.
    EXECUTE format('CREATE INDEX %I ON ring_store.%I (id) INCLUDE (visible_until)', copies || '_id', copies);
    -- The rows that the user's indexes leave out, because one of those throws on them.
    EXECUTE format('CREATE INDEX ON ring_store.%I (token, id) WHERE NOT indexed', copies);
    EXECUTE format(
        'CREATE INDEX ON ring_store.%I (dead_at, token, id) WHERE dead_at < 9223372036854775807', copies);
    EXECUTE format(
        'CREATE INDEX ON ring_store.%I (operated_at, token, id) WHERE operated_at < 9223372036854775807', copies);
    EXECUTE format(
        'CREATE INDEX ON ring_store.%I USING gin (operated) WITH (fastupdate = off)
         WHERE operated_at < 9223372036854775807', copies);

    PERFORM ring_store.set_member(format('ring_store.%I', copies)::regclass, true);
END
$$;

-- For the collections that a state brings. Their tables are made afterwards.
CREATE FUNCTION ring_store.register(ids bigint[], origins bigint[], schemas text[], names text[])
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- No restore can end once there is a collection.
    PERFORM ring_store.abandon_arrivals();
    -- A truncated collection comes under a new id, and takes over the old one's table.
    WITH old AS MATERIALIZED (
        SELECT id, origin, relation FROM ring_store.collections WHERE origin = ANY (origins) AND relation IS NOT NULL
    ), freed AS (
        UPDATE ring_store.collections SET relation = NULL WHERE id IN (SELECT id FROM old)
    )
    INSERT INTO ring_store.collections (id, origin, schema, name, relation)
    SELECT new.*, old.relation
    FROM unnest(ids, origins, schemas, names) AS new (id, origin, schema, name) LEFT JOIN old USING (origin);
END
$$;

-- Leaves a table with its owner's privileges, and no others.
CREATE FUNCTION ring_store.reset_privileges(its_table regclass)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    holder text;
BEGIN
    FOR holder IN
        SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class class,
             LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = class.oid) AS acls (acl),
             aclexplode(acl)
        WHERE class.oid = its_table AND grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', its_table, holder);
    END LOOP;
    FOR holder IN SELECT relowner::regrole FROM pg_class WHERE oid = its_table AND relacl IS NOT NULL LOOP
        EXECUTE format('GRANT ALL ON %s TO %s', its_table, holder);
    END LOOP;
END
$$;

CREATE FUNCTION ring_store.create_table(collection bigint, owner text) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET role = none SET default_tablespace = '' AS $$
DECLARE
    entry ring_store.collections := (SELECT c FROM ring_store.collections c WHERE id = collection);
    full_name text := format('%I.%I', entry.schema, entry.name);
    -- Roles differ between servers. Without the owner's, the table stays the superuser's.
    role name := coalesce((SELECT rolname FROM pg_roles WHERE rolname = owner), current_user);
BEGIN
    IF to_regnamespace(quote_ident(entry.schema)) IS NULL THEN
        EXECUTE format('CREATE SCHEMA %I AUTHORIZATION %I', entry.schema,
            CASE WHEN has_database_privilege(role, current_database(), 'CREATE')
                 THEN role ELSE current_user END);
        EXECUTE format('GRANT USAGE ON SCHEMA %I TO %I', entry.schema, role);
    END IF;
    EXECUTE format(
        'CREATE TABLE %s (id uuid PRIMARY KEY, doc jsonb, expires_at timestamptz) USING ring', full_name);
    EXECUTE format('ALTER TABLE %s OWNER TO %I', full_name, role);
    -- The cluster's state gives all privileges, and this server's default ones must add none.
    PERFORM ring_store.reset_privileges(full_name::regclass);
    UPDATE ring_store.collections SET relation = full_name::regclass WHERE id = collection;
END
$$;

-- A node cannot refuse a drop, and must not cascade into its users' objects. So a table that
-- something depends on stays, empty of meaning, under a name that frees the old one.
CREATE FUNCTION ring_store.drop_tables(collection bigint, copies text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    its_table regclass;
    key regclass;
BEGIN
    DELETE FROM ring_store.collections WHERE id = collection RETURNING relation INTO its_table;
    DELETE FROM ring_store.applied_grants WHERE relation = its_table;
    IF EXISTS (SELECT FROM pg_class WHERE oid = its_table) THEN
        BEGIN
            EXECUTE format('DROP TABLE %s', its_table);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            RAISE WARNING 'pg_ring renames % to %: its collection is dropped, but objects depend on it',
                ring_store.one_line(its_table::text), 'dropped_' || to_hex(collection);
            EXECUTE format('ALTER TABLE %s RENAME TO %I', its_table, 'dropped_' || to_hex(collection));
            FOR key IN SELECT indexrelid FROM pg_index WHERE indrelid = its_table AND indisprimary LOOP
                EXECUTE format('ALTER INDEX %s RENAME TO %I', key, format('dropped_%s_pkey', to_hex(collection)));
            END LOOP;
        END;
    END IF;
    PERFORM ring_store.drop_heap(copies);
END
$$;

-- For a node that rejoins after its removal. Its copies may be stale, or the only ones left, so they
-- must be neither used nor destroyed. They become a plain table, which dumps include and only
-- superusers can read.
CREATE FUNCTION ring_store.set_aside(collection bigint, copies text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    heap regclass := format('ring_store.%I', copies);
    aside text := format('aside_%s_%s', heap::oid, (SELECT name FROM ring_store.collections WHERE id = collection));
    has_rows boolean;
    index regclass;
BEGIN
    EXECUTE format('SELECT EXISTS (SELECT FROM %s)', heap) INTO has_rows;
    IF has_rows THEN
        EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', heap,
            (SELECT conname FROM pg_constraint WHERE conrelid = heap AND contype = 'p'));
        FOREACH index IN ARRAY ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = heap) LOOP
            EXECUTE format('DROP INDEX %s', index);
        END LOOP;
        EXECUTE format('ALTER TABLE %s RENAME TO %I', heap, aside);
        PERFORM ring_store.set_member(heap, false);
        PERFORM ring_store.create_heap(copies);
        RAISE WARNING 'pg_ring has set this node''s old copies aside, in %', ring_store.one_line(heap::text);
    END IF;
END
$$;

-- What keeps a collection from being dropped through this node, if anything does.
CREATE FUNCTION ring_store.dependent_of(its_table oid) RETURNS text
    RETURN (SELECT pg_describe_object(classid, objid, objsubid) FROM pg_depend, pg_class class, pg_type row_type
            WHERE class.oid = its_table AND row_type.oid = reltype AND deptype = 'n'
              AND (refclassid, refobjid) IN (('pg_class'::regclass, class.oid),
                  ('pg_type'::regclass, row_type.oid), ('pg_type'::regclass, typarray))
            LIMIT 1);
