//! A removal cancels the change under way exactly when that would drop the last copies of a slot.

use std::iter;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::layout::{Copies, Site};
use ring_core::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, Member, State,
};
use ring_core::document::version::NodeId;
use uuid::Uuid;

const NODES: u64 = 4;
const DOCS: CollectionId = CollectionId(0);

fn four_nodes() -> State {
    let mut state = State::of_one(Uuid::nil(), NodeId(0));
    for id in (1..NODES).map(NodeId) {
        let joiner = Member { id, name: id.0.to_string(), address: None, site: Site::default() };
        state.begin_join(&joiner, None);
        state.switch_to_target();
        state.end_change();
    }
    state
}

/// With a collection for each number of copies. The first is [`DOCS`].
fn holding(state: &State, copies: &[usize]) -> State {
    let collection = |(id, &copies): (u64, &usize)| {
        let name = CollectionName { schema: "public".into(), table: id.to_string() };
        Collection::new(CollectionId(id), name, "owner", Definition::plain(copies))
    };
    State { collections: iter::zip(0.., copies).map(collection).collect(), ..state.clone() }
}

fn with_copies_changing(state: &State, to: usize) -> State {
    let kind = ChangeKind::Copies(DOCS, Copies::Anywhere(to));
    state.next(|next| next.begin_change(kind, String::new(), state.layout.clone()))
}

fn with_node_0_leaving(state: &State) -> State {
    let target = state.layout.without(|node| node == NodeId(0));
    state.next(|next| next.begin_change(ChangeKind::Leave(NodeId(0)), String::new(), target))
}

fn is_cancelled_by_removing(state: &State, dead: &[u64]) -> bool {
    let next = state.next(|next| next.remove_members(|node| dead.contains(&node.0)));
    next.change.unwrap().is_cancelled
}

/// For each slot of each collection, whether a node other than these holds it.
fn survivals(state: &State, dead: &[u64]) -> Vec<bool> {
    let lives = |&at: &u16| !dead.contains(&state.layout.nodes[usize::from(at)].0.0);
    let lists =
        state.collections.iter().flat_map(|it| state.layout.replicas(&it.definition.copies));
    lists.map(|list| list.iter().any(lives)).collect()
}

#[test]
fn a_change_to_fewer_copies_goes_on_only_if_the_dead_are_fewer_still() {
    let changing = with_copies_changing(&holding(&four_nodes(), &[3]), 2);
    assert!(!is_cancelled_by_removing(&changing, &[1]));
    assert!(is_cancelled_by_removing(&changing, &[1, 2]));
}

#[test]
fn what_is_lost_already_cancels_nothing() {
    let changing = with_copies_changing(&holding(&four_nodes(), &[1]), 2);
    assert!(!is_cancelled_by_removing(&changing, &[1, 2]));
}

#[test]
fn any_one_collection_can_cancel_a_leave() {
    let nodes = four_nodes();
    assert!(!is_cancelled_by_removing(&with_node_0_leaving(&holding(&nodes, &[3, 2])), &[1]));
    assert!(is_cancelled_by_removing(&with_node_0_leaving(&holding(&nodes, &[3, 1])), &[1]));
}

#[test]
fn a_change_is_cancelled_exactly_when_finishing_it_would_lose_a_slot() {
    let nodes = four_nodes();
    for copies in 1..=4 {
        let state = holding(&nodes, &[copies]);
        let changes = (1..=4).map(|to| with_copies_changing(&state, to));
        for changing in changes.chain([with_node_0_leaving(&state)]) {
            let finished = changing.next(State::switch_to_target);
            // Each set of nodes but none and all.
            for bits in 1..(1 << NODES) - 1 {
                let dead: Vec<u64> = (0..NODES).filter(|node| bits >> node & 1 == 1).collect();
                let would_lose = iter::zip(survivals(&state, &dead), survivals(&finished, &dead))
                    .any(|(before, after)| before && !after);
                let kind = changing.change.as_ref().map(|change| &change.kind);
                assert_eq!(
                    is_cancelled_by_removing(&changing, &dead),
                    would_lose,
                    "{kind:?} from {copies} copies, without {dead:?}"
                );
            }
        }
    }
}

#[test]
fn a_removal_loses_a_majority_only_of_several_copies_and_with_enough_others() {
    let loses = |copies, dead: &[u64]| {
        let state = holding(&four_nodes(), &[copies]);
        let next = state.next(|next| next.remove_members(|node| dead.contains(&node.0)));
        dead.iter().any(|&node| next.losing_majority_with(NodeId(node)).is_some())
    };
    assert_eq!([1, 2, 3, 4].map(|copies| loses(copies, &[1])), [false; 4]);
    assert_eq!([1, 3, 4].map(|copies| loses(copies, &[1, 2])), [false, true, false]);
    assert_eq!([1, 2, 3, 4].map(|copies| loses(copies, &[1, 2, 3])), [false, true, true, true]);
}
