//! What the link needs of its surroundings: sockets that never block, clocks and settings.
//!
//! No method may wait, since one process serves every peer. The extension implements these traits
//! with libpq, and the simulator with its network. The [`super::router::Router`] calls them.

use std::time::Duration;

use bytes::Bytes;

use super::queue::TrafficClass;
use crate::cluster::state::Address;
use crate::document::version::{Micros, NodeId};
use crate::ports::host::{Instant, TimerKind};
use crate::ports::trust::Trust;
use crate::protocol::message::Failure;

/// Why a socket is of no more use, worded to follow the peer's name in a message.
#[derive(Debug)]
pub struct Broken(pub String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketState {
    Closed,
    Dialling,
    Open,
}

/// Carries batches to one peer, and brings back one result for each, in order. It begins closed,
/// and is dialled again after it has broken.
pub trait Socket: Default {
    /// What the owner of the sockets knows during one pass over them, such as which are ready.
    type Context: ?Sized;

    fn state(&self) -> SocketState;
    /// Starts dialling a closed socket. `me` is None until the link has been told this node's id.
    fn begin_dial(
        &mut self,
        context: &Self::Context,
        address: &Address,
        class: TrafficClass,
        me: Option<NodeId>,
        now: Instant,
    ) -> Result<(), Broken>;
    /// Advances a dial as far as it can go without waiting. It must fail in the end if the peer is
    /// silent.
    fn continue_dial(
        &mut self,
        context: &Self::Context,
        address: &Address,
        now: Instant,
    ) -> Result<(), Broken>;
    /// Whether [`Self::receive`] is known to have something to do.
    fn is_ready(&self, context: &Self::Context) -> bool;
    /// Passes each result that has come to `take`, even if it then reports a break.
    fn receive(&mut self, take: impl FnMut(Result<Bytes, Failure>)) -> Result<(), Broken>;
    /// Sends a batch. The socket must be open.
    fn send(&mut self, batch: Bytes) -> Result<(), Broken>;
    /// Closes the socket after a break. No result of an earlier batch may be delivered afterwards.
    fn close(&mut self);
}

/// The server that a link runs on.
pub trait LinkHost {
    /// The version of pg_ring, which gossip passes on.
    fn release(&self) -> &'static str;
    fn wall_clock(&self) -> Micros;
    fn random(&self) -> u64;
    /// How long one wait on another node may last.
    fn timeout(&self) -> Duration;
    /// The phi at which a silent peer counts as down.
    fn phi_threshold(&self) -> f64;
    fn trust(&self) -> Trust;
    /// Whether keeping idle connections to peers would leave enough connections for clients.
    fn has_room_for_peers(&self) -> bool;
    /// As [`crate::ports::host::Host::scaled`].
    fn scaled(&self, _: TimerKind, usual: Duration) -> Duration {
        usual
    }
}
