//! Replicas follow the ring, and a ring stays even as it grows and shrinks.

mod seed;

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ring_core::cluster::layout::{Copies, Layout, Site, USUAL_WEIGHT};
use ring_core::cluster::ring::{NodeSite, Ring};
use ring_core::document::token::SLOTS;
use ring_core::document::version::NodeId;
use serde_json::json;

const SEED: u64 = 0x5107;

/// The rings of 1, 2, … nodes, each grown from the one before.
fn growing() -> impl Iterator<Item = Ring> {
    iter::successors(Some(Ring::of_one()), |ring| Some(with_equal_added(ring)))
}

fn with_equal_added(ring: &Ring) -> Ring {
    ring.with_node_added(&vec![NodeSite { dc: 0, zone: 0, weight: USUAL_WEIGHT }; ring.nodes() + 1])
}

fn owners(ring: &Ring) -> Vec<u16> {
    ring.replicas(1).concat()
}

fn parse(owners: &[u16]) -> serde_json::Result<Ring> {
    serde_json::from_value(json!({ "owners": owners }))
}

/// How many slots each node holds.
fn loads(ring: &Ring, copies: usize) -> Vec<usize> {
    let mut loads = vec![0; ring.nodes()];
    for node in ring.replicas(copies).concat() {
        loads[usize::from(node)] += 1;
    }
    loads
}

/// Asserts that `count` is at most `percent` of an even share of the ring's copies.
#[track_caller]
fn assert_within_share(count: usize, percent: usize, ring: &Ring, copies: usize) {
    let nodes = ring.nodes();
    let total = SLOTS * copies.min(nodes);
    assert!(
        count * nodes * 100 <= total * percent,
        "{count} of {total} is over {percent}% of a share, with {nodes} nodes and {copies} copies"
    );
}

#[track_caller]
fn assert_only_the_new_node_gained(old: &Ring, new: &Ring) {
    assert_eq!(new.nodes(), old.nodes() + 1);
    for (before, after) in iter::zip(owners(old), owners(new)) {
        assert!(after == before || usize::from(after) == old.nodes());
    }
    assert!(!loads(new, 1).contains(&0), "a node was left with no slot");
}

fn walk_clockwise(owners: &[u16], start: usize, copies: usize) -> Vec<u16> {
    let mut found = Vec::new();
    for owner in owners[start..].iter().chain(&owners[..start]) {
        if found.len() == copies {
            break;
        }
        if !found.contains(owner) {
            found.push(*owner);
        }
    }
    found
}

#[track_caller]
fn assert_replicas_match_a_walk(ring: &Ring, copies: usize) {
    let owners: Vec<u16> = serde_json::from_value(json!(ring)["owners"].take()).unwrap();
    let expected_copies = copies.min(ring.nodes());
    let replicas = ring.replicas(copies);
    assert_eq!(replicas.len(), SLOTS);
    for (slot, list) in replicas.iter().enumerate() {
        assert_eq!(*list, walk_clockwise(&owners, slot, expected_copies));
    }
}

/// How many copies come to a node that did not have them.
fn moved(old: &Layout, new: &Layout, copies: &Copies) -> usize {
    let (before, after) = (old.replicas(copies), new.replicas(copies));
    let gained = |(before, after): (&Vec<u16>, &Vec<u16>)| {
        ids(new, after).filter(|&node| ids(old, before).all(|it| it != node)).count()
    };
    iter::zip(&before, &after).map(gained).sum()
}

fn ids(layout: &Layout, list: &[u16]) -> impl Iterator<Item = NodeId> {
    list.iter().map(|&at| layout.nodes[usize::from(at)].0)
}

fn holders(layout: &Layout, copies: &Copies) -> Vec<Vec<NodeId>> {
    layout.replicas(copies).iter().map(|list| ids(layout, list).collect()).collect()
}

fn load(layout: &Layout, node: NodeId, copies: &Copies) -> usize {
    let runs = layout.runs(copies).into_iter();
    runs.filter(|run| ids(layout, &run.nodes).any(|it| it == node)).map(|run| run.slots.len()).sum()
}

fn site(dc: usize, zone: usize, weight: u32) -> Site {
    Site { dc: dc.to_string(), zone: zone.to_string(), weight }
}

