//! The connection for one traffic class to one peer: its queue, and when its socket is dialled,
//! read and closed.
//!
//! A request that may have been sent fails as [`Failure::Failed`], and only one that never left as
//! [`Failure::NotDone`], which promises that it had no effect. [`super::peer::Peer`] calls this on
//! each pass of the link.

use std::time::Duration;

use super::queue::{BatchQueue, Finished, TrafficClass};
use super::socket::{Broken, Socket, SocketState};
use crate::cluster::state::Address;
use crate::document::version::NodeId;
use crate::ports::host::Instant;
use crate::protocol::message::Failure;

/// The least time that a connection gets to open or to answer, however short its requests' timeouts
/// are.
pub const PATIENCE: Duration = Duration::from_secs(5);
const REDIAL_AFTER: Duration = Duration::from_millis(100);
/// The pause before redialling a connection that was refused and has nothing to send.
const REDIAL_IDLE_AFTER: Duration = Duration::from_secs(1);

/// One pass of the link over its connections.
pub struct LinkPass<'a, S: Socket> {
    pub context: &'a S::Context,
    /// Whether this pass follows a tick, and so looks at deadlines too.
    pub ticking: bool,
    pub now: Instant,
    /// This node's id. None until the maintenance worker has told the link.
    pub me: Option<NodeId>,
}

/// What a pass showed about the peer.
pub enum Sign {
    Opened,
    Answered,
    Broken(String),
}

pub struct PeerConnection<T, S> {
    pub queue: BatchQueue<T>,
    pub socket: S,
    /// Why its last dial failed, until one succeeds.
    pub refusal: Option<String>,
    class: TrafficClass,
    dialled_at: Option<Instant>,
}

impl<T, S: Socket> PeerConnection<T, S> {
    pub fn new(class: TrafficClass) -> Self {
        let (socket, refusal, dialled_at) = Default::default();
        PeerConnection { queue: BatchQueue::to_peer(class), socket, refusal, class, dialled_at }
    }

    /// Dials if there is work or `stays_open` is set, reads if the socket is ready, and sends the
    /// batches that are due.
    pub fn exchange(
        &mut self,
        address: &Address,
        stays_open: bool,
        pass: &LinkPass<S>,
        finished: &mut Vec<Finished<T>>,
    ) -> Option<Sign> {
        let (was_open, finished_before) = (self.is_open(), finished.len());
        let progress = if was_open {
            self.receive(pass, finished)
        } else {
            self.dial(address, stays_open, pass)
        };
        let Err(Broken(cause)) = progress.and_then(|()| self.send(pass.now)) else {
            let opened = (!was_open && self.is_open()).then_some(Sign::Opened);
            return opened.or((finished.len() > finished_before).then_some(Sign::Answered));
        };
        self.socket.close();
        finished.extend(self.queue.fail_in_flight(Failure::Failed(cause.clone())));
        // If the socket had been open, unsent requests wait for a redial. If a dial failed, they
        // fail.
        if !was_open {
            finished.extend(self.queue.fail_waiting(&cause));
            self.refusal = Some(cause.clone());
        }
        // A failed dial that no request needed is no reason to avoid the peer in other classes.
        (was_open || finished.len() > finished_before).then_some(Sign::Broken(cause))
    }

    /// Closes the socket if nothing is on it, so that the next request gets a new one.
    pub fn close_if_idle(&mut self) {
        if self.is_open() && self.queue.is_idle() {
            self.socket.close();
            self.queue.fail_in_flight(Failure::timed_out());
        }
    }

    pub fn is_open(&self) -> bool {
        self.socket.state() == SocketState::Open
    }

    fn dial(
        &mut self,
        address: &Address,
        stays_open: bool,
        pass: &LinkPass<S>,
    ) -> Result<(), Broken> {
        let has_work = self.queue.has_waiting();
        let pause =
            if has_work || self.refusal.is_none() { REDIAL_AFTER } else { REDIAL_IDLE_AFTER };
        if self.socket.state() == SocketState::Closed {
            let is_due = self.dialled_at.is_none_or(|then| pass.now >= then + pause);
            if !(is_due && (has_work || stays_open)) {
                return Ok(());
            }
            self.dialled_at = Some(pass.now);
            self.socket.begin_dial(pass.context, address, self.class, pass.me, pass.now)?;
        }
        self.socket.continue_dial(pass.context, address, pass.now)?;
        if self.is_open() {
            self.refusal = None;
        }
        Ok(())
    }

    fn receive(
        &mut self,
        pass: &LinkPass<S>,
        finished: &mut Vec<Finished<T>>,
    ) -> Result<(), Broken> {
        // TLS can hold data that the socket no longer shows, so ticks read too.
        if self.socket.is_ready(pass.context)
            || (pass.ticking && self.queue.working_since().is_some())
        {
            self.socket.receive(|result| finished.extend(self.queue.complete(result, pass.now)))?;
        }
        if pass.ticking
            && let (Some(since), Some(until)) =
                (self.queue.working_since(), self.queue.awaited_until())
            && pass.now > until.max(since + PATIENCE)
        {
            return Err(Broken("it did not answer in time".into()));
        }
        Ok(())
    }

    fn send(&mut self, now: Instant) -> Result<(), Broken> {
        while self.is_open()
            && let Some(batch) = self.queue.next_batch(now)
        {
            self.socket.send(batch)?;
        }
        Ok(())
    }
}
