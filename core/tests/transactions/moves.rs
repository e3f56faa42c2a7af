//! A slot that moves under locks and staged writes.
//!
//! A replica set never changes, so a move ends no term, and this model takes from the other one that a
//! set's locks exclude each other and that a transaction has one outcome. While the slot has a target, it
//! is locked, staged and read in both sets. A transaction that locked it earlier *follows*: it takes the
//! lock in the new set too (`coordinator::locks::Locks::follow`).
//!
//! The move waits for two rounds of the GC watermark, repairs, and switches. Replicas admit a `Stage`
//! for one round after its own, and a round ends only when nothing from an earlier one is staged.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `LockInBoth` | A rival under the new placement passes a holder under the old |
//! | `StageInBoth` | A commit after the repair is on too few of the new replicas |
//! | `FollowLocks` | The switch leaves a holder with a lock that no rival asks for |
//! | `FollowInTime`: a lock is lost if two rounds have begun since it was last followed | A rival comes and goes in the new set before the holder takes its lock there |
//! | `TwoRounds`, `RefuseOldRounds` | A `Stage` under the old placement arrives after the repair |
//! | `RoundsWaitForStaged` | A commit is still staged on the old replicas when the repair passes, and stays behind |
//! | `RoundsFlush` | The same, after crashes have undone its merges |
//! | `RepairBeforeSwitch` | What was merged before the move is on too few of the new replicas |

use stateright::{Model, Property};

use self::Safeguard::*;
use crate::check::{holds, needed};
use crate::search::{NO_LOST_UPDATE, WHOLE};
use crate::sets::Placement::{self, Joint, New, Old};
use crate::sets::Set;

