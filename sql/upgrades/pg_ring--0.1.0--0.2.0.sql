-- Brings a schema of 0.1.0 to that of 0.2.0.

-- One row: the data directory in which this node last served. On a copy of that, it first catches up.
CREATE TABLE ring_store.data_directory (
    system_identifier bigint PRIMARY KEY,
    timeline text NOT NULL,
    made text,
    backup text
);
ALTER TABLE ring_store.data_directory OWNER TO ring_owner;

-- The ledger: this node's promises to lock managers, its records of transactions, and their staged
-- writes. nonce, node and process are a transaction's id.
--
-- The last three tables are queues. Their rows are never updated, and no query on them is planned, so
-- they need vacuums but no statistics. A vacuum that shortened one would hold up every commit.

-- For each replica set, by a hash of its nodes: the highest term promised, and the latest opening.
CREATE TABLE ring_store.terms (
    replica_set uuid PRIMARY KEY,
    promised bytea NOT NULL,
    opening bytea NOT NULL
) USING heap;

-- A changed record is a new row with the next version, so that a reader meets no dead one before it.
-- The transaction has no part with a number below first_part.
CREATE TABLE ring_store.unfinished_records (
    nonce bigint,
    node bigint,
    process bigint,
    version bigint,
    first_part bigint NOT NULL,
    record bytea NOT NULL,
    PRIMARY KEY (nonce, node, process, version)
) USING heap WITH (
    toast_tuple_target = 8160, vacuum_truncate = off, vacuum_index_cleanup = on,
    autovacuum_vacuum_scale_factor = 0, autovacuum_analyze_threshold = 2000000000
);

-- The first four columns are unique. The key has the next three so that a read can pass over a large
-- transaction's other parts within the index.
CREATE TABLE ring_store.staged_parts (
    nonce bigint,
    node bigint,
    process bigint,
    number bigint,
    collection bigint,
    first_token bigint,
    last_token bigint,
    keys bytea NOT NULL,
    replica_set bytea NOT NULL,
    writes bytea NOT NULL,
    PRIMARY KEY (nonce, node, process, number, collection, first_token, last_token)
) USING heap WITH (
    toast_tuple_target = 8160, vacuum_truncate = off, vacuum_index_cleanup = on,
    autovacuum_vacuum_scale_factor = 0, autovacuum_analyze_threshold = 2000000000, toast.vacuum_truncate = on
);
ALTER TABLE ring_store.unfinished_records ALTER record SET STORAGE EXTERNAL;
ALTER TABLE ring_store.staged_parts ALTER keys SET STORAGE EXTERNAL, ALTER writes SET STORAGE EXTERNAL;

-- They are purged in the order of their GC watermark's round, and of the transaction that stored them.
CREATE TABLE ring_store.finished_records (
    nonce bigint,
    node bigint,
    process bigint,
    round bigint NOT NULL,
    xact bigint NOT NULL,
    record bytea NOT NULL,
    PRIMARY KEY (nonce, node, process)
) USING heap WITH (
    vacuum_truncate = off, vacuum_index_cleanup = on,
    autovacuum_vacuum_scale_factor = 0.05, autovacuum_analyze_threshold = 2000000000
);
CREATE INDEX finished_records_by_age ON ring_store.finished_records (round, xact);

ALTER TABLE ring_store.terms OWNER TO ring_owner;
ALTER TABLE ring_store.unfinished_records OWNER TO ring_owner;
ALTER TABLE ring_store.staged_parts OWNER TO ring_owner;
ALTER TABLE ring_store.finished_records OWNER TO ring_owner;

-- The updating role's default privileges may have opened these tables to others.
DO $$
DECLARE
    opened record;
BEGIN
    FOR opened IN
        SELECT DISTINCT oid::regclass AS relation,
               CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_class, aclexplode(relacl)
        WHERE relnamespace = 'ring_store'::regnamespace AND grantee <> relowner
          AND relname IN ('data_directory', 'terms', 'unfinished_records', 'staged_parts', 'finished_records')
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', opened.relation, opened.role);
    END LOOP;
