//! Models of row locks and atomic commit, as the product has them, and of read leases, which it lacks.
//!
//! `docs/architecture.md` explains the protocol. The models restate it in a few bytes of state, so that
//! every interleaving can be searched. A change to the protocol needs the same change here.
//!
//! | Read | For |
//! |---|---|
//! | `commit.rs` | Staging, the coordinator's last vote, recovery and purging |
//! | `locks.rs` | Locks, terms, failover and the confirmation of commits |
//! | `world.rs`, `rules.rs`, `search.rs` | The state, the steps and the promises of the model that those two share |
//! | `product.rs` | That this model judges votes as the product's own functions do |
//! | `moves.rs` | Changes of placement, in a model of its own |
//! | `reads.rs` | Reads by key, and leases, in a model of its own |
//!
//! # The tests
//!
//! Each scenario is searched in full. Each safeguard has a test that takes it out and must find a
//! broken promise, and `--no-capture` prints that history.
//!
//! # What the models leave out
//!
//! - Progress. They show that good endings can be reached, not that they will be, or how soon.
//! - Queues of waiters, deadlocks, and locks on a whole slot. A replica set has one row.
//! - That a node in several sets keeps one record for all of them.
//! - The GC watermark's own protocol, and how many rounds a record is kept. Rounds appear as the
//!   conditions that they establish.
//! - Two rivals that both need recovery across a failover, which takes too many states. There, one of
//!   them stages on a whole quorum in one step.
//! - Scans, and weak writes to a row that is locked.
//! - More than three copies, removed nodes, disks that are lost or restored, and two releases.
//! - Moves, leases and failover in one model. `moves.rs` and `reads.rs` take from the first that a
//!   transaction is announced once a quorum has acknowledged its writes, and that it has one outcome.

mod check;
mod commit;
mod locks;
mod moves;
mod product;
mod reads;
mod rules;
mod search;
mod sets;
mod world;
