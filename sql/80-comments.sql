-- What \df+ and \dv+ show. A comment holds for all the overloads of its name.
DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN
        WITH comments (name, text) AS (VALUES
            -- Documents
            ('put', 'Inserts or replaces a document, and returns its id'),
            ('get', 'A document, or NULL if there is none'),
            ('patch', 'Sets and removes fields of a document'),
            ('delete', 'Deletes a document, whether or not it exists'),
            ('increment', 'Adds to a counter. Concurrent increments all count'),
            ('set_add', 'Adds a value to an array that is used as a set'),
            ('set_remove', 'Removes a value from an array that is used as a set'),
            ('list_append', 'Appends a value to an array. Concurrent appends all stay'),
            ('get_versioned', 'A document with its version, for put_if'),
            ('version', 'The version of a document, for put_if'),
            ('put_if', 'A put that commits only if the document has the expected version, or with NULL is absent'),
            ('writetime', 'When a document, or one of its fields, was last written'),
            ('new_id', 'A new UUIDv7'),
            ('id_for', 'The id of the document with this key'),
            ('scan', 'One of several disjoint shares of a collection, for parallel export'),
            ('from_extended_json', 'Plain JSON for the wrappers that mongoexport writes'),
            ('limited_text', 'A document as text, or an error if it is past the limits'),
            ('copy_clock', 'The time against which a local plan tests for expiry'),
            ('copy_expiry', 'The expiry of a stored copy, for a local plan'),
            ('check_copy', 'True, or an error if a stored copy has an unknown format'),
            ('import_lines', 'Loads a table of JSON lines into a collection, for pg_ring_import'),

            -- Collections
            ('create_collection', 'Creates a collection on every node'),
            ('alter_collection', 'Changes the number of copies of a collection, or its default expiry'),
            ('drop_collection', 'Drops a collection on every node, with its documents'),
            ('collections', 'All collections, and how each is defined'),
            ('collection_list', 'The rows of the view ring.collections'),
            ('create_index', 'Declares an index on every node, and returns the job that builds it'),
            ('drop_index', 'Drops an index on every node'),
            ('check_index', 'Tries the definition of an index on an empty table, for create_index'),
            ('grant', 'Grants privileges on a collection, on every node'),
            ('revoke', 'Revokes privileges on a collection, on every node'),
            ('migrate', 'Starts a job that sets each document to an expression, and returns it'),
            ('jobs', 'Index builds, migrations and changes of placement, with their progress'),
            ('job_list', 'The rows of the view ring.jobs'),
            ('await_job', 'Waits for a job, and returns whether it is done'),
            ('cancel_job', 'Stops a job, and returns whether it was still running'),

            -- References
            ('add_reference', 'Declares what becomes of documents whose parent is gone'),
            ('drop_reference', 'Drops a reference'),
            ('references', 'All references, and their rules'),
            ('reference_list', 'The rows of the view ring.references'),
            ('dangling', 'The references of a collection that lead nowhere. It changes nothing'),
            ('sweep', 'Applies the rules of references now, and returns how many documents changed'),
            ('pause_sweep', 'Stops the sweeper from changing a collection'),
            ('resume_sweep', 'Ends a pause of the sweeper'),
            ('sweep_log', 'What the sweeper has removed, and why'),
            ('sweep_log_list', 'The rows of the view ring.sweep_log'),
            ('undo_sweep', 'Puts back what the sweeper has removed since a time'),

            -- Placement
            ('token', 'The place of an id on the ring'),
            ('replicas', 'The nodes that hold a document'),
            ('copies', 'What each replica holds of a document. It repairs nothing'),
            ('local', 'The copies of a collection on this node, tombstones included'),

            -- Cluster
            ('init', 'Gives a cluster of one its address, so that others can join'),
            ('join', 'Joins the cluster of a seed, and returns once this node serves'),
            ('leave', 'Hands the documents of this node over, and leaves the cluster'),
            ('remove_node', 'Removes a dead node from the cluster'),
            ('set_address', 'Tells the cluster the new address of this node'),
            ('force_new_cluster', 'Makes a new cluster of the survivors, when a majority is gone for good'),
            ('await_sync', 'Waits until every acknowledged write is on all its replicas, and returns whether it is'),
            ('repair', 'Compares all replicas now, and returns how many documents it mended'),
            ('purge', 'Removes the tombstones that are no longer needed, and returns how many'),
            ('serve', 'Answers a batch of requests from another node'),

            -- Watching
            ('health', 'What is wrong with this node or its cluster, and what to do'),
            ('health_list', 'The rows of the view ring.health'),
            ('nodes', 'The members of the cluster, as this node sees them'),
            ('node_list', 'The rows of the view ring.nodes'),
            ('stats', 'The requests that this node has handled since it started, and their latency'),
            ('stat_list', 'The rows of the view ring.stats'),
            ('locks', 'Who holds each row lock in the cluster, and who waits for whom'),
            ('lock_list', 'The rows of the view ring.locks'),
            ('leases', 'The collections that this node reads without asking other replicas'),
            ('lease_list', 'The rows of the view ring.leases'),
            ('ready', 'Whether a load balancer should send clients to this node'),
            ('metrics', 'Health and counters in the text format of Prometheus'),
            ('picture', 'The ring and its nodes on one screen'),
            ('largest_partitions', 'The largest partitions of a collection. It reads every document')
        )
        SELECT object, text FROM comments JOIN (
            SELECT proname, 'ROUTINE ' || oid::regprocedure FROM pg_proc WHERE pronamespace = 'ring'::regnamespace
            UNION ALL
            SELECT relname, 'VIEW ' || oid::regclass FROM pg_class
            WHERE relnamespace = 'ring'::regnamespace AND relkind = 'v'
        ) AS objects (name, object) USING (name)
    LOOP
        EXECUTE format('COMMENT ON %s IS %L', entry.object, entry.text);
    END LOOP;
END
$$;
