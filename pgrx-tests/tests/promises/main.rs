//! What pg_ring promises, shown on real servers that die, freeze and lose each other.
//!
//! Unless a test says otherwise there are three nodes, a collection `docs` with a copy on each, and
//! the level is `quorum`.

mod availability;
mod clocks;
mod doubt;
mod durability;
mod fidelity;
mod history;
mod leases;
mod ledger;
mod levels;
mod links;
mod merging;
mod outbox;
mod own_copy;
mod peers;
mod read_repair;
mod scans;
mod storage;
mod support;
mod transactions;
