//! Starts, ends and follows migrations. [`crate::maintenance::migrate`] does their work.
//!
//! A collection runs one migration at a time. The cluster state holds only a hash of its text,
//! since the text would let any peer run code as any role. The SQL functions for migrations and
//! jobs call this, and so does the worker that runs a migration.

use std::collections::BTreeSet;
use std::time::Duration;

use super::collections::alter;
use crate::cluster::error::Error;
use crate::cluster::migration::{Migration, Status};
use crate::cluster::state::{Collection, CollectionId};
use crate::coordinator::gather::ask_each;
use crate::coordinator::own_node::ask_self;
use crate::document::identity::derived_id;
use crate::ports::host::{Host, TimerKind};
use crate::protocol::jobs::{Assignment, MigrationProgress};
use crate::protocol::message::{Reply, Request};

/// How many of a collection's real migrations, and of its dry runs, the cluster state keeps.
const MOST_KEPT: [usize; 2] = [500, 10];
const POLL: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(1);

/// Starts a migration on this node, and returns it. Unless `again` is set, an earlier migration
/// with the same text is returned instead. That one is resumed here if it failed, was cancelled, or
/// its node is down.
pub async fn start(
    host: &impl Host,
    assignment: &Assignment,
    again: bool,
) -> Result<Migration, Error> {
    let &Assignment { ticket, origin, dry_run, .. } = assignment;
    let cluster = host.cluster();
    ask_self(host, &cluster, &Request::Assign(Box::new(assignment.clone()))).await?;
    let text = derived_id("migration", &(&assignment.expression, &assignment.filter));
    let (runner, status) = (cluster.me, Status::Running);
    let mut started = Migration { job: 0, text, dry_run, runner, ticket, status };
    alter(host, origin, |Collection { migrations, .. }, epoch| {
        let is_same = |each: &&Migration| {
            each.ticket == ticket || (each.text == text && !(again || dry_run || each.dry_run))
        };
        let earlier = migrations.iter().rfind(is_same).cloned();
        let is_overtaken = |job| migrations.iter().any(|each| each.job > job && !each.dry_run);
        let is_in_hand = |earlier: &Migration| match earlier.status {
            Status::Running => {
                cluster.member(earlier.runner).is_some() && !host.suspects(earlier.runner)
            }
            // A later migration has run since, so this one cannot resume. Returning it as it is
            // lets a script that went on after the failure be run again.
            Status::Failed if is_overtaken(earlier.job) => true,
            status => status == Status::Done || earlier.ticket == ticket,
        };
        if let Some(earlier) = earlier.clone().filter(is_in_hand) {
            started = earlier;
            return Ok(());
        }
        let job = earlier.map_or(epoch, |earlier| earlier.job);
        let is_overtaken = is_overtaken(job);
        migrations.retain(|each| each.job != job);
        if let Some(other) = migrations.iter().find(|each| each.status == Status::Running) {
            return Err(Error::MigrationRunning(other.job));
        }
        // A document keeps only the mark of the last migration, so an overtaken one can no longer
        // tell which documents it has done.
        if is_overtaken {
            return Err(Error::MigrationOvertaken(job));
        }
        let alike: Vec<u64> =
            migrations.iter().filter(|each| each.dry_run == dry_run).map(|each| each.job).collect();
        if alike.len() >= MOST_KEPT[usize::from(dry_run)] {
            migrations.retain(|each| each.job != alike[0]);
        }
        started = Migration { job, text, dry_run, runner, ticket, status };
        migrations.push(started.clone());
        Ok(())
    })
    .await?;
    Ok(started)
}

/// Ends the run with this ticket, unless it has ended already. Returns its final status, or `None`
/// if there is no such run.
pub async fn end(
    host: &impl Host,
    origin: CollectionId,
    ticket: u64,
    status: Status,
) -> Result<Option<Status>, Error> {
    let mut ended = None;
    alter(host, origin, |collection, _| {
        ended = collection.migrations.iter_mut().find(|each| each.ticket == ticket).map(|run| {
            run.end(status);
            run.status
        });
        Ok(())
    })
    .await?;
    Ok(ended)
}

pub struct MigrationJob {
    pub collection: CollectionId,
    pub migration: Migration,
    /// `None` if the node that runs the migration did not report on it.
    pub progress: Option<MigrationProgress>,
}

pub async fn jobs(host: &impl Host) -> Vec<MigrationJob> {
    let cluster = host.cluster();
    let all =
        || cluster.collections.iter().flat_map(|c| c.migrations.iter().map(|each| (c.id, each)));
    let runners = Vec::from_iter(all().map(|(_, each)| each.runner).collect::<BTreeSet<_>>());
    let mut reported = Vec::new();
    for outcome in ask_each(
        host,
        &cluster,
        &runners,
        &Request::Migrations,
        host.scaled(TimerKind::Patience, PATIENCE),
    )
    .await
    {
        if let Ok(Reply::Migrations(progress)) = outcome {
            reported.extend(progress);
        }
    }
    let job = |(collection, migration): (CollectionId, &Migration)| {
        let progress = reported.iter().find(|(ticket, _)| *ticket == migration.ticket);
        MigrationJob {
            collection,
            migration: migration.clone(),
            progress: progress.map(|(_, p)| p.clone()),
        }
    };
    all().map(job).collect()
}

/// Waits up to `timeout` for a migration to end, and returns whether it succeeded. `None` if there
/// is no such migration.
pub async fn await_job(host: &impl Host, job: u64, timeout: Duration) -> Option<bool> {
    let deadline = host.now().saturating_add(timeout);
    loop {
        let status = host.cluster().migration(job)?.1.status;
        if status != Status::Running || host.now() >= deadline {
            return Some(status == Status::Done);
        }
        host.sleep(POLL).await;
    }
}
