//! Detects that this database is a new cluster of one in the place of another cluster's member:
//! after a restore there, a `DROP EXTENSION`, or a lost disk. It must then refuse to serve. Clients
//! that list all nodes would still connect, and neither see that cluster's documents nor write to
//! it. `storage::catalog` and `txn` check before they serve.
//!
//! A cluster's claim on a database is a file in the data directory, named after the database, so
//! that it outlasts the database. A member writes its own. A server that has lost the file learns
//! of the claim from the addresses in a dump, or from peers' gossip. So a cluster of one that peers
//! can log in to listens for gossip before it first serves.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::UdpSocket;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::PgSqlErrorCode::{ERRCODE_IO_ERROR, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};
use ring_core::admin::dump::Source;
use ring_core::admin::health::readiness::Obstacle;
use ring_core::cluster::state::{Address, Cluster};
use ring_core::document::version::{NodeId, micros};
use ring_core::ports::host::{Instant, TimerKind};
use ring_core::transport::gossip;
use uuid::Uuid;

use crate::pg::shmem::shared;
use crate::pg::{self, os, spi};
use crate::runtime::{error, settings};
use crate::storage::catalog;

const FOLDER: &str = "pg_ring";
/// How many gossip rounds to listen for. Each member gossips with a node that is in trouble about
/// once a round, and may take another round to redial it. The rest allows for a busy member.
const ROUNDS_OF_LISTENING: u32 = 5;
const LOOKUP_POLL: Duration = Duration::from_millis(10);

thread_local! {
    /// The cluster that was last found not to be displaced, and `mistaken_at` as it was then.
    static CLEARED: Cell<Option<(Uuid, u64)>> = const { Cell::new(None) };
}

pub fn refuse_if_displaced(cluster: &Cluster) {
    if is_displaced(cluster) {
        refusal().raise();
    }
}

/// Whether another cluster has a member in this database's place. The first call may wait a few
/// seconds, to listen for that cluster's gossip.
pub fn is_displaced(cluster: &Cluster) -> bool {
    if !can_be_displaced(cluster) {
        return false;
    }
    let circumstances = Some((cluster.id, shared().this_database().mistaken_at.load(SeqCst)));
    if CLEARED.get() == circumstances || settings::is_standalone() {
        return false;
    }
    if is_claimed_by_another(cluster) {
        return true;
    }
    let has_listened = file().with_extension("listened");
    if !has_listened.exists() && begin_listening().is_some_and(|since| !listen(since)) {
        // If the marker cannot be written, the node just listens again after the next start.
        let _ = fs::create_dir_all(FOLDER).and_then(|()| File::create(has_listened));
    }
    let is_displaced = is_claimed_by_another(cluster);
    CLEARED.set(circumstances.filter(|_| !is_displaced));
    is_displaced
}

/// Warns if a claim is known. A restore calls this: it has nothing to serve yet, so it does not
/// listen.
pub fn warn_if_claimed(cluster: &Cluster) {
    if is_claimed_by_another(cluster) {
        refusal().warn();
    }
}

/// Runs `init`, by which an operator says that the other cluster is gone, and removes that
/// cluster's claim. Raises an error instead if one of its nodes still calls.
pub fn take_over(cluster: &Cluster, init: impl FnOnce()) {
    if !is_claimed_by_another(cluster) {
        return init();
    }
    let since = os::now();
    begin_listening();
    if listen(since) {
        refusal().detail("A node of that cluster has just called it.").raise();
    }
    init();
    set_claim(None);
}

/// Updates the claim to match the cluster state. The maintenance worker calls this when it starts,
/// and for each state that it installs.
pub fn follow(cluster: &Cluster) {
    if cluster.is_alone() {
        begin_listening();
    }
    if !cluster.is_alone() && cluster.member(cluster.unfenced_me()).is_some() {
        set_claim(Some(cluster.id));
    } else if claim().is_some() && !is_claimed_by_another(cluster) {
        set_claim(None);
    }
}

/// Records a claim if another cluster's gossip is addressed to some other node. Gossip to this
/// node's own id is no claim: a joining node gets that before it has the cluster's state.
pub fn hear_gossip(cluster: &Cluster, from: Uuid, to: NodeId) {
    if can_be_displaced(cluster) && from != cluster.id && to != cluster.me {
        set_claim(Some(from));
        shared().this_database().mistaken_at.store(micros(os::now()), SeqCst);
    }
}

