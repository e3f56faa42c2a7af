//! The locks of one replica set, under random requests that may come late, twice or never.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use ring_core::cluster::lock::LockMode::{self, *};
use ring_core::cluster::lock::{Lock, LockScope};
use ring_core::cluster::replica_set::{ReplicaSet, Term};
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::TxnId;
use ring_core::document::key::{Key, Span};
use ring_core::document::version::NodeId;
use ring_core::protocol::locking::{ALL_NUMBERS, Acquire, LockNumber};
use ring_core::transport::lock_table::LockTable;

use crate::seed;

const TXNS: u32 = 5;

fn each_case(mut case: impl FnMut(&mut Rng)) {
    let first = seed::mixed_with(0x10c5);
    for seed in first..first + 200 {
        println!("seed {seed}");
        case(&mut Rng::with_seed(seed));
    }
}

fn txn(process: u32) -> TxnId {
    TxnId { node: NodeId(1), process, nonce: 0 }
}

/// Rows 0 and 1 share a slot.
fn row(number: u8, mode: LockMode) -> Lock {
    let key = Key {
        id: uuid::Uuid::from_u128(number.into()),
        ..Span::of_slot((number / 2).into()).first
    };
    Lock { collection: CollectionId(1), scope: LockScope::Row(key), mode }
}

fn any_lock(rng: &mut Rng) -> Lock {
    let lock = row(rng.u8(..3), rng.choice(LockMode::EACH).unwrap());
    match rng.u8(..8) {
        0 => lock.escalated(),
        1 => Lock { collection: CollectionId(2), ..lock },
        _ => lock,
    }
}

fn conflict(one: Lock, other: Lock) -> bool {
    let is_whole = |lock: Lock| lock == lock.escalated();
    (one.collection, one.slot()) == (other.collection, other.slot())
        && (one.scope == other.scope || is_whole(one) || is_whole(other))
        && one.mode.conflicts_with(other.mode)
}

#[derive(Default)]
struct Table(LockTable);

impl Table {
    /// Returns the processes that are in the way.
    fn ask(&mut self, process: u32, number: LockNumber, lock: Lock, queues: bool) -> Vec<u32> {
        let (set, queues) = (ReplicaSet::new([NodeId(1)]), queues.then_some(Duration::ZERO));
        let locks = vec![(number, lock)];
        let request = Acquire { set, term: Term::FIRST, txn: txn(process), locks, queues };
        let conflicts = self.0.acquire(&request, Duration::ZERO, 0);
        assert!(conflicts.iter().all(|(its, blockers)| *its == number && !blockers.is_empty()));
        conflicts.into_iter().flat_map(|(_, blockers)| blockers).map(|it| it.process).collect()
    }

    /// Returns the waits that are granted in turn.
    fn release(&mut self, process: u32, numbers: Range<LockNumber>) -> Vec<(u32, LockNumber)> {
        let granted = self.0.release(txn(process), &numbers).into_iter();
        granted.map(|(txn, number)| (txn.process, number)).collect()
    }

    fn holds(&self, process: u32, lock: Lock) -> bool {
        self.0.holds().any(|held| held == (txn(process), lock))
    }

    #[track_caller]
    fn assert_no_rivals(&self) {
        let holds = Vec::from_iter(self.0.holds());
        for (owner, lock) in &holds {
            let rival = holds.iter().find(|(other, its)| other != owner && conflict(*lock, *its));
            assert_eq!(rival, None, "{owner:?} holds {lock:?}");
        }
    }

    #[track_caller]
    fn assert_empty_after_all_end(mut self) {
        (0..TXNS).for_each(|process| drop(self.release(process, ALL_NUMBERS)));
        let owners = self.0.owners_since(Duration::MAX).count();
        assert_eq!((self.0.holds().count(), self.0.waits().count(), owners), (0, 0, 0));
    }
}

#[derive(Clone)]
enum Message {
    Acquire(LockNumber, Lock, bool),
    Release(Range<LockNumber>),
}

