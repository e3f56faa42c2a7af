CREATE FUNCTION ring.health_list() RETURNS TABLE (name text, ok boolean, detail text, hint text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'health_list_wrapper';

CREATE VIEW ring.health AS SELECT * FROM ring.health_list();

CREATE FUNCTION ring.stat_list()
    RETURNS TABLE (kind text, requests bigint, errors bigint, conflicts bigint, read_repairs bigint,
                   total_ms float8, p50_ms float8, p99_ms float8)
    LANGUAGE c AS 'MODULE_PATHNAME', 'stat_list_wrapper';

CREATE VIEW ring.stats AS
    SELECT kind, requests, errors, conflicts, read_repairs, total_ms,
           round((total_ms / nullif(requests, 0))::numeric, 3)::float8 AS mean_ms, p50_ms, p99_ms
    FROM ring.stat_list();

CREATE FUNCTION ring.lock_list()
    RETURNS TABLE (collection text, id uuid, slot integer, mode text, granted boolean, node text,
                   pid integer, waiting_since timestamptz, blocked_by text[], manager text)
    LANGUAGE c AS 'MODULE_PATHNAME', 'lock_list_wrapper';

CREATE VIEW ring.locks AS SELECT * FROM ring.lock_list();
GRANT SELECT ON ring.locks TO PUBLIC;

CREATE FUNCTION ring.lease_list()
    RETURNS TABLE (collection text, held boolean, granted_by text[], unsettled integer)
    LANGUAGE c AS 'MODULE_PATHNAME', 'lease_list_wrapper';

CREATE VIEW ring.leases AS SELECT * FROM ring.lease_list();

CREATE FUNCTION ring.ready(c regclass = NULL, level text = 'quorum') RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'ready_wrapper';

CREATE FUNCTION ring.metrics() RETURNS text
    LANGUAGE c AS 'MODULE_PATHNAME', 'metrics_wrapper';

CREATE FUNCTION ring.picture() RETURNS SETOF text
    ROWS 20 LANGUAGE c AS 'MODULE_PATHNAME', 'picture_wrapper';

CREATE FUNCTION ring.largest_partitions(c regclass, top integer = 10, timeout interval = '1 minute')
    RETURNS TABLE (partition jsonb, documents bigint, bytes bigint, replicas text[])
    ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'largest_partitions_wrapper';
