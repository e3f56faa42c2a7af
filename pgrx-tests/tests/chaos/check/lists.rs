//! A list only grows, by whole transactions that have committed.
//!
//! That nothing is read which was rolled back or refused is checked for all subjects alike, and that
//! an acknowledged item stays is checked as for a tally.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use super::{Breach, Step, Verdict, tallies};
use crate::history::{Act, History, Subject};

fn reads<'a>(steps: &[Step<'a>]) -> impl Iterator<Item = (Step<'a>, &'a [u64])> {
    steps.iter().filter_map(|&step| match step.act {
        Act::Found(items) => Some((step, &items[..])),
        _ => None,
    })
}

fn appends<'a>(steps: &[Step<'a>]) -> impl Iterator<Item = (u64, Step<'a>)> {
    steps.iter().filter_map(|&step| match *step.act {
        Act::Write(item) => Some((item, step)),
        _ => None,
    })
}

/// For each item of any list, the read of it that ended first.
pub struct Sightings<'a>(BTreeMap<u64, Step<'a>>);

impl<'a> Sightings<'a> {
    pub fn among(subjects: &BTreeMap<Subject, Vec<Step<'a>>>) -> Self {
        let mut first = BTreeMap::<u64, Step>::new();
        let lists = subjects.iter().filter(|(subject, _)| matches!(subject, Subject::List(_)));
        for (read, items) in lists.flat_map(|(_, steps)| reads(steps)) {
            for &item in items {
                let known = first.entry(item).or_insert(read);
                *known = std::cmp::min_by_key(*known, read, |it| it.call.ended);
            }
        }
        Self(first)
    }

    /// The first read to show that the transaction of `append` took effect, by another of its items.
    fn of_siblings(&self, append: Step) -> Option<Step<'a>> {
        let siblings = append.call.acts.iter().filter(|(_, act)| act != append.act);
        let sighting = |(_, act): &(Subject, Act)| match act {
            Act::Write(item) => self.0.get(item).copied(),
            _ => None,
        };
        siblings.filter_map(sighting).min_by_key(|read| read.call.ended)
    }
}

pub fn check<'a>(history: &History, sightings: &Sightings<'a>, steps: &[Step<'a>]) -> Verdict<'a> {
    no_read_is_dirty(steps)?;
    no_update_is_lost(steps)?;
    no_transaction_is_half(sightings, steps)?;
    tallies::check(history, steps)
}

fn no_read_is_dirty<'a>(steps: &[Step<'a>]) -> Verdict<'a> {
    let in_order = Vec::from_iter(appends(steps));
    let by_item = BTreeMap::from_iter(in_order.iter().copied());
    let pairs = in_order.windows(2).filter(|pair| ptr::eq(pair[0].1.call, pair[1].1.call));
    let intermediate = BTreeSet::from_iter(pairs.map(|pair| pair[0].0));
    for (read, items) in reads(steps) {
        for append in items.iter().map(|item| by_item[item]) {
            let is_early = append.call.end_sent.is_none_or(|sent| read.call.ended < sent);
            if is_early && !ptr::eq(append.call, read.call) {
                return Err((Breach::DirtyRead, vec![append, read]));
            }
        }
        if let Some(last) = items.last().filter(|last| intermediate.contains(last)) {
            return Err((Breach::DirtyRead, vec![by_item[last], read]));
        }
    }
    Ok(())
}

fn no_update_is_lost<'a>(steps: &[Step<'a>]) -> Verdict<'a> {
    let Some((fullest, all)) = reads(steps).max_by_key(|(_, items)| items.len()) else {
        return Ok(());
    };
    match reads(steps).find(|(_, items)| !all.starts_with(items)) {
        Some((read, _)) => Err((Breach::LostUpdate, vec![read, fullest])),
        None => Ok(()),
    }
}

fn no_transaction_is_half<'a>(sightings: &Sightings<'a>, steps: &[Step<'a>]) -> Verdict<'a> {
    for (item, append) in appends(steps) {
        let Some(sighting) = sightings.of_siblings(append) else { continue };
        let mut later = reads(steps).filter(|(read, _)| read.call.began > sighting.call.ended);
        if let Some((read, _)) = later.find(|(_, items)| !items.contains(&item)) {
            return Err((Breach::HalfTransaction, vec![append, sighting, read]));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Breach::*;
    use crate::check::script::Script;
    use crate::history::Act::{self, Discard, Write};
    use crate::history::Subject;

    const X: Subject = Subject::List(0);
    const Y: Subject = Subject::List(1);

    fn found(items: &[u64]) -> Act {
        Act::Found(items.to_vec())
    }

    #[test]
    fn an_append_that_overwrites_another_is_found() {
        let first = || Script::on(X).then(Write(1)).and(X, found(&[1])).meanwhile(Write(2));
        assert_eq!(first().and(X, found(&[1, 2])).breaches(), []);
        assert_eq!(first().and(X, found(&[2])).breaches(), [LostUpdate]);
        assert_eq!(first().then(found(&[2, 1])).breaches(), [LostUpdate]);
        assert_eq!(first().calm().then(found(&[1])).breaches(), [LostWrite]);
        assert_eq!(first().then(found(&[1, 2, 2])).breaches(), [CountedTwice]);
    }

    #[test]
    fn a_transaction_in_doubt_must_show_whole_or_not_at_all() {
        let doubtful = || Script::on(X).then(Write(1)).and(Y, Write(2)).failing("40003");
        let seen = |x, y| doubtful().then(found(x)).turn_to(Y).then(found(y)).breaches();
        assert_eq!(seen(&[], &[]), []);
        assert_eq!(seen(&[1], &[2]), []);
        // It may have been decided between the two reads.
        assert_eq!(seen(&[], &[2]), []);
        assert_eq!(seen(&[1], &[]), [HalfTransaction]);
        // One statement is no snapshot.
        assert_eq!(doubtful().then(found(&[1])).and(Y, found(&[])).breaches(), []);
    }

    #[test]
    fn a_read_of_a_transaction_that_is_still_open_or_of_its_middle_is_dirty() {
        let open = |items| Script::on(X).then(Write(1)).then(found(items)).before_its_commit();
        assert_eq!(open(&[]).then(found(&[1])).breaches(), []);
        assert_eq!(open(&[1]).breaches(), [DirtyRead]);

        let twice = |items| Script::on(X).then(Write(1)).and(X, Write(2)).meanwhile(found(items));
        assert_eq!(twice(&[1, 2]).breaches(), []);
        assert_eq!(twice(&[1]).breaches(), [DirtyRead]);
    }

    #[test]
    fn a_read_of_an_append_that_was_aborted_is_found() {
        for code in ["40001", "40P01", "53000"] {
            let aborted = || Script::on(X).then(Write(1)).failing(code);
            assert_eq!(aborted().then(found(&[])).breaches(), []);
            assert_eq!(aborted().then(found(&[1])).breaches(), [DiscardedWriteSeen]);
        }
        let undone = || Script::on(X).then(Write(1)).and(X, Discard(2));
        assert_eq!(undone().then(found(&[1])).breaches(), []);
        assert_eq!(undone().then(found(&[1, 2])).breaches(), [DiscardedWriteSeen]);
    }
}
