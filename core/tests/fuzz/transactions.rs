//! What sound peers say about locks and transactions, and the work that `replies` damages it for.

use std::time::Duration;

use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::State;
use ring_core::cluster::transaction::{Decision, Record, RecoveryBallot, Share, TxnId, Vote};
use ring_core::coordinator::locks::{Locks, WaitPolicy};
use ring_core::coordinator::{recovery, terms};
use ring_core::ports::host::Host;
use ring_core::ports::ledger::Session;
use ring_core::protocol::copies::Write;
use ring_core::protocol::leasing::{LeaseReply, LeaseRequest};
use ring_core::protocol::locking::{LockReply, LockRequest, SessionStatus, Wait};
use ring_core::protocol::message::{Reply, Request};
use ring_core::protocol::staging::{Decided, LedgerReply, LedgerRequest, Mark, Part};

use crate::messages::assert_every_kind;
use crate::replies::USERS;
use crate::samples::{self, TERM, key, opening, replica_set, seal, txn};
use crate::uses;

const BALLOT: RecoveryBallot = RecoveryBallot { term: TERM, number: 1, nonce: 2 };

fn share() -> Share {
    let vote = Some(Vote { ballot: Some(BALLOT), is_yes: true });
    Share { parts: 1, seal: Some(seal(USERS)), fence: Some(BALLOT), vote }
}

pub fn record(state: &State) -> Record {
    let set = || replica_set(state);
    Record {
        round: Some(0),
        manifest: vec![set()],
        shares: [(set(), share())].into(),
        parts: 1,
        decision: Some(Decision::Commit),
        unconfirmed: [set()].into(),
        has_copied_parts: true,
    }
}

pub fn reply_to(request: &Request, state: &State, turn: usize) -> Reply {
    let txn = txn(state, 1);
    match request {
        Request::StrongRead(_) => {
            let mark = Mark { txn, part: 0, is_committed: turn.is_multiple_of(2) };
            Reply::Ledger(LedgerReply::Marked(vec![mark]))
        }
        Request::Stage(_) if turn % 16 == 1 => Reply::Ledger(LedgerReply::Refused),
        Request::Stage(_) if turn % 16 == 2 => Reply::Ledger(LedgerReply::Incomplete),
        Request::Learn(_) if turn % 4 == 1 => Reply::Ledger(LedgerReply::Unmerged),
        Request::Ledger(it) => ledger_reply(it, state, turn).map_or(Reply::Done, Reply::Ledger),
        Request::Locking(it) => lock_reply(it, state, turn).map_or(Reply::Done, Reply::Locking),
        Request::AreOpen(txns) | Request::AreOpenOn(_, txns) => {
            Reply::AreOpen(vec![turn.is_multiple_of(2); txns.len()])
        }
        Request::Sessions => {
            Reply::Sessions(vec![SessionStatus { process: 1, txn: Some(txn), blocked_by: vec![2] }])
        }
        Request::Leasing(request) => Reply::Leasing(match request {
            LeaseRequest::Grant(_) => LeaseReply::Granted(Some(1)),
            LeaseRequest::Revoke(_) => {
                LeaseReply::Revoked(turn.is_multiple_of(3).then_some(Duration::from_secs(1)))
            }
            LeaseRequest::Writers => LeaseReply::Writers(vec![1]),
        }),
        _ => Reply::Done,
    }
}

