//! `ring.serve`, the function through which other nodes' links send their batches of requests.

use pgrx::pg_extern;
use ring_core::ports::stats::{StatsKind, Timer};

use crate::pg::lock::{self, Sole};
use crate::pg::log;
use crate::storage::{self, catalog};
use crate::txn::{host, serve};

#[pg_extern]
fn serve(batch: &[u8]) -> Vec<u8> {
    log::omit_lock_timeouts_and_repeated_refusals();
    storage::refusals::refuse_in_recovery();
    storage::refusals::refuse_if_standalone();
    // Gossip is answered without the catalog. But a catalog that cannot be loaded keeps the
    // maintenance worker from starting, so load it here to give the peer that error.
    if catalog::needs_loading() && !lock::is_running(Sole::MaintenanceWorker) {
        catalog::current();
    }
    let reply = storage::open(|tables| {
        host::run(async |host| {
            let timer = Timer::start(host, StatsKind::Peer);
            let reply = serve::peer(host, tables, batch).await;
            timer.succeed();
            reply
        })
    });
    reply.into()
}
