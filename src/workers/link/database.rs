//! One database's share of the link: the core's [`Router`], and the maintenance worker that serves
//! this node's requests to itself. The link's main loop calls it.
//!
//! Only the worker that last announced itself as ready gets batches, and only its results are
//! accepted. A late result from an earlier worker could otherwise answer the wrong batch.

use std::ffi::c_int;
use std::time::Duration;

use pgrx::pg_sys::Oid;
use ring_core::document::version::Micros;
use ring_core::ports::host::{Instant, TimerKind};
use ring_core::ports::trust::Trust;
use ring_core::protocol::message::Failure;
use ring_core::transport::link::Command;
use ring_core::transport::router::Router;
use ring_core::transport::socket::LinkHost;

use super::ClientId;
use super::socket::PgSocket;
use super::supervisor::{Supervisor, WorkerEvent};
use crate::pg::os;
use crate::pg::shmem::shared;
use crate::runtime::{RELEASE, login, settings};

pub struct Database {
    pub host: PgLinkHost,
    pub maintenance_worker: Supervisor,
    pub router: Router<ClientId, PgSocket>,
}

impl Database {
    pub fn new(oid: Oid) -> Self {
        let (host, maintenance_worker) = (PgLinkHost { database: oid }, Supervisor::new(oid));
        Database { host, maintenance_worker, router: Router::default() }
    }

    pub fn handle(&mut self, id: ClientId, command: Command, now: Instant) {
        match command {
            Command::Send(dispatch) => {
                self.maintenance_worker.want();
                self.router.send(&self.host, id, dispatch, now);
            }
            Command::Installed(member_list) => {
                self.maintenance_worker.client = Some(id);
                self.router.follow(&self.host, member_list, now);
            }
            Command::Served(class, result) if self.maintenance_worker.client == Some(id) => {
                self.router.served(class, result, now);
            }
            Command::Served(..) => {}
        }
    }

    /// Handles a closed channel, once everything sent on it has been read. If the client was a
    /// maintenance worker that stepped aside, its batches fail as busy, so that their senders try
    /// again and reach the next worker.
    pub fn lose_client(&mut self, id: ClientId) {
        if self.maintenance_worker.has_stepped_aside(id) {
            self.router.fail_served(Failure::Busy);
        }
    }

    /// Checks on a maintenance worker that is starting, or starts one if that is due and
    /// `may_start`. Returns whether it started one.
    pub fn tend_maintenance_worker(&mut self, now: Instant, may_start: bool) -> bool {
        let stopped = if self.maintenance_worker.is_starting() {
            self.maintenance_worker.check(now)
        } else {
            None
        };
        let change =
            stopped.or_else(|| may_start.then(|| self.maintenance_worker.start_if_due(now))?);
        let started = matches!(change, Some(WorkerEvent::Started));
        self.follow_maintenance_worker(change);
        started
    }

    fn follow_maintenance_worker(&mut self, change: Option<WorkerEvent>) {
        let (Some(WorkerEvent::Stopped) | Some(WorkerEvent::Unavailable(_))) = change else {
            return;
        };
        self.router.fail_served(Failure::Failed("its pg_ring keeper stopped".into()));
        if let Some(WorkerEvent::Unavailable(cause)) = change {
            self.router.fail_unserved(cause);
        }
        // The database or the extension is gone. Disconnect now, so that a frozen peer cannot keep
        // the connections to the other peers open.
        if self.maintenance_worker.has_given_up() {
            self.router.disconnect("this node's pg_ring keeper does not start");
        }
    }

    pub fn exchange(&mut self, ready: &[c_int], ticking: bool, now: Instant) {
        self.router.exchange(ready, self.maintenance_worker.client, ticking, now);
    }

    pub fn tick(&mut self, now: Instant) {
        let change = self.maintenance_worker.check(now);
        self.follow_maintenance_worker(change);
        self.router.tick(&self.host, now);
    }

    /// Whether the link can forget this database: its maintenance worker will not come back, and no
    /// client is still owed an outcome.
    pub fn is_abandoned(&self) -> bool {
        self.maintenance_worker.has_given_up() && !self.router.owes_outcomes()
    }
}

pub struct PgLinkHost {
    database: Oid,
}

impl LinkHost for PgLinkHost {
    fn release(&self) -> &'static str {
        RELEASE
    }

    fn wall_clock(&self) -> Micros {
        os::wall_clock()
    }

    fn random(&self) -> u64 {
        os::random()
    }

    fn timeout(&self) -> Duration {
        settings::timeout()
    }

    fn scaled(&self, kind: TimerKind, usual: Duration) -> Duration {
        settings::scaled(kind, usual)
    }

    fn phi_threshold(&self) -> f64 {
        settings::phi_threshold()
    }

    fn trust(&self) -> Trust {
        shared().database(self.database).map(|slot| slot.trust()).unwrap_or_default()
    }

    fn has_room_for_peers(&self) -> bool {
        login::has_room_for_peers()
    }
}
