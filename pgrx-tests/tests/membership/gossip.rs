//! News gets round without the seeds, round a cut, and from a node whose clock has gone back.

use pgrx_tests::{Clock, Sql, eventually};
use serde_json::json;

use crate::support::{ABC, servers, start};

#[test]
fn gossip_goes_on_with_the_seeds_down_and_a_link_cut_one_way() {
    let cluster = servers(5, 5).start();
    cluster.stop("e");
    cluster.session("c").run("SELECT ring.create_collection('docs')");
    cluster.cut("c", "d");
    ["a", "b"].into_iter().for_each(|seed| cluster.kill(seed));
    cluster.start_node("e");
    cluster.client("e").comes_to_show("SELECT name FROM ring.collections", "docs");

    // The cut is older than the seeds' death, so by then it would have had its effect too.
    for observer in ["c", "d", "e"] {
        let alive = "SELECT name FROM ring.nodes WHERE alive ORDER BY name";
        cluster.client(observer).comes_to_show(alive, "c, d, e");
    }
    cluster.start_node("b");
    cluster.await_alive(&["b", "c", "d", "e"]);
}

#[test]
fn a_node_that_restarts_with_its_clock_set_back_is_seen_alive_again() {
    let (cluster, _) = start(servers(3, 3).fake_clocks());
    cluster.session("c").put(1, json!({"when": "before"})).unwrap();
    cluster.kill("c");
    ["a", "b"].into_iter().for_each(|observer| cluster.await_down(observer, "c"));
    cluster.set_clock("c", Clock::OffsetSeconds(-86_400));
    // So b can hear of c only through a.
    cluster.cut("b", "c");
    cluster.cut("c", "b");
    cluster.start_node("c");
    cluster.await_alive(&ABC);

    cluster.set_clock("c", Clock::OffsetSeconds(-30));
    let mut c = cluster.session("c");
    eventually("c takes writes", || c.put(1, json!({"when": "after"})).is_ok());
    assert_eq!(cluster.session("b").get(1).unwrap(), Some(json!({"when": "after"})));
}
