//! Connections that lose, delay and repeat what they carry.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use bytes::Bytes;
use ring_core::cluster::state::Address;
use ring_core::document::version::NodeId;
use ring_core::ports::host::Instant;
use ring_core::protocol::message::{Failure, Outcome, Request};
use ring_core::transport::queue::{TrafficClass, batch_reply, open_batch};
use ring_core::transport::socket::{Broken, Socket, SocketState};

use crate::extension::releases;
use crate::extension::server::Server;
use crate::history::CoveragePoint;
use crate::world::World;
use crate::world::executor::Latch;
use crate::world::plan::TIMEOUT;

/// The chance that a batch of writes is delivered again just after the next purge.
const STRAGGLERS: f64 = 0.2;

/// The core's socket, over a [`Connection`].
#[derive(Default)]
pub struct SimulatedSocket(Option<Rc<Pipe>>);

/// What a socket shares with the tasks that carry its traffic.
#[derive(Default)]
struct Pipe {
    latch: Rc<Latch>,
    /// What the dial gave, until the socket takes it up.
    dialled: Cell<Option<Connection>>,
    /// None while it is being dialled.
    connection: OnceCell<Connection>,
    /// The batches to send, of which the first is on its round trip.
    batches: RefCell<VecDeque<Bytes>>,
    results: RefCell<Vec<Result<Bytes, Failure>>>,
    is_broken: Cell<bool>,
}

impl Pipe {
    /// What was sent travels on when its sender gives up or crashes.
    async fn carry(self: Rc<Self>) {
        let connection = self.connection.get().expect("it is open");
        let oldest = || self.batches.borrow().front().cloned();
        while let Some(batch) = oldest() {
            let result = connection.round_trip(batch).await;
            self.latch.set();
            let Some(result) = result else { return self.is_broken.set(true) };
            self.results.borrow_mut().push(result);
            self.batches.borrow_mut().pop_front();
        }
    }
}

impl SimulatedSocket {
    fn pipe(&self) -> &Rc<Pipe> {
        self.0.as_ref().expect("it has been dialled")
    }

    fn check(&self, cause: &str) -> Result<(), Broken> {
        if self.pipe().is_broken.get() { Err(Broken(cause.into())) } else { Ok(()) }
    }
}

impl Socket for SimulatedSocket {
    type Context = Server;

    fn state(&self) -> SocketState {
        match &self.0 {
            None => SocketState::Closed,
            Some(pipe) if pipe.connection.get().is_none() => SocketState::Dialling,
            Some(_) => SocketState::Open,
        }
    }

    fn begin_dial(
        &mut self,
        server: &Server,
        address: &Address,
        _: TrafficClass,
        _: Option<NodeId>,
        _: Instant,
    ) -> Result<(), Broken> {
        let pipe = Rc::new(Pipe { latch: server.link.latch.clone(), ..Pipe::default() });
        self.0 = Some(pipe.clone());
        let (world, from, address) = (server.world.clone(), server.index, address.clone());
        server.world.executor.spawn(Some(from), async move {
            match connect(&world, from, &address).await {
                Some(connection) => pipe.dialled.set(Some(connection)),
                None => pipe.is_broken.set(true),
            }
            pipe.latch.set();
        });
        Ok(())
    }

    fn continue_dial(&mut self, _: &Server, _: &Address, _: Instant) -> Result<(), Broken> {
        if let Some(connection) = self.pipe().dialled.take() {
            self.pipe().connection.get_or_init(|| connection);
        }
        self.check("could not connect")
    }

    fn is_ready(&self, _: &Server) -> bool {
        self.pipe().is_broken.get() || !self.pipe().results.borrow().is_empty()
    }

    fn receive(&mut self, take: impl FnMut(Result<Bytes, Failure>)) -> Result<(), Broken> {
        self.pipe().results.take().into_iter().for_each(take);
        self.check("the connection was lost")
    }

    fn send(&mut self, batch: Bytes) -> Result<(), Broken> {
        let pipe = self.pipe();
        // The earlier release never greets, and speaks version 1 to everybody.
        if pipe.connection.get().is_some_and(|connection| connection.is_from_old)
            && let Some(answer) = releases::answer_without_offer(&batch)
        {
            pipe.results.borrow_mut().push(Ok(answer));
            pipe.latch.set();
            return Ok(());
        }
        pipe.batches.borrow_mut().push_back(batch);
        if pipe.batches.borrow().len() == 1 {
            let world = &pipe.connection.get().expect("it is open").world;
            world.executor.spawn(None, pipe.clone().carry());
        }
        Ok(())
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[derive(Clone)]
struct Connection {
    world: Rc<World>,
    from: usize,
    is_from_old: bool,
    to: usize,
    /// A connection does not survive a restart of its far end.
    server: Weak<Server>,
}

async fn connect(world: &Rc<World>, from: usize, address: &Address) -> Option<Connection> {
    let node = world.nodes.iter().find(|node| node.address == *address)?;
    let handshake = async {
        travel(world, from, node.index).await?;
        let server = Rc::downgrade(node.server.borrow().as_ref()?);
        travel(world, node.index, from).await?;
        let is_from_old = world.nodes[from].is_old();
        Some(Connection { world: world.clone(), from, is_from_old, to: node.index, server })
    };
    world.executor.before(world.executor.now() + TIMEOUT / 2, handshake).await?
}

impl Connection {
    /// None if the connection breaks.
    async fn round_trip(&self, batch: Bytes) -> Option<Result<Bytes, Failure>> {
        let world = &self.world;
        travel(world, self.from, self.to).await?;
        let makes_no_offer = releases::answers_as_old(world, &world.nodes[self.to]);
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
        let old_answer = releases::answer_without_offer(&batch).filter(|_| makes_no_offer);
        let reply =
            result.map(|outcomes| old_answer.unwrap_or_else(|| batch_reply(&batch, &outcomes)));
        if self.is_from_old
            && let Ok(reply) = &reply
        {
            releases::read_reply(world, &world.nodes[self.from], reply);
        }
        Some(reply)
    }

    async fn repeat(self, batch: Bytes) {
        let world = &self.world;
        world.executor.sleep(world.rng.millis(0..world.plan.latest_message_millis)).await;
        world.history().count(CoveragePoint::RepeatedMessage);
        // A write may come again by another way, as a hint. An incarnation counter travels only on
        // its own connection.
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
        let node = &self.world.nodes[self.to];
        if node.is_old() {
            releases::read_batch(&self.world, node, &batch);
        }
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
    let distance = world.delays.borrow().get(&(from, to)).copied().unwrap_or_default();
    let delay = distance + world.rng.millis(0..longest_millis);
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
