//! Counters, sets and lists merge as a join that agrees with one server taking the writes in order.

mod documents;
mod properties;
mod seed;

use std::collections::BTreeMap;

use documents::{
    Fields, among, check_covers_exactly, check_is_a_join, deliveries, join, json, meaning, parse,
    stamp, stamps,
};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use ring_core::coordinator::write_set::{Body, Edit};
use ring_core::document::merge::Document;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange::{self, Add, Append, Remove};
use ring_core::document::version::{Stamp, Version};
use serde_json::value::RawValue;

const NAMES: &[&str] = &["a", "q\""];
const VALUES: &[&str] = &["0", "-2.50", "[]", r#"[1.0, "1", 1]"#, "null", r#""7""#, r#"{"a": 1}"#];
/// None has more than three decimal places.
const STEPS: &[&str] =
    &["1", "-1", "0.125", "2.50", "9223372036854775807", "-10000000000000000000.1"];
/// Those of a group are equal as `jsonb`.
const ELEMENTS: &[&[&str]] =
    &[&["1", "1.0"], &["10"], &[r#""1""#], &[r#"{"a": [0.50]}"#, r#"{"a": [0.5]}"#]];
const MOST_USERS_WRITES: usize = 10;
const MOST_REWRITES: usize = 2;

/// Which of a history's writes somebody has.
type Arrivals = [bool; MOST_USERS_WRITES + MOST_REWRITES];

#[derive(Clone, Debug)]
enum Effect {
    Put(Fields),
    Delete,
    /// Without a value it is unset.
    Assign(String, Option<String>),
    Operate(BTreeMap<String, Operation>),
}

#[derive(Clone, Debug)]
struct Write {
    version: Version,
    effect: Effect,
    /// What replicas are sent.
    document: Document,
}

impl Write {
    fn by_user(stamp: Stamp, effect: Effect) -> Write {
        let version = stamp.into();
        let document = match effect.clone() {
            Effect::Put(fields) => Document::put(version, json(&fields)),
            Effect::Delete => Document::tombstone(version),
            Effect::Assign(name, value) => {
                Document::patch(version, [name.clone()], json(&field(&name, value)))
            }
            Effect::Operate(operations) => Document::operation(stamp, operations),
        };
        Write { version, effect, document }
    }

    /// It takes its place just after the last assignment that it saw. None if it saw no base.
    fn in_background(
        stamp: Stamp,
        seen: &[&Write],
        name: String,
        value: Option<String>,
    ) -> Option<Write> {
        let is_base = |write: &Write| matches!(write.effect, Effect::Put(_) | Effect::Delete);
        let assigns = |write: &Write| matches!(&write.effect, Effect::Assign(it, _) if *it == name);
        seen.iter().find(|write| is_base(write))?;
        let read = seen.iter().rfind(|write| is_base(write) || assigns(write))?.version;
        let values = json(&field(&name, value.clone()));
        Some(Write {
            version: Version { background: Some(stamp), ..read },
            document: merged(seen.iter().copied()).rewritten(
                stamp,
                &[name.clone()].into(),
                &values,
            ),
            effect: Effect::Assign(name, value),
        })
    }
}

fn field(name: &str, value: Option<String>) -> Fields {
    value.map(|value| (name.into(), value)).into_iter().collect()
}

fn increment(name: &str, step: &str) -> Effect {
    let step = Operation::Increment(step.to_string().try_into().unwrap());
    Effect::Operate([(name.into(), step)].into())
}

fn merged<'a>(writes: impl IntoIterator<Item = &'a Write>) -> Document {
    writes.into_iter().fold(Document::default(), |sum, write| join(&sum, &write.document))
}

fn shown(document: &Document) -> Option<Fields> {
    document.visible(0).map(parse)
}

/// By somebody who has every write up to `time`, as the GC watermark ensures, and some of the others.
fn fold(writes: &[Write], time: u64, arrived: Arrivals) -> Document {
    let due = writes.iter().filter(|write| write.version.user.time <= time);
    merged(due.chain(among(writes, arrived))).fold(time)
}

/// What one server that took the writes in order would hold.
fn applied<'a>(effects: impl IntoIterator<Item = &'a Effect>) -> Option<Fields> {
    effects.into_iter().fold(None, |current, effect| {
        let changes: Vec<(&String, Option<String>)> = match effect {
            Effect::Put(fields) => return Some(fields.clone()),
            Effect::Delete => return None,
            Effect::Assign(name, value) => vec![(name, value.clone())],
            Effect::Operate(operations) => {
                let value = |name| current.as_ref()?.get(name).cloned();
                operations.iter().map(|(name, it)| (name, operated(value(name), it))).collect()
            }
        };
        let mut fields: Fields = current?;
        for (name, value) in changes {
            fields.remove(name);
            fields.extend(field(name, value));
        }
        Some(fields)
    })
}

fn operated(value: Option<String>, operation: &Operation) -> Option<String> {
    match operation {
        Operation::Increment(step) => {
            added(value.as_deref().unwrap_or("0"), step.as_str()).or(value)
        }
        Operation::Elements(changes) => changes.iter().fold(value, with_change),
    }
}

/// None unless `value` is a number.
fn added(value: &str, step: &str) -> Option<String> {
    let places = |text: &str| text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let most = places(value).max(places(step));
    let units = |text: &str| {
        format!("{}{}", text.replace('.', ""), "0".repeat(most - places(text))).parse::<i128>().ok()
    };
    let sum = units(value)? + units(step)?;
    let mut digits = format!("{:01$}", sum.abs(), most + 1);
    if most > 0 {
        digits.insert(digits.len() - most, '.');
    }
    Some(if sum < 0 { format!("-{digits}") } else { digits })
}

fn with_change(value: Option<String>, change: &ElementChange) -> Option<String> {
    let text = match (&value, change) {
        (None, Remove(_)) => return None,
        _ => value.as_deref().unwrap_or("[]"),
    };
    let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(text) else { return value };
    let mut elements: Vec<&str> = elements.into_iter().map(RawValue::get).collect();
    let equals = ELEMENTS.iter().find(|group| group.contains(&change.value())).unwrap();
    match change {
        Add(_) if elements.iter().any(|element| equals.contains(element)) => {}
        Add(element) | Append(element) => elements.push(element),
        Remove(_) => elements.retain(|element| !equals.contains(element)),
    }
    Some(format!("[{}]", elements.join(", ")))
}

fn texts(choices: &[&str]) -> impl Strategy<Value = String> + use<> {
    select(Vec::from_iter(choices.iter().map(|text| text.to_string())))
}

fn operations() -> impl Strategy<Value = Operation> {
    let element = || texts(&ELEMENTS.concat());
    let change = prop_oneof![
        element().prop_map(Add),
        element().prop_map(Remove),
        element().prop_map(Append)
    ];
    prop_oneof![
        texts(STEPS).prop_map(|step| Operation::Increment(step.try_into().unwrap())),
        vec(change, 1..3).prop_map(Operation::Elements),
    ]
}

fn assignments() -> impl Strategy<Value = (String, Option<String>)> {
    (texts(NAMES), prop::option::weighted(0.7, texts(VALUES)))
}

fn contents() -> impl Strategy<Value = Fields> {
    btree_map(texts(NAMES), texts(VALUES), 0..3)
}

fn edits() -> impl Strategy<Value = Effect> {
    prop_oneof![
        1 => assignments().prop_map(|(name, value)| Effect::Assign(name, value)),
        5 => btree_map(texts(NAMES), operations(), 1..3).prop_map(Effect::Operate),
    ]
}

/// In version order. Most begin with a put, or there would be little to see.
fn histories() -> impl Strategy<Value = Vec<Write>> {
    let effects = prop_oneof![2 => contents().prop_map(Effect::Put), 1 => Just(Effect::Delete), 20 => edits()];
    let first = prop::option::weighted(0.8, contents());
    let users = btree_map(stamps(), effects, 1..MOST_USERS_WRITES);
    let rewrites = vec((any::<Arrivals>(), assignments()), 0..=MOST_REWRITES);
    (first, users, rewrites).prop_map(|(first, mut users, rewrites)| {
        users.extend(first.map(|fields| (stamp(0, 1, 0), Effect::Put(fields))));
        let mut writes: Vec<_> = users.into_iter().map(|(at, it)| Write::by_user(at, it)).collect();
        let by_users = writes.clone();
        for (time, (arrived, (name, value))) in (10..).zip(rewrites) {
            let seen: Vec<&Write> = among(&by_users, arrived).collect();
            writes.extend(Write::in_background(stamp(time, 1, 0), &seen, name, value));
            writes.sort_by_key(|write| write.version);
        }
        writes
    })
}

fn folders() -> impl Strategy<Value = (u64, Arrivals)> {
    (0..4u64, any::<Arrivals>())
}

/// Three replicas of one document, each of which has missed some writes and may have had a fold.
fn replicas() -> impl Strategy<Value = [Document; 3]> {
    let replica = || (any::<Arrivals>(), prop::option::of(folders()));
    (histories(), [replica(), replica(), replica()]).prop_map(|(writes, replicas)| {
        replicas.map(|(arrived, folder)| {
            let fold = folder.map(|(time, seen)| fold(&writes, time, seen));
            merged(among(&writes, arrived)).merge(fold.unwrap_or_default())
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, ..properties::config() })]

    #[test]
    fn merging_is_commutative_associative_and_idempotent(replicas in replicas()) {
        check_is_a_join(&replicas)?;
    }

    #[test]
    fn a_copy_covers_exactly_what_would_not_change_it([a, b, _] in replicas()) {
        check_covers_exactly(&a, &b)?;
    }

    #[test]
    fn any_delivery_gives_what_one_server_would((writes, delivered) in deliveries(histories())) {
        let replica = merged(&delivered);
        prop_assert_eq!(shown(&replica), applied(writes.iter().map(|write| &write.effect)));
        prop_assert_eq!(meaning(&replica), meaning(&merged(&writes)));
        let pooled = Document::merge_all(delivered.into_iter().map(|it| it.document).collect());
        prop_assert_eq!(meaning(&pooled), meaning(&replica));
    }

    #[test]
    fn folds_change_no_value_whenever_they_arrive(
        (writes, delivered) in deliveries(histories()),
        folds in vec((folders(), any::<prop::sample::Index>()), 1..4),
    ) {
        let mut documents: Vec<_> = delivered.into_iter().map(|write| write.document).collect();
        for &((time, seen), place) in &folds {
            documents.insert(place.index(documents.len()), fold(&writes, time, seen));
        }
        let replica = documents.into_iter().fold(Document::default(), Document::merge);
        prop_assert_eq!(parse(&replica.content), parse(&merged(&writes).content));
        prop_assert_eq!(shown(&replica), applied(writes.iter().map(|write| &write.effect)));
        prop_assert!(folds.iter().all(|((time, _), _)| replica.versions.operated_at() > *time));
    }

    #[test]
    fn folding_in_two_steps_leaves_what_one_does(
        writes in histories(),
        (earlier, seen) in folders(),
        further in 0..3u64,
    ) {
        let (whole, time) = (merged(&writes), earlier + further);
        let halfway = join(&whole, &fold(&writes, earlier, seen));
        let [in_two, in_one] = [halfway, whole].map(|it| meaning(&join(&it, &it.fold(time))));
        prop_assert_eq!(in_two, in_one);
    }

    #[test]
    fn two_who_fold_at_once_agree_wherever_both_write(
        writes in histories(),
        (time, seen) in folders(),
        others in any::<Arrivals>(),
    ) {
        let whole = merged(&writes);
        let [one, other] = [seen, others].map(|seen| fold(&writes, time, seen));
        prop_assert_eq!(meaning(&join(&whole, &one)), meaning(&join(&whole, &other)));
        // One may know of a later assignment, and so have nothing to fold there.
        for name in one.versions.fields.keys().filter(|&it| other.versions.fields.contains_key(it)) {
            let [one, other] =
                [&one, &other].map(|it| (it.versions.of_field(name), parse(&it.content).remove(name)));
            prop_assert_eq!(one, other);
        }
    }

    #[test]
    fn a_fold_neither_makes_nor_undoes_a_removal(
        writes in histories(),
        swept in any::<Arrivals>(),
        (time, seen) in folders(),
    ) {
        let swept = merged(among(&writes, swept));
        let whole = merged(&writes);
        let whole = if shown(&swept).is_some() { whole.merge(swept.removed(9)) } else { whole };
        let folded = join(&whole, &fold(&writes, time, seen));
        prop_assert_eq!(folded.versions.removed_at(), whole.versions.removed_at());
    }

    #[test]
    fn a_transactions_statements_amount_to_one_edit(before in contents(), statements in vec(edits(), 1..8)) {
        let body = Body { content: json(&before), expires_at: None };
        let (mut whole, mut accepted) = (Edit::default(), vec![Effect::Put(before)]);
        for effect in statements {
            let edit = match effect.clone() {
                Effect::Assign(name, value) => {
                    Edit { values: json(&field(&name, value)), names: [name].into(), ..Edit::default() }
                }
                Effect::Operate(operations) => Edit { operations, ..Edit::default() },
                _ => unreachable!("it is an edit"),
            };
            // A statement that meets the wrong type is refused.
            let seen = parse(&whole.over(&body).content);
            if edit.operations.iter().all(|(name, it)| seen.get(name).is_none_or(|value| it.fits(value))) {
                whole = whole.then(edit);
                accepted.push(effect);
            }
        }
        prop_assert_eq!(Some(parse(&whole.over(&body).content)), applied(&accepted));
    }
}

#[test]
fn an_increment_counts_on_top_of_a_put_that_it_was_unaware_of() {
    let zero = || Effect::Put(field("n", Some("0".into())));
    let [created, five, reset, one] = [
        Write::by_user(stamp(1, 1, 0), zero()),
        Write::by_user(stamp(2, 1, 0), increment("n", "5")),
        Write::by_user(stamp(3, 2, 0), zero()),
        Write::by_user(stamp(4, 1, 0), increment("n", "1")),
    ];
    let (a, b) = (merged([&created, &five, &one]), merged([&created, &reset]));
    let counts = [&a, &b, &join(&a, &b), &join(&b, &a)].map(|it| shown(it).unwrap()["n"].clone());
    assert_eq!(counts, ["6", "0", "1", "1"]);
}

#[test]
fn replicas_that_space_one_value_differently_converge() {
    let append = Operation::Elements(vec![Append("1".into())]);
    let append = Write::by_user(stamp(2, 1, 0), Effect::Operate([("a".into(), append)].into()));
    let [a, b] = ["[[1,2]]", "[[1, 2]]"].map(|value| {
        merged([
            &Write::by_user(stamp(1, 1, 0), Effect::Put(field("a", Some(value.into())))),
            &append,
        ])
    });
    check_is_a_join(&[a.clone(), b.clone(), append.document]).unwrap();
    check_covers_exactly(&a, &b).unwrap();
    check_covers_exactly(&b, &a).unwrap();
}