/// Each node's id is its place in `sites`.
fn joined(sites: impl IntoIterator<Item = Site>) -> Layout {
    joining(sites).pop().unwrap()
}

/// [`joined`], and each layout on the way there.
fn joining(sites: impl IntoIterator<Item = Site>) -> Vec<Layout> {
    let mut nodes = iter::zip((0..).map(NodeId), sites);
    let first = nodes.next().map(|(node, site)| Layout::of_one(node, site));
    iter::successors(first, |layout| nodes.next().map(|(node, site)| layout.with(node, &site)))
        .collect()
}

/// Nodes of one weight, whose zones follow `pattern` again and again.
fn in_zones(pattern: &[usize], nodes: usize) -> impl Iterator<Item = Site> {
    pattern.iter().cycle().take(nodes).map(|&zone| site(0, zone, USUAL_WEIGHT))
}

fn equals(nodes: usize) -> Layout {
    of_equals(growing().nth(nodes - 1).unwrap())
}

fn of_equals(ring: Ring) -> Layout {
    let nodes = (0..ring.nodes() as u64).map(|id| (NodeId(id), Site::default())).collect();
    Layout { nodes, ring }
}

fn in_three_zones(nodes: usize) -> Vec<Layout> {
    joining(in_zones(&[0, 1, 2], nodes))
}

/// Asserts that no node holds more than `percent` of what its weight is due.
#[track_caller]
fn assert_balanced(layout: &Layout, copies: &Copies, percent: usize) {
    let all = holders(layout, copies).concat();
    let weights: usize = layout.nodes.iter().map(|(_, site)| site.weight as usize).sum();
    for (node, site) in &layout.nodes {
        let (held, due) = (
            all.iter().filter(|&it| it == node).count(),
            all.len() * site.weight as usize / weights,
        );
        let nodes = layout.nodes.len();
        assert!(
            held * 100 <= due * percent,
            "{node:?} of {nodes} holds {held} for {due}, with {copies:?}"
        );
    }
}

/// Asserts that no node holds more than 105% of the mean of its zone, or of all nodes if the zones are
/// equal. Nodes have one weight.
#[track_caller]
fn assert_even_as_zones_allow(layout: &Layout, copies: &Copies) {
    let mut loads = vec![0; layout.nodes.len()];
    layout.replicas(copies).concat().into_iter().for_each(|node| loads[usize::from(node)] += 1);
    let mut zones = BTreeMap::<_, Vec<usize>>::new();
    for ((_, site), &load) in iter::zip(&layout.nodes, &loads) {
        zones.entry((&site.dc, &site.zone)).or_default().push(load);
    }
    let are_equal = zones.values().all(|zone| zone.len() * zones.len() == loads.len());
    for peers in zones.values().chain(are_equal.then_some(&loads)) {
        let (fullest, sum) = (peers.iter().max().unwrap(), peers.iter().sum::<usize>());
        assert!(fullest * peers.len() * 100 <= sum * 105, "{zones:?} with {copies:?}");
    }
}

/// The least that can move is the share of the node that comes or goes.
#[track_caller]
fn assert_moves_at_most_110_percent(old: &Layout, new: &Layout, mover: NodeId, copies: &Copies) {
    let least = load(if new.holds(mover) { new } else { old }, mover, copies);
    let (moved, nodes) = (moved(old, new, copies), old.nodes.len());
    assert!(
        moved * 100 <= least * 110,
        "{moved} moved for {least}, with {nodes} nodes and {copies:?}"
    );
}

/// Valid rings that growth would never make: long runs, and nodes with a single slot.
fn lopsided_ring() -> impl Strategy<Value = Ring> {
    (1..=12_u16, 0..SLOTS).prop_flat_map(|(nodes, turn)| {
        prop::collection::vec((0..nodes, 1..300_usize), 0..40).prop_map(move |runs| {
            let runs = runs.into_iter().flat_map(|(node, length)| iter::repeat_n(node, length));
            let mut owners: Vec<u16> = (0..nodes).chain(runs).collect();
            owners.resize(SLOTS, 0);
            owners.rotate_left(turn);
            parse(&owners).unwrap()
        })
    })
}

