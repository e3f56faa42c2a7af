CREATE FUNCTION ring.create_collection(
    name text, replicas integer = 3, key text[] = NULL, partition_by text[] = NULL,
    ttl interval = NULL, dc_replicas jsonb = NULL, on_duplicate text = 'error'
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'create_collection_wrapper';

CREATE FUNCTION ring.alter_collection(
    c regclass, replicas integer = NULL, dc_replicas jsonb = NULL, ttl interval = NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'alter_collection_wrapper';

-- For replicas => 'all'.
CREATE FUNCTION ring.create_collection(
    name text, replicas text, key text[] = NULL, partition_by text[] = NULL,
    ttl interval = NULL, dc_replicas jsonb = NULL, on_duplicate text = 'error'
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'create_collection_by_word_wrapper';

CREATE FUNCTION ring.alter_collection(c regclass, replicas text, dc_replicas jsonb = NULL, ttl interval = NULL)
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'alter_collection_by_word_wrapper';

CREATE FUNCTION ring.drop_collection(name text, if_exists boolean = false) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'drop_collection_wrapper';

CREATE FUNCTION ring.collection_list()
    RETURNS TABLE (schema text, name text, replicas integer, created_by text, key text[],
                   partition_by text[], on_duplicate text, ttl interval, dc_replicas jsonb)
    LANGUAGE c AS 'MODULE_PATHNAME', 'collection_list_wrapper';

CREATE VIEW ring.collections AS SELECT * FROM ring.collection_list();
GRANT SELECT ON ring.collections TO PUBLIC;

CREATE FUNCTION ring.init(
    address text, name text = NULL, dc text = NULL, zone text = NULL, weight float8 = NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'init_wrapper';

CREATE FUNCTION ring.join(
    seed text, address text, name text = NULL, dc text = NULL, zone text = NULL, weight float8 = NULL,
    replace text = NULL
) RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'join_wrapper';

CREATE FUNCTION ring.leave() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'leave_wrapper';

CREATE FUNCTION ring.remove_node(name text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'remove_node_wrapper';

CREATE FUNCTION ring.set_address(address text) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'set_address_wrapper';

CREATE FUNCTION ring.force_new_cluster(survivors text[]) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'force_new_cluster_wrapper';

CREATE FUNCTION ring.await_sync(timeout interval = '1 minute') RETURNS boolean
    LANGUAGE c AS 'MODULE_PATHNAME', 'await_sync_wrapper';

CREATE FUNCTION ring.node_list()
    RETURNS TABLE (name text, address text, state text, alive boolean, phi float8, share float8,
                   backlog bigint, version text, is_self boolean, error text, dc text, zone text,
                   weight float8)
    LANGUAGE c AS 'MODULE_PATHNAME', 'node_list_wrapper';

CREATE VIEW ring.nodes AS
    SELECT name, address, state, alive, round(phi::numeric, 1)::float8 AS phi,
           round(share::numeric, 4)::float8 AS share, backlog, version, is_self, error, dc, zone, weight
    FROM ring.node_list();

CREATE FUNCTION ring.serve(batch bytea) RETURNS bytea
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'serve_wrapper';
