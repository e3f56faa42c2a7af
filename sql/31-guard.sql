-- What a table has that a collection may not. Its primary key is no such thing, nor is the copy of
-- its index that REINDEX CONCURRENTLY makes.
CREATE FUNCTION ring_store.attachments(relation oid) RETURNS oid[] LANGUAGE sql STABLE AS $$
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

-- A restore adds the primary key last, and one of release 0.1.0 begins with a foreign table.
CREATE FUNCTION ring_store.has_collection_shape(relation oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT relkind IN ('r', 'f') AND relpersistence = 'p' AND reloftype = 0 AND reloptions IS NULL
           AND NOT relrowsecurity AND relnatts = 3 AND ring_store.attachments(relation) = '{}' AND ARRAY(
               SELECT format('%s %s', attname, atttypid::regtype) FROM pg_attribute
               WHERE attrelid = relation AND attnum > 0 AND atttypmod = -1
                 AND NOT (attnotnull AND attnum > 1 OR atthasdef)
               ORDER BY attnum) = ARRAY['id uuid', 'doc jsonb', 'expires_at timestamp with time zone']
    FROM pg_class WHERE oid = relation
$$ SET search_path = pg_catalog, pg_temp SET quote_all_identifiers = off;

-- Plain DDL would drop, rename, reshape or constrain a collection on this node alone.
CREATE FUNCTION ring_store.guard_tables() RETURNS event_trigger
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

CREATE EVENT TRIGGER pg_ring_guard_drop ON sql_drop EXECUTE FUNCTION ring_store.guard_tables();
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
