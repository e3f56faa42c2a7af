//! Judges the books by the rows that the replicas have agreed on in the end.

use std::collections::BTreeMap;

use super::books::{Account, Books, Hold, Number, Row, Step};
use crate::history::{CoveragePoint, DocumentId, Fate, Promise, Tick, Violation};
use crate::world::World;

pub fn all(world: &World, books: &Books) {
    let account_of = |id: &DocumentId| {
        let copy = world.members().find_map(|node| node.disk.borrow().copies.get(id).cloned());
        (*id, copy.map(|copy| Account::of(&copy.content)).unwrap_or_default())
    };
    let accounts: BTreeMap<_, _> = books.rows.keys().map(account_of).collect();
    let fates: Vec<Fate> = books.transactions.iter().map(|it| it.trace.fate(world)).collect();
    let mut is_committed: Vec<bool> =
        fates.iter().map(|fate| matches!(fate, Fate::Acknowledged(_))).collect();
    for (id, row) in &books.rows {
        for (_, step) in row.steps.iter().enumerate().filter(|it| counts(accounts[id], it.0)) {
            let number = step.transaction;
            if fates[number] == Fate::InDoubt && !std::mem::replace(&mut is_committed[number], true)
            {
                world.history().count(CoveragePoint::WonInDoubt);
            }
        }
    }
    let mut judge = Judge { books, fates, is_committed, violations: Vec::new() };
    let known_since = judge.known_since();
    for (&id, row) in &books.rows {
        judge.final_row(id, row, accounts[&id]);
        judge.readings(id, row, &known_since);
    }
    judge.holds();
    let mut history = world.history();
    history.violations.extend(judge.violations);
    history.violations.sort_by_key(|violation| violation.tick);
}

fn counts(account: Account, step: usize) -> bool {
    account.counter.count_of(step) > 0
}

/// The vectors go by the number of the transaction.
struct Judge<'a> {
    books: &'a Books,
    fates: Vec<Fate>,
    /// Whether it was acknowledged, or was in doubt and has left some step.
    is_committed: Vec<bool>,
    violations: Vec<Violation>,
}

impl Judge<'_> {
    fn broke(&mut self, promise: Promise, id: DocumentId, tick: Tick, what: String) {
        self.violations.push(Violation { promise, document: Some(id), tick, what });
    }

    fn commit_began(&self, number: Number) -> Tick {
        self.books.transactions[number].commit_began.unwrap_or(Tick::MAX)
    }

    fn stands(&self, step: &Step) -> bool {
        self.is_committed[step.transaction] && !step.is_undone
    }

    /// A row has exactly the steps of the committed transactions, and the sum of their amounts.
    fn final_row(&mut self, id: DocumentId, row: &Row, account: Account) {
        let before = self.violations.len();
        for (at, step) in row.steps.iter().enumerate() {
            let fate = self.fates[step.transaction];
            let (promise, what) = match (self.stands(step), account.counter.count_of(at)) {
                (true, 1) | (false, 0) => continue,
                (true, 0) if fate == Fate::InDoubt => {
                    (Promise::Atomicity, "is missing, unlike others")
                }
                (true, 0) => (Promise::NoLostUpdates, "is lost"),
                (true, _) => (Promise::CountsOnce, "counts twice"),
                (false, _) => (Promise::Atomicity, "counts"),
            };
            let tick = self.commit_began(step.transaction);
            self.broke(promise, id, tick, format!("step {at} {what}: {step:?}, {fate:?}"));
        }
        let due: i64 = row.steps.iter().filter(|it| self.stands(it)).map(|it| it.amount).sum();
        if due != account.balance && self.violations.len() == before {
            let what = format!("the balance is {}, and not {due}", account.balance);
            self.broke(Promise::NoLostUpdates, id, Tick::MAX, what);
        }
    }

    /// For each transaction, when it was first acknowledged, or seen by another in any of its rows.
    fn known_since(&self) -> Vec<Tick> {
        let acknowledged =
            |fate: &Fate| if let Fate::Acknowledged(at) = fate { *at } else { Tick::MAX };
        let mut known: Vec<Tick> = self.fates.iter().map(acknowledged).collect();
        for Row { steps, readings } in self.books.rows.values() {
            for reading in readings {
                for (at, &Step { transaction, .. }) in steps.iter().enumerate() {
                    if transaction != reading.reader && reading.counter.count_of(at) > 0 {
                        known[transaction] = reading.ended.min(known[transaction]);
                    }
                }
            }
        }
        known
    }

    /// A read has only what commits, and the whole of each transaction that was known before it.
    fn readings(&mut self, id: DocumentId, row: &Row, known_since: &[Tick]) {
        for reading in &row.readings {
            // One that has lost its lock may read its own write, which hides those of its rival.
            let is_own = |(at, step): (usize, &Step)| {
                step.transaction == reading.reader && reading.counter.count_of(at) > 0
            };
            let is_fresh =
                self.is_committed[reading.reader] || !row.steps.iter().enumerate().any(is_own);
            let others =
                row.steps.iter().enumerate().filter(|it| it.1.transaction != reading.reader);
            for (at, step) in others {
                let (promise, what) = match reading.counter.count_of(at) {
                    0 if is_fresh
                        && !step.is_undone
                        && known_since[step.transaction] < reading.began =>
                    {
                        (Promise::FreshReads, "misses")
                    }
                    0 => continue,
                    _ if self.commit_began(step.transaction) > reading.ended => {
                        (Promise::Atomicity, "has a dirty read of")
                    }
                    _ if !self.stands(step) => (Promise::Atomicity, "has an aborted read of"),
                    1 => continue,
                    _ => (Promise::CountsOnce, "has twice"),
                };
                let what = format!("transaction {} {what} step {at}: {step:?}", reading.reader);
                self.broke(promise, id, reading.ended, what);
            }
        }
    }

    /// Of two that commit, neither is granted a lock while the other has a conflicting one and has
    /// yet to begin its commit.
    fn holds(&mut self) {
        let mut by_row = BTreeMap::<DocumentId, Vec<(Number, Hold)>>::new();
        for (number, it) in self.books.transactions.iter().enumerate() {
            for hold in it.holds.iter().filter(|_| self.is_committed[number]) {
                by_row.entry(hold.row).or_default().push((number, *hold));
            }
        }
        for (id, holds) in by_row {
            for &(first, held) in &holds {
                let span = held.since..self.commit_began(first);
                let is_rival = |(second, hold): &&(Number, Hold)| {
                    *second != first
                        && span.contains(&hold.since)
                        && hold.mode.conflicts_with(held.mode)
                };
                if let Some((second, hold)) = holds.iter().find(is_rival) {
                    let what = format!("{second} got {hold:?} while {first} had {held:?}");
                    self.broke(Promise::LocksExclude, id, hold.since, what);
                }
            }
        }
    }
}
