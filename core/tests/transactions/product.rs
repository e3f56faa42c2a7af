//! The model ranks votes, weighs them against openings and marks keys exactly as the product does.

use ring_core::cluster::replica_set::{self, ReplicaSet, Term};
use ring_core::cluster::transaction::{self, RecoveryBallot, Seal, Share, TxnId};
use ring_core::document::version::NodeId;

use crate::sets::Set;
use crate::world::{Opening, RECOVERIES, Record, Scenario, TERMS, Vote};

const TXN: TxnId = TxnId { node: NodeId(1), process: 1, nonce: 1 };

fn scenarios() -> [Scenario; 2] {
    let (programs, terms, histories) = Default::default();
    let (hears_singly, crashes, purges, without) = Default::default();
    [&[0, 1, 2], &[0, 1, 1]].map(|recoveries| Scenario {
        programs,
        terms,
        recoveries,
        hears_singly,
        crashes,
        purges,
        histories,
        without,
    })
}

/// Only a recovery votes no.
fn votes() -> impl Iterator<Item = Vote> {
    let all = (0..=RECOVERIES as u8)
        .flat_map(|ballot| [true, false].map(|is_yes| Vote { ballot, is_yes }));
    all.filter(|vote| vote.is_yes || vote.ballot > 0)
}

fn term(number: usize) -> Term {
    Term { number: number as u64, ..Term::FIRST }
}

fn share(model: &Scenario, sealed_in: usize, vote: Vote) -> Share {
    let ballot =
        |cast_in| RecoveryBallot { term: term(cast_in), number: vote.ballot.into(), nonce: 0 };
    let vote = transaction::Vote { ballot: model.term_of(vote).map(ballot), is_yes: vote.is_yes };
    let seal = Seal { term: term(sealed_in), parts: 1, locks: Vec::new() };
    Share { parts: 1, seal: Some(seal), fence: vote.ballot, vote: Some(vote) }
}

fn for_each_vote(check: impl Fn(&Scenario, usize, Vote, Share)) {
    for model in &scenarios() {
        for sealed_in in 0..TERMS {
            votes().for_each(|vote| check(model, sealed_in, vote, share(model, sealed_in, vote)));
        }
    }
}

#[test]
fn votes_rank_alike() {
    for_each_vote(|model, sealed_in, vote, real| {
        for other in votes() {
            let order = model.rank(vote, sealed_in).cmp(&model.rank(other, sealed_in));
            assert_eq!(real.vote.cmp(&share(model, sealed_in, other).vote), order);
        }
    });
}

#[test]
fn the_same_votes_survive_an_opening() {
    for_each_vote(|model, sealed_in, vote, real| {
        for (opened, survivors) in (0..TERMS).flat_map(|it| [(it, Set::EMPTY), (it, Set::one(0))]) {
            let listed = survivors.each().map(|_| TXN).collect();
            assert_eq!(
                real.survives(TXN, &replica_set::Opening { term: term(opened), survivors: listed }),
                model.survives(0, sealed_in, vote, Opening { term: opened as u8, survivors })
            );
        }
    });
}

#[test]
fn the_same_votes_mark_keys() {
    for_each_vote(|_, _, vote, share| {
        let shares = [(ReplicaSet::new([TXN.node]), share)].into();
        let real = transaction::Record { parts: 1, shares, ..Default::default() };
        let record = Record { parts: Set::one(0), vote: Some(vote), ..Record::default() };
        assert_eq!(real.marks_keys(), record.marks_keys());
    });
}
