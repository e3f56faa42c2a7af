//! The connections to one address, and whether they give cause to suspect the node there.
//!
//! Trouble lasts only until the peer answers again. It decides whom to ask first, and never causes
//! a request to be refused. The [`super::router::Router`] keeps one [`Peer`] for each address in
//! use.

use std::collections::BTreeMap;
use std::time::Duration;

use super::connection::{LinkPass, PeerConnection, Sign};
use super::queue::{Finished, TrafficClass};
use super::socket::Socket;
use crate::cluster::state::Address;
use crate::ports::host::Instant;
use crate::protocol::message::Failure;

/// A peer that takes this long over a point request is suspected, without waiting for the phi
/// detector.
pub(super) const STALLED_AFTER: Duration = Duration::from_secs(1);

pub struct Peer<T, S> {
    pub connections: BTreeMap<TrafficClass, PeerConnection<T, S>>,
    /// Set when a connection or gossip fails, and cleared when the peer answers again.
    pub trouble: Option<Failure>,
    stays_connected: bool,
}

impl<T, S> Default for Peer<T, S> {
    fn default() -> Self {
        Peer { connections: BTreeMap::new(), trouble: None, stays_connected: false }
    }
}

impl<T, S: Socket> Peer<T, S> {
    pub fn connection(&mut self, class: TrafficClass) -> &mut PeerConnection<T, S> {
        self.connections.entry(class).or_insert_with(|| PeerConnection::new(class))
    }

    /// Keeps a connection open for every traffic class. One that was opened only for its first
    /// request could find the peer out of connections by then, with no earlier warning.
    pub fn stay_connected(&mut self) {
        self.stays_connected = true;
        for class in TrafficClass::EACH {
            self.connection(class);
        }
    }

    /// Why the peer is suspected, if it is. Control requests and bulk work may be slow on a healthy
    /// peer, so their waits do not count.
    pub fn trouble(&self, now: Instant, stalled_after: Duration) -> Option<Failure> {
        let quick = self
            .connections
            .range(..TrafficClass::Bulk)
            .filter(|(class, _)| **class != TrafficClass::Control);
        let mut waits = quick.filter_map(|(_, connection)| connection.queue.working_since());
        self.trouble
            .clone()
            .or_else(|| waits.any(|since| now > since + stalled_after).then(Failure::timed_out))
    }

    /// Why one of the connections could not be opened. Answers on the other connections do not
    /// clear this.
    pub fn missing_connection(&self) -> Option<String> {
        self.connections.iter().find_map(|(class, connection)| {
            let refusal = connection.refusal.as_ref()?;
            Some(format!("there is no connection to it for {}: {refusal}", class.name()))
        })
    }

    pub fn exchange(
        &mut self,
        address: &Address,
        pass: &LinkPass<S>,
        finished: &mut Vec<Finished<T>>,
    ) {
        // While the peer is in trouble, only gossip and requests dial it.
        let stays_open = pass.ticking && self.stays_connected && self.trouble.is_none();
        let (mut is_back, mut is_gone) = (false, false);
        for (&class, connection) in &mut self.connections {
            let was_open = connection.is_open();
            match connection.exchange(address, stays_open, pass, finished) {
                Some(Sign::Broken(cause)) => {
                    is_gone |= was_open && class == TrafficClass::Gossip;
                    self.trouble = Some(Failure::Failed(cause));
                }
                // A wrong node at this address answers too, so only gossip clears `Stranger`.
                Some(Sign::Answered) => {
                    drop(self.trouble.take_if(|trouble| !matches!(trouble, Failure::Stranger)))
                }
                Some(Sign::Opened) => is_back |= class == TrafficClass::Gossip,
                None => {}
            }
        }
        // If its machine has lost power, an idle socket would show that only by failing a request.
        if is_gone {
            self.connections.values_mut().for_each(PeerConnection::close_if_idle);
        }
        // Dials that failed while the peer was away say nothing about it now.
        if is_back {
            self.connections.values_mut().for_each(|connection| connection.refusal = None);
        }
    }
}