/// What a session knows.
#[derive(Clone, Default)]
struct Session {
    last_number: LockNumber,
    /// What it has asked for and not given back.
    wanted: Vec<(LockNumber, Lock)>,
    granted: BTreeSet<LockNumber>,
}

impl Session {
    fn next_message(&mut self, rng: &mut Rng) -> Message {
        if rng.u8(..3) == 0 {
            let kept = rng.u64(..=self.last_number) * rng.u64(..2);
            self.wanted.retain(|(number, _)| *number <= kept);
            return Message::Release(kept + 1..self.last_number + 1);
        }
        self.last_number += 1;
        let lock = any_lock(rng);
        self.wanted.push((self.last_number, lock));
        // Nobody waits for a slot.
        Message::Acquire(self.last_number, lock, lock != lock.escalated() && rng.u8(..4) > 0)
    }
}

fn deliver(table: &mut Table, sessions: &mut [Session], process: u32, message: Message) {
    let granted = match message {
        Message::Acquire(number, lock, queues) => Vec::from_iter(
            table.ask(process, number, lock, queues).is_empty().then_some((process, number)),
        ),
        Message::Release(numbers) => table.release(process, numbers),
    };
    for (process, number) in granted {
        sessions[process as usize].granted.insert(number);
    }
    table.assert_no_rivals();
    for (process, session) in (0..).zip(sessions) {
        let mut believed = session.wanted.iter().filter(|it| session.granted.contains(&it.0));
        assert!(believed.all(|&(_, lock)| table.holds(process, lock)), "{process} lost a lock");
    }
}

#[test]
fn late_and_repeated_messages_neither_share_a_lock_nor_take_one_away() {
    let mut grants = 0;
    each_case(|rng| {
        let (mut table, mut sessions) = (Table::default(), vec![Session::default(); TXNS as usize]);
        let mut sent = Vec::new();
        for _ in 0..60 {
            let process = rng.u32(..TXNS);
            sent.push((process, sessions[process as usize].next_message(rng)));
            let (process, message) =
                if rng.bool() { sent.last() } else { rng.choice(&sent) }.unwrap();
            deliver(&mut table, &mut sessions, *process, message.clone());
        }
        grants += sessions.iter().map(|it| it.granted.len()).sum::<usize>();
        table.assert_empty_after_all_end();
    });
    assert!(grants > 1000);
}

#[test]
fn a_session_waits_only_while_another_is_in_its_way_and_is_told_when_that_ends() {
    let mut waits_seen = 0;
    each_case(|rng| {
        let (mut table, mut sessions) = (Table::default(), vec![Session::default(); TXNS as usize]);
        for _ in 0..60 {
            let (process, before) = (rng.u32(..TXNS), Vec::from_iter(table.0.waits()));
            let session = &mut sessions[process as usize];
            let message = if before.iter().any(|wait| wait.txn == txn(process)) {
                // All that a waiter can do is give up.
                let (number, _) = session.wanted.pop().unwrap();
                Message::Release(number..number + 1)
            } else {
                session.next_message(rng)
            };
            deliver(&mut table, &mut sessions, process, message);

            let waits = Vec::from_iter(table.0.waits());
            waits_seen += waits.len();
            for wait in &waits {
                let claims = table.0.holds().chain(waits.iter().map(|it| (it.txn, it.lock)));
                let rivals = BTreeSet::from_iter(
                    claims.filter(|it| conflict(it.1, wait.lock)).map(|it| it.0),
                );
                assert!(!wait.blockers.is_empty() && !wait.blockers.contains(&wait.txn));
                assert!(wait.blockers.iter().all(|blocker| rivals.contains(blocker)));
            }
            for ended in before.iter().filter(|it| waits.iter().all(|wait| wait.txn != it.txn)) {
                let session = &sessions[ended.txn.process as usize];
                assert!(
                    ended.txn == txn(process) || session.granted.contains(&session.last_number)
                );
            }
        }
        table.assert_empty_after_all_end();
    });
    assert!(waits_seen > 1000);
}

