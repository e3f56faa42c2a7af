CREATE FUNCTION ring.increment(c regclass, id uuid, field text, by numeric = 1) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'increment_wrapper';

CREATE FUNCTION ring.set_add(c regclass, id uuid, field text, value jsonb) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'set_add_wrapper';

CREATE FUNCTION ring.set_remove(c regclass, id uuid, field text, value jsonb) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'set_remove_wrapper';

CREATE FUNCTION ring.list_append(c regclass, id uuid, field text, value jsonb) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'list_append_wrapper';

CREATE FUNCTION ring.get_versioned(c regclass, id uuid) RETURNS TABLE (doc jsonb, version text)
    STRICT ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'get_versioned_wrapper';

CREATE FUNCTION ring.version(c regclass, id uuid) RETURNS text
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'version_wrapper';

CREATE FUNCTION ring.put_if(c regclass, id uuid, doc jsonb, expected text, ttl interval = NULL)
    RETURNS uuid LANGUAGE c AS 'MODULE_PATHNAME', 'put_if_wrapper';

-- Postgres does not cast a float8 step to numeric by itself. With a function for that, it would
-- round a bigint or a quoted literal to float8, and add digits to a float4, so those have their own.

CREATE FUNCTION ring.increment(c regclass, id uuid, field text, by float8) RETURNS void
    SET extra_float_digits = 1 RETURN ring.increment(c, id, field, by::text::numeric);

CREATE FUNCTION ring.increment(c regclass, id uuid, field text, by float4) RETURNS void
    SET extra_float_digits = 1 RETURN ring.increment(c, id, field, by::text::numeric);

CREATE FUNCTION ring.increment(c regclass, id uuid, field text, by bigint) RETURNS void
    RETURN ring.increment(c, id, field, by::numeric);

CREATE FUNCTION ring.increment(c regclass, id uuid, field text, by text) RETURNS void
    RETURN ring.increment(c, id, field, by::numeric);

-- For drivers that send an id as text.

CREATE FUNCTION ring.increment(c regclass, id text, field text, by numeric = 1) RETURNS void
    RETURN ring.increment(c, id::uuid, field, by);

CREATE FUNCTION ring.increment(c regclass, id text, field text, by float8) RETURNS void
    RETURN ring.increment(c, id::uuid, field, by);

CREATE FUNCTION ring.increment(c regclass, id text, field text, by float4) RETURNS void
    RETURN ring.increment(c, id::uuid, field, by);

CREATE FUNCTION ring.increment(c regclass, id text, field text, by bigint) RETURNS void
    RETURN ring.increment(c, id::uuid, field, by);

CREATE FUNCTION ring.increment(c regclass, id text, field text, by text) RETURNS void
    RETURN ring.increment(c, id::uuid, field, by);

CREATE FUNCTION ring.set_add(c regclass, id text, field text, value jsonb) RETURNS void
    RETURN ring.set_add(c, id::uuid, field, value);

CREATE FUNCTION ring.set_remove(c regclass, id text, field text, value jsonb) RETURNS void
    RETURN ring.set_remove(c, id::uuid, field, value);

CREATE FUNCTION ring.list_append(c regclass, id text, field text, value jsonb) RETURNS void
    RETURN ring.list_append(c, id::uuid, field, value);

CREATE FUNCTION ring.get_versioned(c regclass, id text) RETURNS TABLE (doc jsonb, version text) ROWS 1
    BEGIN ATOMIC SELECT * FROM ring.get_versioned(c, id::uuid); END;

CREATE FUNCTION ring.version(c regclass, id text) RETURNS text
    RETURN ring.version(c, id::uuid);

CREATE FUNCTION ring.put_if(c regclass, id text, doc jsonb, expected text, ttl interval = NULL)
    RETURNS uuid RETURN ring.put_if(c, id::uuid, doc, expected, ttl);
