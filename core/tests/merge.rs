//! Merging is a join that agrees with a plain map.

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use ring_core::json::Json;
use ring_core::merge::{Document, Versions};
use ring_core::version::{NodeId, Stamp, Version};
use serde_json::value::RawValue;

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
        prop_assert_eq!(replica.visible(0).map(parse), applied(writes.iter().map(|w| &w.1)));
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
        prop_assert_eq!(&join(&seen, &work).visible(0).map(parse), &expected[0]);
        prop_assert_eq!(&join(&join(&seen, &user), &work).visible(0).map(parse), &expected[1]);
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
