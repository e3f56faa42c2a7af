//! Which levels are strong, and which a staged write meets, checked against every set of answers.

use ring_core::cluster::layout::{Copies, Layout, Site};
use ring_core::cluster::placement::Placement;
use ring_core::cluster::quorum::Level;
use ring_core::document::token::SLOTS;
use ring_core::document::version::NodeId;

/// Every node has a copy. These many are in each data centre, and we are in the first.
fn placement(sizes: &[u64], removed: u64) -> Placement {
    let site = |dc: usize| Site { dc: dc.to_string(), ..Site::default() };
    let sites = sizes.iter().enumerate().flat_map(|(dc, &size)| (0..size).map(move |_| site(dc)));
    let nodes = Vec::from_iter((0..).map(NodeId).zip(sites));
    let owners = Vec::from_iter((0..SLOTS).map(|slot| slot * nodes.len() / SLOTS));
    let ring = serde_json::from_value(serde_json::json!({ "owners": owners })).unwrap();
    let members = Vec::from_iter((removed..nodes.len() as u64).map(NodeId));
    let copies = Copies::Anywhere(nodes.len());
    Placement::new(&[(&Layout { nodes, ring }, &copies)], &members, "0")
}

/// The sets of members whose answers meet `level`, as bits.
fn answers(placement: &Placement, level: Level) -> Vec<u32> {
    let members = placement.lists()[0].iter().fold(0, |bits, node| bits | 1 << node.0);
    let needs = placement.needs(0, level);
    let meets = |bits: &u32| needs.iter().all(|need| need.is_met_by(|it| bits >> it.0 & 1 == 1));
    (0..=members).filter(|bits| bits & members == *bits).filter(meets).collect()
}

fn each_placement(check: impl Fn(&Placement, &str)) {
    for (own, other) in (1..=5).flat_map(|own| (0..=3).map(move |other| (own, other))) {
        for removed in 0..(own + other).min(3) {
            let name = format!("{own} + {other} copies with {removed} removed");
            check(&placement(&[own, other], removed), &name);
        }
    }
}

#[test]
fn a_level_is_strong_exactly_if_its_answers_always_hold_a_majority() {
    each_placement(|placement, name| {
        let majorities = answers(placement, Level::Quorum);
        for level in Level::EACH {
            let expected = answers(placement, level).iter().all(|it| majorities.contains(it));
            assert_eq!(placement.implies_majority(0, level), expected, "{level} of {name}");
        }
    });
}

#[test]
fn staging_meets_a_level_only_if_no_weak_read_is_promised_to_see_the_write() {
    each_placement(|placement, name| {
        let majorities = answers(placement, Level::Quorum);
        let weak = Level::EACH.into_iter().filter(|&it| !placement.implies_majority(0, it));
        let weak = Vec::from_iter(weak.map(|level| (level, answers(placement, level))));
        for write in Level::EACH.into_iter().filter(|&it| placement.is_met_by_staging(0, it)) {
            let written = answers(placement, write);
            assert!(majorities.iter().all(|it| written.contains(it)), "{write} of {name}");
            for (read, asked) in &weak {
                let may_miss = written.iter().any(|on| asked.iter().any(|from| on & from == 0));
                assert!(may_miss, "a write at {write} and a read at {read}, of {name}");
            }
        }
    });
}

#[test]
fn the_usual_levels_take_one_round() {
    let staged = |sizes| {
        let placement = placement(sizes, 0);
        Vec::from_iter(Level::EACH.into_iter().filter(|&it| placement.is_met_by_staging(0, it)))
    };
    use Level::*;
    assert_eq!(staged(&[3]), [Any, One, LocalOne, Two, LocalQuorum, Quorum, EachQuorum]);
    assert_eq!(staged(&[2]), [Any, One, LocalOne]);
    assert_eq!(staged(&[3, 2]), [Any, One, LocalOne, Two, Three, Quorum]);
}

#[test]
fn during_a_move_a_level_must_be_strong_in_both_sets() {
    let site = Site::default();
    let layout =
        Layout::of_one(NodeId(0), site.clone()).with(NodeId(1), &site).with(NodeId(2), &site);
    let stages = [(&layout, &Copies::Anywhere(1)), (&layout, &Copies::Anywhere(3))];
    let members = [0, 1, 2].map(NodeId);
    let strong = |stages| {
        let placement = Placement::new(stages, &members, &site.dc);
        [Level::One, Level::Quorum].map(|level| placement.implies_majority(0, level))
    };
    assert_eq!([strong(&stages[..1]), strong(&stages)], [[true, true], [false, true]]);
}
