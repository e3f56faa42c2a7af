CREATE FUNCTION ring.add_reference(
    c regclass, path text, parent regclass, on_dangling text, grace interval = '1 minute',
    missing_grace interval = NULL, prefix text = NULL, copy jsonb = NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'add_reference_wrapper';

CREATE FUNCTION ring.drop_reference(c regclass, path text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'drop_reference_wrapper';

CREATE FUNCTION ring.reference_list()
    RETURNS TABLE (collection text, path text, parent text, on_dangling text, grace interval,
                   missing_grace interval, prefix text, copy jsonb, paused boolean)
    LANGUAGE c AS 'MODULE_PATHNAME', 'reference_list_wrapper';

CREATE VIEW ring.references AS SELECT * FROM ring.reference_list();
GRANT SELECT ON ring.references TO PUBLIC;

CREATE FUNCTION ring.dangling(c regclass) RETURNS TABLE (id uuid, path text, target text, reason text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'dangling_wrapper';

CREATE FUNCTION ring.sweep(c regclass = NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'sweep_wrapper';

CREATE FUNCTION ring.pause_sweep(c regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'pause_sweep_wrapper';

CREATE FUNCTION ring.resume_sweep(c regclass) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'resume_sweep_wrapper';

CREATE FUNCTION ring.sweep_log_list()
    RETURNS TABLE (collection text, id uuid, path text, action text, targets text[], reason text,
                   doc jsonb, swept_at timestamptz, undone_at timestamptz, entry uuid)
    LANGUAGE c AS 'MODULE_PATHNAME', 'sweep_log_list_wrapper';

CREATE VIEW ring.sweep_log AS SELECT * FROM ring.sweep_log_list();
GRANT SELECT, DELETE ON ring.sweep_log TO PUBLIC;

-- It checks the caller's privileges on each row's collection.
CREATE FUNCTION ring_store.erase_from_sweep_log() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'erase_from_sweep_log_wrapper';
CREATE TRIGGER erase INSTEAD OF DELETE ON ring.sweep_log
    FOR EACH ROW EXECUTE FUNCTION ring_store.erase_from_sweep_log();

CREATE FUNCTION ring.undo_sweep(c regclass, since timestamptz, id uuid = NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'undo_sweep_wrapper';

CREATE FUNCTION ring.undo_sweep(c regclass, since timestamptz, id text) RETURNS bigint
    RETURN ring.undo_sweep(c, since, id::uuid);
