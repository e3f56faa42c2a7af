-- Ordinary plans call these with their user's rights. The first is the clock of visible_until.
CREATE FUNCTION ring_store.clock() RETURNS bigint
    STABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'clock_wrapper';

CREATE FUNCTION ring_store.expiry(visible_until bigint, has_ttl boolean) RETURNS timestamptz
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'expiry_wrapper';
