//! Whatever writes each replica has, one of them names every document whose merge matches a filter.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ring_core::document::merge::Document;
use ring_core::query::Order;
use ring_core::query::filter::{self, Filter, Step, ValueContent};
use serde_json::{Value, json};

use crate::documents::{join, stamp};
use crate::history::*;
use crate::properties;

/// What `storage::spans` has Postgres work out.
fn is_named(filter: &Filter, copy: &Document, content: &Value) -> bool {
    let (unsettled, parts) = (copy.versions.unsettled_keys(), filter.parts());
    let is_unsettled = |filter: &Filter| {
        filter.heeded_keys().map_or(!unsettled.is_empty(), |it| !it.is_disjoint(&unsettled))
    };
    if is_unsettled(filter) {
        parts.is_empty() || parts.iter().any(|part| is_unsettled(part) || matches(part, content))
    } else {
        matches(filter, content)
    }
}

/// With Postgres's rules. None is SQL's NULL.
fn matches(filter: &Filter, content: &Value) -> bool {
    let mut stack: Vec<Option<Value>> = Vec::new();
    for step in &filter.steps {
        let mut pop = || stack.pop().expect("a step has its operands");
        let result = match step {
            Step::Doc => Some(content.clone()),
            Step::Value(value) => Some(match &value.content {
                ValueContent::One(Some(text)) if value.type_name == "jsonb" => {
                    serde_json::from_str(text).unwrap()
                }
                ValueContent::One(text) => json!(text),
                ValueContent::Array(names) => json!(names),
            }),
            Step::IsNull => Some(json!(pop().is_none())),
            Step::Not => pop().map(|it| json!(it == false)),
            Step::And | Step::Or => {
                let (operands, decisive) = ([pop(), pop()], Some(json!(*step == Step::Or)));
                let outcomes = [decisive, None, operands[0].clone()];
                outcomes.into_iter().find(|it| operands.contains(it)).unwrap()
            }
            Step::Subscript(count) => {
                let names: Vec<_> = (0..*count).filter_map(|_| pop()).collect();
                pop().and_then(|of| apply("#>", &of, &names.into_iter().rev().collect()))
            }
            Step::Apply(name) => pop().zip(pop()).and_then(|(right, of)| apply(name, &of, &right)),
            other => panic!("no filter here has {other:?}"),
        };
        stack.push(result);
    }
    stack == [Some(json!(true))]
}

fn apply(operator: &str, of: &Value, right: &Value) -> Option<Value> {
    let has = |name: &Value| match of {
        Value::Object(fields) => fields.contains_key(name.as_str().unwrap()),
        Value::Array(elements) => elements.contains(name),
        scalar => scalar == name,
    };
    Some(match operator {
        "->" => of.get(right.as_str()?)?.clone(),
        "#>" => right.as_array()?.iter().try_fold(of.clone(), |of, name| {
            let name = name.as_str()?;
            if of.is_array() { of.get(name.parse::<usize>().ok()?) } else { of.get(name) }.cloned()
        })?,
        "=" => json!(of == right),
        // Any order will do for a bound.
        "<=" => json!(printed(of) <= printed(right)),
        "?" => json!(has(right)),
        "?|" => json!(right.as_array()?.iter().any(has)),
        "@>" => json!(contains(of, right) || of.as_array().is_some_and(|all| all.contains(right))),
        "@?" => json!(!lax(of, right.as_str()?).is_empty()),
        "@@" => {
            let path = right.as_str()?.strip_prefix('(')?.strip_suffix(" == 1)")?;
            json!(lax(of, path).into_iter().flat_map(unwrapped).any(|it| it == 1))
        }
        other => panic!("no filter here has {other}"),
    })
}

fn contains(outer: &Value, inner: &Value) -> bool {
    match (outer, inner) {
        (Value::Object(outer), Value::Object(inner)) => {
            inner.iter().all(|(name, its)| outer.get(name).is_some_and(|own| contains(own, its)))
        }
        (Value::Array(outer), Value::Array(inner)) => {
            inner.iter().all(|its| outer.iter().any(|own| contains(own, its)))
        }
        _ => outer == inner,
    }
}

/// What a jsonpath such as `$."a"."b"` finds. Each step looks into the elements of an array.
fn lax<'v>(of: &'v Value, jsonpath: &str) -> Vec<&'v Value> {
    jsonpath.split('"').skip(1).step_by(2).fold(vec![of], |found, name| {
        found.into_iter().flat_map(unwrapped).filter_map(|it| it.get(name)).collect()
    })
}

fn unwrapped(value: &Value) -> Vec<&Value> {
    value.as_array().map_or(vec![value], |all| all.iter().collect())
}

fn constant(type_name: &str, text: &str) -> Step {
    let content = ValueContent::One(Some(text.into()));
    Step::Value(filter::Value { type_name: type_name.into(), content })
}

fn texts(names: &[&str]) -> Step {
    let content = ValueContent::Array(Some(names.iter().map(|it| Some(it.to_string())).collect()));
    Step::Value(filter::Value { type_name: "text".into(), content })
}

fn with(of: Vec<Step>, operator: &str, right: Step) -> Vec<Step> {
    [of, vec![right, Step::Apply(operator.into())]].concat()
}

