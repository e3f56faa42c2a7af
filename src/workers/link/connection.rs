//! One queue to one peer, and the connection that carries it.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use ring_core::cluster::state::Address;
use ring_core::document::version::{Micros, NodeId};
use ring_core::ports::host::Instant;
use ring_core::protocol::message::Failure;
use ring_core::transport::queue::{BatchQueue, Finished, TrafficClass};

use super::dial::{Dial, PATIENCE, Way};
use crate::pg::libpq::{Broken, Connection};
use crate::pg::os;
use crate::pg::shmem::peer_sessions::Label;
use crate::pg::wait::Interest;
use crate::txn::serve;

const REDIAL_AFTER: Duration = Duration::from_millis(100);
/// For a connection that was refused, and has nothing to send.
const REDIAL_IDLE_AFTER: Duration = Duration::from_secs(1);
const LOCK_TROUBLES: [&str; 2] = ["55P03", "40P01"];

enum ConnectionState {
    Closed,
    Dialling(Box<Dial>),
    Open(Connection),
}

/// One pass of the link over its connections.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// The sockets that the last wait found so.
    pub ready: &'a [c_int],
    pub ticking: bool,
    pub now: Instant,
    /// None until the maintenance worker has said.
    pub me: Option<NodeId>,
}

/// What an exchange showed about the peer.
pub enum Sign {
    Opened,
    Answered,
    Broken(String),
}

pub struct PeerConnection<T> {
    pub queue: BatchQueue<T>,
    /// Why its last dial failed, until one succeeds.
    pub refusal: Option<String>,
    kind: TrafficClass,
    state: ConnectionState,
    dialled_at: Option<Instant>,
    labelled_at: Micros,
    last_way: Way,
}

impl<T> PeerConnection<T> {
    pub fn new(kind: TrafficClass) -> Self {
        let (refusal, dialled_at, labelled_at, last_way) = Default::default();
        let (queue, state) = (BatchQueue::new(kind), ConnectionState::Closed);
        PeerConnection { queue, refusal, kind, state, dialled_at, labelled_at, last_way }
    }

    pub fn add_interests(&self, interests: &mut Vec<Interest>) {
        match &self.state {
            ConnectionState::Open(connection) => interests.extend(connection.interest()),
            ConnectionState::Dialling(dial) => interests.extend(dial.interests()),
            ConnectionState::Closed => {}
        }
    }

    /// Dials if there is work or it `stays_open`, reads if its socket is ready, and sends what should
    /// go now.
    pub fn exchange(
        &mut self,
        address: &Address,
        stays_open: bool,
        turn: Turn,
        finished: &mut Vec<Finished<T>>,
    ) -> Option<Sign> {
        let (was_open, finished_before) = (self.is_open(), finished.len());
        let progress = if was_open {
            self.receive(turn, finished)
        } else {
            self.dial(address, stays_open, turn)
        };
        let Err(Broken(cause)) = progress.and_then(|()| self.send(turn.now)) else {
            let opened = (!was_open && self.is_open()).then_some(Sign::Opened);
            return opened.or((finished.len() > finished_before).then_some(Sign::Answered));
        };
        if !matches!(&self.state, ConnectionState::Dialling(dial) if dial.is_resolving()) {
            self.state = ConnectionState::Closed;
        }
        finished.extend(self.queue.fail_in_flight(Failure::Failed(cause.clone())));
        // What waited behind a connection that had worked gets the next one.
        if !was_open {
            finished.extend(self.queue.fail_waiting(&cause));
            self.refusal = Some(cause.clone());
        }
        // A connection that nobody needs yet is no reason to avoid the peer on the others.
        (was_open || finished.len() > finished_before).then_some(Sign::Broken(cause))
    }

    fn is_open(&self) -> bool {
        matches!(self.state, ConnectionState::Open(_))
    }

    fn dial(&mut self, address: &Address, stays_open: bool, turn: Turn) -> Result<(), Broken> {
        let has_work = self.queue.has_waiting();
        let pause =
            if has_work || self.refusal.is_none() { REDIAL_AFTER } else { REDIAL_IDLE_AFTER };
        if matches!(self.state, ConnectionState::Closed)
            && (has_work || stays_open)
            && self.dialled_at.is_none_or(|then| turn.now >= then + pause)
        {
            self.dialled_at = Some(turn.now);
            let label = self.next_label(address, turn.me);
            let dial = Dial::begin(address, self.kind, label, self.last_way, turn.now)?;
            self.state = ConnectionState::Dialling(Box::new(dial));
        }
        if let ConnectionState::Dialling(dial) = &mut self.state
            && let Some((way, connection)) = dial.advance(address, turn.ready, turn.now)?
        {
            (self.state, self.last_way, self.refusal) =
                (ConnectionState::Open(connection), way, None);
        }
        Ok(())
    }

    /// The same connection has the same number after a restart. A clone has its original's id, but another
    /// host or port, and so does not end its original's sessions.
    fn next_label(&mut self, address: &Address, me: Option<NodeId>) -> Label {
        let mut connection_id = DefaultHasher::new();
        (me.map_or_else(os::random, |me| me.0), os::host_and_port(), address, self.kind)
            .hash(&mut connection_id);
        self.labelled_at = os::wall_clock().max(self.labelled_at + 1);
        Label { connection_id: connection_id.finish(), dialled_at: self.labelled_at }
    }

    fn receive(&mut self, turn: Turn, finished: &mut Vec<Finished<T>>) -> Result<(), Broken> {
        let ConnectionState::Open(connection) = &mut self.state else { return Ok(()) };
        // TLS can hold data that the socket no longer shows, so ticks read too.
        if connection.is_among(turn.ready) || (turn.ticking && self.queue.working_since().is_some())
        {
            let mut results = Vec::new();
            let advanced = connection.advance(&mut results);
            for result in results {
                let result = result.map_err(|error| {
                    serve::rolled_back(LOCK_TROUBLES.contains(&&*error.sqlstate), error.message)
                });
                finished.extend(self.queue.complete(result, turn.now));
            }
            advanced?;
        }
        if turn.ticking
            && let (Some(since), Some(until)) =
                (self.queue.working_since(), self.queue.awaited_until())
            && turn.now > until.max(since + PATIENCE)
        {
            return Err(Broken("it did not answer in time".into()));
        }
        Ok(())
    }

    fn send(&mut self, now: Instant) -> Result<(), Broken> {
        let ConnectionState::Open(connection) = &mut self.state else { return Ok(()) };
        while let Some(batch) = self.queue.next_batch(now) {
            connection.call(&batch)?;
        }
        Ok(())
    }
}