/// Growing takes most of the time, so one test has all that is asked of these rings.
#[test]
fn rings_of_up_to_a_hundred_nodes_keep_their_bounds() {
    let grown: Vec<Ring> = growing().take(100).collect();
    the_fullest_node_holds_at_most_105_percent_of_the_mean(&grown);
    a_new_node_moves_at_most_110_percent_of_the_least_possible(&grown);
    only_the_new_node_gains_slots(&grown);
    a_removal_keeps_the_balance_and_moves_at_most_110_percent_of_the_least_possible(&grown);
    replicas_are_the_owner_then_distinct_nodes_clockwise(&grown);
    a_ring_survives_serialization(&grown);
}

fn the_fullest_node_holds_at_most_105_percent_of_the_mean(grown: &[Ring]) {
    for ring in grown {
        for copies in 1..=5 {
            let fullest = loads(ring, copies).into_iter().max().unwrap();
            assert_within_share(fullest, 105, ring, copies);
        }
    }
}

fn a_new_node_moves_at_most_110_percent_of_the_least_possible(grown: &[Ring]) {
    for [old, new] in grown.array_windows() {
        for copies in 1..=5 {
            let moved = iter::zip(old.replicas(copies), new.replicas(copies))
                .map(|(before, after)| after.iter().filter(|node| !before.contains(node)).count())
                .sum();
            assert_within_share(moved, 110, new, copies);
        }
    }
}

fn only_the_new_node_gains_slots(grown: &[Ring]) {
    for [old, new] in grown.array_windows() {
        assert_only_the_new_node_gained(old, new);
    }
}

fn a_removal_keeps_the_balance_and_moves_at_most_110_percent_of_the_least_possible(grown: &[Ring]) {
    for (nodes, leaver) in
        [(2, 0), (3, 1), (4, 0), (5, 4), (6, 2), (7, 0), (10, 3), (30, 29), (100, 0)]
    {
        let (old, leaver) = (of_equals(grown[nodes - 1].clone()), NodeId(leaver));
        let new = old.without(|node| node == leaver);
        for copies in (1..=5).map(Copies::Anywhere) {
            assert_balanced(&new, &copies, 105);
            assert_moves_at_most_110_percent(&old, &new, leaver, &copies);
        }
        let one = Copies::Anywhere(1);
        assert_eq!(moved(&old, &new, &one), load(&old, leaver, &one));
    }
}

#[test]
fn a_ring_stays_even_as_nodes_come_and_go() {
    let (mut layout, mut rng) = (equals(8), fastrand::Rng::with_seed(seed::mixed_with(SEED)));
    for newcomer in 8..20 {
        let leaver = layout.nodes[rng.usize(..8)].0;
        layout = layout.without(|node| node == leaver).with(NodeId(newcomer), &Site::default());
        (1..=5).for_each(|copies| assert_balanced(&layout, &Copies::Anywhere(copies), 105));
    }
}

#[test]
fn a_replacement_moves_only_the_share_of_the_node_that_it_replaces() {
    let (old, copies) = (equals(6), Copies::Anywhere(3));
    let new = old.replacing(NodeId(2), NodeId(9), &Site::default());
    assert_eq!(moved(&old, &new, &copies), load(&old, NodeId(2), &copies));
}

#[test]
fn shares_follow_weights() {
    let weights = [100, 200, 50, 100, 100, 200, 50, 100, 150, 100];
    let grown = joined(weights.map(|weight| site(0, 0, weight)));
    for layout in [grown.without(|node| node == NodeId(1)), grown] {
        (1..=3).for_each(|copies| assert_balanced(&layout, &Copies::Anywhere(copies), 110));
    }
}

#[test]
fn the_lightest_node_keeps_a_slot_among_the_heaviest() {
    let layout = joined([10, 1000, 1000, 10, 1000].map(|weight| site(0, 0, weight)));
    assert!(!loads(&layout.ring, 1).contains(&0));
    assert_balanced(&layout, &Copies::Anywhere(1), 110);
}

