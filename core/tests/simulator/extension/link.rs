//! A server's link: the core's router on simulated sockets, and the channels to other processes.
//!
//! It decides nothing itself, and makes the same calls in the same order as the link worker does.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ring_core::cluster::state::Cluster;
use ring_core::document::codec;
use ring_core::document::version::Micros;
use ring_core::ports::host::{Destination, Host, Ticket};
use ring_core::ports::trust::Trust;
use ring_core::protocol::message::{Envelope, Failure, Outcome};
use ring_core::protocol::outbox::Receipt;
use ring_core::transport::inbox::Inbox;
use ring_core::transport::link::{Dispatch, MemberList, Notice};
use ring_core::transport::router::{PeerView, Router, TICK};
use ring_core::transport::socket::LinkHost;

use super::server::{Backend, Server};
use super::tables::finish_setting_aside;
use crate::faults::network::SimulatedSocket;
use crate::world::executor::{Latch, Signal};

const PHI_THRESHOLD: f64 = 8.0;

#[derive(Default)]
pub struct Link {
    /// Set by whatever gives the router something to do.
    pub latch: Rc<Latch>,
    /// Tickets are unique in a world, so they need no client beside them.
    router: RefCell<Router<(), SimulatedSocket>>,
    restarts: Cell<u64>,
    tick_is_due: Cell<bool>,
    /// Worked out when they are first asked for, since most are never read.
    opinions: RefCell<Option<PeerView>>,
    awaited: RefCell<BTreeMap<Ticket, Awaited>>,
    inbox: RefCell<Inbox>,
    inbox_is_filled: Signal,
}

#[derive(Default)]
struct Awaited {
    outcome: Option<Outcome>,
    waiter: Option<Waker>,
}

impl LinkHost for Server {
    fn release(&self) -> &'static str {
        "simulated"
    }

    fn wall_clock(&self) -> Micros {
        self.world.wall_time(self.index)
    }

    fn random(&self) -> u64 {
        self.world.rng.any()
    }

    fn timeout(&self) -> Duration {
        self.world.plan.timeout
    }

    fn phi_threshold(&self) -> f64 {
        PHI_THRESHOLD
    }

    fn trust(&self) -> Trust {
        Server::trust(self)
    }

    fn has_room_for_peers(&self) -> bool {
        self.world.plan.has_room_for_peers
    }
}

impl Link {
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

    fn pass_on(&self, notice: Notice) {
        match notice {
            Notice::Outcome(ticket, outcome) => {
                if let Some(awaited) = self.awaited.borrow_mut().get_mut(&ticket) {
                    awaited.outcome = Some(codec::decode(&outcome).expect("an outcome decodes"));
                    awaited.waiter.take().into_iter().for_each(Waker::wake);
                }
            }
            Notice::Serve(class, batch) => {
                self.inbox.borrow_mut().push(class, batch);
                self.inbox_is_filled.notify();
            }
        }
    }
}

pub fn start(server: &Rc<Server>) {
    follow(server, &server.node().cluster());
    server.spawn(tick);
    server.spawn(exchange);
    server.spawn(serve_own_requests);
}

/// The link loses its connections and its locks, and what it was asked for fails.
pub fn restart(server: &Server) {
    let link = &server.link;
    (_, _, _) = (link.router.take(), link.inbox.take(), link.opinions.take());
    link.restarts.update(|restarts| restarts + 1);
    for awaited in link.awaited.borrow_mut().values_mut() {
        awaited.outcome.get_or_insert_with(|| Err(Failure::Failed("the link stopped".into())));
        awaited.waiter.take().into_iter().for_each(Waker::wake);
    }
    follow(server, &server.node().cluster());
}

/// Closes all its connections, so that the next request is not the one to find a broken one.
pub fn disconnect(server: &Server) {
    server.link.router.borrow_mut().disconnect("the connection was closed");
}

pub fn follow(server: &Server, cluster: &Cluster) {
    let now = server.world.executor.now();
    server.link.router.borrow_mut().follow(server, MemberList::of(cluster), now);
}

pub fn send(
    server: &Server,
    to: Destination,
    envelope: Envelope,
    receipt: Option<Receipt>,
    timeout: Duration,
) -> Ticket {
    let Server { world, link, .. } = server;
    let ticket = Ticket(world.executor.serial());
    let dispatch = Dispatch::new(ticket, to, &envelope, receipt, timeout);
    link.awaited.borrow_mut().insert(ticket, Awaited::default());
    link.router.borrow_mut().send(server, (), dispatch, world.executor.now());
    link.latch.set();
    ticket
}

pub fn with_opinions<T>(server: &Server, read: impl FnOnce(&PeerView) -> T) -> T {
    let Server { world, link, .. } = server;
    read(link.opinions.borrow_mut().get_or_insert_with(|| {
        let mut opinions = PeerView::default();
        link.router.borrow().add_opinions(server, world.executor.now(), &mut opinions);
        opinions
    }))
}

pub fn clock_is_disputed(server: &Server) -> bool {
    let (wall_clock, now) = (server.wall_clock(), server.world.executor.now());
    server.link.router.borrow().clock_is_disputed(wall_clock, now) == Some(true)
}

pub fn clock_is_skewed(server: &Server) -> bool {
    let (wall_clock, now) = (server.wall_clock(), server.world.executor.now());
    server.link.router.borrow().clock_is_skewed(wall_clock, now) == Some(true)
}

async fn tick(host: Backend) {
    loop {
        host.server.link.tick_is_due.set(true);
        host.server.link.latch.set();
        host.sleep(TICK).await;
    }
}

async fn exchange(host: Backend) {
    let (server, link) = (&*host.server, &host.server.link);
    loop {
        link.latch.wait().await;
        let (mut router, ticking) = (link.router.borrow_mut(), link.tick_is_due.take());
        if ticking {
            router.tick(server, host.now());
        }
        router.exchange(server, Some(()), ticking, host.now());
        if std::mem::take(&mut router.has_news_of_peers) || ticking {
            link.opinions.take();
        }
        router.notices.drain(..).for_each(|((), notice)| link.pass_on(notice));
    }
}

/// The maintenance worker's loop that serves this node's own requests, one batch at a time.
async fn serve_own_requests(host: Backend) {
    let Server { world, link, .. } = &*host.server;
    finish_setting_aside(&host.server).await;
    loop {
        let take_turn = || Some(link.inbox.borrow_mut().take_turn()).filter(|it| !it.is_empty());
        let turn = link.inbox_is_filled.until(take_turn).await;
        let restarts = link.restarts.get();
        for (class, batch) in turn {
            world.executor.sleep(world.rng.millis(0..1)).await;
            let result = host.server.serve_self(&batch).await;
            if link.restarts.get() == restarts {
                link.router.borrow_mut().served(class, result, host.now());
            }
            link.latch.set();
            finish_setting_aside(&host.server).await;
        }
    }
}
