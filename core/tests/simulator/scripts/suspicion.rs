//! What a node does about a peer that has gone silent, played step by step.

use std::collections::BTreeSet;
use std::time::Duration;

use ring_core::cluster::layout::Copies;
use ring_core::cluster::quorum::Level;
use ring_core::document::version::NodeId;
use ring_core::transport::router::TICK;

use super::scripted::{self, A_WHILE};
use crate::extension::commit::commit;
use crate::extension::link;
use crate::extension::server::{Backend, Server};
use crate::faults::halt;
use crate::history::CoveragePoint;
use crate::history::fields::{BASE_FIELD, key_numbered};
use crate::scenario::await_condition;
use crate::users::statements::Session;
use crate::world::World;

const POLL: Duration = Duration::from_millis(10);
/// Far less than a routine repair takes to come round.
const TIME_FOR_HINTS: Duration = Duration::from_secs(3);

/// None while the node is down.
pub fn suspects_of(world: &World, node: usize) -> Option<Vec<NodeId>> {
    let server = world.nodes[node].server.borrow();
    Some(link::with_opinions(server.as_ref()?, |opinions| opinions.suspects.clone()))
}

/// Each peer is silenced in turn, since a node that suspects nobody prefers one of its peers.
#[test]
fn a_suspect_is_asked_only_if_others_are_too_few_and_gets_its_writes_afterwards() {
    for (silent, other) in [(1, 2), (2, 1)] {
        scripted::play(3, 1, Copies::Anywhere(3), async move |cluster| {
            let (world, id) = (&cluster.world, cluster.held_by(&[0, 1, 2]));
            let [silent_id, other_id] = [silent, other].map(|it| world.nodes[it].cluster().me);
            assert!(cluster.put(0, Level::All, id).await);
            world.exiles.borrow_mut().insert(silent);
            let is_suspected = || suspects_of(world, 0) == Some(vec![silent_id]);
            await_condition(world, POLL, A_WHILE, is_suspected).await;
            assert!(is_suspected(), "the suspects are {:?}", suspects_of(world, 0));

            let write_and_read = async move |host: Backend| {
                let mut session = Session::begin(&host, Level::Quorum);
                session.put(id, [(BASE_FIELD.into(), session.tick())].into(), None).await.unwrap();
                commit(session).await;
                Session::begin(&host, Level::Quorum).get(id).await.unwrap();
                host.asked.take()
            };
            let asked: BTreeSet<_> = world.session(0, write_and_read).await.unwrap();
            assert!(asked.contains(&other_id) && !asked.contains(&silent_id));

            // It is back before anybody knows. A read of the same document would repair it.
            world.exiles.take();
            // A dial that is under way has been lost already, and would take the read with it.
            link::disconnect(world.nodes[0].server.borrow().as_ref().unwrap());
            assert!(is_suspected());
            assert_eq!(cluster.get(0, Level::All, (id.0, key_numbered(9999))).await, Some(false));

            let copy_on = |node: usize| world.nodes[node].disk.borrow().copies[&id].clone();
            assert_ne!(copy_on(silent), copy_on(0));
            await_condition(world, POLL, TIME_FOR_HINTS, || copy_on(silent) == copy_on(0)).await;
            assert_eq!(copy_on(silent), copy_on(0));
            assert!(world.history().coverage_points.contains_key(&CoveragePoint::Hint));
            assert_eq!(suspects_of(world, 0), Some(Vec::new()));
        });
    }
}

/// The suspicion must come well before gossip could have noticed the peer's silence.
#[test]
fn a_peer_is_suspected_as_soon_as_a_connection_to_it_fails() {
    scripted::play(3, 1, Copies::Anywhere(3), async |cluster| {
        let (world, id) = (&cluster.world, cluster.held_by(&[0, 1, 2]));
        assert!(cluster.put(0, Level::All, id).await);
        halt(world, 2);
        assert_eq!(cluster.get(0, Level::All, id).await, None);
        world.executor.sleep(2 * TICK).await;
        assert_eq!(suspects_of(world, 0), Some(vec![world.nodes[2].cluster().me]));
        Server::start(world, 2);
    });
}
