//! Users who run random transactions on a few documents, through any member.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::write_set::FRESH;
use ring_core::document::version::micros;
use ring_core::ports::host::Host;

use super::statements::Session;
use crate::extension::commit::commit;
use crate::extension::row_locks::waiting;
use crate::extension::server::Backend;
use crate::history::fields::{
    BASE_FIELD, EXPIRY_FIELD, Fields, PARENT_FIELD, PATCHED_FIELDS, key_numbered,
};
use crate::history::predicate::Predicate;
use crate::history::{CoveragePoint, DocumentId};
use crate::world::World;

/// Few enough for transactions to meet on them.
const MOST_IDS: usize = 12;
/// For a transaction that is left open.
const LONGEST_IDLE_MILLIS: u64 = 10_000;

pub async fn run(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_server() {
            world.session(node, transact).await;
        }
        let pauses = if world.plan.is_leisurely { [100, 1500] } else { [5, 100] };
        world.executor.sleep(world.rng.millis(0..world.rng.pick(&pauses))).await;
    }
}

async fn transact(host: Backend) {
    let world = &host.server.world;
    let rng = &world.rng;
    let collections: Vec<_> = host.cluster().users_collections().map(|c| c.id).collect();
    if collections.is_empty() {
        return;
    }
    let mut session = Session::begin(&host, rng.pick(world.plan.levels));
    session.locks.policy = waiting(Some(rng.millis(0..rng.pick(&[100, 100, 2000]))));
    let mut savepoints = Vec::new();
    let mut collection = rng.pick(&collections);
    for _ in 0..rng.pick(&[1, 1, 1, 2, 4, 8]) {
        if rng.chance(0.3) {
            savepoints.push(session.savepoint());
        }
        let failed = statement(&mut session, collection).await.is_err();
        if host.repairs.take() > 0 {
            world.history().count(CoveragePoint::ReadRepair);
        }
        if failed || rng.chance(0.1) {
            if savepoints.is_empty() {
                return world.history().count(CoveragePoint::Rollback);
            }
            savepoints.truncate(1 + rng.below(savepoints.len()));
            session.roll_back_to(savepoints[savepoints.len() - 1].clone());
        }
        if rng.chance(0.5) {
            (session.level, collection) = (rng.pick(world.plan.levels), rng.pick(&collections));
        }
        if rng.chance(0.05) {
            host.sleep(rng.millis(0..300)).await;
        }
    }
    if world.plan.is_leisurely && session.set.borrow().records().any(|record| record.is_patch) {
        match rng.below(10) {
            0 => host.sleep(rng.millis(0..LONGEST_IDLE_MILLIS)).await,
            1..3 => await_round(&host, rng.pick(&[1, 2, 3, 4])).await,
            3 => world.await_purge(Duration::from_millis(LONGEST_IDLE_MILLIS)).await,
            _ => {}
        }
    }
    commit(session).await;
}

/// Purges and sweeps act as a round ends, which on an idle cluster is just after it begins.
async fn await_round(host: &Backend, rounds: u64) {
    let deadline = host.now() + Duration::from_millis(LONGEST_IDLE_MILLIS);
    let awaited = host.cluster().watermark.round + rounds;
    while host.cluster().watermark.round < awaited && host.now() < deadline {
        host.sleep(Duration::from_millis(20)).await;
    }
}

async fn statement(session: &mut Session<'_>, collection: CollectionId) -> Result<(), Error> {
    let world = session.world();
    let rng = &world.rng;
    let own: Vec<_> = session.intents.keys().copied().collect();
    let id = if !own.is_empty() && rng.chance(0.6) {
        rng.pick(&own)
    } else {
        (collection, key_numbered(rng.pick(&world.ids.borrow())))
    };
    let value = session.tick();
    let (chosen, mut others): (Vec<_>, Vec<_>) =
        PATCHED_FIELDS.map(String::from).into_iter().partition(|_| rng.chance(0.4));
    let mut fields: Fields = chosen.into_iter().map(|name| (name, value)).collect();
    if world.plan.rule.is_some() && rng.chance(0.5) {
        let never_written = rng.chance(0.1).then_some(value);
        let parent = never_written.unwrap_or_else(|| rng.pick(&world.ids.borrow()));
        fields.insert(PARENT_FIELD.into(), parent);
    }
    if rng.chance(world.plan.expiries) {
        let lifetime = rng.millis(0..rng.pick(&[50, 3000]));
        fields.insert(EXPIRY_FIELD.into(), session.host.wall_clock() + micros(lifetime));
    } else if world.plan.expiries > 0.0 {
        others.push(EXPIRY_FIELD.into());
    }
    match rng.below(20) {
        0 if world.ids.borrow().len() < MOST_IDS => {
            let generated = rng.any();
            world.ids.borrow_mut().push(generated);
            fields.insert(BASE_FIELD.into(), value);
            session.put((collection, key_numbered(generated)), fields, FRESH).await?;
        }
        0..5 => {
            fields.insert(BASE_FIELD.into(), value);
            session.put(id, fields, None).await?;
        }
        5..11 => {
            let unset = others.into_iter().filter(|_| rng.chance(0.3)).collect();
            session.patch(id, fields, unset).await?;
        }
        11 => session.delete(id).await?,
        12 | 13 if world.plan.is_leisurely => session.delete(id).await?,
        12..17 => session.get(id).await?,
        _ => {
            let predicate = rng.chance(0.5).then(|| predicate_about(session, id));
            session.scan(id.0, rng.pick(&[1, 2, 3, 1000]), predicate.as_ref()).await?;
        }
    }
    Ok(())
}

/// A predicate on values that the document has had lately, so that its replicas may differ on
/// whether it matches.
fn predicate_about(session: &Session, id: DocumentId) -> Predicate {
    let world = session.world();
    let history = world.history.borrow();
    let writes = history.documents.get(&id).map_or(&[][..], |it| &it.writes);
    let sample = |field: &str| {
        let intents = writes.iter().map(|write| &write.intent).chain(session.intents.get(&id));
        let mut values = intents.rev().filter_map(|intent| intent.effect.decides(field)?);
        values.nth(world.rng.pick(&[0, 0, 1])).unwrap_or(0)
    };
    Predicate::any(&world.rng, 2, &sample)
}
