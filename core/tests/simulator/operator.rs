//! Users who form the cluster, create and drop collections, and wait for delivery.

use std::rc::Rc;

use ring_core::coordinator::membership::Candidate;
use ring_core::coordinator::{collections, membership, sync};
use ring_core::error::Error;
use ring_core::host::Host;
use ring_core::layout::Site;
use ring_core::state::{CollectionName, Definition};

use crate::checks;
use crate::history::Feat;
use crate::plan::TIMEOUT;
use crate::server::Backend;
use crate::world::World;

const TABLES: [&str; 2] = ["x", "y"];

/// Runs `init` on the first node and `join` on any other, again and again until it succeeds.
pub async fn enrol(world: Rc<World>, node: usize) {
    while !world.users_have_left.get() {
        if world.session(node, init_or_join).await == Some(true) {
            return;
        }
        world.executor.sleep(world.dice.millis(0..world.dice.pick(&[20, 1000]))).await;
    }
}

async fn init_or_join(host: Backend) -> bool {
    let (world, node) = (&host.server.world, host.server.node());
    let candidate =
        Candidate { name: node.name.clone(), address: node.address.clone(), site: Site::default() };
    let result = if node.index == 0 {
        membership::init(&host, &candidate).await
    } else {
        let mut seeds: Vec<_> = world.nodes.iter().map(|node| node.address.clone()).collect();
        seeds.rotate_left(world.dice.below(world.nodes.len()));
        let joined = membership::join(&host, &seeds, &candidate, None).await;
        joined.map(drop).inspect(|()| world.history().count(Feat::Join))
    };
    report(&host, "enrols", &result);
    assert!(result.is_err() || node.is_member(), "{} was told that it is a member", node.name);
    result.is_ok()
}

pub async fn manage(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_member() {
            world.session(node, act).await;
        }
        world.executor.sleep(world.dice.millis(0..world.dice.pick(&[20, 1000]))).await;
    }
}

async fn act(host: Backend) {
    let world = &host.server.world;
    let name = CollectionName { schema: "public".into(), table: world.dice.pick(&TABLES).into() };
    if host.cluster().collection_named(&name).is_none() {
        create(&host, &name).await;
    } else if world.plan.drops_collections && world.dice.chance(0.5) {
        let dropped = collections::drop(&host, &name, |_| Ok(())).await;
        report(&host, &format!("drops {name}"), &dropped);
        if dropped.is_ok() {
            world.history().count(Feat::Drop);
        }
    } else if world.dice.chance(0.3) {
        await_sync(&host).await;
    }
}

async fn create(host: &Backend, name: &CollectionName) {
    let world = &host.server.world;
    let owner = format!("role{}", world.executor.serial());
    let replicas = world.dice.pick(&[1, 2, 3, 3, 3, 4, 5]);
    let created = collections::create(host, name, &owner, &Definition::plain(replicas)).await;
    report(host, &format!("creates {name} for {owner}"), &created);
    match created {
        Ok(()) => world.history().count(Feat::Create),
        Err(Error::InDoubt(_)) => {}
        Err(_) => drop(world.history().refused_owners.insert(owner)),
    }
}

pub async fn await_sync(host: &Backend) -> bool {
    let world = &host.server.world;
    let began = world.executor.serial();
    let is_in_sync = sync::await_sync(host, TIMEOUT * 2).await;
    if is_in_sync {
        world.note(host.server.index, None, format!("is in sync as of #{began}"));
        world.history().count(Feat::Sync);
        checks::disks::synced(world, &host.cluster(), began);
    }
    is_in_sync
}

pub fn report(host: &Backend, action: &str, result: &Result<(), Error>) {
    let outcome = match result {
        Ok(()) => "done".into(),
        Err(Error::InDoubt(error)) => format!("in doubt, {error}"),
        Err(error) => error.to_string(),
    };
    host.server.world.note(host.server.index, None, format!("{action}: {outcome}"));
}
