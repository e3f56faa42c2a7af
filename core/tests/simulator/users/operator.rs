//! Users who form the cluster, create and drop collections, and wait for delivery.

use std::rc::Rc;

use ring_core::cluster::error::Error;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::state::{CollectionName, Definition};
use ring_core::control::{collections, membership, sync};
use ring_core::ports::host::Host;

use crate::checks;
use crate::extension::server::Backend;
use crate::history::CoveragePoint;
use crate::world::World;
use crate::world::plan::TIMEOUT;

const TABLES: [&str; 2] = ["x", "y"];

/// Runs `init` on the first node and `join` on any other, again and again until it succeeds.
pub async fn enrol(world: Rc<World>, node: usize) {
    while !world.users_have_left.get() && !world.nodes[node].is_reserved.get() {
        if world.session(node, init_or_join).await == Some(true) {
            return;
        }
        world.executor.sleep(world.rng.millis(0..world.rng.pick(&[20, 1000]))).await;
    }
}

async fn init_or_join(host: Backend) -> bool {
    let node = host.server.node();
    if node.index > 0 {
        return join(&host, None).await;
    }
    let result = membership::init(&host, &node.candidate()).await;
    report(&host, "founds the cluster", &result);
    assert!(result.is_err() || node.has_enrolled(), "{} was told that it is a member", node.name);
    result.is_ok() || !host.cluster().is_alone()
}

pub async fn join(host: &Backend, replace: Option<&str>) -> bool {
    let (world, node) = (&host.server.world, host.server.node());
    let mut seeds: Vec<_> = world.nodes.iter().map(|node| node.address.clone()).collect();
    seeds.rotate_left(world.rng.below(world.nodes.len()));
    let removed = Some(host.cluster()).filter(|it| it.check_member().is_err()).map(|it| it.me);
    let result = membership::join(host, &seeds, &node.candidate(), replace).await.map(drop);
    report(host, &format!("joins in the place of {replace:?}"), &result);
    if result.is_ok() {
        assert!(node.has_enrolled(), "{} was told that it is a member", node.name);
        assert_ne!(Some(host.cluster().me), removed, "{} has kept its old identity", node.name);
        world.history().count(CoveragePoint::Join);
    }
    result.is_ok()
}

/// Where nodes are lost, no document has a single copy.
pub fn any_copies(world: &World) -> Copies {
    let (plan, rng) = (&world.plan, &world.rng);
    if plan.dcs > 1 && !plan.loses_nodes && rng.chance(0.5) {
        let dcs = world.nodes.iter().take(1 + rng.below(plan.dcs));
        return Copies::PerDc(dcs.map(|node| (node.site.dc.clone(), 1 + rng.below(3))).collect());
    }
    Copies::Anywhere(rng.pick(&[1, 2, 3, 3, 3, 4, 5]).max(1 + usize::from(plan.loses_nodes)))
}

pub async fn manage(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_member() {
            world.session(node, act).await;
        }
        world.executor.sleep(world.rng.millis(0..world.rng.pick(&[20, 1000]))).await;
    }
}

async fn act(host: Backend) {
    let world = &host.server.world;
    let name = CollectionName { schema: "public".into(), table: world.rng.pick(&TABLES).into() };
    if host.cluster().collection_named(&name).is_none() {
        create(&host, &name).await;
    } else if world.plan.drops_collections && world.rng.chance(0.5) {
        let dropped = collections::drop(&host, &name, |_| Ok(())).await;
        report(&host, &format!("drops {name}"), &dropped);
        if dropped.is_ok() {
            world.history().count(CoveragePoint::Drop);
        }
    } else if world.rng.chance(0.3) {
        await_sync(&host).await;
    }
}

async fn create(host: &Backend, name: &CollectionName) {
    let world = &host.server.world;
    let owner = format!("role{}", world.executor.serial());
    let definition = Definition { copies: any_copies(world), ..Definition::plain(1) };
    let created = collections::create(host, name, &owner, &definition).await;
    report(host, &format!("creates {name} for {owner}"), &created);
    if matches!(created, Err(Error::DefinedDifferently(_))) {
        world.history().count(CoveragePoint::CreateLostRace);
    }
    match created {
        Ok(()) => world.history().count(CoveragePoint::Create),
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
        world.history().count(CoveragePoint::Sync);
        checks::disks::synced(world, &host.cluster(), began);
    }
    is_in_sync
}

pub fn report(host: &Backend, action: &str, result: &Result<(), Error>) {
    let outcome = match result {
        Ok(()) => "done".into(),
        Err(Error::InDoubt(error)) => format!("in doubt, {error}"),
        Err(error @ Error::ChangeUnderWay(..)) => {
            host.server.world.history().count(CoveragePoint::ChangeWaited);
            error.to_string()
        }
        Err(error) => error.to_string(),
    };
    host.server.world.note(host.server.index, None, format!("{action}: {outcome}"));
}
