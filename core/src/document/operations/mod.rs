//! Operations on one field: increments, and changes to a set or a list. `merge` joins their
//! journals, and must never count an operation twice.
//!
//! A field's value is the result of applying its operations, in the order of their stamps, to the
//! value last assigned. An operation that meets a value of another type does nothing. Each is kept
//! until the GC watermark has passed it, because a put from a node that is away may belong between
//! any two.
//!
//! So a hot counter gathers increments without end while a node is down. Its [`Journal`] lists only
//! the last few, and has a [`Tally`] of the older ones, which each replica keeps in
//! `replica::archive`. Two journals can be joined as they are if their tallies stand for the same
//! increments, which is the usual case. Otherwise more increments are first listed from the
//! archive.

pub mod elements;
pub mod number;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;

use super::version::{Micros, Stamp};
use super::{codec, json};
use elements::ElementChange;
use number::{MAX_NUMBER_LENGTH, Number};

/// How many unfolded increments a document may have. The limit exists because a replica that was
/// away gets them all in one message.
pub const MAX_INCREMENTS: u64 = 1_000_000;
/// Increments are archived this many at a time.
const CHUNK: usize = 32;
/// This many increments stay listed, so that one which arrives out of order seldom needs the
/// archive.
const ALWAYS_LISTED: usize = 8;
const OPERATION_BYTES: usize = 32;

/// All that one transaction did to one field.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operation {
    Increment(Number),
    Elements(Vec<ElementChange>),
}

impl Operation {
    /// Combines this with a `later` operation of the same transaction. `later` was checked against
    /// the value that this one left, so if their kinds differ, this one did nothing and is dropped.
    #[must_use]
    pub fn then(self, later: Operation) -> Operation {
        match (self, later) {
            (Self::Increment(one), Self::Increment(next)) => {
                Self::Increment(Number::sum([&one, &next]))
            }
            (Self::Elements(mut one), Self::Elements(next)) => {
                one.extend(next);
                Self::Elements(one)
            }
            (_, later) => later,
        }
    }

    /// Whether the operation applies to a field with this value.
    pub fn fits(&self, value: &str) -> bool {
        match self {
            Self::Increment(_) => counter(value).is_some(),
            Self::Elements(_) => value.starts_with('['),
        }
    }

    /// For an error message: the type that `value` has, and the type that the operation needs.
    pub fn misfit(&self, value: &str) -> (&'static str, &'static str) {
        let found = match json::kind_of(value) {
            "a number" if value.len() > MAX_NUMBER_LENGTH => "a number of more than 100,000 digits",
            kind => kind,
        };
        (found, if self.step().is_some() { "a counter" } else { "a set or a list" })
    }

    /// The result of applying the operation to a field, which may be absent.
    pub fn over(&self, value: Option<&str>) -> Option<String> {
        applied(value, std::iter::once(self))
    }

    /// Whether the operation gives an absent field a value.
    pub fn creates(&self) -> bool {
        self.first_value().is_some()
    }

    fn first_value(&self) -> Option<&'static str> {
        let makes_array = |change: &ElementChange| !matches!(change, ElementChange::Remove(_));
        match self {
            Self::Increment(_) => Some("0"),
            Self::Elements(changes) => changes.iter().any(makes_array).then_some("[]"),
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Increment(step) => OPERATION_BYTES + step.as_str().len(),
            Self::Elements(changes) => {
                changes.iter().map(|change| OPERATION_BYTES + change.value().len()).sum()
            }
        }
    }

    fn step(&self) -> Option<&Number> {
        if let Self::Increment(step) = self { Some(step) } else { None }
    }

    fn changes(&self) -> &[ElementChange] {
        if let Self::Elements(changes) = self { changes } else { &[] }
    }
}

fn counter(value: &str) -> Option<Number> {
    (value.len() <= MAX_NUMBER_LENGTH).then(|| value.to_string().try_into().ok())?
}

fn applied<'o>(
    value: Option<&'o str>,
    operations: impl Iterator<Item = &'o Operation> + Clone,
) -> Option<String> {
    let value = value.or_else(|| operations.clone().find_map(Operation::first_value))?;
    Some(if let Some(start) = counter(value) {
        let steps = operations.filter_map(Operation::step).map(|step| step as &Number);
        Number::sum(steps.chain([&start])).as_str().into()
    } else if let Some(start) = json::elements_of(value) {
        elements::changed(start, operations.flat_map(Operation::changes))
    } else {
        value.into()
    })
}

