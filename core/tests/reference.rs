//! Paths into documents, the parents that their values name, and which rules are allowed.

mod properties;
mod seed;

use std::sync::Arc;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{
    Action, MAX_REFERENCES, ParentLink, Reference, ReferenceError,
};
use ring_core::cluster::state::CollectionId;
use ring_core::document::identity::{Identity, Path};
use ring_core::document::json::Json;
use serde_json::Value;
use uuid::Uuid;

const ID: &str = "018bcfe5-6800-7000-8000-000000000001";

fn json(text: &str) -> Json {
    Json::try_from(Arc::from(text)).unwrap()
}

fn json_path(text: &str) -> JsonPath {
    JsonPath::parse(text).unwrap()
}

fn keyed(fields: &[&str]) -> Identity {
    let fields: Vec<String> = fields.iter().map(|&field| field.into()).collect();
    Identity::new((!fields.is_empty()).then_some(&fields), None).unwrap()
}

/// The parents that `value` may mean.
fn ids(key: &[&str], prefix: Option<&str>, value: &str) -> Vec<Uuid> {
    let link = ParentLink {
        json_path: json_path("r"),
        prefix: prefix.map(String::from),
        parent: keyed(key),
    };
    let child = json(&format!(r#"{{"r": {value}}}"#));
    link.mentions(&child).into_iter().flat_map(|mention| mention.ids).collect()
}

fn id_of(key: &[&str], parent: &str) -> Uuid {
    keyed(key).id_for(&json(parent), Uuid::nil()).unwrap()
}

/// Indexes hold these ids. If this fails, they would have to be built again on every node.
#[test]
fn the_ids_of_mentions_are_frozen() {
    let found = [
        ids(&[], Some("User/"), &format!(r#""User/{ID}""#)),
        ids(&["k"], None, "7"),
        ids(&["k"], None, r#""7""#),
        ids(&["k.l"], Some("P/"), r#""P/7""#),
        ids(&["k", "m"], None, r#"{"k": 7, "m": "x"}"#),
    ];
    let found: Vec<String> = found.concat().iter().map(Uuid::to_string).collect();
    let number = "24d4803a-0121-8d0c-9f1a-82a3b3f134d7";
    let string = "24d4803a-0121-8d0c-a3f5-75aad9733409";
    let compound = "956d4799-86a3-8b6c-b47f-a3af2ccca7b6";
    assert_eq!(found, [ID, number, string, string, number, compound]);
}

#[test]
fn a_parent_without_a_key_is_named_by_its_uuid() {
    let id: Uuid = ID.parse().unwrap();
    assert_eq!(ids(&[], None, &format!(r#""{}""#, ID.to_uppercase())), [id]);
    for value in ["7", "true", r#""7""#, "{}", &format!(r#"["{ID}"]"#)] {
        assert!(ids(&[], None, value).is_empty(), "{value}");
    }
    assert!(ids(&[], Some("User/"), &format!(r#""{ID}""#)).is_empty());
}

#[test]
fn a_key_is_named_by_an_equal_value_of_the_same_type() {
    let seven = id_of(&["k.l"], r#"{"k": {"l": 7}, "other": 1}"#);
    assert_eq!([ids(&["k.l"], None, "7"), ids(&["k.l"], None, "7.00")], [[seven]; 2]);
    assert_eq!(ids(&["k.l"], None, r#""7""#), [id_of(&["k.l"], r#"{"k": {"l": "7"}}"#)]);
    assert_ne!(ids(&["k.l"], None, r#""7""#), [seven]);
    assert!(ids(&["k.l"], None, r#"{"l": 7}"#).is_empty());
}

#[test]
fn what_follows_a_prefix_may_be_a_string_or_a_number() {
    let parent = |value: &str| id_of(&["k"], &format!(r#"{{"k": {value}}}"#));
    let after_prefix = |text: &str| ids(&["k"], Some("P/"), &format!(r#""P/{text}""#));
    assert_eq!(after_prefix("-7.50"), [parent(r#""-7.50""#), parent("-7.5")]);
    for text in ["007", "1-2", "", r#"a\"b"#, "true"] {
        assert_eq!(after_prefix(text), [parent(&format!(r#""{text}""#))], "{text}");
    }
    assert!(ids(&["k"], Some("P/"), r#""Q/7""#).is_empty());
    assert!(ids(&["k"], Some("P/"), "7").is_empty());
}

#[test]
fn a_compound_key_is_named_by_an_object_with_all_its_fields() {
    let key = ["k", "m.n"];
    let parent = id_of(&key, r#"{"k": 1, "m": {"n": "x"}}"#);
    assert_eq!(ids(&key, None, r#"{"m": {"n": "x"}, "k": 1.0, "more": []}"#), [parent]);
    for value in [r#"{"k": 1}"#, r#"{"k": 1, "m": {"n": null}}"#, r#"[1, "x"]"#, "1"] {
        assert!(ids(&key, None, value).is_empty(), "{value}");
    }
}

#[test]
fn a_value_of_the_wrong_shape_is_mentioned_and_names_no_parent() {
    let link = ParentLink { json_path: json_path("tags[]"), prefix: None, parent: keyed(&["k"]) };
    let child = json(r#"{"tags": 7}"#);
    let found: Vec<_> = link.mentions(&child).into_iter().map(|m| (m.value, m.ids)).collect();
    assert_eq!(found, [("7", Vec::new())]);
}

#[test]
fn a_json_path_prints_as_it_was_written() {
    for text in ["author", "subject.reference", "tags[]", "items[].product", "a[][].b[]", "é f"] {
        assert_eq!(json_path(text).to_string(), text);
    }
}

#[test]
fn what_is_no_json_path_is_refused() {
    let (deep, long) = (["a"; 33].join("."), "a".repeat(1001));
    for text in ["", ".", "a.", ".a", "a..b", "[]", "a.[]", "a[0]", "a[*].b", &deep, &long] {
        assert!(matches!(JsonPath::parse(text), Err(ReferenceError::BadPath(_))), "{text}");
    }
}

#[test]
fn a_json_path_leads_to_values_and_to_misfits_but_not_to_nulls() {
    let document = json(r#"{"i": [{"p": 1.10}, {"p": null}, {}, null, 5, {"p": [2]}]}"#);
    assert_eq!(json_path("i[].p").values(&document), [("1.10", true), ("[2]", true), ("5", false)]);
    assert_eq!(json_path("absent.p").values(&document), []);
}

#[test]
fn unset_cuts_the_field_and_pull_the_innermost_element() {
    let before = json(r#"{"a": [{"b": [{"p": 1, "q": 1.10}, {"p": 2}]}], "p": 1}"#);
    let cut = |action| json_path("a[].b[].p").cut(&before, action, &|value| value == "1");
    assert_eq!(cut(Action::Unset).as_str(), r#"{"a": [{"b": [{"q": 1.10}, {"p": 2}]}], "p": 1}"#);
    assert_eq!(cut(Action::Pull).as_str(), r#"{"a": [{"b": [{"p": 2}]}], "p": 1}"#);
}

#[test]
fn putting_back_keeps_what_was_written_since() {
    let put_back = |path, action, before, current| {
        let restored =
            json_path(path).put_back(&json(current), &json(before), action, &|v| v == "1");
        restored.as_str().to_string()
    };
    let pulled = |current| put_back("t[]", Action::Pull, r#"{"t": [2, 1, 3]}"#, current);
    assert_eq!(pulled(r#"{"t": [2, 3, 4]}"#), r#"{"t": [2, 1, 3, 4]}"#);
    assert_eq!(pulled(r#"{"t": []}"#), r#"{"t": [1]}"#);
    let unset = |current| put_back("s.r", Action::Unset, r#"{"s": {"r": 1}}"#, current);
    assert_eq!(unset(r#"{"s": {"x": 0}}"#), r#"{"s": {"r": 1, "x": 0}}"#);

    for current in [r#"{"t": [1]}"#, r#"{"t": 5}"#, "{}"] {
        assert_eq!(pulled(current), current);
    }
    for current in [r#"{"s": {"r": 2}}"#, r#"{"s": {"r": null}}"#, r#"{"s": 5}"#, "{}"] {
        assert_eq!(unset(current), current);
    }
}

/// Of so few names and numbers that JSON paths often lead somewhere.
fn documents() -> impl Strategy<Value = Value> {
    let object = |inner| {
        btree_map(select(&["a", "b"]).prop_map(String::from), inner, 1..3)
            .prop_map(|fields| Value::Object(fields.into_iter().collect()))
    };
    let leaves = select(vec![Value::Null, 1.into(), 1.into(), 2.into()]);
    let nested = move |inner: BoxedStrategy<Value>| {
        prop_oneof![vec(inner.clone(), 0..4).prop_map(Value::Array), object(inner)]
    };
    object(leaves.prop_recursive(4, 40, 3, nested).boxed())
}

fn rules() -> impl Strategy<Value = (JsonPath, Action)> {
    let unsets = ["a", "a.b", "a[].b", "a[][].b"].map(|path| (json_path(path), Action::Unset));
    let pulls = ["a[]", "a[].b", "a.b[]", "a[][]", "a[].b[]"].map(|p| (json_path(p), Action::Pull));
    select([&unsets[..], &pulls].concat())
}

proptest! {
    #![proptest_config(properties::config())]

    #[test]
    fn cutting_takes_exactly_the_doomed_values(value in documents(), (json_path, action) in rules()) {
        let before = json(&value.to_string());
        let left = json_path.cut(&before, action, &|value| value == "1");
        let mut spared = json_path.values(&before);
        spared.retain(|&found| found != ("1", true));
        prop_assert_eq!(json_path.values(&left), spared);
    }

    #[test]
    fn putting_back_undoes_a_cut_once(value in documents(), (json_path, action) in rules()) {
        let (before, is_doomed) = (json(&value.to_string()), &|value: &str| value == "1");
        let mut current = json_path.cut(&before, action, is_doomed);
        for _ in 0..2 {
            current = json_path.put_back(&current, &before, action, is_doomed);
            prop_assert_eq!(&serde_json::from_str::<Value>(current.as_str()).unwrap(), &value);
        }
    }
}

fn reference(path: &str, action: Action, copied: &[&str]) -> Reference {
    Reference {
        id: 1,
        parent: CollectionId(1),
        link: ParentLink { json_path: json_path(path), prefix: None, parent: Identity::default() },
        action,
        grace: 0,
        missing_grace: None,
        copy: copied.iter().map(|&name| (name.into(), Path::parse("of.it").unwrap())).collect(),
    }
}

#[test]
fn an_action_must_fit_its_json_path() {
    let check = |path, action, copied| reference(path, action, copied).check(&keyed(&[]), &[]);
    assert!(check("a[].b", Action::Pull, &[]).is_ok());
    assert!(check("a[].b", Action::Unset, &[]).is_ok());
    assert!(matches!(check("a.b", Action::Pull, &[]), Err(ReferenceError::NothingToPull(_))));
    assert!(matches!(check("a[]", Action::Unset, &[]), Err(ReferenceError::NothingToUnset(_))));
    assert!(matches!(check("a[]", Action::Pull, &["c"]), Err(ReferenceError::CopyFromMany(_))));
}

#[test]
fn a_rule_may_not_change_the_childs_key() {
    let check = |path, action, copied| reference(path, action, copied).check(&keyed(&["k.l"]), &[]);
    assert!(check("k.l", Action::Delete, &[]).is_ok() && check("k.m", Action::Unset, &[]).is_ok());
    for (path, copied) in [("k.l", &[][..]), ("k", &[]), ("a", &["k"])] {
        assert!(matches!(check(path, Action::Unset, copied), Err(ReferenceError::ChangesKey(_))));
    }
}

#[test]
fn a_copy_may_not_overwrite_a_reference_or_another_copy() {
    let others = [reference("a.b", Action::Report, &["c"])];
    let check = |path, copied| reference(path, Action::Report, copied).check(&keyed(&[]), &others);
    assert!(check("a.x", &["d"]).is_ok());
    for (path, copied) in [("x", &["a"][..]), ("x", &["c"]), ("x", &["x"]), ("c.y", &[])] {
        assert!(matches!(check(path, copied), Err(ReferenceError::CopyOverlaps(_))), "{path}");
    }
}

#[test]
fn a_prefix_of_a_compound_key_and_one_rule_too_many_are_refused() {
    let mut rule = reference("a", Action::Delete, &[]);
    let others = vec![rule.clone(); MAX_REFERENCES];
    assert!(rule.check(&keyed(&[]), &others[1..]).is_ok());
    assert!(matches!(rule.check(&keyed(&[]), &others), Err(ReferenceError::TooMany)));
    (rule.link.prefix, rule.link.parent) = (Some("P/".into()), keyed(&["k", "m"]));
    assert!(matches!(rule.check(&keyed(&[]), &[]), Err(ReferenceError::PrefixOfCompoundKey)));
}

#[test]
fn a_copy_takes_every_digit_and_leaves_out_what_the_parent_lacks() {
    let copied = |parent| reference("a", Action::Report, &["c"]).copied_from(&json(parent));
    assert_eq!(copied(r#"{"of": {"it": [1.10]}}"#).as_str(), r#"{"c": [1.10]}"#);
    assert_eq!(copied(r#"{"of": 1}"#).as_str(), "{}");
}
