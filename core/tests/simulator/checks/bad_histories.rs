//! Tests the checks that no sabotage triggers, by giving each a hand-made history that violates it.

use std::rc::Rc;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::layout::Site;
use ring_core::cluster::state::{
    Cluster, Collection, CollectionId, CollectionName, Definition, Member, State,
};
use ring_core::document::merge::Document;
use ring_core::document::version::{NodeId, Stamp};
use uuid::Uuid;

use super::{disks, purges, states};
use crate::extension::disk::Disk;
use crate::history::fields::to_json;
use crate::history::{DocumentHistory, History, Promise, Stored, Tick};
use crate::world::World;
use crate::world::plan::Plan;
use crate::world::rng::Rng;

const FOUNDER: NodeId = NodeId(1);
const JOINER: NodeId = NodeId(2);

/// A history in which the first node installs each state at the tick that equals its epoch.
fn history_of(states: &[&State]) -> History {
    let mut history = History::default();
    for &state in states {
        history.install(state.epoch, 0, &Cluster::new(FOUNDER, state.clone()));
    }
    history
}

fn broken_by(states: &[&State]) -> Vec<Promise> {
    states::check(&history_of(states)).into_iter().map(|it| it.promise).collect()
}

fn joining(state: &State) -> State {
    let joiner = Member { id: JOINER, name: "B".into(), address: None, site: Site::default() };
    state.next(|next| next.begin_join(&joiner, None))
}

#[test]
fn a_dropped_collection_that_comes_back_is_caught() {
    let name = CollectionName { schema: "public".into(), table: "x".into() };
    let collection = Collection::new(CollectionId(1), name, "owner", Definition::plain(1));
    let made = Disk::blank().cluster.next(|next| next.collections.push(collection.clone()));
    let dropped = made.next(|next| next.collections.clear());
    let back = dropped.next(|next| next.collections.push(collection));
    assert_eq!(broken_by(&[&made, &dropped]), []);
    assert_eq!(broken_by(&[&made, &dropped, &back]), [Promise::CollectionsStayDropped]);
}

#[test]
fn a_former_member_that_comes_back_is_caught() {
    let admitted = joining(&Disk::blank().cluster);
    let cancelled = admitted.next(State::cancel_change);
    assert_eq!(broken_by(&[&admitted, &cancelled]), []);
    assert_eq!(
        broken_by(&[&admitted, &cancelled, &joining(&cancelled)]),
        [Promise::MembersStayOut]
    );
}

#[test]
fn a_cluster_with_no_member_left_has_not_converged() {
    let world = World::new(0, None);
    world.history().latest = Some(Disk::blank().cluster);
    assert!(disks::divergence(&world).is_some());
}

#[test]
fn a_purged_copy_may_come_back_only_on_a_joiner_that_was_dropped_before_and_has_not_heard() {
    let admitted = joining(&Disk::blank().cluster);
    let cancelled = admitted.next(State::cancel_change);
    let joined = admitted.next(State::switch_to_target).next(State::end_change);
    let removed = joined.next(|next| next.remove_members(|node| node == JOINER));
    assert!(matches!(&removed.change, Some(change) if change.kind == ChangeKind::Removal));

    let version = |time| Stamp { time, node: FOUNDER, serial: 0 }.into();
    let plan = Plan { bad_clocks: true, ..Plan::calm(&Rng::new(0), 1) };
    let is_caught = |installed: &[&State], known: &State, purged_at: Tick| {
        let own: Rc<Cluster> = Cluster::new(JOINER, known.clone());
        let join_cancelled_at = history_of(installed).cancellation_unknown_to(&own);
        let stored = |tick, copy| Stored {
            tick,
            time: 0,
            node: JOINER,
            join_cancelled_at,
            placement_epoch: 0,
            copy,
        };
        let document = DocumentHistory {
            purged: vec![stored(purged_at, Document::tombstone(version(2)))],
            stored: vec![stored(100, Document::put(version(1), to_json(&[].into())))],
            ..DocumentHistory::default()
        };
        let mut is_caught = false;
        purges::check(&plan, &document, &mut |it, _, _| is_caught |= it == Promise::DeletesStay);
        is_caught
    };
    assert!(!is_caught(&[&admitted, &cancelled], &admitted, 50));
    assert!(
        is_caught(&[&admitted, &cancelled], &admitted, admitted.epoch),
        "it was still a member"
    );
    assert!(is_caught(&[&admitted, &cancelled], &cancelled, 50), "it has heard");
    assert!(is_caught(&[&admitted], &admitted, 50), "it is still joining");
    assert!(is_caught(&[&admitted, &joined, &removed], &joined, 50), "it was removed");
}

#[test]
fn only_a_dropped_joiner_whose_peers_have_all_forgotten_the_cluster_is_excused_from_converging() {
    let rng = Rng::new(0);
    let world = World::with_plan(Plan::calm(&rng, 2), rng);
    let [seed, joiner] = [0, 1].map(|index| &world.nodes[index]);
    let blank = Disk::blank().cluster;
    let mut founded = State::of_one(Uuid::from_u128(1), FOUNDER);
    founded.members[0].address = Some(seed.address.clone());
    let admitted = joining(&founded);
    let cancelled = admitted.next(State::cancel_change);
    let joined = admitted.next(State::switch_to_target).next(State::end_change);
    let removed = joined.next(|next| next.remove_members(|node| node == JOINER));

    let is_excused = |installed: &[&State], known: &State, at_seeds_address: &State| {
        world.history.replace(history_of(installed));
        joiner.disk.borrow_mut().cluster = Cluster::new(JOINER, known.clone());
        seed.disk.borrow_mut().cluster = Cluster::new(FOUNDER, at_seeds_address.clone());
        disks::is_stranded(&world, joiner)
    };
    assert!(is_excused(&[&admitted, &cancelled], &admitted, &blank));
    assert!(!is_excused(&[&admitted, &cancelled], &admitted, &cancelled), "a peer can tell it");
    assert!(!is_excused(&[&admitted], &admitted, &blank), "it is still joining");
    assert!(!is_excused(&[&admitted, &joined, &removed], &joined, &blank), "it takes writes");

    joiner.disk.borrow_mut().cluster = Cluster::new(JOINER, admitted);
    seed.disk.borrow_mut().cluster = Cluster::new(FOUNDER, cancelled);
    assert!(disks::divergence(&world).is_some_and(|(_, what)| what.contains("states differ")));
}