/// Records a claim if a dump that is being restored lists this database as a member's address. It
/// dials nobody, so it misses an address that is forwarded to this server.
pub fn hear_of_source(source: &Source) {
    if claim().is_none() && source.addresses.iter().any(leads_here) {
        set_claim(Some(source.cluster));
        shared().this_database().mistaken_at.store(micros(os::now()), SeqCst);
    }
}

fn leads_here(Address { host, port, dbname }: &Address) -> bool {
    if i32::from(*port) != os::host_and_port().1 || *dbname != pg::catalog::database_name() {
        return false;
    }
    // Such a host is the directory of a Unix socket.
    if host.starts_with(['/', '@']) {
        return pg::guc::show("unix_socket_directories").split(',').any(|it| it.trim() == host);
    }
    let Ok(lookup) = os::look_up(host.clone()) else { return false };
    while !lookup.is_finished() {
        pg::wait::for_latch(os::now() + LOOKUP_POLL);
    }
    let found = lookup.join().ok().and_then(Result::ok).unwrap_or_default();
    // Only an address of this machine can be bound. Nothing is sent. A loopback address passes on every
    // machine, so the refusal's hint says what to do if the dump came from another.
    found.into_iter().any(|ip| UdpSocket::bind((ip, 0)).is_ok())
}

/// A cluster made by `ring.force_new_cluster` is exempt, because the nodes that it left out still
/// dial it.
fn can_be_displaced(cluster: &Cluster) -> bool {
    cluster.is_alone() && cluster.former_id.is_none()
}

/// As [`is_displaced`], but without listening first.
pub fn is_claimed_by_another(cluster: &Cluster) -> bool {
    can_be_displaced(cluster) && claim().is_some_and(|claimant| claimant != cluster.id)
}

fn refusal() -> error::UserError {
    let message = format!("this node refuses to serve: {}", Obstacle::Displaced);
    error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(Obstacle::Displaced.hint())
}

/// Starts listening if need be, and returns since when a peer could have been heard. None while no
/// peer can log in, or while this transaction locks peers out, as it does after creating the
/// extension or restoring a dump.
fn begin_listening() -> Option<Instant> {
    let since = &shared().this_database().listening_since;
    let sql = "SELECT EXISTS (SELECT FROM pg_roles WHERE rolname = 'ring_peer' AND rolcanlogin)
               AND NOT EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid()
                               AND relation = $1::oid AND mode = 'AccessExclusiveLock')";
    let can_hear =
        || spi::query(sql, (catalog::current().node_table,), |rows| rows[0].get::<bool>(1));
    if since.load(SeqCst) == 0 && pg::xact::can_query() && can_hear() {
        let _ = since.compare_exchange(0, micros(os::now()), SeqCst, SeqCst);
    }
    Some(Duration::from_micros(since.load(SeqCst))).filter(|since| !since.is_zero())
}

/// Waits out the listening period that began at `since`, and returns whether another cluster has
/// called in it.
fn listen(since: Instant) -> bool {
    let until = since + settings::scaled(TimerKind::Period, ROUNDS_OF_LISTENING * gossip::INTERVAL);
    let was_called = || shared().this_database().mistaken_at.load(SeqCst) >= micros(since);
    while !was_called() && os::now() < until {
        pg::wait::for_latch(until.min(os::now() + gossip::INTERVAL / 10));
    }
    was_called()
}

/// The claim's path, relative to the data directory, which is every process's working directory.
/// The database's name is hex-encoded because it may hold any character.
fn file() -> PathBuf {
    let name = pg::catalog::database_name();
    PathBuf::from(FOLDER).join(name.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

/// The cluster that claims this database, if any. A file that does not parse still counts as a
/// claim.
fn claim() -> Option<Uuid> {
    match fs::read(file()) {
        Ok(text) => Some(Uuid::try_parse_ascii(&text).unwrap_or_default()),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => fail(error),
    }
}

fn set_claim(claimant: Option<Uuid>) {
    let write = || {
        match claimant {
            Some(claimant) => {
                fs::create_dir_all(FOLDER)?;
                let mut file = File::create(file())?;
                file.write_all(claimant.to_string().as_bytes())?;
                file.sync_all()?;
            }
            None => fs::remove_file(file())?,
        }
        [FOLDER, "."].into_iter().try_for_each(|folder| File::open(folder)?.sync_all())
    };
    if claim() != claimant {
        write().unwrap_or_else(|error| fail(error));
    }
}

fn fail(error: io::Error) -> ! {
    error::new(ERRCODE_IO_ERROR, format!("could not access file \"{}\": {error}", file().display()))
        .hint("It is in the data directory, and says which cluster has a member in this database.")
        .raise()
}
