//! Histories of writes to few paths, so that they often meet, and a model of what they should give.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use ring_core::coordinator::write_set::Edit;
use ring_core::document::json::Json;
use ring_core::document::merge::Document;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange::{Add, Remove};
use ring_core::document::path;
use ring_core::document::version::Stamp;
use serde_json::{Value, json};

use crate::documents::{among, join, stamp, stamps};

const MOST_WRITES: usize = 10;

pub type Names = Vec<&'static str>;
/// Which of a history's writes somebody has.
pub type Arrivals = [bool; MOST_WRITES];

#[derive(Clone, Debug)]
pub enum Change {
    Set(Value),
    Unset,
    Increment(i64),
    Add(i64),
    Remove(i64),
}

#[derive(Clone, Debug)]
pub enum Effect {
    Put(Value),
    Delete,
    /// The statements of one transaction.
    Patch(Vec<(Names, Change)>),
}

#[derive(Clone, Debug)]
pub struct Write {
    pub stamp: Stamp,
    pub effect: Effect,
    /// What replicas are sent.
    pub document: Document,
}

impl Write {
    pub fn new(stamp: Stamp, effect: Effect) -> Write {
        let document = match &effect {
            Effect::Put(content) => Document::put(stamp.into(), to_json(content)),
            Effect::Delete => Document::tombstone(stamp.into()),
            Effect::Patch(changes) => {
                sent(stamp, changes.iter().map(edit).fold(Edit::default(), Edit::then))
            }
        };
        Write { stamp, effect, document }
    }
}

/// As a commit sends it.
pub fn sent(stamp: Stamp, edit: Edit) -> Document {
    Document::patch(stamp.into(), edit.names, edit.values)
        .merge(Document::operation(stamp, edit.operations))
}

pub fn edit((names, change): &(Names, Change)) -> Edit {
    let path = path::of(names);
    let operation = match change {
        Change::Set(_) | Change::Unset => {
            let value = if let Change::Set(value) = change { Some(printed(value)) } else { None };
            let values = Json::default().with(&[(path.clone(), value)].into());
            return Edit { names: [path].into(), values, ..Edit::default() };
        }
        Change::Increment(step) => Operation::Increment(step.to_string().try_into().unwrap()),
        Change::Add(element) => Operation::Elements(vec![Add(element.to_string())]),
        Change::Remove(element) => Operation::Elements(vec![Remove(element.to_string())]),
    };
    Edit { operations: [(path, operation)].into(), ..Edit::default() }
}

/// As Postgres prints it.
pub fn printed(value: &Value) -> String {
    match value {
        Value::Object(fields) => {
            let mut fields = Vec::from_iter(fields);
            fields.sort_by_key(|(name, _)| (name.len(), *name));
            let each = fields.iter().map(|(name, it)| format!("{}: {}", json!(name), printed(it)));
            format!("{{{}}}", Vec::from_iter(each).join(", "))
        }
        Value::Array(all) => format!("[{}]", Vec::from_iter(all.iter().map(printed)).join(", ")),
        scalar => scalar.to_string(),
    }
}

pub fn to_json(value: &Value) -> Json {
    Json::parse(printed(value).into()).unwrap()
}

pub fn to_value(json: &Json) -> Value {
    serde_json::from_str(json.as_str()).unwrap()
}

pub fn shown(document: &Document) -> Option<Value> {
    document.visible(0).map(to_value)
}

pub fn merged<'a>(writes: impl IntoIterator<Item = &'a Write>) -> Document {
    writes.into_iter().fold(Document::default(), |sum, write| join(&sum, &write.document))
}

/// Through objects only.
pub fn at<'v>(value: &'v Value, names: &[&str]) -> Option<&'v Value> {
    names.iter().try_fold(value, |outer, name| outer.get(name))
}

/// What one server that took the writes in order would hold.
pub fn applied<'a>(writes: impl IntoIterator<Item = &'a Write>) -> Option<Value> {
    writes.into_iter().fold(None, |current, write| match &write.effect {
        Effect::Put(content) => Some(content.clone()),
        Effect::Delete => None,
        Effect::Patch(changes) => Some(changes.iter().fold(current?, changed)),
    })
}

pub fn changed(mut document: Value, (names, change): &(Names, Change)) -> Value {
    let new = match (change, at(&document, names).cloned()) {
        (Change::Set(value), _) => Some(value.clone()),
        (Change::Unset, _) => None,
        (Change::Increment(step), None) => Some(json!(step)),
        (Change::Increment(step), Some(Value::Number(n))) => {
            Some(json!(n.as_i64().unwrap() + step))
        }
        (Change::Add(element), None) => Some(json!([element])),
        (Change::Add(element), Some(Value::Array(all))) if !all.contains(&json!(element)) => {
            Some(all.into_iter().chain([json!(element)]).collect())
        }
        (Change::Remove(element), Some(Value::Array(all))) => {
            Some(all.into_iter().filter(|it| it != element).collect())
        }
        (_, old) => old,
    };
    let (name, parents) = names.split_last().unwrap();
    if new.is_none() && at(&document, names).is_none() {
        return document;
    }
    let parent = parents.iter().fold(&mut document, |outer, name| {
        if !outer[name].is_object() {
            outer[name] = json!({});
        }
        &mut outer[name]
    });
    match new {
        Some(value) => parent[name] = value,
        None => drop(parent.as_object_mut().unwrap().remove(*name)),
    }
    document
}

