//! The endless background tasks of a node. The extension's maintenance worker polls them all.
//!
//! The tasks run concurrently on one thread, so a peer that holds up one delays no other, as long
//! as no task blocks. Those that judge by this node's disk pause while the node is catching up, or
//! is not found at its own address.

mod handoff;
mod leases;
mod moves;
mod round_robin;
mod schedule;
mod state;
mod transactions;

use super::catch_up;
use crate::control::{feature_level, incarnation};
use crate::ports::host::Host;
use crate::ports::task_store::{Task, TaskStore};

/// All the tasks, none of which ever ends.
pub fn tasks<'a>(host: &'a impl Host, task_store: &'a impl TaskStore) -> Vec<Task<'a>> {
    let at_home = |task: Task<'a>| -> Task<'a> { Box::pin(incarnation::unless_away(host, task)) };
    vec![
        Box::pin(handoff::drain_outbox(host, task_store)),
        Box::pin(handoff::deliver_hints(host, task_store)),
        Box::pin(state::spread(host)),
        Box::pin(state::finish_abandoned_changes(host, task_store)),
        Box::pin(incarnation::run(host, task_store)),
        Box::pin(catch_up::run(host, task_store)),
        at_home(Box::pin(feature_level::raise_when_possible(host))),
        at_home(Box::pin(transactions::free_abandoned_locks(host, task_store))),
        at_home(Box::pin(transactions::finish_records(host, task_store))),
        at_home(Box::pin(transactions::purge_records(host, task_store))),
        Box::pin(leases::renew_grants(host, task_store)),
        Box::pin(leases::catch_up(host, task_store)),
        Box::pin(leases::settle_marks(host, task_store)),
        at_home(Box::pin(moves::run(host, task_store))),
        at_home(Box::pin(schedule::repair_at_once(host, task_store))),
        at_home(Box::pin(schedule::repair_routinely(host, task_store))),
        at_home(Box::pin(schedule::purge(host, task_store))),
        at_home(Box::pin(schedule::fold(host, task_store))),
        at_home(Box::pin(schedule::sweep_promptly(host, task_store))),
        at_home(Box::pin(schedule::sweep_routinely(host, task_store))),
    ]
}
