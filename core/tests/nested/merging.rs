//! The laws of merging, with writes at every depth.

use proptest::prelude::*;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::path;
use ring_core::stored::Stored;
use serde_json::{Value, json};

use crate::documents::{check_covers_exactly, check_is_a_join, deliveries, join, meaning, stamp};
use crate::history::*;
use crate::properties;

proptest! {
    #![proptest_config(properties::config())]

    #[test]
    fn merging_is_commutative_associative_and_idempotent(replicas in replicas()) {
        check_is_a_join(&replicas)?;
    }

    /// `covers` sees only versions, so this also shows that equal versions imply equal content.
    #[test]
    fn a_copy_covers_exactly_what_would_not_change_it([a, b, c] in replicas()) {
        check_covers_exactly(&a, &b)?;
        let (ab, bc) = (join(&a, &b), join(&b, &c));
        check_covers_exactly(&ab, &bc)?;
        for (one, other) in [(&a, &b), (&a, &ab), (&ab, &bc)] {
            prop_assert!(one.versions != other.versions || meaning(one) == meaning(other));
        }
    }

    #[test]
    fn any_delivery_gives_what_one_server_would((writes, delivered) in deliveries(histories())) {
        let replica = merged(&delivered);
        prop_assert_eq!(shown(&replica), applied(&writes));
        prop_assert_eq!(meaning(&replica), meaning(&merged(&writes)));
        // Migrations and the sweeper compare values as text.
        for text in replica.content.fields().into_values() {
            prop_assert_eq!(text, printed(&serde_json::from_str(text).unwrap()));
        }
    }

    #[test]
    fn only_versions_with_nested_paths_are_stored_in_format_2([a, _, _] in replicas()) {
        let stored = a.versions.to_stored();
        let has_paths = format!("{:?}", a.versions).contains("\\0");
        prop_assert_eq!(stored[0], if has_paths { 2 } else { 1 });
        prop_assert_eq!(Versions::from_stored(&stored).unwrap(), a.versions);
    }
}

/// The result of a put and then these changes, which must be the same if they arrive in reverse.
fn outcome(content: Value, changes: &[(&[&'static str], Change)]) -> Value {
    let patches =
        changes.iter().map(|(names, it)| Effect::Patch(vec![(names.to_vec(), it.clone())]));
    let effects = [Effect::Put(content)].into_iter().chain(patches);
    let writes = Vec::from_iter((1..).zip(effects).map(|(at, it)| Write::new(stamp(at, 1, 0), it)));
    assert_eq!(meaning(&merged(&writes)), meaning(&merged(writes.iter().rev())));
    shown(&merged(&writes)).unwrap()
}

#[test]
fn a_write_meets_a_write_to_its_parent() {
    let (a, b, c): (&[_], &[_], &[_]) = (&["a"], &["a", "b"], &["a", "c"]);
    let (set, unset) = (|value| Change::Set(json!(value)), Change::Unset);
    for (changes, expected) in [
        (vec![(b, set(2)), (c, set(3))], json!({"a": {"b": 2, "c": 3, "d": 1}})),
        (vec![(b, set(2)), (a, set(9))], json!({"a": 9})),
        (vec![(a, set(9)), (b, set(2))], json!({"a": {"b": 2}})),
        (vec![(a, unset.clone()), (b, Change::Increment(2))], json!({"a": {"b": 2}})),
        (vec![(a, set(9)), (b, unset.clone())], json!({"a": 9})),
        (vec![(a, unset.clone()), (b, Change::Remove(1))], json!({})),
        (vec![(a, set(9)), (b, set(2)), (b, unset.clone())], json!({"a": {}})),
    ] {
        assert_eq!(outcome(json!({"a": {"b": 1, "d": 1}}), &changes), expected, "{changes:?}");
    }
}

#[test]
fn a_peers_path_of_any_length_does_not_overflow_the_stack() {
    let path = path::of(&vec![""; 20_000]);
    let mark = path::object_mark(&path);
    let patch = Document::patch(stamp(2, 1, 0).into(), [path, mark], to_json(&json!({})));
    let put = Document::put(stamp(1, 1, 0).into(), to_json(&json!({"kept": 1})));
    assert_eq!(put.merge(patch).content.fields()["kept"], "1");
}
