//! Folds, collapses, background writes and removals among nested writes.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ring_core::document::json::Lookup;
use ring_core::document::merge::{Document, MOST_NESTED_WRITES};
use ring_core::document::path;
use ring_core::document::version::NEVER;
use serde_json::json;

use crate::documents::{among, deliveries, join, stamp};
use crate::history::*;
use crate::properties;

proptest! {
    #![proptest_config(properties::config())]

    #[test]
    fn folds_change_no_value_whenever_they_arrive(
        (writes, delivered) in deliveries(histories()),
        folds in vec((folds(), any::<Arrivals>(), any::<Index>()), 1..4),
    ) {
        let mut documents: Vec<_> = delivered.into_iter().map(|write| write.document).collect();
        for (serial, (fold, seen, place)) in (0..).zip(&folds) {
            documents.insert(place.index(documents.len()), worked(&writes, fold, *seen, serial));
        }
        let replica = documents.into_iter().fold(Document::default(), Document::merge);
        prop_assert_eq!(to_value(&replica.content), to_value(&merged(&writes).content));
        for (fold, ..) in folds {
            let Work::Fold { time, collapses } = fold else { unreachable!("it is a fold") };
            prop_assert!(replica.versions.operated_at() > time);
            prop_assert!(!collapses || replica.versions.nested_at() > time);
        }
    }

    /// The sweeper reads every replica, so it too has the writes that are old enough to fold.
    #[test]
    fn a_fold_neither_makes_nor_undoes_a_removal(
        writes in histories(),
        (time, collapses) in (0..4u64, any::<bool>()),
        swept in any::<Arrivals>(),
    ) {
        let due = merged(writes.iter().filter(|write| write.stamp.time <= time));
        let swept = merged(among(&writes, swept)).merge(due);
        let whole = merged(&writes);
        let whole = if shown(&swept).is_some() { whole.merge(swept.removed(9)) } else { whole };
        let folded = join(&whole, &whole.folded(time, collapses, || stamp(9, 1, 0)));
        prop_assert_eq!(folded.versions.removed_at(), whole.versions.removed_at());
    }

    #[test]
    fn a_removal_loses_to_an_assignment_that_it_did_not_see(
        writes in histories(),
        unseen in any::<Index>(),
    ) {
        let unseen = unseen.get(&writes);
        let seen = merged(writes.iter().filter(|write| write.stamp != unseen.stamp));
        if shown(&seen).is_some() {
            let swept = seen.removed(9);
            prop_assert_eq!(swept.versions.removed_at(), Some(9));
            let replica = join(&swept, &unseen.document);
            // A removal has one stamp for each field, so a later operation there hides the assignment.
            let stands = replica.versions.fields.iter().any(|(key, write)| {
                write.version().user == unseen.stamp
                    && path::marked(key).is_none()
                    && !swept.versions.operations.contains_key(key)
            });
            prop_assert!(!stands || replica.versions.removed_at().is_none());
        }
    }

    #[test]
    fn background_work_beats_what_it_saw_and_loses_to_later_users(
        writes in histories(),
        (name, wanted) in (name(), objects(values())),
        later in changes(),
    ) {
        let seen = merged(&writes);
        let seen = join(&seen, &seen.folded(5, false, || stamp(8, 1, 0)));
        let Some(before) = shown(&seen) else { return Ok(()) };
        let (values, names) = (to_json(&wanted), [name.to_string()].into());
        let work = match seen.holds_as_object(name, &Lookup::new(&values)) {
            true => seen.clone().collapsed(stamp(9, 1, 0), &names, 5),
            false => seen.clone(),
        };
        // Its own clock is far ahead of the user's, and must not count.
        let work = work.rewritten(stamp(99, 1, 0), &names, &values);
        let change = wanted.get(name).cloned().map_or(Change::Unset, Change::Set);
        let expected = changed(before, &(vec![name], change));
        prop_assert_eq!(shown(&join(&seen, &work)), Some(expected.clone()));

        let user = Write::new(stamp(6, 1, 0), Effect::Patch(vec![later.clone()]));
        let raced = join(&join(&seen, &user.document), &work);
        prop_assert_eq!(shown(&raced), Some(changed(expected, &later)));
    }
}

fn set(time: u64, names: &[&'static str], value: i64) -> Write {
    Write::new(stamp(time, 1, 0), Effect::Patch(vec![(names.into(), Change::Set(json!(value)))]))
}

#[test]
fn background_work_loses_to_an_unseen_write_that_is_older_than_one_beside_it() {
    let put = Write::new(stamp(1, 1, 0), Effect::Put(json!({"a": {"b": 1, "c": 1}})));
    let (unseen, seen) = (set(2, &["a", "b"], 2), set(3, &["a", "c"], 3));
    let migrated = to_json(&json!({"a": {"b": 10, "c": 30}}));
    let work = merged([&put, &seen]).rewritten(stamp(9, 1, 0), &["a".into()].into(), &migrated);
    assert_eq!(shown(&work.merge(unseen.document)), Some(json!({"a": {"b": 2, "c": 30}})));
}

#[test]
fn an_object_whose_keys_come_and_go_is_folded_once_it_is_crowded() {
    let mut document = merged([&Write::new(stamp(1, 1, 0), Effect::Put(json!({"a": {"b": 1}})))]);
    let last = MOST_NESTED_WRITES as u64 + 2;
    for time in 2..=last {
        assert_eq!(document.versions.operated_at(), NEVER);
        let gone = path::of(&["a", &time.to_string()]);
        document =
            document.merge(Document::patch(stamp(time, 1, 0).into(), [gone], Default::default()));
    }
    assert_eq!(document.versions.operated_at(), 2);
    let folded = join(&document, &document.folded(last, false, || stamp(last + 1, 1, 0)));
    assert_eq!((folded.versions.fields.len(), folded.versions.format()), (1, 1));
    assert_eq!(shown(&folded), Some(json!({"a": {"b": 1}})));
}
