-- For statements that must end in good time. The low cost puts these before a row's other conditions.
CREATE FUNCTION ring_store.is_late() RETURNS boolean
    COST 0.001 LANGUAGE c AS 'MODULE_PATHNAME', 'is_late_wrapper';

CREATE FUNCTION ring_store.require_time() RETURNS void
    COST 0.001 LANGUAGE c AS 'MODULE_PATHNAME', 'require_time_wrapper';
