-- The migrations that were started on this node. Their text never leaves it.
CREATE TABLE ring_store.migrations (
    ticket bigint PRIMARY KEY,
    assignment bytea NOT NULL,
    progress bytea NOT NULL,
    assigned_at timestamptz NOT NULL
);
ALTER TABLE ring_store.migrations OWNER TO ring_owner;

-- The parents that a document names under one reference. Each reference has an index on this.
CREATE FUNCTION ring_store.parent_ids(doc jsonb, link bytea) RETURNS uuid[]
    IMMUTABLE STRICT PARALLEL SAFE COST 1000 LANGUAGE c AS 'MODULE_PATHNAME', 'parent_ids_wrapper';

CREATE FUNCTION ring.repair(c regclass = NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'repair_wrapper';

CREATE FUNCTION ring.purge(c regclass = NULL) RETURNS bigint
    LANGUAGE c AS 'MODULE_PATHNAME', 'purge_wrapper';

CREATE FUNCTION ring.migrate(
    c regclass, expression text, filter text = NULL, dry_run boolean = false, again boolean = false
) RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'migrate_wrapper';