fn arrows(names: &[&str]) -> Vec<Step> {
    names.iter().fold(vec![Step::Doc], |of, name| with(of, "->", constant("text", name)))
}

fn equals(names: &[&str], value: &Value) -> Vec<Step> {
    with(arrows(names), "=", constant("jsonb", &printed(value)))
}

fn filter_of(steps: Vec<Step>) -> Filter {
    Filter { steps, collation: None }
}

/// Conditions of every form on a path. Many are true of `content`, since they use its own values.
fn conditions_on(names: &[&str], content: &Value) -> Vec<Vec<Step>> {
    let found = at(content, names).cloned().unwrap_or(json!(1));
    let (own, (last, parents)) = (constant("jsonb", &printed(&found)), names.split_last().unwrap());
    let pattern = |names: &[&str]| {
        let pattern = names.iter().rfold(found.clone(), |inner, name| json!({ *name: inner }));
        constant("jsonb", &printed(&pattern))
    };
    let subscripts = names.iter().map(|name| constant("text", name));
    let jsonpath = names.iter().fold("$".to_string(), |path, name| format!("{path}.\"{name}\""));
    let mut conditions = vec![
        with(vec![Step::Doc], "@>", pattern(names)),
        with(arrows(&names[..1]), "@>", pattern(&names[1..])),
        with(arrows(parents), "?", constant("text", last)),
        with(arrows(parents), "?|", texts(&[last, "0"])),
        with(vec![Step::Doc], "@?", constant("jsonpath", &jsonpath)),
        with(vec![Step::Doc], "@@", constant("jsonpath", &format!("({jsonpath} == 1)"))),
    ];
    for value in [
        arrows(names),
        with(vec![Step::Doc], "#>", texts(names)),
        [Step::Doc].into_iter().chain(subscripts).chain([Step::Subscript(names.len())]).collect(),
    ] {
        let order = Order { by: filter_of(value.clone()), descending: false, nulls_first: true };
        conditions.push([&value[..], &[Step::IsNull]].concat());
        conditions.push(with(value, "=", own.clone()));
        conditions.push(order.up_to("jsonb", printed(&found)).steps);
    }
    let negated = |last: Step| {
        conditions.iter().map(move |it| [&it[..], std::slice::from_ref(&last)].concat())
    };
    conditions.iter().cloned().chain(negated(Step::Not)).chain(negated(Step::IsNull)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..properties::config() })]

    #[test]
    fn a_document_whose_merge_matches_is_named_by_a_replica(
        replicas in replicas(),
        [one, other] in [paths(), paths()],
        pairs in vec((any::<[prop::sample::Index; 2]>(), select(&[Step::And, Step::And, Step::Or][..])), 30),
    ) {
        let whole = to_value(&join(&join(&replicas[0], &replicas[1]), &replicas[2]).content);
        let contents = replicas.each_ref().map(|copy| to_value(&copy.content));
        let [one, other] = [one, other].map(|names| conditions_on(&names, &whole));
        let pairs = pairs.into_iter().map(|([left, right], step)| {
            [&left.get(&one)[..], &right.get(&other)[..], &[step]].concat()
        });
        for query in pairs.chain(one.iter().cloned()).map(filter_of).filter(|it| matches(it, &whole)) {
            let candidates = Filter::candidates(vec![query]);
            // An index search may send a part in place of its filter.
            for sent in candidates.iter().flat_map(Filter::parts).chain(candidates.clone()) {
                let mut copies = replicas.iter().zip(&contents);
                prop_assert!(copies.any(|(copy, its)| is_named(&sent, copy, its)), "{sent:?}");
            }
        }
    }
}

#[test]
fn a_write_inside_an_object_does_not_blunt_filters_on_its_fields() {
    let put = Effect::Put(json!({"a": {"b": 1, "c": 1, "n": 1}}));
    let set = (vec!["a", "b"], Change::Set(json!(2)));
    let patch = Effect::Patch(vec![set, (vec!["a", "n"], Change::Increment(1))]);
    let copy = merged(&[Write::new(stamp(1, 1, 0), put), Write::new(stamp(2, 1, 0), patch)]);
    let named = |steps| is_named(&filter_of(steps), &copy, &to_value(&copy.content));

    let (on_doc, seven) = (|operator, right| with(vec![Step::Doc], operator, right), json!(7));
    for unmatched in [
        equals(&["a", "b"], &seven),
        equals(&["a", "c"], &seven),
        with(on_doc("#>", texts(&["a", "b"])), "=", constant("jsonb", "7")),
        with(arrows(&["a"]), "?", constant("text", "d")),
        with(arrows(&["a"]), "@>", constant("jsonb", r#"{"b": 7}"#)),
        on_doc("@>", constant("jsonb", r#"{"a": {"b": 7, "c": 7}}"#)),
        on_doc("@?", constant("jsonpath", r#"$."a"."d""#)),
        on_doc("@@", constant("jsonpath", r#"($."a"."b" == 1)"#)),
        [equals(&["a", "b"], &seven), equals(&["a", "c"], &seven), vec![Step::And]].concat(),
        [equals(&["a", "b"], &seven), equals(&["d"], &seven), vec![Step::Or]].concat(),
    ] {
        assert!(!named(unmatched.clone()), "{unmatched:?}");
    }
    assert!(named(equals(&["a", "n"], &seven)) && named(equals(&["a"], &seven)));
}
