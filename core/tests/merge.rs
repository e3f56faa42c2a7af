//! Merging is a join that agrees with a plain map.

mod documents;
mod properties;
mod seed;

use std::collections::BTreeMap;

use documents::{
    Fields, among, check_covers_exactly, check_is_a_join, deliveries, join, json, meaning, parse,
    stamp, stamps,
};
use proptest::collection::btree_map;
use proptest::prelude::*;
use proptest::sample::select;
use ring_core::document::merge::{Base, Document};
use ring_core::document::version::{NEVER, Version};

const NAMES: &[&str] = &["a", "b", "", "q\"\\\n", "é"];
const VALUES: &[&str] =
    &["null", "1", "1.0", "12345678901234567890.123456789", "\"}\"", "[[]]", r#"{"a": {"b": 2}}"#];
/// The model keeps the expiry as a field of this name.
const EXPIRY: &str = "expiry";
const MOST_WRITES: usize = 8;

#[derive(Clone, Debug)]
enum Operation {
    Put(Fields),
    Delete,
    /// A field without a value is unset.
    Patch(BTreeMap<String, Option<String>>),
}

/// In version order, and no two share a version.
type Writes = Vec<(Version, Operation)>;

/// Which of them somebody has.
type Arrivals = [bool; MOST_WRITES];

/// What a reader sees before any expiry.
fn shown(document: &Document) -> Option<Fields> {
    let expiry = document.versions.expires_at().map(|at| (EXPIRY.into(), at.to_string()));
    Some(parse(document.visible(0)?).into_iter().chain(expiry).collect())
}

fn document((version, operation): &(Version, Operation)) -> Document {
    let (document, expiry) = match operation.clone() {
        Operation::Put(mut fields) => {
            let expiry = fields.remove(EXPIRY).map(Some);
            (Document::put(*version, json(&fields)), expiry)
        }
        Operation::Delete => (Document::tombstone(*version), None),
        Operation::Patch(mut fields) => {
            let expiry = fields.remove(EXPIRY);
            let set =
                fields.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?)));
            (Document::patch(*version, fields.keys().cloned(), json(&set.collect())), expiry)
        }
    };
    match expiry {
        Some(at) => document.expiring(*version, at.map(|at| at.parse().unwrap())),
        None => document,
    }
}

/// Sweepers see only documents.
fn swept(seen: Document, time: u64) -> Document {
    if matches!(seen.versions.base, Some(Base::Put(_))) { seen.removed(time) } else { seen }
}

