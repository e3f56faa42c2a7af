//! Joins that get in each other's way.

use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::control::{changes, membership};

use crate::extension::server::Backend;
use crate::scenario::{await_no_change, form};
use crate::world::World;
use crate::world::plan::Plan;
use crate::world::rng::Rng;

/// As `ring.join` does.
async fn join_in_turn(host: &Backend) -> Result<(), Error> {
    let (seeds, candidate) =
        ([host.server.world.nodes[0].address.clone()], host.server.node().candidate());
    let join = async || membership::join(host, &seeds, &candidate, None).await.map(drop);
    changes::in_turn(host, join, |_| {}).await
}

#[test]
fn nodes_that_join_at_the_same_time_over_slow_lines_all_get_in() {
    const NODES: usize = 5;
    for seed in 0..10 {
        let rng = Rng::new(seed);
        let world = World::with_plan(Plan { spares: NODES - 1, ..Plan::calm(&rng, 1) }, rng);
        world.clone().run(async move {
            form(&world).await;
            for one in 0..NODES {
                (0..one).for_each(|other| world.delay([one, other], Duration::from_millis(20)));
            }
            let join = |node| {
                let joiner = world.clone();
                let join = async move {
                    joiner.session(node, async |host| join_in_turn(&host).await).await
                };
                world.executor.spawn(None, join)
            };
            for joining in Vec::from_iter((1..NODES).map(join)) {
                joining
                    .join()
                    .await
                    .flatten()
                    .unwrap()
                    .unwrap_or_else(|it| panic!("seed {seed}: {it:?}"));
            }
            await_no_change(&world).await;
            assert_eq!(world.latest().unwrap().members.len(), NODES);
        });
    }
}