/// A summary of a field's oldest increments, from the first on and with none left out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tally {
    count: u64,
    /// A hash of the increments' stamps, in order.
    hash: u64,
    sum: Number,
    first: Stamp,
    pub(crate) last: Stamp,
}

impl Tally {
    fn extended(earlier: Option<&Tally>, increments: &[(Stamp, Number)]) -> Option<Tally> {
        let (Some(&(first, _)), Some(&(last, _))) = (increments.first(), increments.last()) else {
            return earlier.cloned();
        };
        let chain = |hash, &(stamp, _): &(Stamp, Number)| {
            SipHasher24::new().hash(&codec::encode(&(hash, stamp)))
        };
        let steps = increments.iter().map(|(_, step)| step);
        Some(Tally {
            count: earlier.map_or(0, |it| it.count).saturating_add(increments.len() as u64),
            hash: increments.iter().fold(earlier.map_or(0, |it| it.hash), chain),
            sum: Number::sum(steps.chain(earlier.map(|it| &it.sum))),
            first: earlier.map_or(first, |it| it.first),
            last,
        })
    }
}

/// One archived run of increments, with the tally of all the increments before it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    earlier: Option<Tally>,
    increments: Vec<(Stamp, Number)>,
}

/// A field's operations since it was last assigned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Journal {
    /// The value last assigned, to which the operations apply. None if the field was absent.
    #[serde(deserialize_with = "json::optional_value_text")]
    pub under: Option<String>,
    pub(crate) older: Option<Tally>,
    pub(super) listed: BTreeMap<Stamp, Operation>,
}

impl Journal {
    pub fn over(under: Option<String>) -> Journal {
        Journal { under, ..Journal::default() }
    }

    pub fn of(stamp: Stamp, operation: Operation) -> Journal {
        Journal { listed: [(stamp, operation)].into(), ..Journal::default() }
    }

    pub fn value(&self) -> Option<String> {
        let Some(Tally { first, sum, .. }) = &self.older else {
            return applied(self.under.as_deref(), self.listed.values());
        };
        // Increments commute, and only the first can decide the field's type.
        let as_one = Operation::Increment(sum.clone());
        let [before, after] = [self.listed.range(..first), self.listed.range(first..)]
            .map(|range| range.map(|(_, operation)| operation));
        applied(self.under.as_deref(), before.chain([&as_one]).chain(after))
    }

    /// Whether the field holds an object, to which no operation does anything.
    pub fn is_over_object(&self) -> bool {
        self.under.as_deref().is_some_and(json::is_object)
    }

    /// The first stamp and the last, unless the journal is empty.
    pub fn span(&self) -> Option<(Stamp, Stamp)> {
        let listed = self.listed.keys().next().into_iter().chain(self.listed.keys().next_back());
        let ends = listed.chain(self.older.iter().flat_map(|older| [&older.first, &older.last]));
        Some((*ends.clone().min()?, *ends.max()?))
    }

    pub fn unlisted_count(&self) -> u64 {
        self.older.as_ref().map_or(0, |older| older.count)
    }

    pub fn bytes(&self) -> usize {
        self.under.as_ref().map_or(0, String::len) + self.listed_bytes()
    }

    pub fn listed_bytes(&self) -> usize {
        self.listed.values().map(Operation::bytes).sum()
    }

    /// Whether this journal is certain to have all of `other`'s operations that follow `floor`.
    pub fn covers(&self, other: &Journal, floor: Option<Stamp>) -> bool {
        let is_covered = |stamp: &Stamp| Some(*stamp) <= floor || self.listed.contains_key(stamp);
        other.older.as_ref().is_none_or(|its| Some(its.last) <= floor || self.older == other.older)
            && other.listed.keys().all(is_covered)
    }