END
$$;

-- Heaps are made apart from the state that brings them, and in the default tablespace.
DROP FUNCTION ring_store.create_copies;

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

CREATE FUNCTION ring_store.tablespace() RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN has_tablespace_privilege('ring_owner', wanted, 'CREATE') THEN wanted ELSE '' END
    FROM ring_store.default_tablespace() AS wanted
$$;

CREATE OR REPLACE FUNCTION ring_store.create_heap(copies text)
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

REVOKE ALL ON FUNCTION ring_store.default_tablespace, ring_store.open_default_tablespace,
    ring_store.tablespace, ring_store.register FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.default_tablespace, ring_store.open_default_tablespace,
    ring_store.tablespace, ring_store.register TO ring_owner;

CREATE OR REPLACE FUNCTION ring_store.attachments(relation oid) RETURNS oid[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT oid FROM pg_trigger WHERE tgrelid = relation
        UNION ALL SELECT oid FROM pg_constraint
        WHERE conrelid = relation AND NOT (contype IN ('p', 'n') AND conkey = '{1}' AND NOT condeferrable)
        UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = relation AND indkey::text <> '1'
        UNION ALL SELECT oid FROM pg_policy WHERE polrelid = relation
        UNION ALL SELECT oid FROM pg_rewrite WHERE ev_class = relation
        UNION ALL SELECT ftrelid FROM pg_foreign_table WHERE ftrelid = relation AND ftoptions <> '{}'
        UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = relation
        UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = relation)
$$ SET search_path = pg_catalog, pg_temp;

CREATE OR REPLACE FUNCTION ring_store.has_collection_shape(relation oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT relkind IN ('r', 'f') AND relpersistence = 'p' AND reloftype = 0 AND reloptions IS NULL
           AND NOT relrowsecurity AND relnatts = 3 AND ring_store.attachments(relation) = '{}' AND ARRAY(
               SELECT format('%s %s', attname, atttypid::regtype) FROM pg_attribute
               WHERE attrelid = relation AND attnum > 0 AND atttypmod = -1
                 AND NOT (attnotnull AND attnum > 1 OR atthasdef)
               ORDER BY attnum) = ARRAY['id uuid', 'doc jsonb', 'expires_at timestamp with time zone']
    FROM pg_class WHERE oid = relation
$$ SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off;

CREATE OR REPLACE FUNCTION ring_store.guard_tables() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    touched oid[];
    affected oid[];
    damaged text;
    altered text;
BEGIN
    IF tg_event = 'sql_drop' THEN
        touched := ARRAY(SELECT objid FROM pg_event_trigger_dropped_objects());
    ELSE
        touched := ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands());
    END IF;

    -- From the touched objects to their tables, so that a command's cost does not grow with collections.
    affected := touched || ARRAY(
        SELECT tgrelid FROM pg_trigger WHERE oid = ANY (touched)
        UNION ALL SELECT conrelid FROM pg_constraint WHERE oid = ANY (touched)
        UNION ALL SELECT confrelid FROM pg_constraint WHERE conrelid = ANY (touched)
        UNION ALL SELECT polrelid FROM pg_policy WHERE oid = ANY (touched)
        UNION ALL SELECT ev_class FROM pg_rewrite WHERE oid = ANY (touched)
        UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = ANY (touched)
        UNION ALL SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY (touched)
        UNION ALL SELECT objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = ANY (touched) AND classid = 'pg_class'::regclass);

    WITH entry AS MATERIALIZED (SELECT * FROM ring_store.collections WHERE relation = ANY (affected))
    SELECT ring_store.one_line(format('%s.%s', entry.schema, entry.name)) INTO damaged
    FROM entry
    LEFT JOIN pg_class class ON class.oid = entry.relation
    LEFT JOIN pg_namespace namespace ON namespace.oid = class.relnamespace
    WHERE (nspname, relname, ring_store.has_collection_shape(entry.relation))
          IS DISTINCT FROM (entry.schema, entry.name, true);

    IF damaged IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('%s would change collection "%s" on this node only', tg_tag, damaged),
            HINT = 'A collection keeps its name and columns, and takes no option, constraint, default, '
                || 'trigger, rule, policy or inheritance. ring.drop_collection drops it on every node.';
    END IF;

    SELECT ring_store.one_line(class.oid::regclass::text) INTO damaged
    FROM pg_class class
    WHERE class.oid = ANY (affected) AND CASE WHEN relam = (SELECT oid FROM pg_am WHERE amname = 'ring')
                                              THEN NOT ring_store.has_collection_shape(class.oid) END;
    IF damaged IS NOT NULL THEN
        RAISE feature_not_supported USING
            MESSAGE = format('"%s" cannot use the access method ring', damaged),
            DETAIL = 'Only a collection does, with the columns id, doc and expires_at, and nothing else.',
            HINT = 'Call ring.create_collection.';
    END IF;

    -- A comment changes no result. It is not refused, since dumps and ORMs set comments unasked.
    SELECT ring_store.one_line(format('%s.%s', schema, name)) INTO altered FROM ring_store.collections
    WHERE relation = ANY (touched) AND tg_tag = 'COMMENT';
    IF altered IS NOT NULL THEN
        RAISE WARNING USING
            MESSAGE = format('%s changes collection "%s" on this node only', tg_tag, altered),
            HINT = 'Repeat it on each node that should have the change.';
    END IF;
