//! Users who run random transactions on a few documents, through any member.

use std::rc::Rc;

use ring_core::error::Error;
use ring_core::host::Host;
use ring_core::placement::Key;
use ring_core::state::CollectionId;
use ring_core::write_set::FRESH;
use uuid::Uuid;

use crate::commit::commit;
use crate::history::{BASE_FIELD, Feat, Fields, PATCHED_FIELDS};
use crate::server::Backend;
use crate::statements::Session;
use crate::world::World;

/// Few enough for transactions to meet on them.
const MOST_IDS: usize = 12;

pub async fn run(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_member() {
            world.session(node, transact).await;
        }
        world.executor.sleep(world.dice.millis(0..world.dice.pick(&[5, 100]))).await;
    }
}

async fn transact(host: Backend) {
    let world = &host.server.world;
    let dice = &world.dice;
    let collections: Vec<_> = host.cluster().collections.iter().map(|c| c.id).collect();
    if collections.is_empty() {
        return;
    }
    let mut session = Session::begin(&host, dice.pick(world.plan.levels));
    let mut savepoints = Vec::new();
    let mut collection = dice.pick(&collections);
    for _ in 0..dice.pick(&[1, 1, 1, 2, 4, 8]) {
        if dice.chance(0.3) {
            savepoints.push(session.savepoint());
        }
        let failed = statement(&mut session, collection).await.is_err();
        if host.repairs.take() > 0 {
            world.history().count(Feat::ReadRepair);
        }
        if failed || dice.chance(0.1) {
            if savepoints.is_empty() {
                return world.history().count(Feat::Rollback);
            }
            savepoints.truncate(1 + dice.below(savepoints.len()));
            session.roll_back_to(savepoints[savepoints.len() - 1].clone());
        }
        if dice.chance(0.5) {
            (session.level, collection) = (dice.pick(world.plan.levels), dice.pick(&collections));
        }
        if dice.chance(0.05) {
            host.sleep(dice.millis(0..300)).await;
        }
    }
    commit(session).await;
}

async fn statement(session: &mut Session<'_>, collection: CollectionId) -> Result<(), Error> {
    let world = session.world();
    let dice = &world.dice;
    let own: Vec<_> = session.intents.keys().copied().collect();
    let id = if !own.is_empty() && dice.chance(0.6) {
        dice.pick(&own)
    } else {
        (collection, Key::of(dice.pick(&world.ids.borrow())))
    };
    let value = session.tick();
    let (chosen, others): (Vec<_>, Vec<_>) =
        PATCHED_FIELDS.map(String::from).into_iter().partition(|_| dice.chance(0.4));
    let mut fields: Fields = chosen.into_iter().map(|name| (name, value)).collect();
    match dice.below(20) {
        0 if world.ids.borrow().len() < MOST_IDS => {
            let generated = Uuid::from_u64_pair(0, dice.any());
            world.ids.borrow_mut().push(generated);
            fields.insert(BASE_FIELD.into(), value);
            session.put((collection, Key::of(generated)), fields, FRESH);
        }
        0..5 => {
            fields.insert(BASE_FIELD.into(), value);
            session.put(id, fields, None);
        }
        5..11 => {
            let unset = others.into_iter().filter(|_| dice.chance(0.3)).collect();
            session.patch(id, fields, unset).await?;
        }
        11 => session.delete(id),
        12..18 => session.get(id).await?,
        _ => session.scan(collection, dice.pick(&[1, 2, 3, 1000])).await?,
    }
    Ok(())
}