fn ledger_reply(request: &LedgerRequest, state: &State, turn: usize) -> Option<LedgerReply> {
    let (txn, set, round) = (txn(state, 1), replica_set(state), Some(0));
    Some(match request {
        LedgerRequest::Terms(sets) => LedgerReply::Terms(vec![TERM; sets.len()]),
        LedgerRequest::Unfinished => LedgerReply::Unfinished(vec![(txn, record(state))]),
        LedgerRequest::Purge => LedgerReply::Purged { has_more: false, wants_round: true },
        _ if turn % 32 == 1 => {
            LedgerReply::Decided(Decided { txn, decision: Decision::Abort, round })
        }
        _ if turn % 32 == 2 => LedgerReply::Superseded(TERM),
        _ if turn % 32 == 3 => LedgerReply::Outbid(BALLOT),
        LedgerRequest::Claim(..) => LedgerReply::Claimed {
            opening: opening(state),
            yes: vec![(txn, share())],
            committed: vec![samples::txn(state, 2)],
        },
        LedgerRequest::Inquire(..) => LedgerReply::Term { promised: TERM, opening: opening(state) },
        LedgerRequest::Fence(..) => {
            let share = if turn.is_multiple_of(2) { share() } else { Share::default() };
            LedgerReply::Fenced { share, round, manifest: vec![set] }
        }
        LedgerRequest::Fetch(_, _, first) => {
            let (document, needs_base) = (samples::documents().remove(0), None);
            let write = Write { collection: USERS, key: key(1), document, needs_base, round: 0 };
            let part = Part { number: *first, set, writes: vec![write] };
            LedgerReply::Parts(vec![part], (*first == 0).then_some(1))
        }
        LedgerRequest::Open(..) | LedgerRequest::Verdict(..) | LedgerRequest::Ended(_) => {
            return None;
        }
    })
}

fn lock_reply(request: &LockRequest, state: &State, turn: usize) -> Option<LockReply> {
    let (txn, lock) = (txn(state, 1), seal(USERS).locks[0]);
    Some(match request {
        LockRequest::Acquire(_) if turn % 4 == 1 => LockReply::Unmanaged,
        LockRequest::Acquire(acquire) => {
            let conflicts = acquire.locks.iter().take(turn % 3).map(|it| (it.0, vec![txn]));
            LockReply::Conflicts(conflicts.collect())
        }
        LockRequest::Nominate(..) if turn % 4 == 1 => LockReply::Managed(TERM),
        LockRequest::Nominate(..) => LockReply::Nominated(TERM),
        LockRequest::Owners(_) => LockReply::Owners(vec![(replica_set(state), txn)]),
        LockRequest::Waits => {
            let (blockers, deadlock_timeout) = (vec![txn], Duration::from_secs(1));
            LockReply::Waits(vec![(
                replica_set(state),
                TERM,
                vec![Wait { txn, lock, blockers, since: 1, deadlock_timeout }],
            )])
        }
        LockRequest::Holds => LockReply::Holds(vec![(txn, lock)]),
        _ => return None,
    })
}

struct Client;

impl Session for Client {
    fn process(&self) -> u32 {
        2
    }

    fn announce(&self, _: TxnId) {}
}

pub async fn some_work(host: &impl Host) {
    let cluster = &host.cluster();
    let set = replica_set(cluster);
    let policy = match host.random() % 6 {
        0 | 1 => {
            return drop(
                recovery::decide(host, cluster, txn(cluster, 1), [set].into(), None).await,
            );
        }
        2 => return drop(terms::replace(host, cluster, &set, TERM, false, &String::new).await),
        3 => WaitPolicy::Wait { lock_timeout: None, deadlock_timeout: Duration::ZERO },
        4 => WaitPolicy::Skip,
        _ => WaitPolicy::Try,
    };
    let (mut locks, keys) = (Locks::new(Client), [key(1), key(2)]);
    let _ = locks.acquire(host, USERS, &keys, LockMode::Exclusive, Level::Quorum, policy).await;
    locks.end(Some(host), false);
}

#[test]
fn every_kind_of_reply_about_locks_and_transactions_gets_damaged() {
    let state = &uses::states()[0];
    assert!(state.has_locks());
    let (mut of_ledger, mut of_locks) = (Vec::new(), Vec::new());
    for request in samples::requests(state, USERS) {
        for turn in 0..5 {
            match reply_to(&request, state, turn) {
                Reply::Ledger(reply) => of_ledger.push(reply),
                Reply::Locking(reply) => of_locks.push(reply),
                _ => {}
            }
        }
    }
    assert_every_kind(of_ledger);
    assert_every_kind(of_locks);
}
