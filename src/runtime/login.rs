//! Keeps connection slots free for peers. Otherwise clients that fill two nodes would make the
//! requests of all other nodes fail. `_PG_init` installs this policy in the hooks of
//! `pg::role::login`, and the link supplies the number of slots that peers need.
//!
//! Where the hooks have turned off Postgres's check of its own reserved slots, this module must
//! enforce it too.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::PgSqlErrorCode::ERRCODE_TOO_MANY_CONNECTIONS;
use ring_core::transport::reserved_connections;

use super::error;
use crate::pg::role::login::{self, LoginGate, Reserved};
use crate::pg::shmem::{peer_sessions, shared};
use crate::pg::{self, os};

/// How long to wait, after the server starts, for the link to hear from each database's maintenance
/// worker.
pub const COUNTING_PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(10);
/// How many earlier sessions of one peer connection may still exist after being told to end, as
/// when the disk hangs. Past that, a new login is refused.
const MOST_STUCK_SESSIONS: usize = 2;

pub fn install() {
    login::install(LoginGate { has_peers, on_logged_in: admit });
}

/// Whether all the connections that this server's peers need are kept for them.
pub fn has_room_for_peers() -> bool {
    let needed = shared().peer_connections.load(SeqCst);
    kept(needed, Reserved::configured()) == needed
}

/// How many of the connections that peers need are kept for them.
fn kept(needed: usize, reserved: Reserved) -> usize {
    reserved_connections::kept(needed, login::max_connections().saturating_sub(reserved.total()))
}

fn has_peers(reserved: Reserved) -> bool {
    await_count(reserved);
    shared().peer_connections.load(SeqCst) > 0 || !shared().peers_are_counted.load(SeqCst)
}

/// Delays a login that could take a peer's slot until the peers have been counted. Connection pools
/// reconnect all at once after a restart, before the server knows that it has peers.
fn await_count(reserved: Reserved) {
    let is_counted = &shared().peers_are_counted;
    let most_kept = kept(usize::MAX, reserved);
    if is_counted.load(SeqCst) || login::has_free_slots(most_kept + reserved.total()) {
        return;
    }
    let deadline = os::now() + COUNTING_PATIENCE;
    while !is_counted.load(SeqCst) && os::now() < deadline {
        pg::wait::for_latch(os::now() + POLL);
    }
    // The link may not be running at all, and then later logins should not wait for it too.
    is_counted.store(true, SeqCst);
}

fn admit(waived: Option<Reserved>) {
    // Register it even while there are no peers yet: the session that asks to join goes on to serve
    // the first peer.
    let is_peer = login::is_as(c"ring_peer");
    if is_peer && peer_sessions::enter() > MOST_STUCK_SESSIONS {
        error::new(ERRCODE_TOO_MANY_CONNECTIONS, "earlier sessions of this peer do not end")
            .hint("pg_stat_activity shows what the sessions of ring_peer are waiting for.")
            .raise();
    }
    let Some(reserved) = waived else { return };
    let kept = kept(shared().peer_connections.load(SeqCst), reserved);
    if is_peer {
        if peer_sessions::count(None) > kept {
            leave_free(reserved.beyond_reach(), 0);
        }
        return;
    }
    let missing = kept.saturating_sub(peer_sessions::count(None));
    // A joining node uses up the spare slots, and the next spare ones must not be taken from the
    // superusers' reserve.
    let lent = if login::is_superuser() {
        reserved.for_superusers.min(reserved_connections::SPARE)
    } else {
        0
    };
    leave_free(reserved.beyond_reach(), missing.saturating_sub(lent));
    leave_room_in_database();
}

fn leave_free(for_superusers: usize, for_peers: usize) {
    if login::has_free_slots(for_superusers + for_peers) {
        return;
    }
    let holders = match (for_superusers, for_peers) {
        (_, 0) => "superusers and other privileged roles",
        (0, _) => "other nodes of pg_ring",
        _ => "other nodes of pg_ring and for superusers",
    };
    let message = format!("remaining connection slots are reserved for {holders}");
    error::new(ERRCODE_TOO_MANY_CONNECTIONS, message)
        .hint("Use fewer connections, or raise max_connections.")
        .raise();
}

/// Peers count towards a database's `CONNECTION LIMIT`, from which superusers are exempt.
fn leave_room_in_database() {
    let database = pg::catalog::database();
    let (Some(limit), Some(slot)) = (login::database_limit(), shared().database(database)) else {
        return;
    };
    let kept = reserved_connections::kept(slot.peer_connections.load(SeqCst), limit);
    let missing = kept.saturating_sub(peer_sessions::count(Some(database)));
    if missing > 0 && !login::is_superuser() && login::database_sessions() + missing > limit {
        let name = pg::catalog::database_name();
        error::new(
            ERRCODE_TOO_MANY_CONNECTIONS,
            format!("too many connections for database \"{name}\""),
        )
        .detail(format!("{kept} of its {limit} are reserved for other nodes of pg_ring."))
        .hint("Use fewer connections, or raise its CONNECTION LIMIT.")
        .raise();
    }
}
