//! Checks that the cluster state never forks, and holds only what was asked for.

use std::collections::{BTreeMap, BTreeSet};

use crate::history::{History, Promise, Violation, describe};

pub fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut broke = |promise, tick, what| {
        violations.push(Violation { promise, document: None, tick, what });
    };

    let mut epochs = BTreeMap::new();
    for (tick, cluster) in &history.installed {
        let (_, first) = *epochs.entry((cluster.id, cluster.epoch)).or_insert((*tick, cluster));
        if first.state != cluster.state {
            let what = format!("there is both {} and {}", describe(first), describe(cluster));
            broke(Promise::OneStatePerEpoch, *tick, what);
        }
    }

    let (mut present, mut ever) = (BTreeSet::new(), BTreeSet::new());
    for (&(cluster_id, _), &(tick, cluster)) in &epochs {
        for collection in &cluster.collections {
            let (id, name) = (collection.id, &collection.name);
            if !ever.insert((cluster_id, id)) && !present.contains(&(cluster_id, id)) {
                broke(Promise::CollectionsStayDropped, tick, format!("{name} {:x} is back", id.0));
            }
            if history.refused_owners.contains(&collection.owner) {
                let what = format!("{name} was made for {}, who was refused", collection.owner);
                broke(Promise::Atomicity, tick, what);
            }
        }
        present = cluster.collections.iter().map(|c| (cluster_id, c.id)).collect();
    }

    let (mut members, mut former) = (BTreeSet::new(), BTreeSet::new());
    for (&(cluster_id, _), &(tick, cluster)) in &epochs {
        let now: BTreeSet<_> = cluster.members.iter().map(|it| (cluster_id, it.id)).collect();
        if !now.is_disjoint(&former) {
            broke(
                Promise::MembersStayOut,
                tick,
                format!("a former member is back in {}", describe(cluster)),
            );
        }
        former.extend(members.difference(&now).copied());
        members = now;
    }
    violations
}
