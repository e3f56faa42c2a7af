//! A slot that moves under locks and staged writes. `reads.rs` has the part of the leases.
//!
//! # Rules
//!
//! A new placement ends every term. A replica that has installed it refuses the earlier terms, and
//! the next manager claims as after a failover. So a transaction that only held locks fails with
//! `40001`, one that was staged survives, and no lock or vote is ever streamed. While the slot has a
//! target, every quorum is a majority of the old replicas and a majority of the new. Recovery uses the
//! quorums of the manager's placement, not those that the transaction was staged under.
//!
//! A move keeps its steps: target, a round of the GC watermark, repair, switch. The round gains one
//! condition. Each member, having installed the target, must hold nothing undecided from an earlier
//! placement, and after that the outcomes must be delivered. Those transactions are then plain copies,
//! which the repair moves. Later ones are on a majority of both sets, so the move can end either way.
//! A new number of copies is the same change.
//!
//! # Safeguards
//!
//! | Safeguard | Without it |
//! |---|---|
//! | `JointQuorums` | A term is opened among new replicas that miss the old term's commit |
//! | `DrainBeforeSwitch` | A commit is still staged on the old replicas when the repair passes, and stays behind |
//! | `RepairBeforeSwitch` | What was applied before the move is on too few of the new replicas |
//!
//! # Nodes of two releases
//!
//! This is reasoning, and no model checks it. Staging begins at a feature level, so every replica
//! knows the messages. A commit that began before that level takes no locks and merges as a weak write
//! does, so the first term opens only after a round of the watermark has ended those. Leases begin at
//! a level of their own. Copies from before it have no marks, so every slot starts out marked.

use crate::check::{holds, needed};
use crate::search::{NO_LOST_UPDATE, WHOLE};
use crate::sets::Placement::{Joint, New, Old};
use crate::sets::Set;
use crate::world::Safeguard::*;
use crate::world::Use::Update;
use crate::world::{Program, Scenario};

const RIVALS: Scenario = Scenario {
    programs: &[Program::swift(&[Update]); 2],
    terms: &[&[Old, Joint, New]],
    hears_singly: false,
    purges: false,
    histories: &[
        ("an update from before the move counts after it", |_, world| {
            world.committed == Set(0b11)
                && (world.term(0, 0), world.term(1, 0)) == (Some(0), Some(2))
        }),
        ("an update from during the move counts after it", |_, world| {
            world.committed == Set(0b11)
                && (world.term(0, 0), world.term(1, 0)) == (Some(1), Some(2))
        }),
    ],
    without: None,
};

const RECOVERY: Scenario = Scenario {
    programs: &[Program::of(&[Update])],
    terms: &[&[Old, Joint]],
    histories: &[(
        "what one old replica had staged commits under the joint placement",
        |_, world| {
            world.committed.has(0)
                && world.term(0, 0) == Some(0)
                && world.stagers(0, 0) == Set::one(0)
                && world.slots[0].managers[1].verdicts[0] == Some(true)
        },
    )],
    ..RIVALS
};

const CANCELLED: Scenario = Scenario {
    terms: &[&[Old, Joint, Old]],
    histories: &[("an update from during the move counts once that is cancelled", |_, world| {
        world.committed == Set(0b11) && (world.term(0, 0), world.term(1, 0)) == (Some(1), Some(2))
    })],
    ..RIVALS
};

#[test]
fn no_update_is_lost_in_a_move() {
    holds(RIVALS);
}

#[test]
fn no_update_is_lost_in_a_move_that_is_cancelled() {
    holds(CANCELLED);
}

#[test]
fn a_recovery_has_one_outcome_as_a_move_begins() {
    holds(RECOVERY);
}

needed! {
    a_term_of_the_new_replicas_alone_is_caught: RIVALS, JointQuorums => NO_LOST_UPDATE;
    a_switch_past_an_undecided_transaction_is_caught: RIVALS, DrainBeforeSwitch => NO_LOST_UPDATE;
    a_switch_without_a_repair_is_caught: RIVALS, RepairBeforeSwitch => WHOLE;
}

mod long {
    use super::*;

    #[test]
    fn a_recovery_has_one_outcome_through_a_whole_move() {
        holds(Scenario { terms: RIVALS.terms, ..RECOVERY });
    }
}
