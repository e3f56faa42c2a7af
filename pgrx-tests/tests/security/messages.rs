//! Messages that no sound peer sends.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Sql, assert_sqlstate, eventually};
use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::state::{HiddenKind, Index, IndexDefinition, State};
use ring_core::document::codec;
use ring_core::document::identity::Path;
use ring_core::document::version::NodeId;
use ring_core::protocol::frame;
use ring_core::protocol::message::{Envelope, Failure, Request};
use ring_core::protocol::paxos::{Ballot, Proposal};
use uuid::Uuid;

use crate::peer::{Peer, workers};
use crate::samples;

#[test]
fn a_malformed_truncated_or_misdirected_request_gets_an_error_and_changes_nothing() {
    let cluster = start(untended(1), &["docs"]);
    let (mut peer, before) = (Peer::of(&cluster, "a"), workers(&cluster));
    let (node, state) = peer.hello();
    let unknown = assert_sqlstate(peer.serve(&[99]), "0A000");
    assert!(unknown.message().contains("peer protocol version 99"));
    let hello = codec::encode(&Envelope::new(&state, node, Request::Hello));
    let too_many = frame::encode(FeatureLevel::NEWEST, 0, &vec![hello; 100_000]);
    let endless = [&[1, 0][..], &codec::encode(&u64::MAX)].concat();
    for batch in [&[][..], &[1], &[1, 0, 5], &[1, 0, 1, 255], &endless, &too_many] {
        assert!(assert_sqlstate(peer.serve(batch), "XX001").message().contains("malformed"));
    }

    let docs = state.users_collections().next().unwrap().id;
    let foreign = State { id: Uuid::from_u128(1), ..state.clone() };
    for request in samples::requests(&state, docs) {
        let whole = codec::encode(&Envelope::new(&state, node, request.clone()));
        assert_sqlstate(peer.send_bytes(&whole[..whole.len() - 1]), "XX001");
        if matches!(request, Request::RestartAlone(_) | Request::Assign(_) | Request::Fence) {
            let outcome = peer.send_bytes(&whole).unwrap();
            assert!(matches!(outcome, Err(Failure::Failed(_))), "only a node itself may ask that");
        }
    }
    for (sender, to) in [(&foreign, node), (&state, NodeId(1))] {
        for request in samples::requests(sender, docs) {
            // A node may learn of a later state of its own cluster from anybody.
            let is_open = matches!(request, Request::Hello)
                || (matches!(request, Request::Install(_)) && sender.id == state.id);
            let envelope = Envelope::new(sender, to, request);
            assert!(is_open || peer.send(&envelope).is_err(), "{envelope:?}");
        }
    }
    assert_eq!((peer.hello(), workers(&cluster)), ((node, state), before));
    assert_eq!(cluster.client("a").show("SELECT count(*) FROM ring.local('docs')"), "0");
}

#[test]
fn a_state_or_a_ballot_that_would_stop_a_node_for_good_is_refused() {
    let cluster = start(untended(1), &["docs"]);
    let (mut peer, before) = (Peer::of(&cluster, "a"), workers(&cluster));
    let flaws: [fn(&mut State); 12] = [
        |it| it.epoch = u64::MAX,
        |it| it.watermark.round = u64::MAX,
        |it| it.members.clear(),
        |it| it.layout.nodes.clear(),
        |it| it.members[0].name = "two\nlines".into(),
        |it| it.collections.push(it.collections[0].clone()),
        |it| it.collections[0].name.schema = "ring\0".into(),
        |it| it.collections[0].definition.identity.key = vec![Path(Vec::new())],
        |it| {
            let counts = [("default".into(), 0), ("west".into(), 1)];
            it.collections[0].definition.copies = Copies::PerDc(counts.into());
        },
        |it| {
            let hidden = it.collections.iter_mut().find(|each| each.hidden.is_some()).unwrap();
            assert!(matches!(hidden.hidden, Some((HiddenKind::Votes, _))));
            hidden.name.schema = "ring_store".into();
        },
        |it| it.begin_change(ChangeKind::Join(it.members[0].id), "".into(), it.layout.clone()),
        |it| {
            it.begin_change(ChangeKind::Leave(it.members[0].id), "".into(), it.layout.clone());
            it.switch_to_target();
        },
    ];
    let (node, state) = peer.hello();
    let vote = |proposal| Envelope::new(&state, node, Request::Agree(Box::new(proposal)));
    for (number, flaw) in flaws.into_iter().enumerate() {
        assert!(!peer.install(flaw), "flaw {number}");
        let accept = vote(Proposal::Accept(samples::BALLOT, state.next(flaw)));
        assert!(matches!(peer.send(&accept), Err(Failure::Failed(_))), "flaw {number}");
    }
    let unbeatable = vote(Proposal::Prepare(Ballot { round: u64::MAX, attempt: u64::MAX }));
    assert!(matches!(peer.send(&unbeatable), Err(Failure::Failed(_))));

    cluster.create_collection("more", 1);
    assert!(peer.install(|_| {}));
    assert_eq!(workers(&cluster), before);
}

#[test]
fn an_index_that_a_peer_declares_runs_nothing_that_is_not_built_in() {
    let cluster = start(untended(1), &["docs"]);
    let (mut peer, mut a) = (Peer::of(&cluster, "a"), cluster.client("a"));
    a.run(
        "CREATE FUNCTION trap(jsonb) RETURNS boolean IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN RAISE LOG 'sprung as %', current_user; RETURN true; END $$;
         SELECT ring.put('docs', '{}')",
    );
    let definitions = [
        ("((public.trap(doc)))", None),
        ("((trap(doc)))", None),
        ("((public.trap('{}')))", None),
        ("(id); SELECT public.trap('{}') --", None),
        ("(id)", Some("true); SELECT public.trap('{}'); SELECT (1")),
        // Each part is harmless by itself: one ends in a comment, and the other is a string.
        ("(id) --", Some("'\nWHERE public.trap(doc) --'")),
    ];
    let indexes = definitions.into_iter().zip(100..).map(|((columns, predicate), job)| {
        let definition =
            IndexDefinition { columns: columns.into(), predicate: predicate.map(String::from) };
        Index { job, name: job.to_string(), definition }
    });
    assert!(peer.install(|state| state.collections[0].indexes = indexes.clone().collect()));

    let failed =
        "SELECT count(*) FROM ring.jobs WHERE state = 'running' AND detail ~ '; node \"a\": '";
    eventually("every build has failed", || a.show(failed) == definitions.len().to_string());
    assert!(!cluster.server("a").log().contains("sprung as"));

    // A user is told at once of a definition that would fail on every node in that way.
    let whole_row = "SELECT ring.create_index('docs', 'i', '((pg_ring_trial IS NULL))')";
    a.refuses(whole_row, "22023", "name no schema");
}
