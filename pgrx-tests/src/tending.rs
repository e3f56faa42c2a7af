//! For tests of maintenance: clusters in which it runs often ("tended") or only on request, and
//! ways to inspect every node.
//!
//! In a cluster from [`start`], `u(7)` is the UUID with that number, and `number(id)` is the
//! inverse.

use crate::{Cluster, ClusterBuilder, Failpoint, Session, Sql, eventually, sql_id};

const BRIEF: &str = "200ms";

/// A cluster in which background maintenance runs several times a second.
pub fn tended(nodes: usize) -> ClusterBuilder {
    untended(nodes).setting("ring.maintenance_interval", BRIEF)
}

/// A cluster in which nothing is repaired, purged or swept unless a test asks for it, or calls
/// [`begin_tending`].
pub fn untended(nodes: usize) -> ClusterBuilder {
    Cluster::builder(nodes)
        .setting("ring.maintenance_interval", "1d")
        .setting("ring.tombstone_min_age", "0")
}

pub fn begin_tending(cluster: &Cluster) {
    configure(cluster, "ring.maintenance_interval", BRIEF);
}

pub fn configure(cluster: &Cluster, setting: &str, value: &str) {
    for mut session in everywhere(cluster) {
        configure_node(&mut session, setting, value);
    }
}

pub fn configure_node(session: &mut Session, setting: &str, value: &str) {
    session.run(&format!("ALTER SYSTEM SET {setting} = '{value}'"));
    session.run("SELECT pg_reload_conf()");
}

/// Returns these columns of a migration's row in `ring.jobs`. It retries until the migration's node
/// has reported, since the view waits only a second for that.
#[track_caller]
pub fn migration_report(session: &mut Session, job: &str, columns: &str) -> String {
    let report = format!("SELECT {columns} FROM ring.jobs WHERE id = {job} AND done IS NOT NULL");
    let mut row = String::new();
    eventually("the migration's node reports", || {
        row = session.show(&report);
        !row.is_empty()
    });
    row
}

/// Starts a cluster, and waits until every node has these collections. Each is a name, which a
/// comma and more arguments of `create_collection` may follow.
pub fn start(plan: ClusterBuilder, collections: &[&str]) -> Cluster {
    let cluster = plan.start();
    for mut session in everywhere(&cluster) {
        session.run(&format!(
            "CREATE FUNCTION u(n bigint) RETURNS uuid IMMUTABLE RETURN {};
             CREATE FUNCTION number(id uuid) RETURNS int IMMUTABLE
                 RETURN ('x' || right(id::text, 8))::bit(32)::int",
            sql_id("n")
        ));
    }
    let mut a = cluster.session("a");
    for collection in collections {
        let (name, options) = collection.split_at(collection.find(',').unwrap_or(collection.len()));
        a.run(&format!("SELECT ring.create_collection('{name}'{options})"));
    }
    await_sync(&mut a);
    // Each maintenance worker makes its tables after it has installed the state.
    let unmade = "SELECT name FROM ring_store.collections
        WHERE to_regclass('ring_store.copies_' || lpad(to_hex(id), 16, '0')) IS NULL
           OR relation IS NULL AND name NOT LIKE '%(put_if votes)'";
    await_on_each_node(&cluster, unmade, "");
    cluster
}

/// Reads the collection until this node may answer alone.
#[track_caller]
pub fn await_lease_on(session: &mut Session, collection: &str) {
    let read_and_look = format!(
        "SELECT (SELECT count(ring.get('{collection}', md5(n::text)::uuid)) FROM generate_series(1, 50) n) IS NOT NULL
            AND EXISTS (SELECT FROM ring.leases WHERE collection = 'public.{collection}'
                        AND held AND unsettled = 0 AND cardinality(granted_by)
                            >= least(2, (SELECT count(*) FROM ring.nodes WHERE NOT is_self AND error IS NULL)))"
    );
    eventually("the node gets a lease", || session.value(&read_and_look));
}

/// Restarts all nodes with the state that 0.1.0 would have left, which has no feature level.
pub fn set_feature_level_back(cluster: &Cluster) {
    for mut node in everywhere(cluster) {
        node.run(r"UPDATE ring_store.node SET state = '\x01'::bytea || substr(state, 3)");
    }
    cluster.names().into_iter().for_each(|name| cluster.stop(name));
    cluster.names().into_iter().for_each(|name| cluster.start_node(name));
}

/// Keeps a cluster at feature level 1, as in a rolling upgrade, for as long as the result lives.
pub fn hold_at_feature_level_1(cluster: &Cluster) -> Failpoint {
    let held = cluster.hold_at("a", "level-confirmed");
    set_feature_level_back(cluster);
    cluster.await_contact(&cluster.names());
    held
}

pub fn everywhere(cluster: &Cluster) -> impl Iterator<Item = Session> {
    cluster.names().into_iter().map(|name| cluster.session(name))
}

#[track_caller]
pub fn await_sync(session: &mut Session) {
    assert_eq!(session.show("SELECT ring.await_sync()"), "t");
}

#[track_caller]
pub fn assert_on_each_node(cluster: &Cluster, query: &str, expected: &str) {
    for name in cluster.names() {
        assert_eq!(cluster.session(name).show(query), expected, "on {name}: {query}");
    }
}

#[track_caller]
pub fn await_on_each_node(cluster: &Cluster, query: &str, expected: &str) {
    for mut session in everywhere(cluster) {
        session.comes_to_show(query, expected);
    }
}

/// The name of the table that holds a collection's copies, for tests that damage it directly.
#[track_caller]
pub fn copies_table(session: &mut Session, collection: &str) -> String {
    session.value(&format!(
        "SELECT 'ring_store.copies_' || lpad(to_hex(id), 16, '0')
         FROM ring_store.collections WHERE name = '{collection}'"
    ))
}

/// Kills `a` in the middle of a commit of `sql`, once every other node has staged it. Those nodes must
/// be kept from recovering it.
pub fn leave_undecided(cluster: &Cluster, sql: &str) {
    await_on_each_node(cluster, "SELECT count(*) FROM ring_store.unfinished_records", "0");
    let staged = cluster.hold_at("a", "commit-staged");
    let commit = cluster.session("a").start(sql);
    staged.await_arrival();
    for mut replica in everywhere(cluster).skip(1) {
        replica.comes_to_show("SELECT count(*) FROM ring_store.staged_parts", "1");
    }
    cluster.kill("a");
    assert!(commit.finish().1.is_err());
}

/// Waits until this row of `ring.health` is not ok, and has these words in its detail and its hint.
#[track_caller]
pub fn await_finding(session: &mut Session, check: &str, detail: &str, hint: &str) {
    let query = format!(
        "SELECT CASE WHEN NOT ok AND strpos(detail, '{detail}') > 0 AND strpos(hint, '{hint}') > 0
                     THEN 'found' ELSE health::text END
         FROM ring.health WHERE name = '{check}'"
    );
    session.comes_to_show(&query, "found");
}

#[track_caller]
pub fn await_good_health(session: &mut Session) {
    session.comes_to_show("SELECT * FROM ring.health WHERE NOT ok OR hint IS NOT NULL", "");
}
