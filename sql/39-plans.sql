-- Local plans call these with their user's rights.
CREATE FUNCTION ring.copy_clock() RETURNS bigint
    STABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'copy_clock_wrapper';

CREATE FUNCTION ring.copy_expiry(visible_until bigint, has_ttl boolean) RETURNS timestamptz
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'copy_expiry_wrapper';

CREATE FUNCTION ring.check_copy(versions bytea) RETURNS boolean
    IMMUTABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'check_copy_wrapper';
