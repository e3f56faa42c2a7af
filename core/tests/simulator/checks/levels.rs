//! Checks that the feature level rises only when every member can run it, and never falls.

use std::collections::BTreeMap;

use ring_core::cluster::feature_level::FeatureLevel;

use crate::history::{History, Promise, Violation, describe};

pub fn check(history: &History) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut broke = |promise, tick, what| {
        violations.push(Violation { promise, document: None, tick, what });
    };
    let mut epochs = BTreeMap::new();
    for (tick, cluster) in &history.installed {
        epochs.entry((cluster.id, cluster.epoch)).or_insert((*tick, cluster));
    }
    let mut highest = BTreeMap::new();
    for (tick, cluster) in epochs.into_values() {
        let is_old = |name: &&String| history.old_until.get(*name).is_some_and(|it| *it > tick);
        if cluster.level > FeatureLevel::V1
            && let Some(name) = cluster.members.iter().map(|member| &member.name).find(is_old)
        {
            let what = format!("{name} cannot run the level of {}", describe(cluster));
            broke(Promise::LevelWaitsForAll, tick, what);
        }
        if highest.insert(cluster.id, cluster.level) > Some(cluster.level) {
            broke(Promise::LevelNeverFalls, tick, format!("it fell in {}", describe(cluster)));
        }
    }
    violations
}

#[test]
fn a_level_that_falls_is_caught() {
    use ring_core::cluster::state::{Cluster, State};
    use ring_core::document::version::NodeId;

    let broken_by = |levels: [FeatureLevel; 2]| {
        let (mut state, mut history) =
            (State::of_one(uuid::Uuid::nil(), NodeId(1)), History::default());
        for level in levels {
            state = state.at_level(level);
            history.installed.push((state.epoch, Cluster::new(NodeId(1), state.clone())));
        }
        Vec::from_iter(check(&history).iter().map(|violation| violation.promise))
    };
    assert_eq!(broken_by([FeatureLevel::V1, FeatureLevel::V2]), []);
    assert_eq!(broken_by([FeatureLevel::V2, FeatureLevel::V1]), [Promise::LevelNeverFalls]);
}
