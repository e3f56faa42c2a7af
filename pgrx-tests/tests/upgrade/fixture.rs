//! The rows that each release has stored must still make a working cluster.

use std::fs;
use std::path::Path;

use pgrx_tests::tending::{await_sync, everywhere, untended};
use pgrx_tests::{Cluster, Sql};

use crate::addresses;
use crate::outcome::{check_answers, check_documents, go_on_from_there};
use crate::releases::{THIS_RELEASE, fixture_folder, released, stage};

#[test]
fn the_stored_rows_of_every_release_open_and_take_more_writes() {
    for (version, script) in released() {
        check(&format!("rows_of_{version}"), &version, &script, &fixture_folder(&version));
    }
}

/// Of the record in `folder`, whose schema is `script`. See [`stage`] for the alias.
pub fn check(alias: &str, version: &str, script: &str, folder: &Path) {
    stage(alias, script, "", version);
    let cluster = open(2, alias, folder);
    everywhere(&cluster).for_each(|mut node| node.run("ALTER EXTENSION pg_ring UPDATE"));
    cluster.await_contact(&cluster.names());
    await_sync(&mut cluster.session("a"));

    check_documents(&cluster);
    let answers = fs::read_to_string(folder.join("answers.txt")).unwrap();
    everywhere(&cluster).for_each(|mut node| check_answers(&mut node, &answers, true));
    go_on_from_there(&mut cluster.session("b"));
}

/// As in a real upgrade, this library finds the rows under the old schema, which is yet to be updated.
pub fn open(nodes: usize, alias: &str, folder: &Path) -> Cluster {
    let cluster = addresses::start(untended(nodes));
    for name in cluster.names() {
        let rows = fs::read_to_string(folder.join(format!("{name}.sql"))).unwrap();
        // That release's own library made its tables. This one would refuse to give them an owner.
        let [as_current, as_it_is] = [THIS_RELEASE, alias].map(|version| {
            format!("UPDATE pg_extension SET extversion = '{version}' WHERE extname = 'pg_ring'")
        });
        cluster.client(name).run(&format!(
            "CREATE EXTENSION pg_ring VERSION '{alias}'; {as_current}; {rows}; {as_it_is}"
        ));
    }
    let has_each_kind =
        "SELECT EXISTS (TABLE ring_store.hints), EXISTS (TABLE ring_store.increments),
        EXISTS (TABLE ring_store.outbox_0 UNION ALL TABLE ring_store.outbox_1),
        EXISTS (TABLE ring_store.migrations), EXISTS (TABLE ring_store.marks)";
    assert_eq!(cluster.client("a").show(has_each_kind), "t|t|t|t|t");
    cluster
}
