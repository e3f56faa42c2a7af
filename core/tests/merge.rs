//! Merging is a join that agrees with a plain map, and stored bytes are frozen.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use ring_core::codec::{DecodeError, STORED};
use ring_core::identity::Identity;
use ring_core::json::Json;
use ring_core::merge::{Document, Versions};
use ring_core::message::Write;
use ring_core::placement::Key;
use ring_core::ring::SLOTS;
use ring_core::state::{
    Address, Collection, CollectionId, CollectionName, Definition, Grant, IndexDefinition, Member,
    OnDuplicate, State,
};
use ring_core::version::{NodeId, Stamp, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use uuid::Uuid;

const SEED: u64 = 0x3e76e;
const NAMES: &[&str] = &["a", "b", "", "q\"\\\n", "é"];
const VALUES: &[&str] =
    &["null", "1", "1.0", "12345678901234567890.123456789", "\"}\"", "[[]]", r#"{"a": {"b": 2}}"#];
const MOST_WRITES: usize = 8;

/// Each field's value as text, so that a lost digit shows.
type Fields = BTreeMap<String, String>;

#[derive(Clone, Debug)]
enum Operation {
    Put(Fields),
    Delete,
    /// A field without a value is unset.
    Patch(BTreeMap<String, Option<String>>),
}

/// In version order, and no two share a version.
type Writes = Vec<(Version, Operation)>;

fn json(fields: &Fields) -> Json {
    let raw = |(name, text): (_, &String)| (name, RawValue::from_string(text.clone()).unwrap());
    let object: BTreeMap<_, _> = fields.iter().map(raw).collect();
    Json::try_from(Arc::from(serde_json::to_string(&object).unwrap())).unwrap()
}

fn parse(json: &Json) -> Fields {
    let object: BTreeMap<String, &RawValue> = serde_json::from_str(json.as_str()).unwrap();
    object.into_iter().map(|(name, value)| (name, value.get().into())).collect()
}

/// Spacing may differ between replicas. Nothing else may.
fn meaning(document: &Document) -> (Versions, Fields) {
    (document.versions.clone(), parse(&document.content))
}

fn document((version, operation): &(Version, Operation)) -> Document {
    match operation {
        Operation::Put(fields) => Document::put(*version, json(fields)),
        Operation::Delete => Document::tombstone(*version),
        Operation::Patch(fields) => {
            let set =
                fields.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
            Document::patch(*version, fields.keys().cloned(), json(&set.collect()))
        }
    }
}

fn merged<'a>(writes: impl IntoIterator<Item = &'a (Version, Operation)>) -> Document {
    writes.into_iter().map(document).fold(Document::default(), Document::merge)
}

fn join(left: &Document, right: &Document) -> Document {
    left.clone().merge(right.clone())
}

/// What one server that took the writes in order would hold.
fn applied<'a>(operations: impl IntoIterator<Item = &'a Operation>) -> Option<Fields> {
    operations.into_iter().fold(None, |current, operation| match operation {
        Operation::Put(fields) => Some(fields.clone()),
        Operation::Delete => None,
        Operation::Patch(changes) => {
            let mut fields = current?;
            for (name, value) in changes.clone() {
                match value {
                    Some(value) => fields.insert(name, value),
                    None => fields.remove(&name),
                };
            }
            Some(fields)
        }
    })
}

fn stamp(time: u64, node: u64, serial: u32) -> Stamp {
    Stamp { time, node: NodeId(node), serial }
}

/// From so few that every part of a stamp gets to break a tie.
fn stamps() -> impl Strategy<Value = Stamp> {
    (1..4u64, 1..3u64, 0..2u32).prop_map(|(time, node, serial)| stamp(time, node, serial))
}

fn names() -> impl Strategy<Value = String> {
    select(NAMES).prop_map(String::from)
}

fn values() -> impl Strategy<Value = String> {
    select(VALUES).prop_map(String::from)
}

fn operations() -> impl Strategy<Value = Operation> {
    prop_oneof![
        2 => btree_map(names(), values(), 0..4).prop_map(Operation::Put),
        1 => Just(Operation::Delete),
        4 => btree_map(names(), prop::option::of(values()), 0..4).prop_map(Operation::Patch),
    ]
}

fn writes() -> impl Strategy<Value = Writes> {
    let versions = (stamps(), prop::option::weighted(0.2, stamps()))
        .prop_map(|(user, background)| Version { user, background });
    btree_map(versions, operations(), 1..=MOST_WRITES).prop_map(Vec::from_iter)
}

