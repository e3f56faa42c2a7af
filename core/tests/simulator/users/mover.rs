//! Operators who make nodes join and leave, change a collection's copies, and cancel each other's
//! work.

use std::rc::Rc;

use ring_core::control::changes;
use ring_core::ports::host::Host;

use super::operator::{any_copies, join, report};
use crate::extension::server::Backend;
use crate::world::World;

pub async fn run(world: Rc<World>) {
    while !world.users_have_left.get() {
        if let Some(node) = world.any_member() {
            world.session(node, act).await;
        }
        world.executor.sleep(world.rng.millis(0..world.rng.pick(&[300, 4000]))).await;
    }
}

/// Makes one machine join whenever it is outside, as a newcomer or after it left or was removed.
pub async fn readmit(world: Rc<World>, index: usize) {
    let node = &world.nodes[index];
    while !world.users_have_left.get() {
        if !node.is_member() && !node.is_reserved.get() {
            world.session(index, async |host| join(&host, None).await).await;
        }
        world.executor.sleep(world.rng.millis(0..6000)).await;
    }
}

async fn act(host: Backend) {
    let (world, cluster) = (&host.server.world, host.cluster());
    let collections: Vec<_> = cluster.users_collections().map(|it| it.origin).collect();
    match (&cluster.change, world.rng.below(10)) {
        (Some(change), 0) => {
            let cancelled = changes::cancel(&host, change.job).await;
            report(&host, &format!("cancels job {}", change.job), &cancelled.map(drop));
        }
        (_, 1..4) => report(&host, "leaves", &changes::leave(&host).await.map(drop)),
        (_, 4..8) if !collections.is_empty() => {
            let copies = any_copies(world);
            let begun = changes::set_copies(&host, world.rng.pick(&collections), &copies).await;
            report(&host, &format!("asks for {copies:?}"), &begun.map(drop));
        }
        _ => {}
    }
}
