-- A node's own tables. Only ring_owner, which cannot log in, has rights here. Ids are unsigned
-- 64-bit numbers, stored with the same bits. Each bytea begins with the stored format's version.
CREATE SCHEMA ring_store AUTHORIZATION ring_owner;

-- One row: this node's id, the installed cluster state, and its vote on the next state.
CREATE TABLE ring_store.node (
    id bigint PRIMARY KEY,
    state bytea NOT NULL,
    acceptor bytea NOT NULL,
    -- Tells a member from a copy made with CREATE DATABASE ... TEMPLATE.
    database oid NOT NULL
);

-- The collections whose copies have a table here. relation is the table that users see, once it exists.
CREATE TABLE ring_store.collections (
    id bigint PRIMARY KEY,
    origin bigint NOT NULL,
    schema name NOT NULL,
    name name NOT NULL,
    relation regclass
);

-- The outbox's halves, used in turn. Autovacuum would only get in the way of their truncation.
-- documents[i] of an entry's writes are owed to nodes[i]. writes is empty if there was no room.
CREATE TABLE ring_store.outbox_0 (
    xact bigint NOT NULL,
    entry bigint NOT NULL,
    nodes bigint[] NOT NULL,
    documents integer[] NOT NULL,
    writes bytea NOT NULL
) USING heap WITH (autovacuum_enabled = off);
ALTER TABLE ring_store.outbox_0 ALTER writes SET STORAGE EXTERNAL;
CREATE TABLE ring_store.outbox_1 (LIKE ring_store.outbox_0 INCLUDING STORAGE)
    USING heap WITH (autovacuum_enabled = off);

CREATE TABLE ring_store.hints (
    node bigint,
    xact bigint,
    entry bigint,
    documents integer NOT NULL,
    writes bytea NOT NULL,
    PRIMARY KEY (node, xact, entry)
);

-- The writes that a node may lack and that are in no outbox, until a repair has made up for them.
-- A repair claims those that there are when it begins.
CREATE TABLE ring_store.debts (
    node bigint,
    documents bigint NOT NULL,
    oldest_xact bigint NOT NULL,
    newest_xact bigint NOT NULL,
    is_claimed boolean DEFAULT false,
    PRIMARY KEY (node, is_claimed)
);

-- One row for each time that this node's maintenance worker has started, and what it last heard of its peers' own.
CREATE TABLE ring_store.runs (
    run bigint PRIMARY KEY,
    count bigint NOT NULL,
    is_current boolean NOT NULL
);
CREATE INDEX ON ring_store.runs (run) WHERE is_current;
CREATE TABLE ring_store.marks (
    node bigint PRIMARY KEY,
    cluster uuid NOT NULL,
    run bigint NOT NULL,
    count bigint NOT NULL
);

-- One row: the data directory in which this node last served. On a copy of that, it first catches up.
CREATE TABLE ring_store.data_directory (
    system_identifier bigint PRIMARY KEY,
    timeline text NOT NULL,
    made text,
    backup text
);
ALTER TABLE ring_store.data_directory OWNER TO ring_owner;

-- The older increments of hot counters, until they are folded. field is a hash of its name.
CREATE TABLE ring_store.increments (
    collection bigint,
    token bigint,
    id uuid,
    field uuid,
    number bigint,
    chunk bytea NOT NULL,
    PRIMARY KEY (collection, token, id, field, number)
);

ALTER TABLE ring_store.increments OWNER TO ring_owner;
ALTER TABLE ring_store.runs OWNER TO ring_owner;
ALTER TABLE ring_store.marks OWNER TO ring_owner;
ALTER TABLE ring_store.debts OWNER TO ring_owner;
ALTER TABLE ring_store.node OWNER TO ring_owner;
ALTER TABLE ring_store.collections OWNER TO ring_owner;
ALTER TABLE ring_store.outbox_0 OWNER TO ring_owner;
ALTER TABLE ring_store.outbox_1 OWNER TO ring_owner;
ALTER TABLE ring_store.hints OWNER TO ring_owner;

-- All that decides how this database orders text. The columns differ between PostgreSQL versions.
CREATE FUNCTION ring_store.collation() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(' ', datlocprovider, datcollate, columns->>'daticulocale', columns->>'datlocale',
                     columns->>'daticurules', pg_database_collation_actual_version(oid))
    FROM pg_database, to_jsonb(pg_database) AS columns WHERE datname = current_database()
$$;

-- For a name in a message, which must not be able to add a line to the log.
CREATE FUNCTION ring_store.one_line(name text) RETURNS text IMMUTABLE
    RETURN CASE WHEN name ~ '[[:cntrl:]]' THEN substring(to_json(name)::text FROM '"(.*)"') ELSE name END;

CREATE FUNCTION ring_store.found_cluster() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'found_cluster_wrapper';
SELECT ring_store.found_cluster();
DROP FUNCTION ring_store.found_cluster();