fn merged<'a>(writes: impl IntoIterator<Item = &'a (Version, Operation)>) -> Document {
    writes.into_iter().map(document).fold(Document::default(), Document::merge)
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

fn names() -> impl Strategy<Value = String> {
    select(NAMES).prop_map(String::from)
}

fn values() -> impl Strategy<Value = String> {
    select(VALUES).prop_map(String::from)
}

fn operations() -> impl Strategy<Value = Operation> {
    use prop::option::{of, weighted};
    let times = || (1..6u64).prop_map(|at| at.to_string());
    let put = (btree_map(names(), values(), 0..4), weighted(0.3, times()));
    let patch = (btree_map(names(), of(values()), 0..4), weighted(0.3, of(times())));
    prop_oneof![
        2 => put.prop_map(|(fields, expiry)| Operation::Put(with_expiry(fields, expiry))),
        1 => Just(Operation::Delete),
        4 => patch.prop_map(|(fields, expiry)| Operation::Patch(with_expiry(fields, expiry))),
    ]
}

fn with_expiry<T>(mut fields: BTreeMap<String, T>, expiry: Option<T>) -> BTreeMap<String, T> {
    fields.extend(expiry.map(|expiry| (EXPIRY.into(), expiry)));
    fields
}

fn writes() -> impl Strategy<Value = Writes> {
    let versions = (stamps(), prop::option::weighted(0.2, stamps()))
        .prop_map(|(user, background)| Version { user, background });
    btree_map(versions, operations(), 1..=MOST_WRITES).prop_map(Vec::from_iter)
}

/// Three replicas of one document, each of which has missed some of its writes. Each may have a
/// migration's mark, and the removal by a sweeper that missed others.
fn replicas() -> impl Strategy<Value = [Document; 3]> {
    let replica = || (any::<Arrivals>(), prop::option::of((any::<Arrivals>(), 1..4u64)), 0..3u64);
    (writes(), [replica(), replica(), replica()]).prop_map(|(writes, replicas)| {
        replicas.map(|(arrived, sweep, mark)| {
            let swept = sweep.map(|(seen, time)| swept(merged(among(&writes, seen)), time));
            let mut replica = merged(among(&writes, arrived)).merge(swept.unwrap_or_default());
            replica.versions.migrated_by = mark;
            replica
        })
    })
}

proptest! {
    #![proptest_config(properties::config())]

    #[test]
    fn merging_is_commutative_associative_and_idempotent(replicas in replicas()) {
        check_is_a_join(&replicas)?;
    }

    #[test]
    fn any_delivery_gives_what_a_plain_map_would((writes, delivered) in deliveries(writes())) {
        let replica = merged(&delivered);
        prop_assert_eq!(shown(&replica), applied(writes.iter().map(|w| &w.1)));
        prop_assert_eq!(meaning(&replica), meaning(&merged(&writes)));
    }

    #[test]
    fn a_copy_covers_exactly_what_would_not_change_it([a, b, _] in replicas()) {
        check_covers_exactly(&a, &b)?;
    }

    #[test]
    fn a_document_shows_until_its_last_expiry_and_is_dead_no_sooner(writes in writes(), now in 0..7u64) {
        let (replica, expected) = (merged(&writes), applied(writes.iter().map(|w| &w.1)));
        let expiry = |fields: Fields| fields.get(EXPIRY).map_or(NEVER, |at| at.parse().unwrap());
        let until = expected.map_or(0, expiry);
        prop_assert_eq!(replica.versions.is_visible(now), now < until);
        prop_assert!(replica.versions.dead_at() >= until);
        prop_assert_eq!(replica.versions.dead_at() == NEVER, until == NEVER);
    }

    #[test]
    fn a_removal_holds_exactly_until_a_users_write_that_it_did_not_see(
        writes in writes(),
        arrived in any::<[Arrivals; 2]>(),
    ) {
        let either: Arrivals = std::array::from_fn(|at| arrived[0][at] || arrived[1][at]);
        let seen = among(&writes, either);
        let is_base = |write: &&(Version, Operation)| !matches!(write.1, Operation::Patch(_));
        let base = writes.iter().rfind(is_base).map(|write| write.0);
        let writes_field = |write: &(Version, Operation), name: &str| match &write.1 {
            Operation::Patch(fields) => fields.contains_key(name),
            Operation::Put(fields) => name != EXPIRY || fields.contains_key(name),
            Operation::Delete => false,
        };
        let since_base = |write: &&(Version, Operation)| Some(write.0) >= base;
        let last_user = |name| {
            let last = |write: &&(Version, Operation)| since_base(write) && writes_field(write, name);
            [writes.iter().rfind(last), seen.clone().filter(last).last()].map(|w| w.map(|w| w.0.user))
        };
        let holds = seen.clone().any(|write| Some(write.0) == base)
            && NAMES.iter().chain([&EXPIRY]).map(|&name| last_user(name)).all(|[all, seen]| all == seen);

        let replica = swept(merged(seen.clone()), 9).merge(merged(&writes));
        let expected = applied(writes.iter().map(|w| &w.1));
        prop_assert_eq!(replica.versions.removed_at(), (holds && expected.is_some()).then_some(9));
        prop_assert_eq!(shown(&replica), expected.filter(|_| !holds));
    }

    #[test]
    fn the_latest_migrations_mark_outlasts_every_write([a, b, _] in replicas()) {
        let latest = a.versions.migrated_by.max(b.versions.migrated_by);
        prop_assert_eq!(join(&a, &b).versions.migrated_by, latest);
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
        prop_assert_eq!(&shown(&join(&seen, &work)), &expected[0]);
        prop_assert_eq!(&shown(&join(&join(&seen, &user), &work)), &expected[1]);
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
