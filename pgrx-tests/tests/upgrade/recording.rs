//! Writes this release's fixture: all that two nodes have stored after one of everything.

use std::path::Path;
use std::{env, fs};

use pgrx_tests::tending::{everywhere, untended};
use pgrx_tests::{Cluster, Session};
use postgres::SimpleQueryMessage;

use crate::releases::{THIS_RELEASE, current_script, fixture_folder};
use crate::{addresses, fixture, history};

/// Whether a record goes into the checkout, and not into a scratch folder.
pub fn is_kept() -> bool {
    env::var_os("PG_RING_RECORD_RELEASE").is_some()
}

/// Only `make record-release` keeps the record.
#[test]
fn a_record_of_this_release_opens_and_takes_more_writes() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = if is_kept() { fixture_folder(THIS_RELEASE) } else { scratch.path().into() };
    record(&folder);
    fixture::check("new_rows", THIS_RELEASE, &current_script(), &folder);
}

fn record(folder: &Path) {
    let cluster = addresses::start(untended(2));
    everywhere(&cluster).for_each(|mut node| node.run("CREATE EXTENSION pg_ring"));
    history::live_through(&cluster);
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("answers.txt"), history::answers(&mut cluster.session("a"))).unwrap();

    cluster.stop("b");
    start_standalone(&cluster, "b");
    let _holder = history::owe_writes(&cluster);
    write_rows(&cluster, include_str!("stored_rows.sql"), folder);
}

/// From here on the node's rows stay as they are, and its peers owe it whatever is written.
pub fn start_standalone(cluster: &Cluster, name: &str) {
    cluster.server(name).add_setting("ring.standalone", "on");
    cluster.start_node(name);
}

/// Writes a file for each node, with the statements that `query` gives there. Those give a new
/// installation of the same schema that node's tables and rows.
pub fn write_rows(cluster: &Cluster, query: &str, folder: &Path) {
    for name in cluster.names() {
        let script = statements(&mut cluster.session(name), query);
        fs::write(folder.join(format!("{name}.sql")), script).unwrap();
    }
}

fn statements(node: &mut Session, query: &str) -> String {
    node.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL search_path = pg_catalog");
    let script = node.simple_query(query).unwrap();
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => format!("{};\n", row.get(0).unwrap()),
        _ => String::new(),
    };
    let lines: String = script.iter().map(line).collect();
    format!("-- A record of one release. Every later release must open it as it is.\n{lines}")
}
