//! What most tests here start from.

use pgrx_tests::Cluster;
pub use pgrx_tests::Sql;
use postgres::Client;

pub const ID: &str = "00000000-0000-0000-0000-000000000001";

/// A cluster of one, straight from `CREATE EXTENSION`, with the collection `docs`.
pub fn single_node() -> (Cluster, Client) {
    let cluster = Cluster::builder(1).without_extension().start();
    let mut client = cluster.client("a");
    client.run("CREATE EXTENSION pg_ring");
    client.run("SELECT ring.create_collection('docs')");
    (cluster, client)
}

/// As [`single_node`], with a session that reads as it would on a node that stores only a part.
pub fn without_local_plans() -> (Cluster, Client) {
    let (cluster, mut client) = single_node();
    client.run("SET ring.enable_local_plans = off");
    (cluster, client)
}

/// How many rows and index entries of this node's own tables `work` reads, in one transaction.
pub fn entries_read(client: &mut Client, work: impl FnOnce(&mut Client)) -> u64 {
    let so_far = |client: &mut Client| -> u64 {
        let sum = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relnamespace = 'ring_store'::regnamespace";
        client.show(sum).parse().unwrap()
    };
    client.run("BEGIN");
    let before = so_far(client);
    work(client);
    let read = so_far(client) - before;
    client.run("COMMIT");
    read
}

/// Runs the steps on a plain table and on a collection, each named `t`, and gives what both showed.
/// A step that begins with "fails: " shows its SQLSTATE.
pub fn on_both(steps: &[&str]) -> Vec<String> {
    let (_cluster, mut a) = single_node();
    let columns = "id uuid PRIMARY KEY DEFAULT ring.new_id(), doc jsonb, expires_at timestamptz";
    let tables = [
        ("plain", format!("CREATE TABLE t ({columns})")),
        ("spread", "SELECT ring.create_collection('t')".into()),
    ];
    let [plain, spread] = tables.map(|(schema, create)| {
        a.run(&format!("CREATE SCHEMA {schema}; SET search_path = {schema}"));
        a.run(&create);
        let show = |step: &&str| match step.strip_prefix("fails: ") {
            Some(step) => a.batch_execute(step).expect_err(step).code().unwrap().code().into(),
            None => a.show(step),
        };
        steps.iter().map(show).filter(|rows| !rows.is_empty()).collect::<Vec<String>>()
    });
    assert_eq!(spread, plain);
    spread
}
