//! Starts a database's maintenance worker, and starts it again when it stops. The link has one
//! supervisor for each database.
//!
//! A supervisor runs at most one worker, and gives up on one that never becomes ready, so that a
//! database without pg_ring does not keep taking a worker slot.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::pg_sys::Oid;
use ring_core::admin::health::NO_SLOT_FOR_MAINTENANCE_WORKER;
use ring_core::ports::host::Instant;

use super::ClientId;
use crate::pg::shmem::shared;
use crate::pg::worker::Child;
use crate::workers::maintenance_worker;

/// A maintenance worker stops before it is ready if its database is gone or has no pg_ring. After
/// this many such stops in a row, only a new request starts another.
const TRIES: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub struct Supervisor {
    database: Oid,
    child: Option<Child>,
    /// The worker's channel to the link, once the worker is ready.
    pub client: Option<ClientId>,
    tries_left: u32,
    start_at: Instant,
}

pub enum WorkerEvent {
    Started,
    Stopped,
    /// Requests that wait for a maintenance worker will not get one, for this reason.
    Unavailable(&'static str),
}

impl Supervisor {
    pub fn new(database: Oid) -> Self {
        Supervisor { database, child: None, client: None, tries_left: 1, start_at: Instant::ZERO }
    }

    /// Notes that a worker is needed, which renews the tries to start one.
    pub fn want(&mut self) {
        self.tries_left = TRIES;
    }

    /// Call this when a client's channel has closed. Returns whether the client was the maintenance
    /// worker and exited on purpose, with no committed batch unanswered.
    pub fn has_stepped_aside(&mut self, client: ClientId) -> bool {
        let steps_aside = || {
            shared()
                .database(self.database)
                .is_some_and(|it| it.maintenance_worker_steps_aside.load(SeqCst))
        };
        let has_left = self.client == Some(client) && steps_aside();
        if has_left {
            self.client = None;
            self.want();
        }
        has_left
    }

    pub fn is_starting(&self) -> bool {
        self.child.is_some() && self.client.is_none()
    }

    pub fn has_given_up(&self) -> bool {
        self.child.is_none() && self.tries_left == 0
    }

    /// Reports whether the worker has stopped. Asking PostgreSQL takes a lock, so the link checks a
    /// worker that is ready only on ticks.
    pub fn check(&mut self, now: Instant) -> Option<WorkerEvent> {
        self.child.take_if(|child| child.has_stopped())?;
        self.start_at = now + RETRY_AFTER;
        if self.client.take().is_some() {
            self.want();
        }
        Some(if self.has_given_up() {
            WorkerEvent::Unavailable("its pg_ring keeper does not start: see the server's log")
        } else {
            WorkerEvent::Stopped
        })
    }

    pub fn start_if_due(&mut self, now: Instant) -> Option<WorkerEvent> {
        if self.child.is_some() || self.tries_left == 0 || now < self.start_at {
            return None;
        }
        self.child =
            Child::start("pg_ring keeper", maintenance_worker::FUNCTION, self.database, "");
        if self.child.is_none() {
            self.start_at = now + RETRY_AFTER;
            return Some(WorkerEvent::Unavailable(NO_SLOT_FOR_MAINTENANCE_WORKER));
        }
        self.tries_left -= 1;
        Some(WorkerEvent::Started)
    }
}
