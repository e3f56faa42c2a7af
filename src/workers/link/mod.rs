//! The link: the one process of a server that owns the sockets to other nodes. It is registered
//! when the library is loaded, and its decisions are those of [`ring_core::transport::router`].
//!
//! Sessions hand it requests, and it merges those of many sessions into one remote statement, so
//! connections grow with nodes and not with clients. Every session depends on it, so it must never
//! block: once started, it opens no table, and waits only on its latch and its sockets.

mod database;
mod dial;
mod socket;
mod supervisor;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use pgrx::pg_sys::Oid;
use ring_core::document::codec;
use ring_core::ports::host::Instant;
use ring_core::protocol::message::Failure;
use ring_core::transport::link::Notice;
use ring_core::transport::router::{PeerView, TICK};
use ring_core::transport::{queue, reserved_connections};

use crate::pg::channel::{Channel, Closed, MOST_BYTES};
use crate::pg::shmem::shared;
use crate::pg::wait::Sockets;
use crate::pg::{self, os};
use crate::runtime::login::COUNTING_PATIENCE;
use database::Database;

/// Limits how many maintenance workers start at once. Each takes a worker slot, even if it only
/// finds out that its database has no pg_ring.
const MOST_MAINTENANCE_WORKERS_STARTING: usize = 2;

pub fn register() {
    pg::worker::register("pg_ring link", "pg_ring_link");
}

pg::worker::entry_point!(pg_ring_link, main);

fn main(_no_database: Oid) {
    pg::worker::begin(None);
    os::ignore_cancels();
    os::raise_file_limit();
    shared().become_link();
    let databases = pg::xact::run(pg::catalog::databases)
        .unwrap_or_else(|aborted| pgrx::error!("could not list databases: {}", aborted.message));
    let databases = databases.into_iter().map(|oid| (oid.to_u32(), Database::new(oid))).collect();
    Link { databases, started_at: os::now(), ..Link::default() }.run();
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ClientId(u64);

struct Client {
    database: Oid,
    channel: Channel,
}

#[derive(Default)]
struct Link {
    clients: BTreeMap<ClientId, Client>,
    last_client: ClientId,
    databases: BTreeMap<u32, Database>,
    started_at: Instant,
}

impl Link {
    fn run(mut self) -> ! {
        let mut sockets = Sockets::default();
        let (mut ready, mut interests) = (Vec::new(), Vec::new());
        let mut next_tick = os::now();
        loop {
            let now = os::now();
            self.hear_clients(now);
            let ticking = now >= next_tick;
            if ticking {
                next_tick = now + TICK;
                self.tick(now);
            }
            let mut starting = self
                .databases
                .values()
                .filter(|database| database.maintenance_worker.is_starting())
                .count();
            interests.clear();
            let mut has_news = ticking;
            for database in self.databases.values_mut() {
                starting += usize::from(
                    database
                        .tend_maintenance_worker(now, starting < MOST_MAINTENANCE_WORKERS_STARTING),
                );
                database.exchange(&ready, ticking, now);
                database.router.sockets().for_each(|socket| socket.add_interests(&mut interests));
                has_news |= std::mem::take(&mut database.router.has_news_of_peers);
            }
            // Publish after reading replies and before passing them on, so that a session which
            // gets a peer's answer no longer sees that peer as suspected.
            if has_news {
                self.publish_opinions(now);
            }
            self.tell_clients();
            ready = sockets.wait(&interests, next_tick);
        }
    }

    fn hear_clients(&mut self, now: Instant) {
        for (database, channel) in Channel::accept() {
            self.last_client.0 += 1;
            self.clients.insert(self.last_client, Client { database, channel });
        }
        let mut gone = Vec::new();
        for (&id, Client { database: oid, channel }) in &mut self.clients {
            loop {
                match channel.receive().map(|message| message.map(codec::decode)) {
                    Ok(Some(Ok(command))) => {
                        let database = self.databases.entry(oid.to_u32());
                        database.or_insert_with(|| Database::new(*oid)).handle(id, command, now);
                    }
                    // Closing the channel fails that client's requests, and nobody else's.
                    Ok(Some(Err(error))) => {
                        pgrx::warning!("pg_ring link could not read a session's request: {error}");
                        break gone.push(id);
                    }
                    Ok(None) => break,
                    Err(Closed) => break gone.push(id),
                }
            }
        }
        for (id, client) in gone.iter().filter_map(|id| self.clients.remove_entry(id)) {
            if let Some(database) = self.databases.get_mut(&client.database.to_u32()) {
                database.lose_client(id);
            }
            client.channel.close();
        }
    }

    fn tell_clients(&mut self) {
        for (id, notice) in
            self.databases.values_mut().flat_map(|database| database.router.notices.drain(..))
        {
            let Some(Client { channel, .. }) = self.clients.get_mut(&id) else { continue };
            let notice = match notice {
                Notice::Outcome(ticket, _) if !channel.wants(ticket) => continue,
                Notice::Outcome(ticket, outcome) if outcome.len() > MOST_BYTES => {
                    Notice::Outcome(ticket, queue::failed(Failure::unexpected_reply()))
                }
                notice => notice,
            };
            channel.send(codec::encode(&notice));
        }
        for client in self.clients.values_mut() {
            // If the client has gone, `hear_clients` notices that on its next read.
            let _ = client.channel.flush();
        }
    }

    fn tick(&mut self, now: Instant) {
        pg::worker::reload_settings_if_asked();
        self.databases.retain(|_, database| !database.is_abandoned());
        self.databases.values_mut().for_each(|database| database.tick(now));
        self.publish_peer_connections(now);
    }

    /// Publishes how many connections to reserve for peers, for [`crate::runtime::login`].
    fn publish_peer_connections(&self, now: Instant) {
        let (mut peers, mut is_complete) = (0, true);
        for (&oid, database) in &self.databases {
            is_complete &= database.router.peer_count().is_some();
            let Some(count) = database.router.peer_count() else { continue };
            peers += count;
            if let Some(slot) = shared().database(oid.into()) {
                slot.peer_connections.store(reserved_connections::needed(count), SeqCst);
            }
        }
        if is_complete || now >= self.started_at + COUNTING_PATIENCE {
            shared().peer_connections.store(reserved_connections::needed(peers), SeqCst);
            shared().peers_are_counted.store(true, SeqCst);
        } else {
            // Until every database is counted, do not go below what an earlier link published.
            shared().peer_connections.fetch_max(reserved_connections::needed(peers), SeqCst);
        }
    }

    fn publish_opinions(&self, now: Instant) {
        let mut opinions = PeerView::default();
        for Database { router, host, .. } in self.databases.values() {
            router.add_opinions(host, now, &mut opinions);
        }
        shared().suspects.set(opinions.suspects.into_iter());
        shared().laggards.set(opinions.laggards.into_iter());
        for (&oid, database) in &self.databases {
            let wall_clock = os::wall_clock();
            if let Some(is_skewed) = database.router.clock_is_skewed(wall_clock, now)
                && let Some(is_disputed) = database.router.clock_is_disputed(wall_clock, now)
                && let Some(slot) = shared().database(oid.into())
            {
                slot.clock_is_disputed.store(is_disputed, SeqCst);
                slot.clock_is_skewed.store(is_skewed, SeqCst);
            }
        }
    }
}
