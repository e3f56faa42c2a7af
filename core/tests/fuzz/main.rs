//! Damaged messages, stored values and paths: each is refused, or can be used without a panic.
//!
//! `PG_RING_FUZZ_CASES` says how many cases each test tries, and `PG_RING_FUZZ_SEED` is the seed of
//! the first. A failure prints its case's seed.

mod locks;
mod messages;
mod mutate;
mod parsers;
mod properties;
mod replies;
mod samples;
mod transactions;
mod uses;
