//! The rolling upgrade of each earlier release, from what three nodes of it recorded.
//!
//! Only this library runs, so each node begins as a real one is after its restart: with the earlier
//! release's schema and rows. `two_builds.rs` has the same upgrade with nodes that run that release.

use std::fs;
use std::path::Path;

use crate::fixture;
use crate::releases::{earlier, stage, three_nodes_folder};
use crate::rolling::{self, Before, NAMES, Phase};

#[test]
fn recorded_nodes_of_every_release_are_updated_in_turn_under_load() {
    for (version, script) in earlier() {
        let alias = format!("nodes_of_{version}");
        stage(&alias, &script, "", &version);
        upgrade_recorded(&alias, &three_nodes_folder(&version));
    }
}

/// From the record in `folder`, whose schema is staged as `alias`.
pub fn upgrade_recorded(alias: &str, folder: &Path) {
    assert!(
        folder.exists(),
        "{} is missing: run make test-upgrade ARGS=--record",
        folder.display()
    );
    let cluster = fixture::open(NAMES.len(), alias, folder);
    let [answers, dump] =
        ["answers.txt", "dump.sql"].map(|file| fs::read_to_string(folder.join(file)).unwrap());
    rolling::run(&cluster, &Before { answers, dump }, [Phase::AwaitingUpdate; 3], |upgrade| {
        for name in NAMES {
            upgrade.restart(name);
            upgrade.update(name);
        }
    });
}
