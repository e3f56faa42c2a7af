//! Detects that this database is a new cluster of one in the place of another cluster's member:
//! after a restore there, a `DROP EXTENSION`, or a lost disk. It must then refuse to serve. Clients
//! that list all nodes would still connect, and neither see that cluster's documents nor write to
//! it. `storage::catalog` and `txn` check before they serve.
//!
//! A cluster's claim on a database is a file in the data directory, named after the database, so
//! that it outlasts the database. A member writes its own. A server that has lost the file learns
//! of the claim from peers' gossip, so a cluster of one that peers can log in to listens before it
//! first serves. Peers may be unable to, so a restore under a member's database name counts as
//! claimed too. That is only a suspicion, and ends with the restored database.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::PgSqlErrorCode::{ERRCODE_IO_ERROR, ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE};
use ring_core::admin::dump::Source;
use ring_core::admin::health::readiness::Obstacle;
use ring_core::cluster::state::Cluster;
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
    write_id(&restored_file(), None);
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

/// Marks `cluster` if it is being restored into a database that has a member's name. A node that
/// has an address is exempt: `ring.init` has shown that peers can log in, so it would hear them.
pub fn hear_of_source(cluster: &Cluster, source: &Source) {
    if cluster.first_member().address.is_none()
        && source.databases.contains(&pg::catalog::database_name())
    {
        write_id(&restored_file(), Some(cluster.id));
        shared().this_database().mistaken_at.store(micros(os::now()), SeqCst);
    }
}

/// A cluster made by `ring.force_new_cluster` is exempt, because the nodes that it left out still
/// dial it.
fn can_be_displaced(cluster: &Cluster) -> bool {
    cluster.is_alone() && cluster.former_id.is_none()
}

/// As [`is_displaced`], but without listening first.
pub fn is_claimed_by_another(cluster: &Cluster) -> bool {
    can_be_displaced(cluster)
        && (claim().is_some_and(|claimant| claimant != cluster.id)
            || read_id(&restored_file()) == Some(cluster.id))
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

/// Has the id of the cluster of one that was last restored here under a member's database name.
fn restored_file() -> PathBuf {
    file().with_extension("restored")
}

/// The cluster that claims this database, if any. A file that does not parse still counts as a
/// claim.
fn claim() -> Option<Uuid> {
    read_id(&file())
}

fn set_claim(claimant: Option<Uuid>) {
    write_id(&file(), claimant);
}

fn read_id(path: &Path) -> Option<Uuid> {
    match fs::read(path) {
        Ok(text) => Some(Uuid::try_parse_ascii(&text).unwrap_or_default()),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => fail(path, error),
    }
}

fn write_id(path: &Path, id: Option<Uuid>) {
    let write = || {
        match id {
            Some(id) => {
                fs::create_dir_all(FOLDER)?;
                let mut file = File::create(path)?;
                file.write_all(id.to_string().as_bytes())?;
                file.sync_all()?;
            }
            None => fs::remove_file(path)?,
        }
        [FOLDER, "."].into_iter().try_for_each(|folder| File::open(folder)?.sync_all())
    };
    if read_id(path) != id {
        write().unwrap_or_else(|error| fail(path, error));
    }
}

fn fail(path: &Path, error: io::Error) -> ! {
    error::new(ERRCODE_IO_ERROR, format!("could not access file \"{}\": {error}", path.display()))
        .hint("It is in the data directory, and says which cluster has a member in this database.")
        .raise()
}
