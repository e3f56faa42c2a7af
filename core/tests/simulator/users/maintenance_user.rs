//! Users who declare a reference, migrate, and ask for maintenance while the maintenance workers
//! are running it too.

use std::rc::Rc;

use ring_core::cluster::error::Error;
use ring_core::cluster::migration::Status;
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{ParentLink, Reference};
use ring_core::cluster::state::{Collection, CollectionId};
use ring_core::control::{migrations, references};
use ring_core::document::identity::Identity;
use ring_core::document::json::Json;
use ring_core::document::version::micros;
use ring_core::maintenance::migrate::{self, Verdict};
use ring_core::maintenance::{Pace, purge, repair, sweep};
use ring_core::ports::host::Host;
use ring_core::ports::task_store::TaskStore;
use ring_core::protocol::jobs::{Assignment, MigrationProgress};

use super::operator::report;
use crate::extension::server::Backend;
use crate::history::CoveragePoint;
use crate::history::fields::{
    MIGRATED_FIELD, MIGRATION_ADDS, PARENT_JSON_PATH, to_fields, to_json,
};
use crate::world::World;
use crate::world::plan::{Rule, Sabotage};

pub async fn run(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_member() {
            world.session(node, act).await;
        }
        world.executor.sleep(world.rng.millis(0..world.rng.pick(&[100, 2000]))).await;
    }
}

async fn act(host: Backend) {
    let (world, cluster, policy) = (&host.server.world, host.cluster(), host.server.policy());
    let own: Vec<&Collection> = cluster.users_collections().collect();
    if own.is_empty() {
        return;
    }
    let (chosen, parent) = (world.rng.pick(&own), world.rng.pick(&own));
    if let Some(reference) = reference(world, parent.origin)
        && chosen.references.is_empty()
    {
        let added = references::add(&host, chosen.origin, &reference).await;
        return report(&host, "adds a reference", &added);
    }
    let all: Vec<_> = cluster.collections.iter().map(|collection| collection.id).collect();
    let (coverage_point, count) = match world.rng.below(12) {
        0 => (CoveragePoint::ManualRepair, repair::now(&host, &[chosen.id], policy).await),
        1 | 2 if world.plan.migrates => {
            (CoveragePoint::MigrationDone, migrate(&host, chosen).await)
        }
        1..7 => (CoveragePoint::ManualSweep, sweep::now(&host, &[chosen.origin], policy).await),
        _ => (CoveragePoint::ManualPurge, purge::run(&host, &all, policy, Pace::AT_ONCE).await),
    };
    if count.as_ref().is_ok_and(|&count| count > 0) {
        world.history().count(coverage_point);
    }
    report(&host, &format!("tries a {coverage_point:?}"), &count.map(drop));
}

/// The plan's rule, if it has one.
pub fn reference(world: &World, parent: CollectionId) -> Option<Reference> {
    let Rule { action, grace, missing_grace } = world.plan.rule?;
    let json_path = JsonPath::parse(PARENT_JSON_PATH).unwrap();
    Some(Reference {
        id: 0,
        parent,
        link: ParentLink { json_path, prefix: None, parent: Identity::default() },
        action,
        grace: if world.is_sabotaged(Sabotage::GraceIsSkipped) { 0 } else { micros(grace) },
        missing_grace: missing_grace.map(micros),
        copy: Default::default(),
    })
}

pub fn assignment(host: &Backend, origin: CollectionId) -> Assignment {
    Assignment {
        ticket: host.random(),
        origin,
        expression: "add".into(),
        filter: None,
        dry_run: false,
        role: 0,
        settings: Vec::new(),
    }
}

/// Starts from the first page whether or not another runner is at work, as the worst of restarts
/// would. Returns how many documents have the migration's mark.
async fn migrate(host: &Backend, collection: &Collection) -> Result<u64, Error> {
    let assignment = assignment(host, collection.origin);
    let migration = migrations::start(host, &assignment, false).await?;
    let mut progress = MigrationProgress::new(&assignment);
    while migration.status == Status::Running && progress.unread.is_some() {
        let evaluate = |page: &[(_, &Json)]| Ok(page.iter().map(|row| added_to(row.1)).collect());
        (progress, _) = migrate::step(host, collection, &migration, progress, 2, evaluate).await?;
    }
    assert_eq!(progress.first_error, None);
    if progress.changed > 0 && host.server.world.rng.chance(0.3) {
        migrations::end(host, collection.origin, migration.ticket, Status::Done).await?;
    }
    Ok(progress.changed)
}

fn added_to(content: &Json) -> Verdict {
    let name = MIGRATED_FIELD.to_string();
    let added = |number| to_json(&[(name.clone(), number + MIGRATION_ADDS)].into());
    Ok(to_fields(content).get(&name).map(|&number| content.graft(&added(number), [&name])))
}
