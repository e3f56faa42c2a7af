//! The core's [`Socket`] over libpq: a pipelined connection on which each batch is one statement.
//! The core's router calls it, and decides when to dial and when to give up.
//!
//! It must never block, since the link serves all peers from one thread.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use ring_core::cluster::state::Address;
use ring_core::document::version::{Micros, NodeId};
use ring_core::ports::host::Instant;
use ring_core::protocol::message::Failure;
use ring_core::transport::queue::TrafficClass;
use ring_core::transport::socket::{Broken, Socket, SocketState};

use super::dial::{Dial, HostAddress};
use crate::pg::libpq::Connection;
use crate::pg::os;
use crate::pg::shmem::peer_sessions::Label;
use crate::pg::wait::Interest;
use crate::txn::serve;

/// The SQLSTATEs `lock_not_available` and `deadlock_detected`.
const LOCK_TROUBLES: [&str; 2] = ["55P03", "40P01"];

#[derive(Default)]
enum Stage {
    #[default]
    Closed,
    Dialling(Box<Dial>),
    Open(Connection),
}

#[derive(Default)]
pub struct PgSocket {
    stage: Stage,
    labelled_at: Micros,
    last_way: HostAddress,
}

impl PgSocket {
    pub fn add_interests(&self, interests: &mut Vec<Interest>) {
        match &self.stage {
            Stage::Open(connection) => interests.extend(connection.interest()),
            Stage::Dialling(dial) => interests.extend(dial.interests()),
            Stage::Closed => {}
        }
    }

    /// The label by which the peer ends the session that this connection replaces. The same
    /// connection has the same id after a restart. A clone has its original's node id, but another
    /// host or port, and so does not end its original's sessions.
    fn next_label(&mut self, address: &Address, class: TrafficClass, me: Option<NodeId>) -> Label {
        let mut hasher = DefaultHasher::new();
        (me.map_or_else(os::random, |me| me.0), os::host_and_port(), address, class)
            .hash(&mut hasher);
        self.labelled_at = os::wall_clock().max(self.labelled_at + 1);
        Label { connection_id: hasher.finish(), dialled_at: self.labelled_at }
    }
}

impl Socket for PgSocket {
    /// The descriptors that the last wait found ready.
    type Context = [c_int];

    fn state(&self) -> SocketState {
        match self.stage {
            Stage::Closed => SocketState::Closed,
            Stage::Dialling(_) => SocketState::Dialling,
            Stage::Open(_) => SocketState::Open,
        }
    }

    fn begin_dial(
        &mut self,
        _: &[c_int],
        address: &Address,
        class: TrafficClass,
        me: Option<NodeId>,
        now: Instant,
    ) -> Result<(), Broken> {
        let label = self.next_label(address, class, me);
        let dial = Dial::begin(address, class, label, self.last_way, now)?;
        self.stage = Stage::Dialling(Box::new(dial));
        Ok(())
    }

    fn continue_dial(
        &mut self,
        ready: &[c_int],
        address: &Address,
        now: Instant,
    ) -> Result<(), Broken> {
        if let Stage::Dialling(dial) = &mut self.stage
            && let Some((way, connection)) = dial.advance(address, ready, now)?
        {
            (self.stage, self.last_way) = (Stage::Open(connection), way);
        }
        Ok(())
    }

    fn is_ready(&self, ready: &[c_int]) -> bool {
        matches!(&self.stage, Stage::Open(connection) if connection.is_among(ready))
    }

    fn receive(&mut self, mut take: impl FnMut(Result<Bytes, Failure>)) -> Result<(), Broken> {
        let Stage::Open(connection) = &mut self.stage else { return Ok(()) };
        let mut results = Vec::new();
        let advanced = connection.advance(&mut results);
        for result in results {
            take(result.map_err(|error| {
                serve::rolled_back(LOCK_TROUBLES.contains(&&*error.sqlstate), error.message)
            }));
        }
        advanced
    }

    fn send(&mut self, batch: Bytes) -> Result<(), Broken> {
        let Stage::Open(connection) = &mut self.stage else { unreachable!("it is open") };
        connection.call(&batch)
    }

    fn close(&mut self) {
        if !matches!(&self.stage, Stage::Dialling(dial) if dial.is_resolving()) {
            self.stage = Stage::Closed;
        }
    }
}
