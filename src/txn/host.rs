//! Runs the core's async protocol code in a Postgres process: a [`Host`] over the channel to the
//! link, and the loop that polls it. Sessions and workers enter through [`run`].
//!
//! An error can end an operation at any wait, so a channel is reused only if it holds no half-sent
//! message. Otherwise the next operation would finish sending a request that was abandoned.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use ring_core::cluster::state::{Cluster, CollectionId};
use ring_core::document::codec;
use ring_core::document::version::{Micros, NodeId, Stamp};
use ring_core::ports::host::{Destination, Host, Instant, Ticket, TimerKind};
use ring_core::ports::stats::Stats;
use ring_core::ports::trust::Trust;
use ring_core::protocol::locking::LockRequest;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Request};
use ring_core::protocol::outbox::Receipt;
use ring_core::protocol::paxos::Proposal;
use ring_core::protocol::properties::Access;
use ring_core::replica;
use ring_core::transport::inbox::Inbox;
use ring_core::transport::link::{Command, Dispatch, Notice};
use ring_core::transport::queue::TrafficClass;

use crate::pg::channel::{Channel, Closed};
use crate::pg::shmem::shared;
use crate::pg::{self, os};
use crate::runtime::settings;
use crate::storage;

/// How long a finished operation waits for the link to take requests that nobody awaits. Giving up
/// loses nothing: the outbox has the writes, and maintenance finds decisions and abandoned locks.
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
/// How many collections a transaction reads this node's copies of by itself. Each keeps several
/// locks until the transaction ends, so the maintenance worker serves the reads of any more.
const MOST_COLLECTIONS_READ: usize = 64;
const NO_LINK: &str = "this server's pg_ring link worker is not running";

thread_local! {
    /// The channel to the link, between operations. A host takes it out while it runs, so that no
    /// callback finds it half-used.
    static CHANNEL: Cell<Option<Channel>> = const { Cell::new(None) };
    /// Whether the transaction may have locks to release, at a time when no channel can be opened.
    static KEEPS_CHANNEL: Cell<bool> = const { Cell::new(false) };
    /// Releases of locks that found no channel. The next one carries them.
    static OWED_RELEASES: RefCell<Vec<Bytes>> = const { RefCell::new(Vec::new()) };
    /// Set when this process asks a node to accept a new cluster state.
    pub static PROPOSED: Cell<bool> = const { Cell::new(false) };
    static NEXT_TICKET: Cell<u64> = const { Cell::new(0) };
    /// The start time of a transaction, and the collections that it has read by itself.
    static COLLECTIONS_READ: RefCell<(i64, BTreeSet<CollectionId>)> = RefCell::default();
    /// The peers that answered this process's last read of a collection under a lease.
    static LEASES_MET: RefCell<BTreeSet<(NodeId, CollectionId)>> = RefCell::default();
}

/// Whether this process may read its node's copies directly, and not through the maintenance
/// worker. If so, the collection counts towards [`MOST_COLLECTIONS_READ`].
pub fn may_read_itself(collection: CollectionId) -> bool {
    pg::xact::can_query()
        && COLLECTIONS_READ.with_borrow_mut(|(began_at, read)| {
            if std::mem::replace(began_at, pg::xact::began_at()) != *began_at {
                read.clear();
            }
            read.contains(&collection)
                || (read.len() < MOST_COLLECTIONS_READ && read.insert(collection))
        })
}

/// Whether this process can answer a request to its own node, which saves the way through the link.
fn may_serve_itself(request: &Request) -> bool {
    match request.properties().access {
        Access::ReadsCopies(collection, _) => may_read_itself(collection),
        Access::ReadsLedger => pg::xact::can_query(),
        _ => false,
    }
}

#[derive(Default)]
pub struct PgHost {
    channel: RefCell<Option<Channel>>,
    /// Every ticket still wanted, with its outcome once that has come.
    awaited: RefCell<BTreeMap<Ticket, Option<Outcome>>>,
    /// Reads of this node's own copies and ledger. They run once the remote ones are on their way.
    own_reads: RefCell<Vec<(Ticket, Envelope)>>,
    /// Batches of this node's requests to itself. Only a maintenance worker is sent any.
    to_serve: RefCell<Inbox>,
    wake_at: Cell<Option<Instant>>,
    lost_link: Cell<bool>,
    /// Whether the operation is queued for a row lock.
    awaits_lock: Cell<bool>,
    relies_on_leases: Cell<bool>,
}

/// Runs `operation` to its end.
pub fn run<T>(operation: impl AsyncFnOnce(&PgHost) -> T) -> T {
    super::declarations::refuse_if_only_commit_may_follow();
    let host = PgHost::default();
    let result = host.block_on(operation(&host));
    host.hand_over();
    result
}

/// As [`run`], for a user's read, which a replica with a lease may answer alone. What is read under a
/// lock must depend on no clock, and neither must what pg_ring's own workers read.
pub fn read<T>(operation: impl AsyncFnOnce(&PgHost) -> T) -> T {
    run(async |host| {
        let may =
            settings::read_leases() && !super::locks::were_asked_for() && !pg::worker::is_ours();
        host.relies_on_leases.set(may);
        operation(host).await
    })
}

