//! Damaged requests to a link's lock manager, whose panic would cost every session its locks.

use std::time::Duration;

use ring_core::cluster::state::CollectionId;
use ring_core::document::codec;
use ring_core::document::version::Micros;
use ring_core::ports::trust::Trust;
use ring_core::protocol::locking::{ALL_NUMBERS, LockReply, LockRequest};
use ring_core::protocol::message::{Failure, Reply};
use ring_core::transport::lock_manager::LockManager;
use ring_core::transport::socket::LinkHost;

use crate::mutate::{Tokens, each_case};
use crate::samples::{self, TERM};
use crate::uses::{self, ME, Tally};

struct Server;

impl LinkHost for Server {
    fn release(&self) -> &'static str {
        "0.2.0"
    }

    fn wall_clock(&self) -> Micros {
        1
    }

    /// So the term that it names is the samples'.
    fn random(&self) -> u64 {
        TERM.nonce
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn phi_threshold(&self) -> f64 {
        8.0
    }

    fn trust(&self) -> Trust {
        Trust::AtHome
    }

    fn has_room_for_peers(&self) -> bool {
        true
    }
}

fn ask(manager: &mut LockManager<()>, request: &LockRequest) -> Option<LockReply> {
    let outcome = manager.answer(&Server, ME, request, Duration::from_secs(1));
    // The asker must be able to read it.
    match codec::decode::<Result<_, Failure>>(&codec::encode(&outcome)).unwrap() {
        Ok(Reply::Locking(reply)) => Some(reply),
        _ => None,
    }
}

#[test]
fn after_damaged_requests_a_manager_can_still_free_every_lock() {
    let requests = samples::lock_requests(&uses::states()[0], CollectionId(1));
    let samples: Vec<Tokens> = requests.iter().map(Tokens::of).collect();
    let (mut tally, mut had_waiters) = (Tally::default(), Tally::default());
    each_case(2000, |rng| {
        let manager = &mut LockManager::default();
        for turn in 0..16 {
            // The first few open a term, and have a lock held and awaited.
            let at = if turn < 3 { turn } else { rng.usize(..requests.len()) };
            let request = match rng.u8(..if turn < 3 { 8 } else { 2 }) {
                0 => tally.count(codec::decode(&samples[at].damaged(rng)).ok()),
                _ => Some(requests[at].clone()),
            };
            request.inspect(|request| drop(ask(manager, request)));
        }
        let waits = |manager: &mut _| {
            let Some(LockReply::Waits(terms)) = ask(manager, &LockRequest::Waits) else { panic!() };
            Vec::from_iter(terms.into_iter().flat_map(|(.., waits)| waits))
        };
        had_waiters.count(waits(manager).first());

        let owners = LockRequest::Owners(Duration::ZERO);
        let Some(LockReply::Owners(owners)) = ask(manager, &owners) else { panic!() };
        for (set, txn) in owners {
            ask(manager, &LockRequest::Release(txn, Some(set), ALL_NUMBERS));
        }
        let left = (ask(manager, &LockRequest::Holds), waits(manager));
        assert_eq!(format!("{left:?}"), "(Some(Holds([])), [])");
    });
    tally.assert_mixed();
    had_waiters.assert_mixed();
}
