//! The harness's faults are real. If they were not, every test that relies on one would pass for nothing.

use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pgrx_tests::{Clock, Cluster, Sql, assert_sqlstate, eventually, eventually_eq};
use postgres::{Client, Config, NoTls};

/// Nodes without pg_ring, of which b has a table.
fn plain_servers() -> Cluster {
    let cluster = Cluster::builder(2).without_preload().start();
    cluster.client("b").batch_execute("CREATE TABLE marks ()").unwrap();
    cluster
}

/// A connection to b as the node `from` would make it.
fn dial_b(cluster: &Cluster, from: &str) -> Result<Client, postgres::Error> {
    let mut config: Config = cluster.address("b").parse().unwrap();
    let direct = cluster.server("b").config();
    config.user("postgres").password(direct.get_password().unwrap());
    config.application_name(from).connect(NoTls)
}

fn mark(client: &mut Client) -> Result<(), postgres::Error> {
    client.batch_execute("INSERT INTO marks DEFAULT VALUES")
}

fn marks(cluster: &Cluster) -> usize {
    cluster.client("b").query("TABLE marks", &[]).unwrap().len()
}

#[test]
fn a_cut_holds_one_nodes_requests_until_it_heals() {
    let cluster = plain_servers();
    let mut from_a = dial_b(&cluster, "a").unwrap();
    cluster.cut("a", "b");
    let held = thread::spawn(move || mark(&mut from_a));

    mark(&mut dial_b(&cluster, "b").unwrap()).unwrap();
    assert_eq!(marks(&cluster), 1);

    cluster.heal();
    held.join().unwrap().unwrap();
    assert_eq!(marks(&cluster), 2);
}

#[test]
fn with_replies_cut_a_request_takes_effect_unacknowledged() {
    let cluster = plain_servers();
    let mut from_a = dial_b(&cluster, "a").unwrap();
    cluster.cut_replies("a", "b");
    let held = thread::spawn(move || mark(&mut from_a));

    eventually_eq("the request has arrived", 1, || marks(&cluster));
    cluster.lose_held_traffic();
    assert!(held.join().unwrap().is_err());
}

#[test]
fn what_a_killed_node_sent_into_a_cut_never_arrives() {
    let cluster = plain_servers();
    let mut from_a = dial_b(&cluster, "a").unwrap();
    cluster.isolate("a");
    let held = thread::spawn(move || mark(&mut from_a));

    cluster.kill("a");
    cluster.heal();
    assert!(held.join().unwrap().is_err());
    assert_eq!(marks(&cluster), 0);
}

#[test]
fn a_killed_node_refuses_peers_and_then_recovers_its_data() {
    let cluster = plain_servers();
    mark(&mut cluster.client("b")).unwrap();

    cluster.kill("b");
    assert!(dial_b(&cluster, "a").is_err());

    cluster.start_node("b");
    assert!(cluster.server("b").log().contains("automatic recovery"));
    assert_eq!(marks(&cluster), 1);
}

#[test]
fn a_frozen_node_answers_only_once_it_is_thawed() {
    let cluster = plain_servers();
    let mut client = cluster.client("b");
    cluster.freeze("b");
    assert!(client.is_valid(Duration::from_millis(200)).is_err());

    cluster.thaw("b");
    mark(&mut client).unwrap();
}

#[test]
fn a_wiped_node_comes_back_empty() {
    let cluster = plain_servers();
    cluster.stop("b");
    cluster.wipe("b");
    cluster.start_node("b");
    assert_sqlstate(mark(&mut dial_b(&cluster, "a").unwrap()), "42P01");
}

#[test]
fn a_clock_can_be_moved_and_frozen_while_its_node_runs() {
    let cluster = Cluster::builder(1).without_preload().fake_clocks().start();
    let mut client = cluster.client("a");
    let mut now =
        || -> SystemTime { client.query_one("SELECT clock_timestamp()", &[]).unwrap().get(0) };

    cluster.set_clock("a", Clock::OffsetSeconds(-3600));
    assert_eq!(now().elapsed().unwrap().as_secs() / 60, 60);

    let moment = UNIX_EPOCH + Duration::from_secs(2_000_000_000);
    cluster.set_clock("a", Clock::FrozenAt(moment));
    assert_eq!([now(), now()], [moment; 2]);

    cluster.kill("a");
    cluster.start_node("a");
    let mut client = cluster.client("a");
    cluster.set_clock("a", Clock::Real);
    eventually("the clock is real again", || {
        let now: SystemTime = client.query_one("SELECT now()", &[]).unwrap().get(0);
        now.elapsed().is_ok_and(|lag| lag < Duration::from_secs(60))
    });
}

#[test]
fn a_failpoint_holds_or_fails_a_process_until_it_is_released() {
    const PUT: &str = "SELECT ring.put('docs', '{}')";
    let cluster = Cluster::start(1);
    cluster.create_collection("docs", 1);
    let (mut writer, mut reader) = (cluster.session("a"), cluster.session("a"));
    let process: i32 = writer.value("SELECT pg_backend_pid()");

    let hold = cluster.hold_at("a", "commit-stamped");
    assert_eq!(hold.arrival(), None);
    let put = writer.start(PUT);
    assert_eq!(hold.await_arrival(), process.unsigned_abs());
    assert!(reader.local().is_empty() && !put.has_ended());
    hold.release();
    let (mut writer, result) = put.finish();
    result.unwrap();

    let failure = cluster.fail_at("a", "commit-stamped");
    writer.refuses(PUT, "XX000", "commit-stamped");
    failure.release();
    writer.run(PUT);
    assert_eq!(reader.local().len(), 2);
}
