//! The benchmark. With no command it runs [`compare`]: pg_ring beside other stores.
//!
//! Commands run the other parts: [`statements`], [`scale`], [`maintenance`], [`membership`],
//! [`conflicts`] and [`overload`].

mod bulk;
mod compare;
mod conflicts;
mod load;
mod maintenance;
mod membership;
mod overload;
mod report;
mod ring;
mod scale;
mod standbys;
mod statements;
mod system;
mod timing;

use clap::{Parser, Subcommand};

/// Runs YCSB's workloads on pg_ring, synchronous standbys, MongoDB and a plain table, in turn.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    part: Option<Part>,
    #[command(flatten)]
    compare: compare::Options,
}

#[derive(Subcommand)]
enum Part {
    /// Instead, times everyday statements through each interface, beside tables with standbys.
    Statements(statements::Options),
    /// Instead, measures how loading, scanning and querying grow with a collection's size.
    Scale(scale::Options),
    /// Instead, measures repair, the sweeper and purge, and what they cost, at each size.
    Maintenance(maintenance::Options),
    /// Instead, measures what clients notice of a failed node, and how fast a new one is filled.
    Membership(membership::Options),
    /// Instead, measures a hot counter while a node is down, and put_if beside put.
    Conflicts(conflicts::Options),
    /// Instead, checks that oversized documents and too many clients exhaust nothing.
    Overload(overload::Options),
}

fn main() {
    let options = Options::parse();
    match &options.part {
        Some(Part::Statements(options)) => statements::run(options),
        Some(Part::Scale(options)) => scale::run(options),
        Some(Part::Maintenance(options)) => maintenance::run(options),
        Some(Part::Membership(options)) => membership::run(options),
        Some(Part::Conflicts(options)) => conflicts::run(options),
        Some(Part::Overload(options)) => overload::run(options),
        None => compare::run(&options.compare),
    }
}