/// Three replicas of one document, each of which has missed some of its writes.
fn replicas() -> impl Strategy<Value = [Document; 3]> {
    (writes(), any::<[[bool; MOST_WRITES]; 3]>()).prop_map(|(writes, arrivals)| {
        arrivals.map(|arrived| merged(writes.iter().zip(arrived).filter(|w| w.1).map(|w| w.0)))
    })
}

/// Writes, and an order of delivery in which each comes at least once.
fn deliveries() -> impl Strategy<Value = (Writes, Writes)> {
    (writes(), vec(any::<Index>(), 0..MOST_WRITES)).prop_flat_map(|(writes, repeats)| {
        let repeats = repeats.iter().map(|index| index.get(&writes));
        let delivered: Writes = repeats.chain(&writes).cloned().collect();
        (Just(writes), Just(delivered).prop_shuffle())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(SEED),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn merging_is_commutative([a, b, _] in replicas()) {
        prop_assert_eq!(meaning(&join(&a, &b)), meaning(&join(&b, &a)));
    }

    #[test]
    fn merging_is_associative([a, b, c] in replicas()) {
        prop_assert_eq!(meaning(&join(&join(&a, &b), &c)), meaning(&join(&a, &join(&b, &c))));
    }

    #[test]
    fn merging_is_idempotent([a, b, _] in replicas()) {
        prop_assert_eq!(meaning(&join(&a, &a)), meaning(&a));
        let both = join(&a, &b);
        prop_assert_eq!(meaning(&join(&both, &b)), meaning(&both));
    }

    #[test]
    fn the_unwritten_document_leaves_no_trace([a, ..] in replicas()) {
        prop_assert_eq!(meaning(&Document::default().merge(a.clone())), meaning(&a));
    }

    #[test]
    fn any_delivery_gives_what_a_plain_map_would((writes, delivered) in deliveries()) {
        let replica = merged(&delivered);
        prop_assert_eq!(replica.visible().map(parse), applied(writes.iter().map(|w| &w.1)));
        prop_assert_eq!(meaning(&replica), meaning(&merged(&writes)));
    }

    #[test]
    fn a_copy_covers_exactly_what_would_not_change_it([a, b, _] in replicas()) {
        let both = join(&a, &b);
        prop_assert_eq!(a.versions.covers(&b.versions), meaning(&both) == meaning(&a));
        prop_assert!(both.versions.covers(&a.versions) && both.versions.covers(&b.versions));
    }

    #[test]
    fn background_work_beats_what_it_saw_and_loses_to_later_users(
        base in btree_map(names(), values(), 0..4),
        writes in writes(),
        name in names(),
        user in operations(),
    ) {
        let seen = merged(writes.iter().chain([&(stamp(5, 1, 0).into(), Operation::Put(base))]));
        let read = seen.versions.of_field(&name).unwrap();
        // Its own clock is far ahead of the user's, and must not count.
        let version = Version { background: Some(stamp(u64::MAX, 9, 9)), ..read };
        let work = Operation::Patch([(name, Some("\"background\"".into()))].into());
        let before = Operation::Put(parse(&seen.content));
        let expected = [applied([&before, &work]), applied([&before, &work, &user])];

        let work = document(&(version, work));
        let user = document(&(stamp(5, 1, 1).into(), user));
        prop_assert_eq!(&join(&seen, &work).visible().map(parse), &expected[0]);
        prop_assert_eq!(&join(&join(&seen, &user), &work).visible().map(parse), &expected[1]);
    }
}

#[test]
fn background_work_on_a_patched_field_follows_that_patch() {
    let set = |value: &str| Operation::Patch([("a".into(), Some(value.into()))].into());
    let patched = Version::from(stamp(2, 1, 0));
    let in_background = |time| Version { background: Some(stamp(time, 1, 0)), ..patched };
    let writes = [
        (stamp(1, 1, 0).into(), Operation::Put(Fields::new())),
        (patched, set("1")),
        (in_background(1), set("2")),
        (in_background(9), set("3")),
        (stamp(3, 1, 0).into(), set("4")),
    ];
    let after = |count| parse(&merged(writes[..count].iter().rev()).content)["a"].clone();
    assert_eq!([2, 3, 4, 5].map(after), ["1", "2", "3", "4"]);
}

/// Disks hold these bytes. If this fails, the stored format needs a new version, not new bytes here.
#[track_caller]
fn assert_frozen<T: Serialize + DeserializeOwned + Debug>(value: &T, hex: &[&str]) {
    let digits = hex.concat().replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    let golden: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect();
    assert_eq!(STORED.encode(value), golden);
    assert_eq!(format!("{:?}", STORED.decode::<T>(&golden).unwrap()), format!("{value:?}"));
}

#[test]
fn stored_versions_are_frozen() {
    let put = Version::from(stamp(1_700_000_000_000_000, 0x0102, 3));
    let patch = Version { background: Some(stamp(4, 5, 6)), ..put };
    let patch = Document::patch(patch, ["a".into()], Json::default());
    let hex = [
        "01",                                // format
        "01 00 8080f9c0c1c48203 8202 03 00", // base: a put
        "01 0161 00",                        // one field, "a", assigned
        "8080f9c0c1c48203 8202 03 01 040506",
    ];
    assert_frozen(&Document::put(put, Json::default()).merge(patch).versions, &hex);
}

#[test]
fn stored_writes_are_frozen() {
    let (earlier, later) = (stamp(1, 2, 3).into(), stamp(4, 5, 6).into());
    let key = Key { token: -2, id: Uuid::from_u128(0xff) };
    let write =
        |document, needs_base| Write { collection: CollectionId(7), key, document, needs_base };
    let patch = Document::patch(later, ["a".into()], json(&[("a".into(), "1".into())].into()));
    let writes = vec![write(Document::tombstone(earlier), None), write(patch, Some(earlier))];
    let collection_and_key = "07 03 10 000000000000000000000000000000ff";
    let hex = [
        "01 02", // format, count
        collection_and_key,
        "01 01 01020300 00 027b7d 00", // a delete, no fields, {}, needs no base
        collection_and_key,
        "00 01 0161 00 04050600", // no base, one field
        "07 7b2261223a317d",      // {"a":1}
        "01 01020300",            // the base that it needs
    ];
    assert_frozen(&writes, &hex);
}

#[test]
fn a_stored_state_is_frozen() {
    let address = Address { host: "h".into(), port: 5432, dbname: "d".into() };
    let name = CollectionName { schema: "s".into(), table: "t".into() };
    let identity = Identity::new(Some(&["k.l".into(), "m".into()]), Some(&["m".into()])).unwrap();
    let definition = Definition { replicas: 3, identity, on_duplicate: OnDuplicate::Replace };
    let collection = Collection {
        id: CollectionId(7),
        origin: CollectionId(6),
        name,
        owner: "o".into(),
        definition,
        indexes: vec![ring_core::state::Index {
            job: 2,
            name: "i".into(),
            definition: IndexDefinition { columns: "c".into(), predicate: Some("p".into()) },
        }],
        grants: vec![Grant { role: "r".into(), privilege: "S".into(), is_granted: true, epoch: 3 }],
    };
    let state = State::of_one(Uuid::from_u128(0xff), NodeId(8))
        .next(|next| {
            next.joining = Some(Member { id: NodeId(9), name: "b".into(), address: Some(address) });
        })
        .next(|next| next.collections.push(collection));
    let hex = [
        "01 10 000000000000000000000000000000ff", // format, id
        "03 02",                                  // epoch, placement epoch
        "01 08 056c6f63616c 00",                  // one member, "local", with no address
        "8020",                                   // 4096 owners
        &"00".repeat(SLOTS),
        "01 09 0162 01 0168 b82a 0164",         // the joiner
        "01 07 06 0173 0174 016f",              // one collection
        "03 02 02016b016c 01016d 01 01016d 01", // its replicas, key, partition and on_duplicate
        "01 02 0169 0163 01 0170",              // one index
        "01 0172 0153 01 03",                   // one grant
    ];
    assert_frozen(&state, &hex);
}

#[test]
fn an_unknown_format_and_cut_off_bytes_are_refused() {
    let versions = Document::tombstone(stamp(1, 2, 3).into()).versions;
    let mut bytes = STORED.encode(&versions).to_vec();
    for length in 0..bytes.len() {
        let decoded = STORED.decode::<Versions>(&bytes[..length]);
        assert!(matches!(decoded, Err(DecodeError::Malformed(_))));
    }
    bytes[0] = 2;
    let decoded = STORED.decode::<Versions>(&bytes);
    assert!(matches!(decoded, Err(DecodeError::UnknownVersion { found: 2, known: 1, .. })));
}
