//! That a write set follows savepoints and marks, also when its index spills.

use uuid::Uuid;

use super::*;

const DOCS: CollectionId = CollectionId(1);

fn key(token: i64) -> Key {
    Key { token, id: Uuid::nil() }
}

#[test]
fn rolling_back_restores_the_earlier_change_and_its_level() {
    let mut set = WriteSet::<Vec<u8>>::default();
    set.record(DOCS, key(1), &PendingChange::Put(Body::default()), Level::One, FRESH);
    let savepoint = set.mark();
    set.record(DOCS, key(1), &PendingChange::Delete, Level::All, None);
    set.record(DOCS, key(2), &PendingChange::Delete, Level::All, None);
    set.roll_back_to(savepoint);

    let [record] = set.records().collect::<Vec<_>>()[..] else { panic!("one record is left") };
    assert!(matches!(set.change(&record), PendingChange::Put(_)));
    assert_eq!((record.levels.each().max(), record.floor), (Some(Level::One), FRESH));
}

#[test]
fn a_floor_that_was_read_at_one_level_does_not_serve_another() {
    let mut set = WriteSet::<Vec<u8>>::default();
    set.record(DOCS, key(2), &PendingChange::Delete, Level::All, None);
    for token in 1..=2 {
        set.record(DOCS, key(token), &PendingChange::Delete, Level::One, None);
        set.learn_floor(DOCS, key(token), Level::One, 7);
    }
    assert_eq!(Vec::from_iter(set.records().map(|record| record.floor)), [Some(7), None]);
}

#[test]
fn a_set_that_spills_its_index_agrees_with_a_map_through_savepoints() {
    let mut rng = fastrand::Rng::with_seed(17);
    let (mut set, mut model) = (WriteSet::<Vec<u8>>::default(), BTreeMap::new());
    let mut savepoints = vec![(set.mark(), model.clone())];
    for step in 0..6000 {
        let id = (CollectionId(rng.u64(1..3)), key(rng.i64(0..1500)));
        match rng.u32(..200) {
            0 | 1 => savepoints.push((set.mark(), model.clone())),
            2 => {
                savepoints.truncate(savepoints.len().saturating_sub(rng.usize(..2)).max(1));
                let (mark, kept) = savepoints.last().unwrap().clone();
                set.roll_back_to(mark);
                model = kept;
            }
            _ => {
                set.record(id.0, id.1, &PendingChange::Delete, Level::One, Some(step));
                model.insert(id, step);
            }
        }
        assert_eq!(set.last_record(id.0, id.1).and_then(|it| it.floor), model.get(&id).copied());
        assert_eq!(set.is_empty(), model.is_empty());
    }
    let all = set.records().map(|it| ((it.collection, it.key), it.floor.unwrap()));
    assert!(model.len() > 1000 && all.eq(model.clone()));

    let (moved, middle) = (CollectionId(3), *model.keys().nth(300).unwrap());
    assert_eq!(set.records_after(Some(middle)).count(), model.len() - 301);
    set.readdress(|id| (id == DOCS).then_some(moved));
    let expected = model.keys().filter(|it| it.0 == DOCS).map(|it| (moved, it.1, None));
    assert!(set.records().map(|it| (it.collection, it.key, it.floor)).eq(expected));
}

#[test]
fn a_mark_hides_later_writes() {
    let mut set = WriteSet::<Vec<u8>>::default();
    set.record(DOCS, key(2), &PendingChange::Put(Body::default()), Level::One, None);
    let began = set.mark();
    for token in 1..=3 {
        set.record(DOCS, key(token), &PendingChange::Delete, Level::One, None);
    }

    assert_eq!(set.first_key(DOCS, Span::ALL, began), Some(key(2)));
    assert_eq!(set.first_key(DOCS, Span::ALL.after(key(2)).unwrap(), began), None);
    assert!(matches!(set.pending(DOCS, key(2), began), Some(PendingChange::Put(_))));
}