/// Opens the channel now, for a later [`run`] that must not fail.
pub fn connect() {
    let mut open = CHANNEL.take().and_then(unless_closed).or_else(Channel::to_link);
    if let Some(channel) = &mut open {
        OWED_RELEASES.take().into_iter().for_each(|release| channel.send(release));
    }
    CHANNEL.set(open);
}

/// Keeps the channel open even after a long message, for a later [`send_only`].
pub fn keep_channel(is_kept: bool) {
    KEEPS_CHANNEL.set(is_kept);
}

fn unless_closed(channel: Channel) -> Option<Channel> {
    if channel.is_closed() {
        channel.close();
        return None;
    }
    Some(channel)
}

/// As [`run`], but never raises an error: it sends only if a channel was left open.
pub fn send_only(send: impl FnOnce(&PgHost)) {
    let host = PgHost::default();
    host.channel.replace(CHANNEL.take());
    host.lost_link.set(true);
    send(&host);
    host.hand_over();
}

impl PgHost {
    /// Sends a command to the link. Returns false if no channel to the link can be opened.
    pub fn command(&self, command: &Command) -> bool {
        let mut channel = self.channel.borrow_mut();
        if channel.is_none() && !self.lost_link.get() {
            connect();
            *channel = CHANNEL.take();
        }
        let Some(channel) = channel.as_mut() else { return false };
        channel.send(codec::encode(command));
        // The next `exchange` detects a closed channel, so the error can be ignored here.
        let _ = channel.flush();
        true
    }

    /// Takes every control batch and one other. The rest wait until the channel has been read
    /// again, so that a new control request can overtake them.
    pub fn take_batches_to_serve(&self) -> Vec<(TrafficClass, Bytes)> {
        self.to_serve.borrow_mut().take_turn()
    }

    pub fn has_lost_link(&self) -> bool {
        self.lost_link.get()
    }

    fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(result) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return result;
            }
            let wake_at = self.wake_at.take().unwrap_or(Instant::MAX);
            // Another wait inside Postgres may have reset the latch, so check for messages before
            // sleeping.
            if self.exchange() || !self.to_serve.borrow().is_empty() {
                pgrx::check_for_interrupts!();
            } else {
                match self.awaits_lock.get() {
                    true => pg::wait::for_row_lock(wake_at),
                    false => pg::wait::for_latch(wake_at),
                }
                self.exchange();
            }
        }
    }

    /// Serves the local reads and moves messages both ways. Returns whether anything happened that
    /// the polled future may be waiting for.
    fn exchange(&self) -> bool {
        let (tickets, reads): (Vec<_>, Vec<_>) = self.own_reads.take().into_iter().unzip();
        let mut progressed = !tickets.is_empty();
        if progressed {
            let outcomes = storage::open(|tables| replica::serve(tables, reads));
            tickets
                .into_iter()
                .zip(outcomes)
                .for_each(|(ticket, outcome)| self.settle(ticket, || outcome));
        }
        let mut slot = self.channel.borrow_mut();
        let Some(channel) = slot.as_mut() else { return progressed };
        let mut exchange = || -> Result<(), Closed> {
            while let Some(message) = channel.receive()? {
                progressed = true;
                match codec::decode(message).expect("the link sends notices") {
                    Notice::Outcome(ticket, outcome) => self.settle(ticket, || {
                        codec::decode(&outcome)
                            .unwrap_or_else(|error| Err(Failure::Failed(error.to_string())))
                    }),
                    Notice::Serve(class, batch) => self.to_serve.borrow_mut().push(class, batch),
                }
            }
            channel.flush().map(drop)
        };
        if exchange().is_err() {
            slot.take().into_iter().for_each(Channel::close);
            self.lost_link.set(true);
            for outcome in self.awaited.borrow_mut().values_mut() {
                outcome.get_or_insert_with(|| Err(Failure::Failed(NO_LINK.into())));
            }
            return true;
        }
        progressed
    }

    fn settle(&self, ticket: Ticket, outcome: impl FnOnce() -> Outcome) {
        if let Some(slot) = self.awaited.borrow_mut().get_mut(&ticket) {
            *slot = Some(outcome());
        }
    }

    /// Gives the link a moment to take whatever did not fit the channel.
    fn hand_over(&self) {
        let mut channel = self.channel.borrow_mut();
        let Some(channel) = channel.as_mut() else { return };
        let deadline = os::now() + FLUSH_PATIENCE;
        while matches!(channel.flush(), Ok(false)) && os::now() < deadline {
            pg::wait::for_latch(deadline);
        }
    }
}

impl Drop for PgHost {
    /// Keeps the channel for the next operation only if everything has been sent. A half-sent
    /// message cannot be taken back, and must not be finished by a later operation. Closing loses
    /// no complete message, since the link still reads all that is in a closed channel.
    fn drop(&mut self) {
        let Some(mut channel) = self.channel.take() else { return };
        let is_wanted = KEEPS_CHANNEL.get() || !channel.is_costly_to_keep();
        if matches!(channel.flush(), Ok(true)) && is_wanted {
            channel.want_only_from(Ticket(NEXT_TICKET.get()));
            CHANNEL.replace(Some(channel)).into_iter().for_each(Channel::close);
        } else {
            channel.close();
        }
    }
}

