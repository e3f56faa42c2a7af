//! Connections that lose, delay and repeat what they carry.

use std::rc::{Rc, Weak};

use bytes::Bytes;
use ring_core::cluster::state::Address;
use ring_core::protocol::message::{Failure, Outcome, Request};
use ring_core::transport::queue::{batch_reply, open_batch};

use crate::history::CoveragePoint;
use crate::plan::TIMEOUT;
use crate::server::Server;
use crate::world::World;

/// The chance that writes come again just after the next purge.
const STRAGGLERS: f64 = 0.2;

#[derive(Clone)]
pub struct Connection {
    world: Rc<World>,
    from: usize,
    to: usize,
    /// A connection does not survive a restart of its far end.
    server: Weak<Server>,
}

pub async fn connect(from: &Server, address: &Address) -> Option<Connection> {
    let world = &from.world;
    let node = world.nodes.iter().find(|node| node.address == *address)?;
    let handshake = async {
        travel(world, from.index, node.index).await?;
        let server = Rc::downgrade(node.server.borrow().as_ref()?);
        travel(world, node.index, from.index).await?;
        Some(Connection { world: world.clone(), from: from.index, to: node.index, server })
    };
    world.executor.before(world.executor.now() + TIMEOUT / 2, handshake).await?
}

impl Connection {
    pub fn address(&self) -> &Address {
        &self.world.nodes[self.to].address
    }

    /// None if the connection breaks. The batch travels on when its sender gives up or crashes.
    pub async fn exchange(&self, batch: Bytes) -> Option<Result<Bytes, Failure>> {
        self.world.executor.spawn(None, self.clone().round_trip(batch)).join().await?
    }

    async fn round_trip(self, batch: Bytes) -> Option<Result<Bytes, Failure>> {
        let world = &self.world;
        travel(world, self.from, self.to).await?;
        let result = self.serve(batch.clone()).await?;
        // A refusal promises that nothing was done, and TCP keeps that promise. So only what was
        // carried out can come again.
        if result.as_ref().is_ok_and(|outcomes| outcomes.iter().all(Result::is_ok)) {
            if world.fault(world.plan.message_faults) {
                world.executor.spawn(None, self.clone().repeat(batch.clone()));
            } else if world.plan.is_leisurely
                && world.fault(STRAGGLERS)
                && has(&batch, |it| matches!(it, Request::Merge(_)))
            {
                world.executor.spawn(None, self.clone().repeat_after_purge(batch.clone()));
            }
        }
        travel(world, self.to, self.from).await?;
        Some(result.map(|outcomes| batch_reply(&batch, &outcomes)))
    }

    async fn repeat(self, batch: Bytes) {
        let world = &self.world;
        world.executor.sleep(world.rng.millis(0..world.plan.latest_message_millis)).await;
        world.history().count(CoveragePoint::RepeatedMessage);
        // A write may come again by another way, as a hint. A mark has only its own connection.
        if has(&batch, |it| matches!(it, Request::Vouch(..))) {
            self.serve(batch).await;
        } else {
            self.deliver(batch).await;
        }
    }

    async fn repeat_after_purge(self, batch: Bytes) {
        let world = &self.world;
        world.await_purge(world.plan.busy_time()).await;
        if world.faults_are_on.get() {
            self.deliver(batch).await;
        }
    }

    async fn serve(&self, batch: Bytes) -> Option<Result<Vec<Outcome>, Failure>> {
        let running = self.world.nodes[self.to].server.borrow().as_ref().map(Rc::downgrade)?;
        if !running.ptr_eq(&self.server) {
            return None;
        }
        self.deliver(batch).await
    }

    async fn deliver(&self, batch: Bytes) -> Option<Result<Vec<Outcome>, Failure>> {
        self.world.session(self.to, async |backend| backend.serve_peer(batch).await).await
    }
}

fn has(batch: &[u8], is_meant: impl Fn(&Request) -> bool) -> bool {
    open_batch(batch).expect("a queue's batch decodes").iter().any(|it| is_meant(&it.request))
}

/// Ends when a message arrives, or with none when its sender can tell that it will not.
async fn travel(world: &World, from: usize, to: usize) -> Option<()> {
    let is_late = world.fault(world.plan.message_faults);
    let longest_millis = if is_late { world.plan.latest_message_millis } else { 4 };
    let delay = world.rng.millis(0..longest_millis);
    world.executor.sleep(delay).await;
    if world.is_cut(from, to) || world.fault(world.plan.message_faults) {
        world.history().count(CoveragePoint::LostMessage);
        // Some losses reset the connection, and others leave it silent.
        if world.rng.chance(0.5) {
            world.executor.sleep(TIMEOUT).await;
        }
        return None;
    }
    if delay > TIMEOUT {
        world.history().count(CoveragePoint::LateMessage);
    }
    Some(())
}
