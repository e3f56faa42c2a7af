//! A server's link: the real queues and the real gossip, over simulated connections.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::iter;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use ring_core::cluster::state::{Address, Cluster};
use ring_core::document::codec;
use ring_core::document::version::NodeId;
use ring_core::ports::host::{Destination, Host, Instant, Ticket};
use ring_core::protocol::gossip::PeerStatus;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::outbox::Receipt;
use ring_core::transport::gossip::{self, Gossip};
use ring_core::transport::link::MemberList;
use ring_core::transport::queue::{BatchQueue, Finished, Item, TrafficClass};

use crate::executor::Signal;
use crate::network::{self, Connection};
use crate::plan::TIMEOUT;
use crate::server::{Backend, Server};

const PHI_THRESHOLD: f64 = 8.0;

type Owner = (Ticket, Option<Receipt>);

struct Queue {
    queue: RefCell<BatchQueue<Owner>>,
    pushed: Signal,
}

pub struct Link {
    pub gossip: RefCell<Gossip>,
    queues: RefCell<BTreeMap<(Destination, TrafficClass), Rc<Queue>>>,
    /// Why the last attempt to get an answer from an address failed, if it did.
    troubles: RefCell<BTreeMap<Address, Failure>>,
    published: RefCell<(Option<Instant>, Vec<PeerStatus>)>,
    receipts: RefCell<Vec<Receipt>>,
    awaited: RefCell<BTreeMap<Ticket, Awaited>>,
}

#[derive(Default)]
struct Awaited {
    outcome: Option<Outcome>,
    waiter: Option<Waker>,
}

impl Link {
    pub fn new(cluster: &Cluster, now: Instant) -> Link {
        let gossip = RefCell::new(Gossip::new(cluster.me, "simulated", PHI_THRESHOLD, now));
        let (queues, troubles, published, receipts, awaited) = Default::default();
        let link = Link { gossip, queues, troubles, published, receipts, awaited };
        link.follow(cluster, now);
        link
    }

    pub fn follow(&self, cluster: &Cluster, now: Instant) {
        let MemberList { me, epoch, peers, .. } = MemberList::of(cluster);
        let peers: Vec<NodeId> = peers.into_iter().map(|(node, _)| node).collect();
        self.gossip.borrow_mut().set_members(me, epoch, &peers, now);
    }

    /// What the link last made known to the node's other processes, which is no older than this instant.
    pub fn says_of(
        &self,
        cluster: &Cluster,
        now: Instant,
        node: NodeId,
        is_so: fn(&PeerStatus) -> bool,
    ) -> bool {
        let (at, peers) = &mut *self.published.borrow_mut();
        if at.replace(now) != Some(now) {
            *peers = self.peers(cluster, now);
        }
        peers.iter().any(|peer| peer.node == node && is_so(peer))
    }

    fn peers(&self, cluster: &Cluster, now: Instant) -> Vec<PeerStatus> {
        self.gossip.borrow().statuses(now, |node| self.trouble(cluster, node))
    }

