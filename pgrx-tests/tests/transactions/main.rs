//! Row locks and atomic commit, on real servers: plain SQL at `quorum` loses nothing.
//!
//! Unless a test says otherwise there are three nodes, and a collection `docs` with a copy on each.
//! Its rows 1, 2 and 3 begin with 10, 20 and 30 in their field `n`.

mod atomicity;
mod failover;
mod isolation;
mod large;
mod levels;
mod races;
mod support;
mod transfers;
mod truncation;
mod waiting;
