//! What each kind of rule does, and how it is undone. One node is enough for that.

mod actions;
mod erasing;
mod parents;
mod rules;
mod undo;

use pgrx_tests::{Cluster, Session};

use crate::support::{start, untended};

const SWEEP: &str = "ring.sweep()";
const UNDO: &str = "SELECT ring.undo_sweep('docs', '-infinity')";
const DOCS: &str = "SELECT number(id), doc FROM docs ORDER BY 1";
const DANGLING: &str =
    "SELECT number(id), path, target, reason FROM ring.dangling('docs') ORDER BY 1, 2, 3";

/// With `docs`, and `users` whose key `k` is 1, 2 and 3.
fn node(more: &[&str]) -> (Cluster, Session) {
    let collections = [&["docs", "users, key => '{k}'"], more].concat();
    let cluster = start(untended(1).fake_clocks(), &collections);
    let mut a = cluster.session("a");
    a.run(
        "INSERT INTO users (doc) SELECT jsonb_build_object('k', k) FROM generate_series(1, 3) AS k",
    );
    (cluster, a)
}

/// Numbers them from 1.
#[track_caller]
fn put_docs(session: &mut Session, docs: &[&str]) {
    for (n, doc) in (1..).zip(docs) {
        session.run(&format!("SELECT ring.put('docs', u({n}), '{doc}')"));
    }
}

#[track_caller]
fn refer(session: &mut Session, arguments: &str) {
    session.run(&format!("SELECT ring.add_reference({arguments}, grace => '0')"));
}

#[track_caller]
fn delete_user(session: &mut Session, key: u32) {
    session.run(&format!("DELETE FROM users WHERE doc->'k' = '{key}'"));
}