#[test]
fn copies_go_to_unused_zones_first_and_evenly_within_them() {
    let grown = in_three_zones(12);
    for nodes in [3, 6, 9, 12] {
        let layout = &grown[nodes - 1];
        for count in 1..=5 {
            let copies = Copies::Anywhere(count);
            for list in holders(layout, &copies) {
                assert_eq!(BTreeSet::from_iter(&list).len(), count.min(nodes));
                let in_zone = |zone| list.iter().filter(|node| node.0 % 3 == zone).count();
                assert!((0..3).all(|zone| in_zone(zone) <= count.div_ceil(3)), "{list:?}");
            }
            assert_balanced(layout, &copies, 105);
        }
    }
}

#[track_caller]
fn assert_joins_keep_the_bounds(layouts: &[Layout]) {
    for [old, new] in layouts.array_windows() {
        for copies in (1..=5).map(Copies::Anywhere) {
            assert_even_as_zones_allow(new, &copies);
            assert_moves_at_most_110_percent(old, new, NodeId(old.nodes.len() as u64), &copies);
        }
    }
}

#[test]
fn three_zones_that_take_turns_keep_the_bounds_of_a_ring_without_zones() {
    let grown = in_three_zones(13);
    assert_joins_keep_the_bounds(&grown);
    assert_removals_keep_the_bounds(&grown, &[(4, 0), (7, 3), (10, 0), (13, 12)]);
}

#[test]
fn joins_keep_those_bounds_with_other_numbers_sizes_and_orders_of_zones() {
    let zone_by_zone = [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2];
    for pattern in [&[0, 1][..], &[0, 1, 2, 3, 4], &[0, 1, 2, 0, 0, 1], &zone_by_zone] {
        assert_joins_keep_the_bounds(&joining(in_zones(pattern, 12)));
    }
}

/// Each case is a number of nodes, and one whose removal leaves the zones equal.
#[track_caller]
fn assert_removals_keep_the_bounds(grown: &[Layout], cases: &[(usize, u64)]) {
    for &(nodes, leaver) in cases {
        let (old, leaver) = (&grown[nodes - 1], NodeId(leaver));
        let new = old.without(|node| node == leaver);
        for copies in (1..=5).map(Copies::Anywhere) {
            assert_balanced(&new, &copies, 105);
            assert_moves_at_most_110_percent(old, &new, leaver, &copies);
        }
    }
}

#[test]
fn zones_stay_even_as_nodes_come_and_go() {
    let (mut layout, mut rng) =
        (in_three_zones(9).remove(8), fastrand::Rng::with_seed(seed::mixed_with(SEED)));
    for newcomer in 9..18 {
        let (leaver, site) = layout.nodes[rng.usize(..9)].clone();
        let fewer = layout.without(|node| node == leaver);
        layout = fewer.with(NodeId(newcomer), &site);
        for copies in (1..=5).map(Copies::Anywhere) {
            assert_even_as_zones_allow(&fewer, &copies);
            assert_even_as_zones_allow(&layout, &copies);
        }
    }
}

#[test]
fn shares_follow_weights_in_zones_of_equal_weight() {
    let nodes = [(0, 200), (1, 100), (2, 150), (0, 100), (1, 100), (2, 150), (1, 100)];
    let layout = joined(nodes.map(|(zone, weight)| site(0, zone, weight)));
    (1..=3).for_each(|copies| assert_balanced(&layout, &Copies::Anywhere(copies), 105));
}

#[test]
fn copies_that_are_counted_per_data_centre_are_even() {
    for zones in [1, 3] {
        let layout = joined((0..12).map(|node| site(node % 2, node % zones, USUAL_WEIGHT)));
        for count in 1..=3 {
            let copies = Copies::PerDc([("0".into(), count), ("1".into(), count)].into());
            assert_balanced(&layout, &copies, 105);
        }
    }
}

#[test]
fn each_data_centre_gets_its_count_in_distinct_zones() {
    let layout = joined((0..12).map(|node| site(node % 3, node / 3 % 2, USUAL_WEIGHT)));
    let copies = Copies::PerDc([("0".into(), 2), ("1".into(), 9)].into());
    for (slot, list) in layout.replicas(&copies).iter().enumerate() {
        let zones = |dc| list.iter().filter(move |&node| node % 3 == dc).map(|node| node / 3 % 2);
        assert_eq!([0, 1, 2].map(|dc| zones(dc).count()), [2, 4, 0]);
        assert_eq!(BTreeSet::from_iter(zones(0)).len(), 2);
        assert_eq!(*list, layout.replicas_of(slot, &copies));
    }
}

