//! Picks the sweeper's and the migrations' own writes out of what a process sends.

use ring_core::ports::host::Host;
use ring_core::protocol::message::Write;

use crate::fields::{MIGRATED_FIELD, PARENT_FIELD, version_of};
use crate::history::{Deed, Feat, Work};
use crate::server::Backend;

/// Repairs pass on the work of others. A process's own has one of the stamps that it was given.
pub fn observe(host: &Backend, write: &Write) {
    let (world, cluster) = (&host.server.world, host.cluster());
    let (id, versions) = ((write.collection, write.key), &write.document.versions);
    if world.history().ledgers.contains_key(&id.0) {
        return;
    }
    let stamps = host.stamps.borrow();
    let rewrite_of = |field| {
        version_of(versions, field).filter(|v| v.background.is_some_and(|it| stamps.contains(&it)))
    };
    let removal = versions.removed_at().filter(|&time| stamps.iter().any(|it| it.time == time));
    let deeds = [
        (removal.and(versions.removal.clone()).map(Deed::Removal), Feat::SweptAway),
        (rewrite_of(PARENT_FIELD).map(Deed::Cut), Feat::ReferenceCut),
        (rewrite_of(MIGRATED_FIELD).map(Deed::Migration), Feat::Migrated),
    ];
    for (deed, feat) in deeds {
        let Some(deed) = deed else { continue };
        if world.history().of(id).background.iter().all(|earlier| earlier.deed != deed) {
            world.note(host.server.index, Some(id), format!("sends {feat:?} as {versions:?}"));
            world.history().count(feat);
            let (tick, time) = (world.executor.serial(), world.true_time());
            let (round, copy, cluster) = (write.round, write.document.clone(), cluster.clone());
            world.history().of(id).background.push(Work { deed, tick, time, round, copy, cluster });
        }
    }
}
