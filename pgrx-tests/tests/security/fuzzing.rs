//! Damaged messages between real servers. The variables of `core/tests/fuzz` apply here too.
//!
//! No address in them is ever damaged, so no node dials anything but the test's own servers.

use std::collections::BTreeMap;

use pgrx_tests::tending::{await_sync, start, tended, untended};
use pgrx_tests::{Sql, assert_sqlstate, eventually, sqlstate};
use ring_core::cluster::state::Collection;
use ring_core::document::codec;
use ring_core::protocol::message::{Envelope, Request};
use serde_json::json;

use crate::manual::end_peer_sessions;
use crate::mutate::{Tokens, each_case};
use crate::peer::{Peer, workers};
use crate::samples;

/// Whether it is no error for this to make a node dial elsewhere, change its state or fence itself.
fn has_lasting_right(request: &Request) -> bool {
    use Request::{Agree, CatchUp, Install, Probe, Vouch};
    match request {
        Probe(_) | Agree(_) | Vouch(_, Some(_)) => true,
        CatchUp(request) => has_lasting_right(&request.clone().into_plain()),
        Install(state) => state.is_well_formed(),
        _ => false,
    }
}

#[test]
fn damaged_requests_end_no_process_and_spoil_no_maintenance() {
    let cluster = start(tended(2), &["docs", "junk"]);
    let (mut peer, mut a) = (Peer::of(&cluster, "a"), cluster.session("a"));
    a.put(1, json!({"kept": true})).unwrap();
    a.run("SELECT ring.create_index('junk', 'n', '(((doc->>''n'')::numeric))')");
    let before = workers(&cluster);
    let (node, state) = peer.hello();
    let junk = state.users_collections().find(|it| it.name.table == "junk").unwrap().id;

    let (mut samples, mut outcomes) = (Vec::new(), BTreeMap::<String, u32>::new());
    let mut sent = 0;
    each_case(3000, |rng| {
        // Maintenance moves the epoch on, and requests from an old one get no further than that.
        if sent % 200 == 0 {
            let (_, state) = peer.hello();
            let requests = samples::requests(&state, junk).into_iter();
            samples = requests.map(|it| Tokens::of(&Envelope::new(&state, node, it))).collect();
        }
        sent += 1;
        let sample = rng.choice(&samples).unwrap();
        // Most damage does not get past decoding, of which the core's tests try enough.
        let is_decoded = |bytes: &Vec<u8>| codec::decode::<Envelope>(bytes).is_ok();
        let decoded = (0..4).map(|_| sample.damaged(rng)).find(is_decoded);
        let bytes = decoded.unwrap_or_else(|| sample.damaged(rng));
        if codec::decode::<Envelope>(&bytes).is_ok_and(|it| has_lasting_right(&it.request)) {
            return;
        }
        let outcome = match peer.send_bytes(&bytes) {
            Ok(outcome) => if outcome.is_ok() { "served" } else { "refused" }.into(),
            error => sqlstate(&error).expect("the session goes on").to_owned(),
        };
        *outcomes.entry(outcome).or_default() += 1;
    });
    println!("{outcomes:?}");
    assert!(["served", "refused", "XX001"].iter().all(|it| outcomes.contains_key(*it)));

    a.run("SELECT ring.repair()");
    await_sync(&mut a);
    a.run("TABLE junk; SELECT ring.local('junk'); SELECT ring.purge()");
    assert_eq!(cluster.session("b").at("all").get(1).unwrap(), Some(json!({"kept": true})));
    assert_eq!(workers(&cluster), before);
}

#[test]
fn damaged_collections_in_a_state_end_no_process() {
    let cluster = start(tended(1), &[]);
    let (mut peer, mut a) = (Peer::of(&cluster, "a"), cluster.session("a"));
    a.run("CREATE ROLE app");
    let (sample, before) = (Tokens::of(&samples::collections()), workers(&cluster));
    let mut installed = [0, 0];
    each_case(100, |rng| {
        let decode = |_| codec::decode::<Vec<Collection>>(&sample.damaged(rng)).ok();
        let Some(collections) = (0..20).find_map(decode) else { return };
        let is_installed = peer.install(|state| state.collections.clone_from(&collections));
        installed[usize::from(is_installed)] += 1;
        a.run("TABLE ring.collections; TABLE ring.references; TABLE ring.jobs; TABLE ring.health");
    });
    println!("{installed:?} refused and installed");
    assert!(!installed.contains(&0));

    assert!(peer.install(|state| state.collections.clear()));
    cluster.create_collection("docs", 1);
    a.put(1, json!({})).unwrap();
    assert_eq!(workers(&cluster), before);
}

/// Replies that hold a state, and so addresses, are longer than any that this damages.
const DAMAGE_REPLIES: &str = r"
    ALTER FUNCTION ring.serve RENAME TO serve_truly;
    CREATE SEQUENCE ring.replies;
    GRANT ALL ON ring.replies TO ring_peer;
    CREATE FUNCTION ring.serve(batch bytea) RETURNS bytea LANGUAGE plpgsql AS $$
    DECLARE
        reply bytea := ring.serve_truly(batch);
        number bigint := nextval('ring.replies');
        place int := (hashint8(number) & 65535) % length(reply);
    BEGIN
        RAISE INFO E'\nFORGED';
        RETURN CASE
            WHEN length(reply) > 4096 THEN reply
            WHEN number % 8 = 0 THEN NULL
            WHEN number % 8 = 1 THEN '\x63' || reply
            ELSE substr(reply, 1, place) END;
    END
    $$";

#[test]
fn a_peer_whose_replies_are_cut_short_or_garbled_counts_as_one_that_failed() {
    let cluster = start(untended(3), &["docs"]);
    let (mut a, before) = (cluster.session("a"), workers(&cluster));
    a.at("all").put(1, json!({"n": 1})).unwrap();
    cluster.client("c").run(DAMAGE_REPLIES);
    end_peer_sessions(cluster.server("c"));

    for cause in ["malformed data", "peer protocol version 99"] {
        eventually(&format!("a read fails with {cause:?}"), || {
            assert_sqlstate(a.get(1), "53000").to_string().contains(cause)
        });
    }
    a.at("quorum");
    for n in 2..30 {
        a.put(1, json!({"n": n})).unwrap();
        assert_eq!(a.show("SELECT doc->'n' FROM docs"), n.to_string());
    }
    assert_eq!(workers(&cluster), before);
    assert!(!cluster.server("a").log().contains("FORGED"));
}
