//! The worker that runs a migration which was started on this node. The maintenance worker starts
//! it as a process of its own, because a user's expression may take any time. After a failure it
//! exits, and the next worker goes on from the last page that was saved.
//!
//! The expression runs as the role that started the migration, and only while that role owns the
//! collection.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use pgrx::pg_sys::Oid;
use ring_core::cluster::error::Error;
use ring_core::cluster::migration::{Migration, Status};
use ring_core::cluster::state::{Collection, State};
use ring_core::control::migrations;
use ring_core::coordinator::scan::PAGE_ROWS;
use ring_core::document::json::Json;
use ring_core::document::version::NodeId;
use ring_core::maintenance::migrate;
use ring_core::ports::host::{Host, Instant};
use ring_core::protocol::jobs::{Assignment, MigrationProgress};

use super::job::in_store;
use crate::pg::worker::Child;
use crate::pg::xact::{self, Aborted};
use crate::pg::{self, os, role};
use crate::runtime::settings;
use crate::storage::report::MIGRATION_LACKS_SLOT;
use crate::storage::{self, catalog};
use crate::txn::expression;
use crate::txn::host::{self, PgHost};

pub const NAME: &str = "pg_ring migration";
const FIRST_PAGE_ROWS: u32 = 1;
const FIRST_TURN: Duration = Duration::from_secs(5);
/// Pages are sized to take about this long, so that their writes go out well before the GC
/// watermark outdates the read.
const STEP_TIME: Duration = Duration::from_millis(250);

/// Starts and stops migration workers from the maintenance worker. One runs at a time, so this
/// node's migrations take turns.
#[derive(Default)]
pub struct Runner {
    /// The worker, its migration's ticket, and when it must give way to other migrations.
    running: Option<(Child, u64, Instant)>,
    turn: usize,
}

impl Runner {
    pub fn is_busy(&self) -> bool {
        self.running.is_some()
    }

    pub fn tend(&mut self, state: &State, me: NodeId) {
        let tickets: Vec<u64> = runnable(state, me).map(|(_, each)| each.ticket).collect();
        self.running.take_if(|(child, ..)| child.has_stopped());
        MIGRATION_LACKS_SLOT.set(false);
        match &self.running {
            Some((child, ticket, until)) => {
                if !tickets.contains(ticket) || (tickets.len() > 1 && os::now() > *until) {
                    child.stop();
                }
            }
            None if tickets.is_empty() => self.turn = 0,
            None => {
                let (database, ticket) =
                    (pg::catalog::database(), tickets[self.turn % tickets.len()]);
                self.turn += 1;
                let child = Child::start(NAME, "pg_ring_migration", database, &ticket.to_string());
                if child.is_none() {
                    MIGRATION_LACKS_SLOT.set(true);
                    let cause = "no worker slot is free: raise max_worker_processes";
                    // If this fails, only the report is missing, and the next turn tries again.
                    let _ = note_trouble(ticket, cause.into());
                }
                // Turns grow, so that in the end a turn is long enough for the slowest document.
                let until = os::now() + FIRST_TURN + Duration::from_secs(self.turn as u64);
                self.running = child.map(|child| (child, ticket, until));
            }
        }
    }
}

fn runnable(state: &State, me: NodeId) -> impl Iterator<Item = (&Collection, &Migration)> {
    let all = state.collections.iter().flat_map(|c| c.migrations.iter().map(move |each| (c, each)));
    all.filter(move |(_, each)| each.runner == me && each.status == Status::Running)
}

pg::worker::entry_point!(pg_ring_migration, main);

fn main(database: Oid) {
    pg::worker::begin(Some(database));
    pg::lock::become_sole(pg::lock::Sole::Migration);
    settings::SERVING.iter().for_each(|(name, value)| pg::guc::force(name, value));
    let ticket = pg::worker::assignment().parse().expect("the maintenance worker passes a ticket");
    if let Err(cause) = host::run(async |host| run(host, ticket).await) {
        let _ = note_trouble(ticket, cause);
    }
}

async fn run(host: &PgHost, ticket: u64) -> Result<(), String> {
    let mut rows = FIRST_PAGE_ROWS;
    loop {
        pg::worker::reload_settings_if_asked();
        let began = host.now();
        let loaded =
            in_store(|tables| (catalog::current(), storage::migrations::load(tables, ticket)));
        let (catalog, saved) = loaded.map_err(message)?;
        let cluster = &catalog.cluster;
        let Some((collection, migration)) =
            runnable(cluster, cluster.me).find(|(_, each)| each.ticket == ticket)
        else {
            return Ok(());
        };
        let may_run = |(assignment, _): &(Assignment, MigrationProgress)| {
            let owns = |table| role::acting_as(assignment.role.into(), || role::owns(table));
            // Check the state against the local assignment: a peer could have moved the ticket to
            // another collection, or turned a dry run into a real one.
            (assignment.origin, assignment.dry_run) == (collection.origin, migration.dry_run)
                && catalog.table_of(collection.id).is_some_and(owns)
        };
        let status = match xact::run(|| saved.filter(may_run)).map_err(message)? {
            Some((_, MigrationProgress { unread: None, errors: 0, .. })) => Status::Done,
            Some((_, MigrationProgress { unread: None, .. })) => Status::Failed,
            Some((assignment, progress)) => {
                role::become_session_user(assignment.role.into());
                let evaluate = |documents: &[(uuid::Uuid, &Json)]| {
                    xact::run(|| expression::evaluate(&assignment, documents))
                        .map_err(|aborted| Error::Evaluation(aborted.message))
                };
                let step = migrate::step(host, collection, migration, progress, rows, evaluate);
                let (progress, left_out) =
                    seeing_latest_state(step).await?.map_err(|error| error.with_detail())?;
                in_store(|tables| {
                    storage::outbox::add_dropped_hints(tables, &left_out);
                    storage::migrations::save(tables, ticket, &progress)
                })
                .map_err(message)?;
                let took = host.now() - began;
                rows = if took < STEP_TIME { PAGE_ROWS.min(2 * rows) } else { rows.div_ceil(2) };
                // Rest as long as the step took, up to a limit, to leave about half the time to
                // users.
                host.sleep(took.min(STEP_TIME)).await;
                continue;
            }
            None => {
                let cause = "the role that started it no longer owns the collection";
                note_trouble(ticket, cause.into()).map_err(message)?;
                Status::Failed
            }
        };
        let ended = migrations::end(host, collection.origin, ticket, status).await;
        return ended.map(drop).map_err(|error| error.with_detail());
    }
}

/// Runs `work`, and reloads the cluster state before each poll. Between transactions the host sees
/// only the state that this process last loaded. A step that folds moves the GC watermark, and
/// would otherwise wait in vain on an epoch that is over.
async fn seeing_latest_state<T>(work: impl Future<Output = T>) -> Result<T, String> {
    let mut work = pin!(work);
    poll_fn(|context| {
        in_store(|_| catalog::current()).map_err(message)?;
        work.as_mut().poll(context).map(Ok)
    })
    .await
}

fn message(aborted: Aborted) -> String {
    aborted.message
}

fn note_trouble(ticket: u64, cause: String) -> Result<(), Aborted> {
    in_store(|tables| {
        if let Some((_, progress)) = storage::migrations::load(tables, ticket) {
            storage::migrations::save(
                tables,
                ticket,
                &MigrationProgress { trouble: Some(cause), ..progress },
            );
        }
    })
}
