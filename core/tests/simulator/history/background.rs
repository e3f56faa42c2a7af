//! Picks the sweeper's and the migrations' own writes out of what a process sends.

use ring_core::ports::host::Host;
use ring_core::protocol::copies::Write;

use super::fields::{MIGRATED_FIELD, PARENT_FIELD, version_of};
use super::{Action, CoveragePoint, Work};
use crate::extension::server::Backend;

/// Repairs pass on the work of others. A process's own has one of the stamps that it was given.
pub fn observe(host: &Backend, write: &Write) {
    let (world, cluster) = (&host.server.world, host.cluster());
    let (id, versions) = ((write.collection, write.key), &write.document.versions);
    if world.history().hidden_collections.contains_key(&id.0) {
        return;
    }
    let stamps = host.stamps.borrow();
    let rewrite_of = |field| {
        version_of(versions, field).filter(|v| v.background.is_some_and(|it| stamps.contains(&it)))
    };
    let removal = versions.removed_at().filter(|&time| stamps.iter().any(|it| it.time == time));
    let actions = [
        (removal.and(versions.removal.clone()).map(Action::Removal), CoveragePoint::SweptAway),
        (rewrite_of(PARENT_FIELD).map(Action::Cut), CoveragePoint::ReferenceCut),
        (rewrite_of(MIGRATED_FIELD).map(Action::Migration), CoveragePoint::Migrated),
    ];
    for (action, coverage_point) in actions {
        let Some(action) = action else { continue };
        if world.history().of(id).background.iter().all(|earlier| earlier.action != action) {
            world.note(
                host.server.index,
                Some(id),
                format!("sends {coverage_point:?} as {versions:?}"),
            );
            world.history().count(coverage_point);
            let (tick, time) = (world.executor.serial(), world.true_time());
            let (round, copy, cluster) = (write.round, write.document.clone(), cluster.clone());
            world.history().of(id).background.push(Work {
                action,
                tick,
                time,
                round,
                copy,
                cluster,
            });
        }
    }
}
