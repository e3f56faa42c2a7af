//! How the link reaches a host that has several addresses.

use std::net::TcpListener;

use pgrx_tests::Sql;
use pgrx_tests::tending::untended;

#[test]
fn a_host_whose_first_address_is_silent_is_reached_at_its_second() {
    let plan =
        untended(2).unjoined().without_proxies().interposing(include_str!("two_addresses.c"));
    let cluster = plan.setting("ring.peer_conninfo", "passfile=peers.pass").start();
    let mut silent = Vec::new();
    let [a, b] = ["a", "b"].map(|name| {
        let server = cluster.server(name);
        let password =
            String::from_utf8_lossy(server.config().get_password().unwrap()).into_owned();
        server.write_file("peers.pass", &format!("twice.test:*:*:ring_peer:{password}\n"));
        // It never accepts, so whoever dials it hears nothing.
        silent.push(TcpListener::bind(("127.0.0.2", server.port())).unwrap());
        format!("host=twice.test port={}", server.port())
    });
    cluster.session("a").run(&format!("SELECT ring.init('{a}', 'a')"));
    cluster.session("b").run(&format!("SELECT ring.join('{a}', '{b}', 'b')"));
    cluster.create_collection("docs", 2);
    let mut session = cluster.session("a");
    session.at("all").run("SELECT ring.put('docs', '{}')");
    assert_eq!(session.show("SELECT count(*) FROM docs"), "1");
}
