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
