//! Every interleaving of three Paxos attempts, over the real acceptor and proposer.
//!
//! A message stays in the network once it is sent. So it can arrive at any later time, any number
//! of times, or never, which covers reordering, repetition and loss.
//!
//! A proposer shows nothing of what it hears until it proposes. So it hears its promises in that
//! same step, in every order, which saves millions of states and loses no behaviour.

use std::collections::{BTreeMap, BTreeSet};

use ring_core::document::version::NodeId;
use ring_core::protocol::paxos::{Acceptor, AttemptStatus, Ballot, Proposal, Proposer, Vote};
use stateright::{Checker, HasDiscoveries, Model, Property};

const ACCEPTORS: usize = 3;
/// Two share a round. It takes a third for a proposer to have to pick among earlier values.
const BALLOTS: [Ballot; 3] = [
    Ballot { round: 1, attempt: 1 },
    Ballot { round: 1, attempt: 2 },
    Ballot { round: 2, attempt: 0 },
];
const ONE_VALUE: &str = "at most one value is chosen";

/// An attempt's own value is its ballot.
type Value = Ballot;
type Cast = (NodeId, Vote<Value>);

#[derive(Clone, Copy, PartialEq)]
enum Agreement {
    Sound,
    ProposerIgnoresBound,
    AcceptorForgets,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    acceptors: [Acceptor<Value>; ACCEPTORS],
    /// The attempts that are in their second phase.
    proposed: BTreeMap<Ballot, Value>,
    votes: BTreeSet<Cast>,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Vote { acceptor: usize, proposal: Proposal<Value> },
    Propose(Ballot, Value),
    Forget { acceptor: usize },
}

fn is_promise_to(vote: &Vote<Value>, attempt: Ballot) -> bool {
    matches!(vote, Vote::Promised { ballot, .. } if *ballot == attempt)
}

fn hearing<'a>(
    mut proposer: Proposer<Value>,
    votes: impl IntoIterator<Item = &'a Cast>,
) -> Proposer<Value> {
    votes.into_iter().for_each(|(from, vote)| proposer.hear(*from, vote.clone()));
    proposer
}

impl World {
    /// What a majority has accepted under one ballot, whether or not anybody knows.
    fn chosen(&self) -> BTreeSet<Value> {
        let has_majority = |ballot| {
            let accepted = self.votes.iter().filter(|(_, vote)| *vote == Vote::Accepted(ballot));
            2 * accepted.count() > ACCEPTORS
        };
        let chosen = self.proposed.iter().filter(|&(&ballot, _)| has_majority(ballot));
        chosen.map(|(_, &value)| value).collect()
    }

    /// Where an attempt can stand after a few of its promises, and all that is meant for others.
    fn first_phases(&self, ballot: Ballot) -> Vec<AttemptStatus<Value>> {
        let (own, stray): (Vec<_>, Vec<_>) =
            self.votes.iter().partition(|(_, vote)| is_promise_to(vote, ballot));
        let mut proposers = vec![hearing(Proposer::new(ballot, ACCEPTORS), stray)];
        let mut phases = Vec::new();
        for _ in 0..ACCEPTORS {
            let with_one_more = |proposer: Proposer<Value>| {
                own.iter().map(move |&promise| hearing(proposer.clone(), [promise]))
            };
            proposers = proposers.into_iter().flat_map(with_one_more).collect();
            phases.extend(proposers.iter().map(Proposer::progress));
        }
        phases
    }

    /// What an attempt takes to be chosen once it has heard every vote, twice.
    fn learned(&self, ballot: Ballot) -> Option<Value> {
        let mut proposer = Proposer::new(ballot, ACCEPTORS);
        for acceptor in 0..ACCEPTORS as u64 {
            proposer.hear(NodeId(acceptor), Vote::Promised { ballot, accepted: None });
        }
        proposer.propose(*self.proposed.get(&ballot)?);
        match hearing(proposer, self.votes.iter().chain(&self.votes)).progress() {
            AttemptStatus::Chosen(value) => Some(value),
            _ => None,
        }
    }
}

impl Model for Agreement {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        let prepares = BALLOTS.map(|ballot| Proposer::new(ballot, ACCEPTORS).prepare());
        let accepts =
            world.proposed.iter().map(|(&ballot, &value)| Proposal::Accept(ballot, value));
        for proposal in accepts.chain(prepares) {
            let deliver = |acceptor| Step::Vote { acceptor, proposal: proposal.clone() };
            steps.extend((0..ACCEPTORS).map(deliver));
        }
        for ballot in BALLOTS.into_iter().filter(|ballot| !world.proposed.contains_key(ballot)) {
            let value = |progress| match progress {
                AttemptStatus::Bound(value) if *self != Agreement::ProposerIgnoresBound => {
                    Some(value)
                }
                AttemptStatus::Bound(_) | AttemptStatus::Free => Some(ballot),
                _ => None,
            };
            let values: BTreeSet<_> =
                world.first_phases(ballot).into_iter().filter_map(value).collect();
            steps.extend(values.into_iter().map(|value| Step::Propose(ballot, value)));
        }
        if *self == Agreement::AcceptorForgets {
            steps.push(Step::Forget { acceptor: 0 });
        }
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = before.clone();
        match step {
            Step::Vote { acceptor, proposal } => {
                let vote = world.acceptors[acceptor].vote(proposal);
                world.votes.insert((NodeId(acceptor as u64), vote));
            }
            Step::Propose(ballot, value) => drop(world.proposed.insert(ballot, value)),
            Step::Forget { acceptor } => world.acceptors[acceptor] = Acceptor::default(),
        }
        // A refusal can only stop an attempt, as a lost vote does. A late promise does nothing.
        world.votes.retain(|(_, vote)| match vote {
            Vote::Promised { ballot, .. } => !world.proposed.contains_key(ballot),
            Vote::Accepted(_) => true,
            Vote::Outbid(_) => false,
        });
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(ONE_VALUE, |_, world: &World| world.chosen().len() <= 1),
            Property::always("a chosen value was proposed by its author", |_, world: &World| {
                world.chosen().iter().all(|value| world.proposed.get(value) == Some(value))
            }),
            Property::always("exactly what is chosen can be learned", |_, world: &World| {
                let learned = BALLOTS.into_iter().filter_map(|ballot| world.learned(ballot));
                learned.collect::<BTreeSet<_>>() == world.chosen()
            }),
            Property::sometimes("all attempts learn the first one's value", |_, world: &World| {
                BALLOTS.into_iter().all(|ballot| world.learned(ballot) == Some(BALLOTS[0]))
            }),
            Property::sometimes("the last attempt's value is chosen", |_, world: &World| {
                world.chosen().contains(&BALLOTS[2])
            }),
        ]
    }
}

fn chooses_twice(model: Agreement) -> bool {
    let checker = model.checker().finish_when(HasDiscoveries::AnyOf([ONE_VALUE].into()));
    checker.spawn_bfs().join().discovery(ONE_VALUE).is_some()
}

#[test]
fn competing_attempts_choose_one_value() {
    let checker = Agreement::Sound.checker().spawn_bfs().join();
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn a_proposer_that_ignores_an_earlier_value_is_caught() {
    assert!(chooses_twice(Agreement::ProposerIgnoresBound));
}

#[test]
fn an_acceptor_that_forgets_is_caught() {
    assert!(chooses_twice(Agreement::AcceptorForgets));
}