#[test]
fn writers_get_a_row_in_the_order_in_which_they_first_asked() {
    each_case(|rng| {
        let (mut table, mut order) = (Table::default(), Vec::from_iter(0..TXNS));
        rng.shuffle(&mut order);
        let locks = Vec::from_iter(
            order.iter().map(|_| row(0, rng.choice([NoKeyExclusive, Exclusive]).unwrap())),
        );
        for (at, &process) in order.iter().enumerate() {
            assert_eq!(table.ask(process, 1, locks[at], true).len(), at);
            // One who asks again keeps its place.
            let again = rng.usize(..=at);
            assert_eq!(table.ask(order[again], 1, locks[again], true).len(), again);
        }
        assert_eq!(table.release(order.remove(rng.usize(1..order.len())), ALL_NUMBERS), []);
        for pair in order.windows(2) {
            assert_eq!(table.release(pair[0], ALL_NUMBERS), [(pair[1], 1)]);
        }
    });
}

#[test]
fn a_stream_of_operations_does_not_starve_an_update() {
    let mut table = Table::default();
    assert_eq!([0, 1].map(|it| table.ask(it, 1, row(0, Operate), true).len()), [0, 0]);
    assert_eq!(table.ask(2, 1, row(0, NoKeyExclusive), true), [0, 1]);
    assert_eq!([3, 4].map(|it| table.ask(it, 1, row(0, Operate), true)), [[2], [2]]);
    assert_eq!(table.release(0, ALL_NUMBERS), []);
    assert_eq!(table.release(1, ALL_NUMBERS), [(2, 1)]);
    assert_eq!(table.release(2, ALL_NUMBERS), [(3, 1), (4, 1)]);
}

#[test]
fn a_holders_upgrade_and_a_share_lock_pass_the_queue() {
    let mut table = Table::default();
    table.ask(0, 1, row(0, Share), true);
    assert_eq!(table.ask(1, 1, row(0, Exclusive), true), [0]);
    assert!(table.ask(2, 1, row(0, Share), true).is_empty());
    assert_eq!(table.ask(0, 2, row(0, Exclusive), true), [2]);
    assert_eq!(table.release(2, ALL_NUMBERS), [(0, 2)]);
    assert_eq!(table.release(0, 2..3), []);
    assert_eq!(table.release(0, ALL_NUMBERS), [(1, 1)]);
}

#[test]
fn a_lock_on_a_slot_covers_its_rows_and_passes_no_waiter() {
    let (mut table, slot) = (Table::default(), row(0, Exclusive).escalated());
    table.ask(0, 1, row(0, Exclusive), true);
    assert_eq!(table.ask(1, 1, slot, false), [0]);
    table.ask(1, 2, row(0, Exclusive), true);
    assert_eq!(table.ask(0, 2, slot, false), [1]);
    table.release(1, ALL_NUMBERS);
    assert!(table.ask(0, 3, slot, false).is_empty());
    assert_eq!(table.ask(2, 1, row(1, KeyShare), true), [0]);
    assert!(table.ask(3, 1, row(2, Exclusive), true).is_empty());
    assert_eq!(table.release(0, 3..4), [(2, 1)]);
    assert!(table.holds(0, row(0, Exclusive)));
}

#[test]
fn survivors_hold_their_locks_together_until_each_is_decided() {
    let lock = row(0, Exclusive);
    let mut table = Table(LockTable::new(&[0, 1].map(|it| (txn(it), vec![lock])), Duration::ZERO));
    assert_eq!(table.ask(2, 1, lock, true), [0, 1]);
    // A rollback to a savepoint that comes late.
    assert_eq!(table.release(0, 1..9), []);
    assert_eq!(table.release(1, ALL_NUMBERS), []);
    assert_eq!(table.release(0, ALL_NUMBERS), [(2, 1)]);
}