    pub async fn receive(&self, tickets: &[Ticket]) -> (Ticket, Outcome) {
        let (ticket, outcome) = poll_fn(|context| {
            let mut awaited = self.awaited.borrow_mut();
            let take = |&ticket| {
                let awaited = awaited.get_mut(&ticket)?;
                awaited.waiter = Some(context.waker().clone());
                Some((ticket, awaited.outcome.take()?))
            };
            tickets.iter().find_map(take).map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        self.forget(ticket);
        (ticket, outcome)
    }

    pub fn forget(&self, ticket: Ticket) {
        self.awaited.borrow_mut().remove(&ticket);
    }

    fn trouble(&self, cluster: &Cluster, node: NodeId) -> Option<Failure> {
        self.troubles.borrow().get(cluster.member(node)?.address.as_ref()?).cloned()
    }

    fn finish(&self, finished: impl IntoIterator<Item = Finished<Owner>>) {
        for ((ticket, receipt), outcome) in finished {
            let outcome: Outcome = codec::decode(&outcome).expect("an outcome decodes");
            if matches!(outcome, Ok(Reply::Done)) {
                self.receipts.borrow_mut().extend(receipt);
            }
            if let Some(awaited) = self.awaited.borrow_mut().get_mut(&ticket) {
                awaited.outcome = Some(outcome);
                awaited.waiter.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}

pub fn send(
    server: &Rc<Server>,
    to: Destination,
    envelope: Envelope,
    receipt: Option<Receipt>,
    patience: Duration,
) -> Ticket {
    let Server { world, link, .. } = &**server;
    let ticket = Ticket(world.executor.serial());
    let encoded = codec::encode(&envelope);
    let kind = TrafficClass::of(&envelope.request, encoded.len());
    if to == Destination::Local && kind == TrafficClass::Gossip {
        let outcome = Some(answer(server, envelope));
        link.awaited.borrow_mut().insert(ticket, Awaited { outcome, waiter: None });
        return ticket;
    }
    link.awaited.borrow_mut().insert(ticket, Awaited::default());
    let mut queues = link.queues.borrow_mut();
    let queue = queues.entry((to.clone(), kind)).or_insert_with(|| {
        let queue =
            Rc::new(Queue { queue: BatchQueue::new(kind).into(), pushed: Signal::default() });
        let driven = queue.clone();
        server.spawn(async move |host| drive(&host.server, &driven, &to).await);
        queue
    });
    let deadline = world.executor.now() + patience;
    let item = Item { owner: (ticket, receipt), envelope: encoded, deadline };
    link.finish(queue.queue.borrow_mut().push(item).err());
    queue.pushed.notify();
    ticket
}

/// What the link knows without opening a table.
fn answer(server: &Server, envelope: Envelope) -> Outcome {
    let Server { world, link, index, .. } = server;
    let (cluster, now) = (server.node().cluster(), world.executor.now());
    match envelope.request {
        Request::Peers => Ok(Reply::Peers(link.peers(&cluster, now))),
        Request::Receipts => Ok(Reply::Receipts(link.receipts.take())),
        Request::Gossip(rumours) if (envelope.cluster, envelope.to) == (cluster.id, cluster.me) => {
            let mut gossip = link.gossip.borrow_mut();
            gossip.hear(rumours, now);
            Ok(Reply::Gossip(gossip.rumours(world.wall_time(*index))))
        }
        _ => Err(Failure::Stranger),
    }
}

/// Moves one queue's batches, for as long as the server runs.
async fn drive(server: &Rc<Server>, queue: &Queue, to: &Destination) {
    let Server { world, link, .. } = &**server;
    let now = || world.executor.now();
    let mut connection = None;
    loop {
        queue.pushed.until(|| queue.queue.borrow().has_waiting().then_some(())).await;
        if let Destination::Peer(address) = to
            && connection.is_none()
        {
            connection = network::connect(server, address).await;
            if connection.is_none() {
                link.troubles.borrow_mut().insert(address.clone(), Failure::timed_out());
                link.finish(queue.queue.borrow_mut().fail_waiting("could not connect"));
            }
        }
        link.finish(queue.queue.borrow_mut().expire(now()));
        let batches: Vec<_> =
            iter::from_fn(|| queue.queue.borrow_mut().next_batch(now())).collect();
        for batch in batches {
            let until = queue.queue.borrow().awaited_until().expect("a batch is in flight");
            let Some(result) = exchange(server, connection.as_ref(), batch, until).await else {
                let lost = Failure::Failed("the connection was lost".into());
                link.finish(queue.queue.borrow_mut().fail_in_flight(lost));
                connection = None;
                break;
            };
            link.finish(queue.queue.borrow_mut().complete(result, now()));
        }
    }
}

/// The result of a batch, or none if its connection is lost. The maintenance worker needs no connection.
async fn exchange(
    server: &Server,
    connection: Option<&Connection>,
    batch: Bytes,
    until: Instant,
) -> Option<Result<Bytes, Failure>> {
    let Server { world, link, .. } = server;
    let Some(connection) = connection else {
        world.executor.sleep(world.rng.millis(0..1)).await;
        return Some(server.serve_self(&batch).await);
    };
    let result = world.executor.before(until, connection.exchange(batch)).await.flatten();
    let mut troubles = link.troubles.borrow_mut();
    match result {
        Some(_) => troubles.remove(connection.address()),
        None => troubles.insert(connection.address().clone(), Failure::timed_out()),
    };
    result
}

pub async fn gossip(host: Backend) {
    let server = &host.server;
    loop {
        let cluster = host.cluster();
        let is_troubled = |node| server.link.trouble(&cluster, node).is_some();
        let peers =
            server.link.gossip.borrow_mut().round(host.now(), is_troubled, || host.random());
        for peer in peers {
            server.spawn(async move |host| swap_rumours(&host, peer).await);
        }
        host.sleep(gossip::INTERVAL).await;
    }
}

async fn swap_rumours(host: &Backend, peer: NodeId) {
    let Server { world, link, index, .. } = &*host.server;
    let (cluster, asked) = (host.cluster(), host.now());
    let rumours = link.gossip.borrow().rumours(world.wall_time(*index));
    let envelope = Envelope::new(&cluster, peer, Request::Gossip(rumours));
    let to = Destination::of(&cluster, peer);
    match (host.call(to.clone(), envelope, TIMEOUT).await, to) {
        (Ok(Reply::Gossip(rumours)), _) => {
            link.gossip.borrow_mut().hear_answer(rumours, asked, host.now());
        }
        (Err(failure), Destination::Peer(address)) => {
            link.troubles.borrow_mut().insert(address, failure);
        }
        _ => {}
    }
}