#[test]
fn documents_keep_a_home_when_their_data_centre_is_gone() {
    let layout = joined((0..4).map(|node| site(node % 2, 0, USUAL_WEIGHT)));
    let copies = Copies::PerDc([("0".into(), 2)].into());
    let rest = layout.without(|node| node.0 % 2 == 0);
    assert!(rest.replicas(&copies).iter().all(|list| list.len() == 2));
}

#[test]
fn the_last_node_that_fits_takes_the_last_spare_slot() {
    let owners: Vec<u16> = (0..SLOTS as u16 - 1).chain([7]).collect();
    let ring = parse(&owners).unwrap();
    assert_only_the_new_node_gained(&ring, &with_equal_added(&ring));
}

#[test]
#[should_panic(expected = "a ring holds at most")]
fn a_full_ring_takes_no_more_nodes() {
    let owners: Vec<u16> = (0..SLOTS as u16).collect();
    with_equal_added(&parse(&owners).unwrap());
}

fn replicas_are_the_owner_then_distinct_nodes_clockwise(grown: &[Ring]) {
    for nodes in [1, 2, 3, 4, 7, 100] {
        for copies in [0, 1, 2, 3, 5, 8] {
            assert_replicas_match_a_walk(&grown[nodes - 1], copies);
        }
    }
    assert_replicas_match_a_walk(&grown[2], usize::MAX);
}

fn a_ring_survives_serialization(grown: &[Ring]) {
    for ring in [&grown[0], &grown[2], &grown[99]] {
        let bytes = postcard::to_stdvec(ring).unwrap();
        assert_eq!(postcard::from_bytes::<Ring>(&bytes).unwrap(), *ring);
        assert_eq!(serde_json::from_value::<Ring>(json!(ring)).unwrap(), *ring);
    }
}

#[test]
fn a_ring_has_the_bytes_of_its_owners_however_many_they_are() {
    for nodes in [1, 128, 129, 300] {
        let owners: Vec<u16> = (0..nodes).cycle().take(SLOTS).collect();
        assert_eq!(postcard::to_stdvec(&parse(&owners).unwrap()), postcard::to_stdvec(&owners));
    }
}

#[test]
fn a_ring_of_the_wrong_length_is_refused() {
    for length in [0, SLOTS - 1, SLOTS + 1] {
        let error = parse(&vec![0; length]).unwrap_err().to_string();
        assert_eq!(error, format!("ring has {length} slots, expected {SLOTS}"));
    }
}

#[test]
fn a_ring_in_which_a_node_owns_nothing_is_refused() {
    for (highest, nodes) in [(2, 3), (u16::MAX, 65536)] {
        let mut owners = vec![0; SLOTS];
        owners[9] = highest;
        let error = parse(&owners).unwrap_err().to_string();
        assert_eq!(error, format!("node 1 of a ring of {nodes} owns no slot"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(seed::mixed_with(SEED)),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn replicas_of_any_ring_match_a_walk(ring in lopsided_ring(), copies in 1..8_usize) {
        assert_replicas_match_a_walk(&ring, copies);
    }

    #[test]
    fn any_ring_can_take_a_node(ring in lopsided_ring()) {
        assert_only_the_new_node_gained(&ring, &with_equal_added(&ring));
    }
}

mod long {
    use super::*;

    #[test]
    fn three_zones_keep_their_bounds_up_to_a_hundred_nodes() {
        let grown = in_three_zones(100);
        assert_joins_keep_the_bounds(&grown);
        assert_removals_keep_the_bounds(&grown, &[(31, 6)]);
    }

    #[test]
    fn each_of_a_thousand_nodes_owns_a_slot() {
        // A node never regains a slot, so the last ring speaks for all before it.
        let ring = growing().nth(999).unwrap();
        assert_eq!(ring.nodes(), 1000);
        assert!(!loads(&ring, 1).contains(&0));
    }
}
