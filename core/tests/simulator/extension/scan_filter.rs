//! Stands in for the SQL of a filtered scan, by evaluating a filter's steps on each copy.

use std::collections::BTreeMap;

use ring_core::document::key::Key;
use ring_core::document::merge::Document;
use ring_core::protocol::copies::ScanFilter;
use ring_core::query::excerpt::{Excerpt, ExcerptQuery, ExcerptRow, Wanted};
use ring_core::query::filter::{Filter, Step, ValueContent};
use serde_json::Value;

use crate::history::CoveragePoint;
use crate::world::World;
use crate::world::plan::Sabotage;

/// Takes out the copies that fail. If it runs out of time, returns the last key that it tested.
pub fn sift(
    world: &World,
    scan_filter: &ScanFilter,
    copies: &mut BTreeMap<Key, Document>,
) -> Option<Key> {
    // As when the filter throws, or the replica has another collation.
    if world.fault(0.05) {
        return None;
    }
    let gave_up_at = copies.keys().nth(world.rng.below(4)).copied().filter(|_| world.fault(0.2));
    if let Some(last) = gave_up_at {
        copies.retain(|&key, _| key <= last);
        world.history().count(CoveragePoint::FilterGaveUp);
    }
    let misses_patches = world.is_sabotaged(Sabotage::FiltersMissPatches);
    let before = copies.len();
    copies.retain(|_, copy| {
        passes(&scan_filter.filter, copy) && (!misses_patches || copy.versions.fields.is_empty())
    });
    if copies.len() < before {
        world.history().count(CoveragePoint::CopyFilteredOut);
    }
    gave_up_at
}

/// Knows only queries for all the rows that match.
pub fn excerpt<'d>(
    query: &ExcerptQuery,
    copies: impl Iterator<Item = (Key, &'d Document)>,
) -> Excerpt {
    let conditions = match &query.wanted {
        Wanted::Rows(selection) => &selection.conditions,
        Wanted::Groups(aggregation) => &aggregation.conditions,
    };
    let row = |(key, copy): (Key, &Document)| {
        let content = copy.visible(query.now).filter(|_| query.slots.contains(key.slot()))?;
        conditions.iter().all(|it| evaluate(&it.steps, content.as_str()) == true).then(|| {
            ExcerptRow {
                id: key.id,
                content: Some(content.clone()),
                expires_at: copy.versions.expires_at(),
            }
        })
    };
    Excerpt { rows: copies.filter_map(row).collect(), ..Excerpt::default() }
}

/// Content that is hidden is tested too, and operations may add up to anything.
fn passes(filter: &Filter, copy: &Document) -> bool {
    let unsettled = copy.versions.unsettled_keys();
    let is_unsettled =
        filter.heeded_keys().map_or(!unsettled.is_empty(), |it| !it.is_disjoint(&unsettled));
    is_unsettled || evaluate(&filter.steps, copy.content.as_str()) == true
}

/// Knows the steps that a [`crate::history::predicate::Predicate`] has, with SQL's rules for NULL.
fn evaluate(steps: &[Step], content: &str) -> Value {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let mut stack = Vec::new();
    for step in steps {
        let mut pop = || stack.pop().expect("a step has its operands");
        let result: Value = match step {
            Step::Doc => parse(content),
            Step::Value(value) => match &value.content {
                ValueContent::One(Some(text)) if value.type_name == "text" => text[..].into(),
                ValueContent::One(Some(text)) => parse(text),
                other => panic!("no predicate has {other:?}"),
            },
            // Every field is a number as it is.
            Step::Cast(_) => pop(),
            Step::IsNull => Value::is_null(&pop()).into(),
            Step::IsNot(truth) => (pop() != *truth).into(),
            Step::And | Step::Or => {
                let (operands, decisive) = ([pop(), pop()], Value::Bool(*step == Step::Or));
                let outcomes = [decisive, Value::Null, operands[0].clone()];
                outcomes.into_iter().find(|it| operands.contains(it)).unwrap()
            }
            Step::Apply(operator) => match (&operator[..], pop(), pop()) {
                (_, Value::Null, _) | (_, _, Value::Null) => Value::Null,
                ("->>", Value::String(name), doc) => doc[name].clone(),
                (">=", least, number) => (number.as_u64() >= least.as_u64()).into(),
                ("@>", Value::Object(part), doc) => {
                    part.iter().all(|(name, value)| doc[name] == *value).into()
                }
                other => panic!("no predicate has {other:?}"),
            },
            other => panic!("no predicate has {other:?}"),
        };
        stack.push(result);
    }
    stack.pop().expect("a filter has a result")
}