impl Host for PgHost {
    fn cluster(&self) -> Rc<Cluster> {
        storage::drafts::cluster()
    }

    fn timeout(&self) -> Duration {
        settings::timeout()
    }

    fn now(&self) -> Instant {
        os::now()
    }

    fn wall_clock(&self) -> Micros {
        os::wall_clock()
    }

    fn random(&self) -> u64 {
        os::random()
    }

    fn stamp(&self, me: NodeId, floor: Micros) -> Stamp {
        shared().clock.stamp(me, os::wall_clock(), floor)
    }

    fn suspects(&self, node: NodeId) -> bool {
        shared().suspects.contains(node)
    }

    fn lags(&self, node: NodeId) -> bool {
        shared().laggards.contains(node)
    }

    fn clock_is_disputed(&self) -> bool {
        shared().this_database().clock_is_disputed.load(SeqCst)
    }

    fn clock_is_skewed(&self) -> bool {
        shared().this_database().clock_is_skewed.load(SeqCst)
    }

    fn trust(&self) -> Trust {
        shared().this_database().trust()
    }

    fn relies_on_leases(&self) -> bool {
        self.relies_on_leases.get()
    }

    fn expects_lease(&self, node: NodeId, collection: CollectionId) -> bool {
        let cluster = self.cluster();
        match node == cluster.me {
            true => {
                storage::leases::read(|table, _| table.caught_up(&cluster, collection).is_some())
            }
            false => LEASES_MET.with_borrow(|met| met.contains(&(node, collection))),
        }
    }

    fn note_lease(&self, node: NodeId, collection: CollectionId, is_held: bool) {
        LEASES_MET.with_borrow_mut(|met| match is_held {
            true => met.insert((node, collection)),
            false => met.remove(&(node, collection)),
        });
    }

    fn locks_before_escalation(&self) -> usize {
        settings::locks_before_escalation()
    }

    /// pg_ring's own workers count nothing, since their requests would swamp the clients' figures.
    fn stats(&self) -> Option<&Stats> {
        (!pg::worker::is_ours()).then(|| &shared().this_database().stats)
    }

    fn scaled(&self, kind: TimerKind, usual: Duration) -> Duration {
        settings::scaled(kind, usual)
    }

    #[cfg(feature = "testing")]
    async fn failpoint(&self, name: &str) {
        crate::runtime::testing::failpoint(self, name).await;
    }

    fn send(
        &self,
        to: Destination,
        envelope: Envelope,
        receipt: Option<Receipt>,
        timeout: Duration,
    ) -> Ticket {
        if matches!(&envelope.request, Request::Agree(proposal) if matches!(**proposal, Proposal::Accept(..)))
        {
            PROPOSED.set(true);
        }
        let locking = if let Request::Locking(it) = &envelope.request { Some(&**it) } else { None };
        let is_release = matches!(locking, Some(LockRequest::Release(..)));
        // A waiter also polls its manager and looks for deadlocks. Once it has the lock, it reads.
        if matches!(locking, Some(LockRequest::Await(_))) || envelope.request.reads().is_some() {
            self.awaits_lock.set(locking.is_some());
        }
        let ticket = Ticket(NEXT_TICKET.replace(NEXT_TICKET.get() + 1));
        let mut outcome = None;
        if let Some(nothing) = storage::drafts::answer(&envelope.request) {
            outcome = Some(Ok(nothing));
        } else if to == Destination::Local && may_serve_itself(&envelope.request) {
            self.own_reads.borrow_mut().push((ticket, envelope));
        } else {
            let command = Command::Send(Dispatch::new(ticket, to, &envelope, receipt, timeout));
            if !self.command(&command) {
                // Nobody else frees the locks of a savepoint while its transaction goes on.
                if is_release && KEEPS_CHANNEL.get() {
                    OWED_RELEASES.with_borrow_mut(|owed| owed.push(codec::encode(&command)));
                }
                outcome = Some(Err(Failure::NotDone(NO_LINK.into())));
            }
        }
        self.awaited.borrow_mut().insert(ticket, outcome);
        ticket
    }

    async fn receive(&self, tickets: &[Ticket], until: Instant) -> Option<(Ticket, Outcome)> {
        poll_fn(|_| {
            let mut awaited = self.awaited.borrow_mut();
            let arrived = tickets
                .iter()
                .find_map(|&ticket| Some((ticket, awaited.get_mut(&ticket)?.take()?)));
            if let Some((ticket, _)) = &arrived {
                awaited.remove(ticket);
            } else if os::now() < until {
                self.wake_at
                    .set(Some(self.wake_at.get().map_or(until, |earlier| earlier.min(until))));
                return Poll::Pending;
            }
            Poll::Ready(arrived)
        })
        .await
    }

    fn forget(&self, ticket: Ticket) {
        self.awaited.borrow_mut().remove(&ticket);
    }
}
