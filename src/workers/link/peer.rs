//! The connections to one address, and what they show of whoever is there.

use std::collections::BTreeMap;
use std::time::Duration;

use ring_core::cluster::state::Address;
use ring_core::ports::host::Instant;
use ring_core::protocol::message::Failure;
use ring_core::transport::queue::{Finished, TrafficClass};

use super::connection::{PeerConnection, Sign, Turn};

/// A peer that takes this long over a point request is asked last, before phi has a verdict.
const STALLED_AFTER: Duration = Duration::from_secs(1);

pub struct Peer<T> {
    pub connections: BTreeMap<TrafficClass, PeerConnection<T>>,
    /// From when a connection or gossip fails, until the peer answers again.
    pub trouble: Option<Failure>,
    keeps_connections_open: bool,
}

impl<T> Default for Peer<T> {
    fn default() -> Self {
        Peer { connections: BTreeMap::new(), trouble: None, keeps_connections_open: false }
    }
}

impl<T> Peer<T> {
    pub fn connection(&mut self, kind: TrafficClass) -> &mut PeerConnection<T> {
        self.connections.entry(kind).or_insert_with(|| PeerConnection::new(kind))
    }

    /// A connection that was opened only for its first request could find the peer full by then, and nobody
    /// would have been warned.
    pub fn keep_connections_open(&mut self) {
        self.keeps_connections_open = true;
        for kind in TrafficClass::EACH {
            self.connection(kind);
        }
    }

    pub fn trouble(&self, now: Instant) -> Option<Failure> {
        let point_connections = self
            .connections
            .range(..TrafficClass::Bulk)
            .filter(|(kind, _)| **kind != TrafficClass::Control);
        let mut waits =
            point_connections.filter_map(|(_, connection)| connection.queue.working_since());
        self.trouble
            .clone()
            .or_else(|| waits.any(|since| now > since + STALLED_AFTER).then(Failure::timed_out))
    }

    /// Answers on its other connections do not clear this.
    pub fn missing_connection(&self) -> Option<String> {
        self.connections.iter().find_map(|(kind, connection)| {
            Some(format!(
                "there is no connection to it for {}: {}",
                kind.name(),
                connection.refusal.as_ref()?
            ))
        })
    }

    pub fn exchange(&mut self, address: &Address, turn: Turn, finished: &mut Vec<Finished<T>>) {
        // While it is in trouble, only gossip and requests dial it.
        let stays_open = turn.ticking && self.keeps_connections_open && self.trouble.is_none();
        let mut is_back = false;
        for (&kind, connection) in &mut self.connections {
            match connection.exchange(address, stays_open, turn, finished) {
                Some(Sign::Broken(cause)) => self.trouble = Some(Failure::Failed(cause)),
                // A stranger answers too, and only gossip can tell when it stops being one.
                Some(Sign::Answered) => {
                    drop(self.trouble.take_if(|trouble| !matches!(trouble, Failure::Stranger)))
                }
                Some(Sign::Opened) => is_back |= kind == TrafficClass::Gossip,
                None => {}
            }
        }
        // What it refused while it was away says nothing about it now.
        if is_back {
            self.connections.values_mut().for_each(|connection| connection.refusal = None);
        }
    }
}
