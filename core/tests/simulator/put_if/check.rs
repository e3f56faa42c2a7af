//! Checks each document's calls against a register with compare-and-set, and what nodes stored.

use std::collections::BTreeMap;

use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

use super::{Action, Call, Value, value_of};
use crate::checks::purges;
use crate::history::{CoveragePoint, DocumentId, Fate, Promise, Tick, Violation};
use crate::world::World;

#[derive(Clone)]
struct Register(Value);

#[derive(Clone, Debug)]
enum Question {
    Read,
    Swap { expected: Value, new: Value },
}

#[derive(Clone, Debug, PartialEq)]
enum Answer {
    Found(Value),
    Swapped(bool),
}

impl SequentialSpec for Register {
    type Op = Question;
    type Ret = Answer;

    fn invoke(&mut self, question: &Question) -> Answer {
        let Question::Swap { expected, new } = *question else { return Answer::Found(self.0) };
        let holds = self.0 == expected;
        if holds {
            self.0 = new;
        }
        Answer::Swapped(holds)
    }
}

pub fn all(world: &World, calls: Vec<(DocumentId, Call)>, has_converged: bool) {
    let mut by_document = BTreeMap::<DocumentId, Vec<Call>>::new();
    for (id, call) in calls {
        by_document.entry(id).or_default().push(call);
    }
    for (id, mut calls) in by_document {
        if has_converged {
            let [began, ended] = [(); 2].map(|()| world.executor.serial());
            calls.push(Call { began, ended, action: Action::Read(final_value(world, id)) });
        }
        let mut faults = Vec::new();
        let mut broke = |promise, tick, what| {
            faults.push(Violation { promise, document: Some(id), tick, what })
        };
        for call in &calls {
            effects(world, id, call, has_converged, &mut broke);
        }
        if !is_linearizable(world, id, &calls) {
            let lines: String = calls.iter().map(|call| format!("\n{call:?}")).collect();
            broke(Promise::Linearizability, calls[calls.len() - 1].ended, lines);
        }
        purges::check(&world.plan, world.history().of(id), &mut broke);
        world.history().violations.extend(faults);
    }
}

fn final_value(world: &World, id: DocumentId) -> Value {
    let copy = world.members().find_map(|node| node.disk.borrow().copies.get(&id).cloned());
    value_of(copy?.visible(0))
}

fn was_stored(world: &World, id: DocumentId, number: u64) -> bool {
    world.history().of(id).stored.iter().any(|it| value_of(it.copy.visible(0)) == Some(number))
}

/// No node ever stores any of a refused transaction, and all of an acknowledged one stays.
fn effects(
    world: &World,
    id: DocumentId,
    call: &Call,
    has_converged: bool,
    broke: &mut impl FnMut(Promise, Tick, String),
) {
    let &Call { began, ended, action: Action::PutIf { expected, new, companion, ref ending } } =
        call
    else {
        return;
    };
    let is_stored = [id].into_iter().chain(companion).any(|id| was_stored(world, id, began));
    let is_lost = |other| has_converged && final_value(world, other) != Some(began);
    let coverage_point = match ending.fate {
        Fate::Refused if is_stored => {
            return broke(Promise::Atomicity, ended, format!("{call:?} was stored"));
        }
        Fate::Acknowledged(_) if companion.is_some_and(is_lost) => {
            return broke(Promise::Durability, ended, format!("{call:?} has lost its companion"));
        }
        Fate::Refused if ending.condition_failed() => CoveragePoint::ConditionFailed,
        Fate::InDoubt if is_stored => CoveragePoint::WonInDoubt,
        Fate::Refused | Fate::InDoubt => return,
        Fate::Acknowledged(_) if new.is_none() => CoveragePoint::DeleteWon,
        Fate::Acknowledged(_) if expected.is_none() => CoveragePoint::ClaimWon,
        Fate::Acknowledged(_) => CoveragePoint::SwapWon,
    };
    world.history().count(coverage_point);
}

/// Each call is a thread of its own, and one in doubt never returns.
fn is_linearizable(world: &World, id: DocumentId, calls: &[Call]) -> bool {
    enum Event {
        Ask(Question),
        Hear(Answer),
    }
    let mut events = BTreeMap::new();
    for (thread, call) in calls.iter().enumerate() {
        let (question, answer) = match &call.action {
            Action::Read(found) => (Question::Read, Some(Answer::Found(*found))),
            &Action::PutIf { expected, new, ref ending, .. } => {
                let answer = match ending.fate {
                    Fate::Acknowledged(_) => Some(Answer::Swapped(true)),
                    Fate::Refused if ending.condition_failed() => Some(Answer::Swapped(false)),
                    Fate::InDoubt if new.is_none_or(|number| was_stored(world, id, number)) => None,
                    // It must have had no effect, and so can explain nothing.
                    Fate::Refused | Fate::InDoubt => continue,
                };
                (Question::Swap { expected, new }, answer)
            }
        };
        events.insert(call.began, (thread, Event::Ask(question)));
        events.extend(answer.map(|answer| (call.ended, (thread, Event::Hear(answer)))));
    }
    let mut tester = LinearizabilityTester::new(Register(None));
    for (thread, event) in events.into_values() {
        match event {
            Event::Ask(question) => tester.on_invoke(thread, question).unwrap(),
            Event::Hear(answer) => tester.on_return(thread, answer).unwrap(),
        };
    }
    tester.is_consistent()
}
