//! Judges a history. Each checker's tests put in the fault that it is there to find.

mod banks;
pub mod calls;
mod families;
mod lists;
mod registers;
pub mod replicas;
#[cfg(test)]
mod script;
mod tallies;

use std::collections::BTreeMap;

use crate::history::{Act, Call, History, Subject, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Breach {
    LostWrite,
    /// A read missed an earlier write, or went back in time.
    StaleRead,
    DeletedCameBack,
    /// A write showed that was rolled back, or refused with nothing written.
    DiscardedWriteSeen,
    /// A read gave what nobody had written by then.
    Invented,
    CountedTwice,
    /// Two transactions built on the same state of a row, so that one overwrote the other.
    LostUpdate,
    /// One write of a transaction was seen, and after that another of them was missed.
    HalfTransaction,
    /// A read gave what a transaction had not committed yet, or a state in the middle of one.
    DirtyRead,
    /// A transfer was lost in part, or counted from a balance that was out of date.
    BooksDoNotBalance,
    LiveParentsChildSwept,
    ReplicasDiffer,
    UnexpectedError,
    Hang,
    /// Nearly all calls of one kind failed, so the run shows nothing about them.
    NoProgress,
    Crash,
}

#[derive(Debug)]
pub struct Violation {
    pub breach: Breach,
    pub subject: Option<Subject>,
    /// When the calls that show it began.
    pub witnesses: Vec<Time>,
    pub what: String,
}

impl Violation {
    /// One that no single document or call shows.
    fn of_run(breach: Breach, what: String) -> Self {
        Self { breach, subject: None, witnesses: Vec::new(), what }
    }
}

/// What one call did to one subject.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub call: &'a Call,
    pub act: &'a Act,
}

/// A checker's finding on one subject.
type Verdict<'a> = Result<(), (Breach, Vec<Step<'a>>)>;

/// Each subject's steps, in the order in which they began.
pub fn by_subject(history: &History) -> BTreeMap<Subject, Vec<Step<'_>>> {
    let mut subjects = BTreeMap::<_, Vec<Step>>::new();
    for call in &history.calls {
        for (subject, act) in &call.acts {
            subjects.entry(*subject).or_default().push(Step { call, act });
        }
    }
    subjects.values_mut().for_each(|steps| steps.sort_by_key(|step| step.call.began));
    subjects
}

/// The first violation on each subject, and those of single calls.
pub fn violations(history: &History) -> Vec<Violation> {
    let subjects = by_subject(history);
    let sightings = lists::Sightings::among(&subjects);
    let judge = |(&subject, steps): (&Subject, &Vec<Step>)| {
        let verdict = reads_were_written(steps).and_then(|()| match subject {
            Subject::Register { .. } => registers::check(history, steps),
            Subject::Tally(..) => tallies::check(history, steps),
            Subject::Family(_) => families::check(history, steps),
            Subject::List(_) => lists::check(history, &sightings, steps),
            Subject::Bank(_) => banks::check(steps),
        });
        let (breach, steps) = verdict.err()?;
        let witnesses = steps.iter().map(|step| step.call.began).collect();
        Some(Violation { breach, subject: Some(subject), witnesses, what: format!("{subject:?}") })
    };
    subjects.iter().filter_map(judge).chain(calls::check(history)).collect()
}

/// Whatever a read gives was written, by a call that had begun and that was not taken back.
fn reads_were_written<'a>(steps: &[Step<'a>]) -> Verdict<'a> {
    let writes: BTreeMap<u64, Step> = (steps.iter())
        .filter_map(|&step| match *step.act {
            Act::Write(value) | Act::Discard(value) => Some((value, step)),
            _ => None,
        })
        .collect();
    for &read in steps {
        let values = match read.act {
            Act::Read(value) => value.as_slice(),
            Act::Found(items) | Act::Logged(items) => items,
            Act::Mangled(_) => return Err((Breach::Invented, vec![read])),
            Act::Write(_) | Act::Delete | Act::Discard(_) | Act::Balances(_) => continue,
        };
        for value in values {
            match writes.get(value) {
                Some(&write) if write.call.is_refused() || matches!(write.act, Act::Discard(_)) => {
                    return Err((Breach::DiscardedWriteSeen, vec![write, read]));
                }
                Some(write) if write.call.began < read.call.ended => {}
                _ => return Err((Breach::Invented, vec![read])),
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::script::{REGISTER, Script};
    use super::*;

    #[test]
    fn a_write_that_was_rolled_back_or_refused_must_not_be_seen() {
        let seen = |script: Script| script.then(Act::Read(Some(1))).breaches();
        let script = || Script::on(REGISTER);
        assert_eq!(seen(script().then(Act::Discard(1))), [Breach::DiscardedWriteSeen]);
        assert_eq!(
            seen(script().then(Act::Write(1)).failing("53000")),
            [Breach::DiscardedWriteSeen]
        );
        assert_eq!(seen(script().then(Act::Write(1)).failing("40003")), []);
    }

    #[test]
    fn a_value_from_nowhere_or_from_the_future_is_found() {
        let read = || Script::on(REGISTER).then(Act::Read(Some(1)));
        assert_eq!(read().breaches(), [Breach::Invented]);
        assert_eq!(read().then(Act::Write(1)).breaches(), [Breach::Invented]);
        assert_eq!(read().meanwhile(Act::Write(1)).breaches(), []);
        assert_eq!(
            Script::on(REGISTER).then(Act::Mangled("1e2".into())).breaches(),
            [Breach::Invented]
        );
    }
}