END
$$;

-- The view is replaced and not dropped, since users' own may depend on it.
ALTER FUNCTION ring.sweep_log_list RENAME TO old_sweep_log_list;
CREATE FUNCTION ring.sweep_log_list()
    RETURNS TABLE (collection text, id uuid, path text, action text, targets text[], reason text,
                   doc jsonb, swept_at timestamptz, undone_at timestamptz, entry uuid)
    LANGUAGE c AS 'MODULE_PATHNAME', 'sweep_log_list_wrapper';
COMMENT ON FUNCTION ring.sweep_log_list IS 'The rows of the view ring.sweep_log';
CREATE OR REPLACE VIEW ring.sweep_log AS SELECT * FROM ring.sweep_log_list();
DROP FUNCTION ring.old_sweep_log_list;
GRANT DELETE ON ring.sweep_log TO PUBLIC;

CREATE FUNCTION ring.lock_list()
    RETURNS TABLE (collection text, id uuid, slot integer, mode text, granted boolean, node text,
                   pid integer, waiting_since timestamptz, blocked_by text[], manager text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'lock_list_wrapper';

CREATE VIEW ring.locks AS SELECT * FROM ring.lock_list();
GRANT SELECT ON ring.locks TO PUBLIC;
COMMENT ON VIEW ring.locks IS 'Who holds each row lock in the cluster, and who waits for whom';
COMMENT ON FUNCTION ring.lock_list IS 'The rows of the view ring.locks';
CREATE FUNCTION ring.lease_list()
    RETURNS TABLE (collection text, held boolean, granted_by text[], unsettled integer)
    LANGUAGE c AS 'MODULE_PATHNAME', 'lease_list_wrapper';

CREATE VIEW ring.leases AS SELECT * FROM ring.lease_list();
-- The updating role's default privileges may have opened these to others.
DO $$
DECLARE
    opened record;
BEGIN
    FOR opened IN
        SELECT DISTINCT object, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM (SELECT 'FUNCTION ring.lease_list', proacl, proowner FROM pg_proc WHERE oid = 'ring.lease_list'::regproc
              UNION ALL
              SELECT 'ring.leases', relacl, relowner FROM pg_class WHERE oid = 'ring.leases'::regclass
        ) AS objects (object, acl, owner), aclexplode(acl)
        WHERE grantee <> owner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', opened.object, opened.role);
    END LOOP;
END
$$;
REVOKE ALL ON FUNCTION ring.lease_list FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring.lease_list TO ring_admin, ring_monitor;
GRANT SELECT ON ring.leases TO ring_admin, ring_monitor;
COMMENT ON VIEW ring.leases IS 'The collections that this node reads without asking other replicas';
COMMENT ON FUNCTION ring.lease_list IS 'The rows of the view ring.leases';
CREATE FUNCTION ring_store.erase_from_sweep_log() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'erase_from_sweep_log_wrapper';
REVOKE ALL ON FUNCTION ring_store.erase_from_sweep_log FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.erase_from_sweep_log TO ring_owner;
CREATE TRIGGER erase INSTEAD OF DELETE ON ring.sweep_log
    FOR EACH ROW EXECUTE FUNCTION ring_store.erase_from_sweep_log();

CREATE FUNCTION ring_store.check_publications() RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    store oid := 'ring_store'::regnamespace;
    culprit name;
BEGIN
    SELECT pubname INTO culprit FROM pg_publication
    WHERE puballtables
       OR oid IN (SELECT pnpubid FROM pg_publication_namespace WHERE pnnspid = store)
       OR oid IN (SELECT prpubid FROM pg_publication_rel JOIN pg_class ON pg_class.oid = prrelid
                  WHERE relnamespace = store);
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('publication "%s" would publish the tables of pg_ring', ring_store.one_line(culprit)),
            DETAIL = 'The schema ring_store has this node''s copies of all collections, whoever may read those.',
            HINT = 'Publish your own tables by name, or with FOR TABLES IN SCHEMA. '
                || 'A publication that is FOR ALL TABLES must be dropped and created again.';
    END IF;
END
$$;
SELECT ring_store.check_publications();

CREATE FUNCTION ring_store.check_unpublished(tables oid[]) RETURNS void
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    culprit record;
BEGIN
    SELECT pubname, class.oid::regclass::text AS name INTO culprit FROM pg_publication publication, pg_class class
    WHERE class.oid = ANY (tables)
      AND ((publication.oid, relnamespace) IN (SELECT pnpubid, pnnspid FROM pg_publication_namespace)
           OR (publication.oid, class.oid) IN (SELECT prpubid, prrelid FROM pg_publication_rel));
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('publication "%s" would publish collection "%s"',
                             ring_store.one_line(culprit.pubname), ring_store.one_line(culprit.name)),
            DETAIL = 'Logical replication sees no write to a collection.',
            HINT = 'Publish your own tables by name, or keep collections in a schema that is not published.';
    END IF;
END
$$;

CREATE FUNCTION ring_store.guard_publications() RETURNS event_trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM ring_store.check_publications();
    PERFORM ring_store.check_unpublished(
        ARRAY(SELECT class.oid FROM pg_class class JOIN pg_am method ON method.oid = relam WHERE amname = 'ring'));
END
$$;

CREATE EVENT TRIGGER pg_ring_guard_publications ON ddl_command_end
    WHEN TAG IN ('CREATE PUBLICATION', 'ALTER PUBLICATION')
    EXECUTE FUNCTION ring_store.guard_publications();
ALTER EVENT TRIGGER pg_ring_guard_publications ENABLE ALWAYS;
REVOKE ALL ON FUNCTION ring_store.check_publications, ring_store.guard_publications FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.check_publications, ring_store.guard_publications TO ring_owner;

-- A node's own default privileges give nothing on a collection that another node creates.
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

REVOKE ALL ON FUNCTION ring_store.reset_privileges FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.reset_privileges TO ring_owner;

DROP FUNCTION ring_store.create_foreign_table;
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

-- Owners are applied like grants, and both by the role's name.
ALTER TABLE ring_store.applied_grants
    ALTER role TYPE name USING CASE role WHEN 0 THEN 'public' ELSE pg_get_userbyid(role) END;
DROP FUNCTION ring_store.apply_grants, ring_store.grant_usage;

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

REVOKE ALL ON FUNCTION ring_store.apply_grants FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.apply_grants TO ring_owner;

DROP EVENT TRIGGER pg_ring_guard_alter;
CREATE EVENT TRIGGER pg_ring_guard_alter ON ddl_command_end
    WHEN TAG IN ('ALTER TABLE', 'ALTER FOREIGN TABLE', 'ALTER INDEX', 'ALTER VIEW', 'ALTER SCHEMA',
                 'CREATE TABLE', 'CREATE FOREIGN TABLE', 'CREATE SCHEMA', 'CREATE TRIGGER',
                 'ALTER TYPE', 'COMMENT', 'CREATE POLICY', 'CREATE RULE', 'CREATE TABLE AS', 'SELECT INTO',
                 'CREATE MATERIALIZED VIEW', 'ALTER MATERIALIZED VIEW')
    EXECUTE FUNCTION ring_store.guard_tables();
-- Also under session_replication_role = replica, which loaders and restores set.
-- So do our jobs, since no trigger can run after their DROP INDEX CONCURRENTLY.
ALTER EVENT TRIGGER pg_ring_guard_alter ENABLE ALWAYS;
CREATE EVENT TRIGGER pg_ring_guard_drop_as_replica ON sql_drop
    WHEN TAG IN ('DROP TABLE', 'DROP SCHEMA', 'DROP OWNED')
    EXECUTE FUNCTION ring_store.guard_tables();
ALTER EVENT TRIGGER pg_ring_guard_drop_as_replica ENABLE REPLICA;

-- A copy's versions in the one encoding that digests and purges go by, from any stored format.
CREATE FUNCTION ring_store.canonical_versions(stored bytea) RETURNS bytea
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'canonical_versions_wrapper';
REVOKE ALL ON FUNCTION ring_store.canonical_versions FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.canonical_versions TO ring_owner;

-- Local plans call these with their user's rights.
CREATE FUNCTION ring.copy_clock() RETURNS bigint
    STABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'copy_clock_wrapper';

CREATE FUNCTION ring.copy_expiry(visible_until bigint, has_ttl boolean) RETURNS timestamptz
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'copy_expiry_wrapper';

CREATE FUNCTION ring.check_copy(versions bytea) RETURNS boolean
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'check_copy_wrapper';
GRANT EXECUTE ON FUNCTION ring.copy_clock, ring.copy_expiry, ring.check_copy TO PUBLIC;
COMMENT ON FUNCTION ring.copy_clock IS 'The time against which a local plan tests for expiry';
COMMENT ON FUNCTION ring.copy_expiry IS 'The expiry of a stored copy, for a local plan';
COMMENT ON FUNCTION ring.check_copy IS 'True, or an error if a stored copy has an unknown format';

COMMENT ON FUNCTION ring.patch(regclass, uuid, jsonb, text[]) IS 'Sets and removes fields of a document';
COMMENT ON FUNCTION ring.patch(regclass, text, jsonb, text[]) IS 'Sets and removes fields of a document';

-- A collection is a table that uses ring, and no longer a foreign table.
CREATE FUNCTION ring_store.table_handler(internal) RETURNS table_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME', 'table_handler_wrapper';
CREATE ACCESS METHOD ring TYPE TABLE HANDLER ring_store.table_handler;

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

CREATE OR REPLACE FUNCTION ring_store.drop_tables(collection bigint, copies text)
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

DROP FUNCTION ring_store.dependent_of;
CREATE FUNCTION ring_store.dependent_of(its_table oid) RETURNS text
    RETURN (SELECT pg_describe_object(classid, objid, objsubid) FROM pg_depend, pg_class class, pg_type row_type
            WHERE class.oid = its_table AND row_type.oid = reltype AND deptype = 'n'
              AND (refclassid, refobjid) IN (('pg_class'::regclass, class.oid),
                  ('pg_type'::regclass, row_type.oid), ('pg_type'::regclass, typarray))
            LIMIT 1);

CREATE OR REPLACE FUNCTION ring_store.end_arrival(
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

CREATE OR REPLACE FUNCTION ring.check_index(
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

-- For replicas => 'all'.
CREATE FUNCTION ring.create_collection(
    name text, replicas text, key text[] = NULL, partition_by text[] = NULL,
    ttl interval = NULL, dc_replicas jsonb = NULL, on_duplicate text = 'error'
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'create_collection_by_word_wrapper';

CREATE FUNCTION ring.alter_collection(c regclass, replicas text, dc_replicas jsonb = NULL, ttl interval = NULL)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'alter_collection_by_word_wrapper';

COMMENT ON FUNCTION ring.create_collection(text, text, text[], text[], interval, jsonb, text)
    IS 'Creates a collection on every node';
COMMENT ON FUNCTION ring.alter_collection(regclass, text, jsonb, interval)
    IS 'Changes the number of copies of a collection, or its default expiry';

-- They must not get around what an operator has revoked.
DO $$
DECLARE
    pair record;
    its_grantee oid;
BEGIN
    FOR pair IN
        SELECT new.oid::regprocedure AS overload, old.proacl
        FROM pg_proc old JOIN pg_proc new USING (pronamespace, proname)
        WHERE pronamespace = 'ring'::regnamespace AND proname IN ('create_collection', 'alter_collection')
          AND old.proargtypes[1] = 'integer'::regtype AND new.oid <> old.oid AND old.proacl IS NOT NULL
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', pair.overload);
        FOR its_grantee IN SELECT grantee FROM aclexplode(pair.proacl) LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', pair.overload,
                CASE its_grantee WHEN 0 THEN 'PUBLIC' ELSE its_grantee::regrole::text END);
        END LOOP;
    END LOOP;
END
$$;

DROP FUNCTION ring.dump_rows;
CREATE FUNCTION ring.dump_rows(tables oid[]) RETURNS TABLE (format integer, entry text, doc text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'dump_rows_wrapper';
COMMENT ON FUNCTION ring.dump_rows IS 'For pg_dump: every collection''s definition and documents, read at quorum';
SELECT pg_extension_config_dump('ring.dump',
    'WHERE false UNION ALL SELECT (dumped).* FROM (SELECT ring.dump_rows(ARRAY('
    'SELECT class.oid FROM pg_catalog.pg_class class JOIN pg_catalog.pg_am method ON method.oid = relam '
    'WHERE amname = ''ring''))) AS rows (dumped)');

REVOKE ALL ON FUNCTION ring_store.table_handler, ring_store.convert_table, ring_store.create_table,
    ring_store.trade_places, ring_store.dependent_of, ring_store.check_unpublished FROM PUBLIC;
GRANT EXECUTE ON FUNCTION ring_store.table_handler, ring_store.convert_table, ring_store.create_table,
    ring_store.trade_places, ring_store.dependent_of, ring_store.check_unpublished TO ring_owner;

DO $$
DECLARE
    -- Those of dropped collections too, on which views still depend.
    tables oid[] := ARRAY(
        SELECT ftrelid FROM pg_foreign_table JOIN pg_foreign_server server ON server.oid = ftserver
        WHERE srvname = 'pg_ring' AND (ring_store.has_collection_shape(ftrelid)
                                       OR ftrelid IN (SELECT relation FROM ring_store.collections)));
BEGIN
    PERFORM ring_store.check_unpublished(tables);
    PERFORM ring_store.convert_table(old) FROM unnest(tables) AS old;
END
$$;

-- Postgres warns of any change of a handler.
SET LOCAL client_min_messages = error;
ALTER FOREIGN DATA WRAPPER pg_ring NO HANDLER;
SET LOCAL client_min_messages = warning;
DROP FUNCTION ring_store.fdw_handler;
