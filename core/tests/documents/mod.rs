//! What the tests of merging share: documents as plain maps, and the ways in which writes arrive.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ring_core::document::json::Json;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::version::{NodeId, Stamp};
use serde_json::value::RawValue;

/// Each field's value as text, so that a lost digit shows.
pub type Fields = BTreeMap<String, String>;

pub fn json(fields: &Fields) -> Json {
    let raw = |(name, text): (_, &String)| (name, RawValue::from_string(text.clone()).unwrap());
    let object: BTreeMap<_, _> = fields.iter().map(raw).collect();
    Json::try_from(Arc::from(serde_json::to_string(&object).unwrap())).unwrap()
}

pub fn parse(json: &Json) -> Fields {
    let object: BTreeMap<String, &RawValue> = serde_json::from_str(json.as_str()).unwrap();
    object.into_iter().map(|(name, value)| (name, value.get().into())).collect()
}

/// Spacing may differ between replicas. Nothing else may.
pub fn meaning(document: &Document) -> (Versions, Fields) {
    (document.versions.clone(), parse(&document.content))
}

pub fn join(left: &Document, right: &Document) -> Document {
    left.clone().merge(right.clone())
}

pub fn stamp(time: u64, node: u64, serial: u32) -> Stamp {
    Stamp { time, node: NodeId(node), serial }
}

/// From so few that every part of a stamp gets to break a tie.
pub fn stamps() -> impl Strategy<Value = Stamp> {
    (1..4u64, 1..3u64, 0..2u32).prop_map(|(time, node, serial)| stamp(time, node, serial))
}

pub fn among<T, const N: usize>(
    writes: &[T],
    arrived: [bool; N],
) -> impl Iterator<Item = &T> + Clone {
    assert!(writes.len() <= N);
    writes.iter().zip(arrived).filter_map(|(write, has_arrived)| has_arrived.then_some(write))
}

/// Writes, and an order of delivery in which each comes at least once.
pub fn deliveries<T: Clone + Debug>(
    writes: impl Strategy<Value = Vec<T>>,
) -> impl Strategy<Value = (Vec<T>, Vec<T>)> {
    (writes, vec(any::<Index>(), 0..8)).prop_flat_map(|(writes, repeats)| {
        let repeats = repeats.iter().map(|index| index.get(&writes));
        let delivered: Vec<T> = repeats.chain(&writes).cloned().collect();
        (Just(writes), Just(delivered).prop_shuffle())
    })
}

/// Merging is commutative, associative and idempotent, and the unwritten document leaves no trace.
pub fn check_is_a_join([a, b, c]: &[Document; 3]) -> Result<(), TestCaseError> {
    let both = join(a, b);
    prop_assert_eq!(meaning(&both), meaning(&join(b, a)), "not commutative");
    prop_assert_eq!(meaning(&join(&both, c)), meaning(&join(a, &join(b, c))), "not associative");
    prop_assert_eq!(meaning(&join(a, a)), meaning(a), "not idempotent");
    prop_assert_eq!(meaning(&join(&both, b)), meaning(&both), "not idempotent");
    prop_assert_eq!(meaning(&join(&Document::default(), a)), meaning(a), "nothing is something");
    Ok(())
}

pub fn check_covers_exactly(a: &Document, b: &Document) -> Result<(), TestCaseError> {
    let both = join(a, b);
    prop_assert_eq!(a.versions.covers(&b.versions), meaning(&both) == meaning(a));
    prop_assert!(both.versions.covers(&a.versions) && both.versions.covers(&b.versions));
    Ok(())
}
