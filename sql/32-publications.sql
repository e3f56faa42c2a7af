-- A publication of ring_store would give a subscriber this node's copies of every collection, the
-- sweeper's log and the outbox. Postgres takes every permanent table for publishable, an extension's
-- too, and cannot leave one out of FOR ALL TABLES. So no such publication may exist.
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

-- A collection's table has no changes in the WAL, so a subscriber would never hear of a write.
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