    /// Whether [`Self::join`] can tell which increments the two journals have in common.
    pub fn joins_exactly(&self, other: &Journal, floor: Option<Stamp>) -> bool {
        let is_split = |older: &Tally| Some(older.first) <= floor && floor < Some(older.last);
        if self.older.iter().chain(&other.older).any(is_split) {
            return false;
        }
        let (ahead, behind) =
            if self.reach(floor) >= other.reach(floor) { (self, other) } else { (other, self) };
        let Some(last) = ahead.reach(floor) else { return true };
        let is_within = |(stamp, _): &(Stamp, Number)| *stamp <= last;
        let listed = behind.increments().filter(|(stamp, _)| Some(*stamp) > floor);
        let listed: Vec<_> = listed.take_while(is_within).collect();
        let earlier = behind.older.as_ref().filter(|_| behind.reach(floor).is_some());
        Tally::extended(earlier, &listed).is_none_or(|its| Some(its) == ahead.older)
    }

    /// The operations of both journals that follow `floor`, over this one's assigned value. Unless
    /// the two [join exactly](Self::joins_exactly), old increments may be left out. None ever
    /// counts twice.
    #[must_use]
    pub fn join(mut self, mut other: Journal, floor: Option<Stamp>) -> Journal {
        let olders = self.older.into_iter().chain(other.older);
        let older = olders.filter(|it| Some(it.first) > floor).max_by_key(|it| (it.last, it.count));
        let last = older.as_ref().map(|older| older.last);
        self.listed.append(&mut other.listed);
        self.listed.retain(|&stamp, operation| {
            Some(stamp) > floor && (Some(stamp) > last || operation.step().is_none())
        });
        Journal { older, ..self }
    }

    /// The stamp of the last operation at or before `time`, and the value that it left. None if
    /// there is no such operation, or if `time` falls inside the tally.
    pub fn until(&self, time: Micros) -> Option<(Stamp, Option<String>)> {
        let listed = self.listed.iter().take_while(|(stamp, _)| stamp.time <= time);
        let early = Journal {
            under: self.under.clone(),
            older: self.older.clone().filter(|older| older.first.time <= time),
            listed: listed.map(|(stamp, operation)| (*stamp, operation.clone())).collect(),
        };
        let (_, last) = early.span().filter(|(_, last)| last.time <= time)?;
        Some((last, early.value()))
    }

    /// Moves as many increments as possible into the tally, and returns them as chunks to archive.
    /// The result depends only on which increments the journal has, so replicas reach the same
    /// form.
    pub fn shorten(&mut self) -> Vec<Chunk> {
        let increments: Vec<_> = self.increments().collect();
        let to_archive = &increments[..increments.len().saturating_sub(ALWAYS_LISTED)];
        let archive = |increments: &[(Stamp, Number)]| {
            increments.iter().for_each(|(stamp, _)| drop(self.listed.remove(stamp)));
            let older = Tally::extended(self.older.as_ref(), increments);
            Chunk {
                earlier: std::mem::replace(&mut self.older, older),
                increments: increments.into(),
            }
        };
        to_archive.chunks_exact(CHUNK).map(archive).collect()
    }

    /// Undoes the last step of [`Self::shorten`]. Returns false, and does nothing, if that step
    /// produced a different chunk.
    pub fn lengthen(&mut self, Chunk { earlier, increments }: Chunk) -> bool {
        let is_last = Tally::extended(earlier.as_ref(), &increments) == self.older;
        if is_last {
            let listed = increments.into_iter().map(|(at, step)| (at, Operation::Increment(step)));
            self.listed.extend(listed);
            self.older = earlier;
        }
        is_last
    }

    /// This journal without its tally.
    #[must_use]
    pub fn listed_only(self) -> Journal {
        Journal { older: None, ..self }
    }

    pub(crate) fn archived_chunks(&self) -> u64 {
        self.unlisted_count() / CHUNK as u64
    }

    /// The stamp of the tally's last increment, if it follows `floor`.
    fn reach(&self, floor: Option<Stamp>) -> Option<Stamp> {
        self.older.as_ref().map(|older| older.last).filter(|&last| Some(last) > floor)
    }

    fn increments(&self) -> impl Iterator<Item = (Stamp, Number)> {
        self.listed
            .iter()
            .filter_map(|(stamp, operation)| Some((*stamp, operation.step()?.clone())))
    }
}
