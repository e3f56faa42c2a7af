//! The design of row locks, atomic commit and read leases, with the models that check it.
//!
//! The product does not have this protocol. These models stand alone and run none of its code.
//!
//! # The design in short
//!
//! Copies still merge by stamp, and there is no log with an order. Three things are added:
//!
//! 1. A slot's row locks are in the memory of one replica, its *manager*, for a numbered *term*.
//! 2. A transaction *stages* its writes on the replicas, where no read returns them. For each slot
//!    that it touches, Paxos chooses yes or no, and it commits if all say yes. The manager's term is
//!    the ballot, so the one round that stages the writes also proves that the locks still held.
//! 3. A replica that has a *lease* answers a strong read alone.
//!
//! The first two use no clock. A timer or a failure detector only says when to try a new term or a
//! recovery, so it may be as hasty as failover needs. Leases add one condition to the commit: see
//! `reads.rs`. With no grants that condition is always met, so they can be built later.
//!
//! | Read | For |
//! |---|---|
//! | `commit.rs` | Messages and state, staging, recovery and purging |
//! | `locks.rs` | Locks, terms and failover |
//! | `moves.rs` | Changes of placement, and nodes of two releases |
//! | `reads.rs` | Reads by key, and leases. It holds a model of its own |
//! | `world.rs`, `rules.rs`, `search.rs` | The state, the steps and the promises of the model that the first three share |
//!
//! Every rule is stated for one slot of one collection. Slots that have the same replicas share
//! their terms, messages and stored rows, so a transaction on three nodes has one vote to win.
//!
//! A Raft log for each set of replicas would replace only the claim and the opening of `locks.rs`.
//! It would still need the outcome across sets, and the marks for weak writes, and it would put a
//! hop through the leader in every write.
//!
//! # The tests
//!
//! Each scenario is searched in full. Each safeguard has a test that takes it out and must find a
//! broken promise, and `--no-capture` prints that history.
//!
//! # What the models leave out
//!
//! - Progress. They show that good endings can be reached, not that they will be, or how soon.
//! - Queues of waiters, deadlocks, savepoints, and locks on a whole slot. A slot has one row.
//! - The manifest's encoding, and the sharing of terms and rows among slots.
//! - The GC watermark's own protocol. Its rounds appear as the conditions that they establish.
//! - Two rivals that both need recovery across a failover, which takes too many states. There, one of
//!   them stages on a whole quorum in one step.
//! - Scans, whole statements, and weak writes to a row that is locked.
//! - More than three copies, removed nodes, and disks that are lost or restored.
//! - Leases and failover in one model. `reads.rs` takes from the other only that a transaction is
//!   announced once a quorum has acknowledged its writes, and that it has one outcome.

mod check;
mod commit;
mod locks;
mod moves;
mod reads;
mod rules;
mod search;
mod sets;
mod world;
