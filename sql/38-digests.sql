-- PostgreSQL's own hash of a bytea, which SQL cannot call by name before version 18.
CREATE FUNCTION ring_store.hash_bytes(bytes bytea, seed bigint) RETURNS bigint
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE internal AS 'hashvarlenaextended';

-- A copy's versions in the one encoding that digests and purges go by, from any stored format.
CREATE FUNCTION ring_store.canonical_versions(stored bytea) RETURNS bytea
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'canonical_versions_wrapper';
