//! Journals of hundreds of increments, whose older ones a tally stands for.
//!
//! The increment at time `t` adds 10^t, so each digit of a sum says how often one of them counted.

mod seed;

use std::collections::BTreeSet;

use fastrand::Rng;
use ring_core::document::json::{Json, Lookup};
use ring_core::document::merge::Document;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::path;
use ring_core::document::version::{NodeId, Stamp};

const CASES: u64 = 150;
const MOST_WRITES: usize = 300;
/// Of the cases, at least this many must be of each kind that a test is about.
const ENOUGH: usize = 10;

/// Mostly increments of one field, the write at time `t` at index `t`. A nested field is unset by way
/// of its parent.
fn history(rng: &mut Rng, field: &str) -> Vec<Document> {
    let zero = Json::default().with(&[(field.into(), Some("0".into()))].into());
    let write = |time: usize| {
        let stamp = Stamp { time: time as u64, node: NodeId(1), serial: 0 };
        let operation = |it| Document::operation(stamp, [(field.into(), it)].into());
        match if time == 0 { rng.u32(..2) } else { rng.u32(..800) } {
            0 => Document::put(stamp.into(), zero.clone()),
            1 => Document::put(stamp.into(), Json::default()),
            2 => Document::patch(stamp.into(), [path::top(field).into()], Json::default()),
            3..20 => operation(Operation::Elements(vec![ElementChange::Add("1".into())])),
            _ => operation(Operation::Increment(
                format!("1{}", "0".repeat(time)).try_into().unwrap(),
            )),
        }
    };
    (0..MOST_WRITES).map(write).collect()
}

fn field_of(history: &[Document]) -> &str {
    history.iter().find_map(|write| write.versions.operations.keys().next()).unwrap()
}

/// The times of the writes that a replica has. It lags, may have holes, and may have had a fold.
fn replica(rng: &mut Rng, history: &[Document]) -> (BTreeSet<usize>, Document) {
    let lag = rng.choice([3, 30, MOST_WRITES]).unwrap();
    let mut times: BTreeSet<usize> = (0..MOST_WRITES - rng.usize(..lag)).collect();
    for _ in 0..rng.choice([0, 0, 0, 1, 50]).unwrap() {
        times.remove(&rng.usize(..MOST_WRITES));
    }
    let mut writes: Vec<_> = times.iter().map(|&time| history[time].clone()).collect();
    if rng.u32(..5) == 0 {
        let time = rng.usize(..MOST_WRITES / 2);
        writes.push(Document::merge_all(history[..=time].into()).fold(time as u64));
        times.extend(0..=time);
    }
    (times, Document::merge_all(writes))
}

fn shortened(mut document: Document) -> Document {
    document.versions.shorten();
    document
}

fn has_tally(document: &Document) -> bool {
    document.versions.unlisted_increments() > 0
}

/// Runs `case` with each seed, and asserts that it says of enough that they were of interest. Every
/// third seed is also run with a nested field.
fn for_each_case(case: impl Fn(&mut Rng, &[Document], u64) -> bool) {
    let is_of_interest = |seed: u64, field: &str| {
        let mut rng = Rng::with_seed(seed::mixed_with(seed));
        let history = history(&mut rng, field);
        case(&mut rng, &history, seed)
    };
    let count = (0..CASES).filter(|&seed| is_of_interest(seed, "n")).count();
    assert!(count >= ENOUGH, "only {count} cases were of interest");
    let nested = path::of(&["stats", "n"]);
    let count = (0..CASES).step_by(3).filter(|&seed| is_of_interest(seed, &nested)).count();
    assert!(count > 0, "no nested case was of interest");
}

/// Two replicas' stored copies, and what merging them with everything listed gives.
fn pair(rng: &mut Rng, history: &[Document]) -> ([Document; 2], BTreeSet<usize>, Document) {
    let [(times, one), (more_times, other)] = [(); 2].map(|()| replica(rng, history));
    let full = one.clone().merge(other.clone());
    ([one, other].map(shortened), &times | &more_times, full)
}