/// `0` is also a position in an array, and Postgres prints `b` before `a.b`.
pub fn name() -> impl Strategy<Value = &'static str> {
    prop_oneof![12 => Just("b"), 5 => Just("0"), 2 => Just("a.b"), 1 => Just("")]
}

pub fn paths() -> impl Strategy<Value = Names> {
    vec(name(), 1..=3)
}

pub fn values() -> BoxedStrategy<Value> {
    let leaves = [json!(1), json!(2), json!("b"), json!(null), json!([1, "b"]), json!([{"b": 1}])];
    let leaves = || select(leaves.to_vec());
    prop_oneof![leaves(), objects(prop_oneof![leaves(), objects(leaves())])].boxed()
}

pub fn objects(values: impl Strategy<Value = Value>) -> impl Strategy<Value = Value> {
    btree_map(name(), values, 0..3).prop_map(|fields| json!(fields))
}

pub fn assignments() -> impl Strategy<Value = Change> {
    prop_oneof![2 => values().prop_map(Change::Set), 1 => Just(Change::Unset)]
}

pub fn changes() -> impl Strategy<Value = (Names, Change)> {
    let change = prop_oneof![
        6 => assignments(),
        2 => (1..3i64).prop_map(Change::Increment),
        1 => (1..3i64).prop_map(Change::Add),
        1 => (1..3i64).prop_map(Change::Remove),
    ];
    (paths(), change)
}

/// In version order. Most begin with a put, or there would be little to see.
pub fn histories() -> impl Strategy<Value = Vec<Write>> {
    let effects = prop_oneof![
        2 => objects(values()).prop_map(Effect::Put),
        1 => Just(Effect::Delete),
        30 => changes().prop_map(|change| Effect::Patch(vec![change])),
        6 => vec((paths(), assignments()), 2..4).prop_map(Effect::Patch),
    ];
    let first = prop::option::weighted(0.9, objects(values()));
    (first, btree_map(stamps(), effects, 1..MOST_WRITES)).prop_map(|(first, mut effects)| {
        effects.extend(first.map(|content| (stamp(0, 1, 0), Effect::Put(content))));
        effects.into_iter().map(|(stamp, effect)| Write::new(stamp, effect)).collect()
    })
}

/// Maintenance, by somebody who has read some of the writes.
#[derive(Clone, Debug)]
pub enum Work {
    Fold { time: u64, collapses: bool },
    Rewrite(&'static str, Value),
    Remove,
}

pub fn folds() -> impl Strategy<Value = Work> {
    (0..4u64, any::<bool>()).prop_map(|(time, collapses)| Work::Fold { time, collapses })
}

/// A fold has every write up to its time, as the GC watermark ensures. `serial` tells workers apart.
pub fn worked(writes: &[Write], work: &Work, arrived: Arrivals, serial: u32) -> Document {
    let (seen, own) = (merged(among(writes, arrived)), stamp(9, 1, serial));
    match work {
        &Work::Fold { time, collapses } => {
            let due = merged(writes.iter().filter(|write| write.stamp.time <= time));
            seen.merge(due).folded(time, collapses, || own)
        }
        _ if shown(&seen).is_none() => seen,
        Work::Rewrite(name, content) => {
            seen.rewritten(own, &[name.to_string()].into(), &to_json(content))
        }
        Work::Remove => seen.removed(9),
    }
}

/// Three replicas of one document, each of which has missed some writes, and may have had maintenance.
pub fn replicas() -> impl Strategy<Value = [Document; 3]> {
    let replica = || {
        let work = prop_oneof![
            3 => folds(),
            2 => (name(), objects(values())).prop_map(|(name, it)| Work::Rewrite(name, it)),
            1 => Just(Work::Remove),
        ];
        (any::<Arrivals>(), prop::option::of((work, any::<Arrivals>())))
    };
    (histories(), [replica(), replica(), replica()]).prop_map(|(writes, replicas)| {
        let mut serials = 0..;
        replicas.map(|(arrived, work)| {
            let serial = serials.next().unwrap();
            let work = work.map(|(work, seen)| worked(&writes, &work, seen, serial));
            merged(among(&writes, arrived)).merge(work.unwrap_or_default())
        })
    })
}
