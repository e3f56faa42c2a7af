//! What the servers hold at one moment, or at most over some time.

use std::collections::HashMap;

use pgrx_tests::Cluster;
use pgrx_tests::processes::{children, postmaster};
use postgres::Client;

/// By the files, since `pg_total_relation_size` would wait for a drain, and so miss its peak.
const OWED: &str = "WITH tables AS (
        SELECT unnest(ARRAY[oid, reltoastrelid]) AS oid FROM pg_class
        WHERE relnamespace = 'ring_store'::regnamespace AND relname IN ('outbox_0', 'outbox_1', 'hints', 'debts')
    ), relations AS (
        TABLE tables UNION SELECT indexrelid FROM pg_index WHERE indrelid IN (TABLE tables)
    )
    SELECT
    (SELECT sum((pg_stat_file(pg_relation_filepath(oid) || fork, true)).size)::bigint
     FROM relations, unnest(ARRAY['', '_fsm', '_vm']) AS fork),
    (SELECT coalesce(sum(documents), 0)::bigint FROM ring_store.hints),
    (SELECT coalesce(sum(documents), 0)::bigint FROM ring_store.debts)";

/// Each is that of the node with the most. Memory is private memory, in bytes.
#[derive(Clone, Copy, Default)]
pub struct Gauges {
    pub samples: u64,
    pub link: u64,
    pub maintenance_worker: u64,
    pub largest_backend: u64,
    pub all_processes: u64,
    pub peer_connections: u64,
    pub outbox_bytes: u64,
    pub hinted_writes: u64,
    /// Those that had no room, and wait for a repair.
    pub counted_writes: u64,
}

/// It must need little processor time, since it competes with every client for that.
pub struct Sampler<'a> {
    cluster: &'a Cluster,
    /// Outboxes are read through these. Processes are read from outside, so a frozen node's are too.
    observers: Vec<Client>,
    /// Of the processes in the last sample.
    titles: HashMap<u64, String>,
}

impl<'a> Sampler<'a> {
    pub fn new(cluster: &'a Cluster, observers: Vec<Client>) -> Self {
        Sampler { cluster, observers, titles: HashMap::new() }
    }

    pub fn raise(&mut self, peaks: &mut Gauges) {
        let (cluster, mut known) = (self.cluster, std::mem::take(&mut self.titles));
        peaks.samples += 1;
        let raise = |gauge: &mut u64, value: u64| *gauge = value.max(*gauge);
        for name in cluster.names() {
            let (mut total, mut peers) = (0, 0);
            for process in children(&[postmaster(cluster.server(name))]) {
                let Some(title) = known.remove(&process.id()).or_else(|| process.title()) else {
                    continue;
                };
                let bytes = process.private_bytes().unwrap_or(0);
                total += bytes;
                peers += u64::from(title.contains(": ring_peer "));
                if title.contains("pg_ring link") {
                    raise(&mut peaks.link, bytes);
                } else if title.contains("pg_ring keeper") {
                    raise(&mut peaks.maintenance_worker, bytes);
                } else {
                    raise(&mut peaks.largest_backend, bytes);
                }
                self.titles.insert(process.id(), title);
            }
            raise(&mut peaks.all_processes, total);
            raise(&mut peaks.peer_connections, peers);
        }
        for observer in &mut self.observers {
            let row = observer.query_one(OWED, &[]).expect("measure the outbox");
            let gauges =
                [&mut peaks.outbox_bytes, &mut peaks.hinted_writes, &mut peaks.counted_writes];
            for (column, gauge) in gauges.into_iter().enumerate() {
                raise(gauge, row.get::<_, i64>(column).unsigned_abs());
            }
        }
    }
}