#[test]
fn shortening_keeps_the_value_and_lengthening_undoes_it() {
    for_each_case(|rng, history, seed| {
        let (_, full) = replica(rng, history);
        let mut copy = full.clone();
        let chunks = copy.versions.shorten();
        let journal = copy.versions.operations.get(field_of(history));
        assert_eq!(
            journal.map(|it| it.value()),
            full.versions.operations.get(field_of(history)).map(|it| it.value())
        );
        assert_eq!(copy.versions.operated_at(), full.versions.operated_at(), "seed {seed}");
        assert_eq!(copy.versions.latest_time(), full.versions.latest_time(), "seed {seed}");
        assert!(copy.versions.shorten().is_empty(), "seed {seed}");

        let had_tally = has_tally(&copy);
        if let Some([first, .., _]) = chunks.get(field_of(history)).map(Vec::as_slice) {
            let journal = copy.versions.operations.get_mut(field_of(history)).unwrap();
            assert!(!journal.lengthen(first.clone()), "seed {seed} takes a chunk out of turn");
        }
        copy.versions.lengthen(chunks);
        assert_eq!(copy, full, "seed {seed}");
        had_tally
    });
}

#[test]
fn the_short_form_depends_only_on_which_increments_there_are() {
    for_each_case(|rng, history, seed| {
        // In order but for neighbours, as a hot counter's increments come, and stored after each batch.
        let mut arrivals = history.to_vec();
        arrivals.chunks_mut(5).for_each(|neighbours| rng.shuffle(neighbours));
        let mut copy = Document::default();
        for batch in arrivals.chunks(5 * rng.usize(1..20)) {
            let batch = Document::merge_all(batch.into());
            assert_eq!(copy.versions.inexact_field(&batch.versions), None, "seed {seed}");
            copy = shortened(copy.merge(batch));
        }
        let at_once = shortened(Document::merge_all(history.into()));
        assert_eq!(copy.versions, at_once.versions, "seed {seed}");
        has_tally(&copy)
    });
}

#[test]
fn short_copies_that_join_exactly_give_the_full_merge() {
    for_each_case(|rng, history, seed| {
        let ([one, other], _, full) = pair(rng, history);
        let inexact = one.versions.inexact_field(&other.versions);
        assert_eq!(inexact, other.versions.inexact_field(&one.versions), "seed {seed}");
        let tallies = [&one, &other].map(|it| it.versions.unlisted_increments());
        if inexact.is_none() {
            for merged in [one.clone().merge(other.clone()), other.merge(one)] {
                assert_eq!(merged.content.fields(), full.content.fields(), "seed {seed}");
                assert_eq!(
                    shortened(merged).versions,
                    shortened(full.clone()).versions,
                    "seed {seed}"
                );
            }
        }
        inexact.is_none() && tallies[0] != tallies[1] && !tallies.contains(&0)
    });
}

#[test]
fn short_copies_that_do_not_join_exactly_count_nothing_twice() {
    for_each_case(|rng, history, seed| {
        let ([one, other], times, _) = pair(rng, history);
        let is_inexact = one.versions.inexact_field(&other.versions).is_some();
        let sent = other.clone().listed_only();
        for merged in [one.clone().merge(sent), one.clone().merge(other.clone()), other.merge(one)]
        {
            // The field is a set instead if an addition came first.
            let sum =
                Lookup::new(&merged.content).get(field_of(history)).filter(|&value| value != "[1]");
            for (time, count) in sum.unwrap_or_default().bytes().rev().enumerate() {
                let is_right = count == b'0' || (count == b'1' && times.contains(&time));
                assert!(is_right, "seed {seed} counts the increment at {time} wrongly: {sum:?}");
            }
        }
        is_inexact
    });
}

#[test]
fn a_short_copy_covers_nothing_that_would_change_it() {
    for_each_case(|rng, history, seed| {
        let ([one, other], _, full) = pair(rng, history);
        let covers = one.versions.covers(&other.versions);
        assert!(!covers || one.versions == shortened(full).versions, "seed {seed}");
        covers && has_tally(&one) && one.versions != other.versions
    });
}

#[test]
fn a_short_copy_folds_as_the_full_one_or_not_at_all() {
    for_each_case(|rng, history, seed| {
        let full = Document::merge_all(history.into());
        let (short, time) = (shortened(full.clone()), rng.u64(200..MOST_WRITES as u64));
        let fold = short.fold(time);
        let is_declined = fold == Document::default();
        assert!(is_declined || fold == full.fold(time), "seed {seed}");
        has_tally(&short) && !is_declined
    });
}
