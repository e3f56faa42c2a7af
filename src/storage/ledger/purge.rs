//! Purges and counts finished records, oldest first. Only the maintenance worker does so.
//!
//! While an old snapshot keeps the purged rows from being removed, each scan resumes where the last
//! one ended. A record that turns up behind that point waits until the snapshot is gone.

use std::cell::Cell;
use std::ops::ControlFlow::{Break, Continue};

use super::records::{FINISHED, round_column};
use crate::pg::indexed::Comparison::{AtLeast, AtMost, Equal};
use crate::pg::indexed::{Condition, Scan, Snapshot, with_snapshot};
use crate::pg::xact;

const ROUND: i16 = 4;
const XACT: i16 = 5;

#[derive(Clone, Copy, Default)]
struct Position {
    round: i64,
    xact: i64,
}

thread_local! {
    /// The last record purged, and the transaction that did it.
    static LAST: Cell<Option<(Position, u64)>> = const { Cell::new(None) };
}

fn start(snapshot: &Snapshot) -> Position {
    LAST.get().filter(|&(_, by)| !snapshot.is_past(by)).map(|(at, _)| at).unwrap_or_default()
}

fn by_age(conditions: &[Condition]) -> Scan<'_> {
    Scan { index: Some("finished_records_by_age"), ..Scan::of(FINISHED, conditions) }
}

pub(super) fn purge(before_round: u64, limit: u32) -> u32 {
    with_snapshot(|snapshot| {
        let (from, mut last, mut places) = (start(snapshot), None, Vec::new());
        let old_enough = (ROUND, AtMost, round_column(before_round) - 1);
        let rest_of_round = [old_enough, (ROUND, Equal, from.round), (XACT, AtLeast, from.xact)];
        let later_rounds = [old_enough, (ROUND, AtLeast, from.round + 1)];
        for conditions in [&rest_of_round[..], &later_rounds] {
            snapshot.scan(Scan { is_for_delete: true, ..by_age(conditions) }, |row, place| {
                if places.len() == limit as usize {
                    return Break(());
                }
                places.push(place);
                last = Some(Position { round: row.get(ROUND.into()), xact: row.get(XACT.into()) });
                Continue(())
            });
        }
        if let Some(last) = last {
            snapshot.delete(FINISHED, &places);
            LAST.set(Some((last, xact::number())));
        }
        places.len() as u32
    })
}

pub(super) fn count(limit: u32) -> u32 {
    with_snapshot(|snapshot| {
        let (conditions, mut count) = (&[(ROUND, AtLeast, start(snapshot).round)], 0);
        snapshot.scan(Scan { is_backward: true, ..by_age(conditions) }, |_, _| {
            count += 1;
            if count < limit { Continue(()) } else { Break(()) }
        });
        count.min(limit)
    })
}
