//! What the nodes of each release said to each other must still be understood, and answered alike.
//!
//! A line of a record's `messages.txt` is a word, a request and its outcome, both in hexadecimal. The word
//! `read` marks a read of the rows that are on record for b. `sample` marks one message of each kind.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use pgrx_tests::tending::everywhere;
use pgrx_tests::{Cluster, Sql, eventually, eventually_eq};
use ring_core::document::codec;
use ring_core::protocol::message::{Envelope, Outcome};
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::fixture;
use crate::history::with_ids;
use crate::releases::{earlier, stage, three_nodes_folder};
use crate::rolling::NAMES;

/// The peer protocol's version, the batch's number, and its requests or outcomes. This is spelt out
/// here, since the library's own idea of a batch is what is being tested.
type Batch<'a> = (u8, u64, Vec<&'a [u8]>);

const LOGGED: &str = "peer batch: ";
/// The variant numbers of the requests `Read`, `Query`, `Digests` and `Find`.
const READING_KINDS: [u32; 4] = [0, 14, DIGESTS, 18];
const DIGESTS: u32 = 17;
/// Between them, these make a send b reads by key, scans, filters and aggregates.
const READS: &[&str] = &[
    "SELECT ring.get('docs', #2), ring.get_versioned('docs', #5), ring.get('docs', #6)",
    "SELECT * FROM docs",
    "SELECT * FROM sessions",
    r#"SELECT id FROM docs WHERE doc @> '{"kept": true}'"#,
    "SELECT id FROM users WHERE doc->'org' = '1'",
    "SELECT id FROM docs ORDER BY doc->>'n' DESC LIMIT 2",
    "SELECT doc->>'is', count(*), max(doc->>'is') FROM sessions GROUP BY 1",
];

#[test]
fn the_peer_messages_of_every_release_are_understood_and_answered_as_it_did() {
    for (version, script) in earlier() {
        let alias = format!("peers_of_{version}");
        stage(&alias, &script, "", &version);
        check(&alias, &three_nodes_folder(&version));
    }
}

/// Of the record in `folder`, whose schema is staged as `alias`.
pub fn check(alias: &str, folder: &Path) {
    // c is not updated, so the cluster still has a member that may need the earlier messages.
    let cluster = fixture::open(NAMES.len(), alias, folder);
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.client(name));
    [&mut a, &mut b].into_iter().for_each(|node| node.run("ALTER EXTENSION pg_ring UPDATE"));
    b.comes_to_show("SELECT ring.ready()", "t");

    let mut replayed = BTreeSet::new();
    for line in fs::read_to_string(folder.join("messages.txt")).unwrap().lines() {
        let [word, request, outcome] = Vec::from_iter(line.split(' ')).try_into().unwrap();
        assert_keeps_its_bytes::<Envelope>(request);
        assert_keeps_its_bytes::<Outcome>(outcome);
        if word == "read" {
            let request = from_hex(request);
            let batch = postcard::to_stdvec::<Batch>(&(1, 0, vec![&request])).unwrap();
            eventually_eq(&format!("b answers {} as it did", to_hex(&request)), outcome, || {
                let row = b.query_one("SELECT ring.serve($1)", &[&batch]).unwrap();
                to_hex(contents(row.get(0))[0])
            });
            replayed.insert(kind_of_request(&request));
        }
    }
    assert!(replayed.len() >= 3, "only requests of the kinds {replayed:?} are on record");
}

#[track_caller]
fn assert_keeps_its_bytes<T: Serialize + DeserializeOwned>(hex: &str) {
    let message: T = codec::decode(&from_hex(hex)).unwrap_or_else(|error| panic!("{hex}: {error}"));
    assert_eq!(to_hex(&codec::encode(&message)), hex);
}

/// Makes each node log the batches that it serves. None may have peers yet.
pub fn begin_logging(cluster: &Cluster) {
    for mut node in everywhere(cluster) {
        node.run(&format!(
            "ALTER FUNCTION ring.serve RENAME TO real_serve;
             CREATE FUNCTION ring.serve(batch bytea) RETURNS bytea LANGUAGE plpgsql AS $$
             DECLARE
                 reply bytea := ring.real_serve(batch);
             BEGIN
                 RAISE LOG '{LOGGED}% %', encode(batch, 'hex'), encode(reply, 'hex');
                 RETURN reply;
             END $$;
             -- That keeps it out of dumps.
             ALTER EXTENSION pg_ring ADD FUNCTION ring.serve"
        ));
    }
}

/// The text of `messages.txt`. Nothing may be written from here on, and c must be down.
pub fn record(cluster: &Cluster) -> String {
    let mut a = cluster.session("a");
    a.comes_to_show(&with_ids("SELECT count(doc) FROM ring.copies('docs', #10)"), "2");
    let earlier = served_by(cluster, "b").len();
    READS.iter().for_each(|statement| a.run(&with_ids(statement)));
    eventually("b is asked for digests", || {
        // It fails for want of c, and may do so before b has answered.
        let _ = a.try_show("SELECT ring.repair('docs')");
        served_by(cluster, "b")[earlier..].iter().any(|it| kind_of_request(&it.0) == DIGESTS)
    });
    let reads: BTreeMap<_, _> = (served_by(cluster, "b").into_iter().skip(earlier))
        .filter(|(request, outcome)| {
            READING_KINDS.contains(&kind_of_request(request)) && kind_of_outcome(outcome).0 == 0
        })
        .collect();

    let mut samples = BTreeMap::new();
    for message in NAMES.into_iter().flat_map(|name| served_by(cluster, name)) {
        // The last of a kind has seen most of the history.
        samples.insert((kind_of_request(&message.0), kind_of_outcome(&message.1)), message);
    }
    let line = |word, (request, outcome): (Vec<u8>, Vec<u8>)| {
        format!("{word} {} {}\n", to_hex(&request), to_hex(&outcome))
    };
    let reads = reads.into_iter().map(|it| line("read", it));
    reads.chain(samples.into_values().map(|it| line("sample", it))).collect()
}

/// Each request that the node has logged, with its outcome.
fn served_by(cluster: &Cluster, name: &str) -> Vec<(Vec<u8>, Vec<u8>)> {
    let log = cluster.server(name).log();
    // The last line may be half written.
    let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let mut served = Vec::new();
    for (batch, reply) in lines.filter_map(|line| line.split_once(LOGGED)?.1.split_once(' ')) {
        let (batch, reply) = (from_hex(batch), from_hex(reply));
        let pairs = contents(&batch).into_iter().zip(contents(&reply));
        served.extend(pairs.map(|(request, outcome)| (request.to_vec(), outcome.to_vec())));
    }
    served
}

fn contents(batch: &[u8]) -> Vec<&[u8]> {
    postcard::from_bytes::<Batch>(batch).unwrap().2
}

/// Its variant number, which follows the cluster's id, the recipient, two epochs and a round.
fn kind_of_request(envelope: &[u8]) -> u32 {
    postcard::from_bytes::<(Uuid, [u64; 4], u32)>(envelope).unwrap().2
}

/// 0 for a reply or 1 for a failure, and the variant number of that.
fn kind_of_outcome(outcome: &[u8]) -> (u32, u32) {
    postcard::from_bytes(outcome).unwrap()
}

fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}
