//! What a transaction's statements amount to, and which paths an `UPDATE` writes.

use proptest::collection::vec;
use proptest::prelude::*;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::coordinator::documents::update::{Assignment, written_paths};
use ring_core::coordinator::write_set::{Body, Edit};
use ring_core::document::json::{Json, Lookup};
use ring_core::document::merge::Document;
use ring_core::document::path;
use serde_json::json;

use crate::documents::stamp;
use crate::history::*;
use crate::properties;

proptest! {
    #![proptest_config(properties::config())]

    #[test]
    fn a_transactions_statements_amount_to_one_write(
        before in objects(values()),
        statements in vec(changes(), 1..8),
    ) {
        let body = Body { content: to_json(&before), expires_at: None };
        let (mut whole, mut expected) = (Edit::default(), before);
        for statement in statements {
            let (edit, seen) = (edit(&statement), whole.over(&body).content);
            // A statement that meets the wrong type is refused.
            let seen = Lookup::new(&seen);
            if edit.operations.iter().all(|(path, it)| seen.get(path).is_none_or(|value| it.fits(value))) {
                (whole, expected) = (whole.then(edit), changed(expected, &statement));
            }
        }
        prop_assert_eq!(&to_value(&whole.over(&body).content), &expected);
        let (keys, write) = (whole.keys(), sent(stamp(2, 1, 0), whole));
        prop_assert!(write.versions.fields.keys().all(|key| keys.contains(key)));
        let stored = Document::put(stamp(1, 1, 0).into(), body.content).merge(write);
        prop_assert_eq!(shown(&stored), Some(expected));
    }

    #[test]
    fn an_update_writes_what_gives_the_new_document(
        [old, new] in [objects(values()), objects(values())],
        assigned in vec((paths(), any::<bool>()), 0..3),
    ) {
        let assigned = Vec::from_iter(assigned.iter().map(|(names, unsets)| assignment(names, *unsets)));
        for level in [FeatureLevel::V1, FeatureLevel::V2] {
            let (old, values) = (to_json(&old), to_json(&new));
            let names = written_paths(&old, &values, &assigned, level);
            let values = Json::default().graft(&values, &names);
            let patch = Document::patch(stamp(2, 1, 0).into(), names, values);
            prop_assert!(level == FeatureLevel::V2 || !patch.versions.is_nested());
            let stored = Document::put(stamp(1, 1, 0).into(), old).merge(patch);
            prop_assert_eq!(&to_value(&stored.content), &new);
        }
    }
}

fn assignment(names: &[&str], unsets: bool) -> Assignment {
    Assignment { names: names.iter().map(|name| name.to_string()).collect(), unsets }
}

#[test]
fn an_update_writes_as_deep_as_it_can() {
    let old = json!({"a": {"b": 1, "list": [1]}});
    let with = |names: &[&'static str], it| changed(old.clone(), &(names.into(), Change::Set(it)));
    for (new, assigned, expected) in [
        (with(&["a", "b"], json!(2)), vec![], vec!["a.b"]),
        (with(&["a", "b"], json!(2)), vec![assignment(&["a"], false)], vec!["a"]),
        (old.clone(), vec![assignment(&["a", "b"], false)], vec!["a.b"]),
        (old.clone(), vec![assignment(&["a", "list", "0"], false)], vec!["a.list"]),
        (old.clone(), vec![assignment(&["a", "c"], true)], vec!["a.c"]),
        (
            old.clone(),
            vec![assignment(&["a", "b", "c"], true), assignment(&["c", "d"], true)],
            vec![],
        ),
        (with(&["c", "d"], json!(1)), vec![assignment(&["c", "d"], false)], vec!["c.d"]),
        (with(&["c", "d"], json!(1)), vec![], vec!["c"]),
    ] {
        let names = written_paths(&to_json(&old), &to_json(&new), &assigned, FeatureLevel::V2);
        assert_eq!(
            Vec::from_iter(names.iter().map(|it| path::dotted(it))),
            expected,
            "{assigned:?}"
        );
    }
}
