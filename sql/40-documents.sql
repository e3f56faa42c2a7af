CREATE FUNCTION ring.new_id() RETURNS uuid
    PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'new_id_wrapper';

CREATE FUNCTION ring.id_for(c regclass, key jsonb) RETURNS uuid
    STRICT STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'id_for_wrapper';

-- With a ttl here too, three untyped literals would match two functions.
CREATE FUNCTION ring.put(c regclass, doc jsonb) RETURNS uuid
    LANGUAGE c AS 'MODULE_PATHNAME', 'put_new_wrapper';

CREATE FUNCTION ring.put(c regclass, id uuid, doc jsonb, ttl interval = NULL) RETURNS uuid
    LANGUAGE c AS 'MODULE_PATHNAME', 'put_wrapper';

CREATE FUNCTION ring.get(c regclass, id uuid) RETURNS jsonb
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'get_wrapper';

CREATE FUNCTION ring.patch(c regclass, id uuid, fields jsonb = '{}', unset text[] = '{}')
    RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'patch_wrapper';

CREATE FUNCTION ring.delete(c regclass, id uuid) RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'delete_wrapper';

CREATE FUNCTION ring.writetime(c regclass, id uuid, field text = NULL) RETURNS timestamptz
    LANGUAGE c AS 'MODULE_PATHNAME', 'writetime_wrapper';

CREATE FUNCTION ring.token(c regclass, id uuid) RETURNS bigint
    STRICT STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'token_wrapper';

CREATE FUNCTION ring.replicas(c regclass, id uuid) RETURNS text[]
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'replicas_wrapper';

CREATE FUNCTION ring.copies(c regclass, id uuid)
    RETURNS TABLE (node text, doc jsonb, deleted boolean, version text, error text)
    STRICT ROWS 3 LANGUAGE c AS 'MODULE_PATHNAME', 'copies_wrapper';

CREATE FUNCTION ring.local(c regclass) RETURNS TABLE (id uuid, doc jsonb, deleted boolean)
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'local_wrapper';

CREATE FUNCTION ring.scan(c regclass, part integer, parts integer)
    RETURNS TABLE (id uuid, doc jsonb) LANGUAGE c AS 'MODULE_PATHNAME', 'scan_wrapper';

-- Many drivers send an id as text or varchar, which Postgres does not cast to uuid by itself.

CREATE FUNCTION ring.put(c regclass, id text, doc jsonb, ttl interval = NULL) RETURNS uuid
    RETURN ring.put(c, id::uuid, doc, ttl);

CREATE FUNCTION ring.get(c regclass, id text) RETURNS jsonb
    RETURN ring.get(c, id::uuid);

CREATE FUNCTION ring.patch(c regclass, id text, fields jsonb = '{}', unset text[] = '{}')
    RETURNS void RETURN ring.patch(c, id::uuid, fields, unset);

CREATE FUNCTION ring.delete(c regclass, id text) RETURNS void
    RETURN ring.delete(c, id::uuid);

CREATE FUNCTION ring.writetime(c regclass, id text, field text = NULL) RETURNS timestamptz
    RETURN ring.writetime(c, id::uuid, field);

CREATE FUNCTION ring.token(c regclass, id text) RETURNS bigint
    STABLE RETURN ring.token(c, id::uuid);

CREATE FUNCTION ring.replicas(c regclass, id text) RETURNS text[]
    RETURN ring.replicas(c, id::uuid);

CREATE FUNCTION ring.copies(c regclass, id text)
    RETURNS TABLE (node text, doc jsonb, deleted boolean, version text, error text) ROWS 3
    BEGIN ATOMIC SELECT * FROM ring.copies(c, id::uuid); END;