const NODES: usize = 4;
const OLD_SET: Set = Set(0b01);
const NEW_SET: Set = Set(0b10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Safeguard {
    LockInBoth,
    StageInBoth,
    FollowLocks,
    FollowInTime,
    TwoRounds,
    RefuseOldRounds,
    RoundsWaitForStaged,
    RoundsFlush,
    RepairBeforeSwitch,
}

#[derive(Clone, Copy)]
struct Move {
    /// Each runs `n = n + 1` on one row.
    txns: usize,
    /// The placement before, during and after the move.
    placements: [Placement; 3],
    crashes: bool,
    without: Option<Safeguard>,
}

/// The cluster state. The move begins in round 0, which leaves earlier transactions the most time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct View {
    epoch: usize,
    round: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Txn {
    /// The state that it locks by, and in the end commits by.
    basis: Option<View>,
    locked_in: Set,
    seen: Option<Set>,
    is_planned: bool,
    is_committed: bool,
    /// These three are sets of nodes.
    staged: Set,
    merged: Set,
    unflushed: Set,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct World {
    view: View,
    has_round_ended: bool,
    is_repaired: bool,
    txns: [Txn; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Begin(usize),
    /// In the next set that its basis names. A manager knows nothing of placements.
    Lock(usize),
    Read(usize, Set),
    Follow(usize),
    Plan(usize),
    /// On a quorum at once, which commits. Whether a recovery brought that about makes no difference.
    Stage(usize, Set),
    Learn(usize, usize),
    Crash(usize),
    SetTarget,
    EndRound,
    BeginRound,
    Repair,
    EndMove,
}

impl Move {
    fn has(&self, safeguard: Safeguard) -> bool {
        self.without != Some(safeguard)
    }

    fn placement(&self, view: View) -> Placement {
        self.placements[view.epoch]
    }

    fn lock_sets(&self, view: View) -> Set {
        match self.placement(view) {
            Old => OLD_SET,
            Joint if self.has(LockInBoth) => OLD_SET | NEW_SET,
            Joint | New => NEW_SET,
        }
    }

    fn stage_quorums(&self, view: View) -> &'static [Set] {
        match self.placement(view) {
            Joint if !self.has(StageInBoth) => Old.quorums(),
            placement => placement.quorums(),
        }
    }

    fn lock(&self, world: &mut World, txn: usize, sets: Set) -> Option<()> {
        world.txns[txn].locked_in |= sets;
        (world.txns[1 - txn].locked_in & sets).is_empty().then_some(())
    }

    fn follow(&self, world: &mut World, txn: usize) -> Option<()> {
        let (basis, view) = (world.txns[txn].basis.replace(world.view)?, world.view);
        if basis.epoch != view.epoch {
            (view.round <= basis.round + 1 || !self.has(FollowInTime)).then_some(())?;
            if self.has(FollowLocks) {
                self.lock(world, txn, self.lock_sets(view))?;
            }
        }
        Some(())
    }

    fn end_round(&self, world: &mut World) -> Option<()> {
        for txn in &mut world.txns {
            let is_earlier = txn.basis.is_some_and(|basis| basis.round < world.view.round);
            (!is_earlier || txn.staged.is_empty() || !self.has(RoundsWaitForStaged))
                .then_some(())?;
            if self.has(RoundsFlush) {
                txn.unflushed = Set::EMPTY;
            }
        }
        world.has_round_ended = true;
        Some(())
    }

    fn take(&self, world: &mut World, step: Step) -> Option<()> {
        let view = world.view;
        match step {
            Step::Begin(txn) => world.txns[txn].basis = Some(view),
            Step::Lock(txn) => {
                let Txn { basis, locked_in, .. } = world.txns[txn];
                let set = self.lock_sets(basis?).without(locked_in).each().next()?;
                self.lock(world, txn, Set::one(set))?;
            }
            Step::Read(txn, from) => {
                let (own, other) = (world.txns[txn], world.txns[1 - txn]);
                let is_locked = own.locked_in.covers(self.lock_sets(own.basis?));
                (is_locked && (other.staged & from).is_empty()).then_some(())?;
                let sees_other = !(other.merged & from).is_empty();
                world.txns[txn].seen = Some(Set::of(2, |it| it != txn && sees_other));
            }
            Step::Follow(txn) => self.follow(world, txn)?,
            Step::Plan(txn) => {
                self.follow(world, txn)?;
                world.txns[txn].is_planned = true;
            }
            Step::Stage(txn, on) => {
                let txn = &mut world.txns[txn];
                (view.round <= txn.basis?.round + 1 || !self.has(RefuseOldRounds)).then_some(())?;
                (txn.staged, txn.is_committed, txn.locked_in) = (on, true, Set::EMPTY);
            }
            Step::Learn(txn, node) => {
                let (txn, node) = (&mut world.txns[txn], Set::one(node));
                let gains = node.without(txn.merged) & self.placement(view).replicas();
                txn.staged = txn.staged.without(node);
                txn.merged |= gains;
                txn.unflushed |= if self.crashes { gains } else { Set::EMPTY };
            }
            Step::Crash(node) => {
                for txn in &mut world.txns {
                    let undone = txn.unflushed & Set::one(node);
                    txn.staged |= undone;
                    (txn.merged, txn.unflushed) =
                        (txn.merged.without(undone), txn.unflushed.without(undone));
                }
            }
            Step::SetTarget | Step::EndMove => world.view.epoch += 1,
            Step::EndRound => self.end_round(world)?,
            Step::BeginRound => (world.view.round, world.has_round_ended) = (view.round + 1, false),
            Step::Repair => {
                let is_copied =
                    |txn: &&mut Txn| !txn.merged.is_empty() && self.has(RepairBeforeSwitch);
                world.txns.iter_mut().filter(is_copied).for_each(|it| it.merged = Joint.replicas());
                world.is_repaired = true;
            }
        }
        Some(())
    }

    fn steps_of_move(&self, world: &World, steps: &mut Vec<Step>) {
        let rounds = if self.has(TwoRounds) { 2 } else { 1 };
        let is_cancelled = self.placements[2] == Old;
        steps.extend(match (world.view.epoch, world.has_round_ended) {
            (0, _) => Some(Step::SetTarget),
            (_, false) => Some(Step::EndRound),
            (_, true) if world.view.round < rounds => Some(Step::BeginRound),
            (1, true) if !world.is_repaired => Some(Step::Repair),
            _ => None,
        });
        if world.view.epoch == 1 && (world.is_repaired || is_cancelled) {
            steps.push(Step::EndMove);
        }
    }
}

impl World {
    /// Whether the second has committed after the move, on top of the first from this epoch.
    fn has_counted(&self, epoch: usize) -> bool {
        let epochs = self.txns.map(|txn| txn.basis.filter(|_| txn.is_committed).map(|it| it.epoch));
        epochs == [Some(epoch), Some(2)] && self.txns[1].seen == Some(Set::one(0))
    }
}

impl Model for Move {
    type State = World;
    type Action = Step;

    fn init_states(&self) -> Vec<World> {
        vec![World::default()]
    }

    fn actions(&self, world: &World, steps: &mut Vec<Step>) {
        for (number, txn) in world.txns[..self.txns].iter().enumerate() {
            match txn.basis {
                None => steps.push(Step::Begin(number)),
                Some(_) if txn.is_committed => {
                    steps.extend(txn.staged.each().map(|node| Step::Learn(number, node)));
                }
                Some(basis) if txn.is_planned => {
                    steps.extend(
                        self.stage_quorums(basis).iter().map(|&on| Step::Stage(number, on)),
                    );
                }
                Some(_) if txn.seen.is_some() => {
                    steps.extend([Step::Follow(number), Step::Plan(number)])
                }
                Some(_) => {
                    steps.push(Step::Lock(number));
                    let quorums = self.placement(world.view).quorums();
                    steps.extend(quorums.iter().map(|&from| Step::Read(number, from)));
                }
            }
        }
        steps.extend((0..NODES).filter(|_| self.crashes).map(Step::Crash));
        self.steps_of_move(world, steps);
    }

    fn next_state(&self, before: &World, step: Step) -> Option<World> {
        let mut world = *before;
        self.take(&mut world, step)?;
        (world != *before).then_some(world)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always(WHOLE, |model: &Self, world: &World| {
                let quorums = model.placement(world.view).quorums();
                let is_met = |txn: &Txn| {
                    quorums.iter().all(|&it| !(it & (txn.staged | txn.merged)).is_empty())
                };
                world.txns.iter().filter(|txn| txn.is_committed).all(is_met)
            }),
            Property::always(NO_LOST_UPDATE, |_, world: &World| {
                !world.txns.iter().all(|txn| txn.is_committed && txn.seen == Some(Set::EMPTY))
            }),
            Property::sometimes("a commit takes place after the move", |_, world: &World| {
                world.txns[0].is_committed && world.txns[0].basis.is_some_and(|it| it.epoch == 2)
            }),
        ];
        if self.txns == 2 {
            properties.extend([
                Property::sometimes(
                    "an update from before the move counts after it",
                    |_, world: &World| world.has_counted(0),
                ),
                Property::sometimes(
                    "an update from during the move counts after it",
                    |_, world: &World| world.has_counted(1),
                ),
            ]);
        }
        properties
    }
}

const RIVALS: Move = Move { txns: 2, placements: [Old, Joint, New], crashes: false, without: None };
const CRASHES: Move = Move { txns: 1, crashes: true, ..RIVALS };

#[test]
fn no_update_is_lost_in_a_move() {
    holds(RIVALS);
}

#[test]
fn no_update_is_lost_in_a_move_that_is_cancelled() {
    holds(Move { placements: [Old, Joint, Old], ..RIVALS });
}

#[test]
fn a_move_takes_along_a_commit_whose_merges_crashes_undo() {
    holds(CRASHES);
}

needed! {
    a_lock_in_the_new_set_alone_is_caught: RIVALS, LockInBoth => NO_LOST_UPDATE;
    a_commit_in_the_old_set_alone_is_caught: RIVALS, StageInBoth => WHOLE;
    a_lock_that_stays_behind_is_caught: RIVALS, FollowLocks => NO_LOST_UPDATE;
    a_lock_that_follows_too_late_is_caught: RIVALS, FollowInTime => NO_LOST_UPDATE;
    a_switch_after_one_round_is_caught: RIVALS, TwoRounds => NO_LOST_UPDATE;
    a_stage_after_the_repair_is_caught: RIVALS, RefuseOldRounds => NO_LOST_UPDATE;
    a_switch_past_a_staged_commit_is_caught: RIVALS, RoundsWaitForStaged => NO_LOST_UPDATE;
    a_round_that_ends_on_unflushed_merges_is_caught: CRASHES, RoundsFlush => WHOLE;
    a_switch_without_a_repair_is_caught: RIVALS, RepairBeforeSwitch => WHOLE;
}
