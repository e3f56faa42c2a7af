//! Inserts into three pg_ring nodes at `quorum`, beside a primary with two synchronous standbys.
//!
//! Both acknowledge a write once two of three servers have flushed it. They take turns, and each
//! turn has fresh servers that are gone before the next, so neither pays for the other's
//! checkpoints, vacuums or catching up.
//!
//! Commands run the other parts: [`scale`], [`upkeep`], [`membership`] and [`conflicts`].

mod bulk;
mod conflicts;
mod load;
mod membership;
mod memory;
mod processes;
mod report;
mod ring;
mod scale;
mod standbys;
mod system;
mod timing;
mod upkeep;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use clap::{Parser, Subcommand, ValueEnum, value_parser};

use crate::load::Load;
use crate::report::Figures;
use crate::system::{COPIES, System};

/// Compares pg_ring's inserts with those of PostgreSQL's synchronous replication.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Options {
    #[command(subcommand)]
    part: Option<Part>,
    /// Concurrent connections.
    #[arg(long, default_value_t = 32, value_parser = value_parser!(u16).range(1..=1000))]
    clients: u16,
    /// Seconds measured in each round.
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Seconds of load before the measurement, in each round.
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u64).range(0..=3600))]
    warm_up: u64,
    /// Turns that each system takes.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// Run one system alone, as for a profile.
    #[arg(long)]
    only: Option<Contender>,
}

#[derive(Subcommand)]
enum Part {
    /// Instead, measures how loading, scanning and querying grow with a collection's size.
    Scale(scale::Options),
    /// Instead, measures repair, the sweeper and purge, and what they cost, at each size.
    Upkeep(upkeep::Options),
    /// Instead, measures what clients notice of a failed node, and how fast a new one is filled.
    Membership(membership::Options),
    /// Instead, measures a hot counter while a node is down, and put_if beside put.
    Conflicts(conflicts::Options),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Contender {
    Ring,
    Standbys,
}

impl Contender {
    fn label(self) -> &'static str {
        match self {
            Self::Ring => "pg_ring, quorum",
            Self::Standbys => "standbys, ANY 1",
        }
    }

    fn start(self, clients: usize) -> Box<dyn System> {
        let settings = system::settings(clients);
        match self {
            Self::Ring => Box::new(ring::Ring::start(&settings)),
            Self::Standbys => Box::new(standbys::Standbys::start(&settings)),
        }
    }
}

fn main() {
    let options = Options::parse();
    match &options.part {
        Some(Part::Scale(options)) => scale::run(options),
        Some(Part::Upkeep(options)) => upkeep::run(options),
        Some(Part::Membership(options)) => membership::run(options),
        Some(Part::Conflicts(options)) => conflicts::run(options),
        None => compare_inserts(&options),
    }
}

fn compare_inserts(options: &Options) {
    let load = Load {
        clients: options.clients.into(),
        warm_up: Duration::from_secs(options.warm_up),
        measured: Duration::from_secs(options.seconds),
    };
    let mut results: Vec<(Contender, Vec<Figures>)> = [Contender::Ring, Contender::Standbys]
        .into_iter()
        .filter(|&contender| options.only.is_none_or(|only| only == contender))
        .map(|contender| (contender, Vec::new()))
        .collect();

    report::print_header(&load);
    for round in 1..=options.rounds {
        for (contender, rounds) in &mut results {
            let figures = take_turn(*contender, &load);
            figures.print(&format!("round {round}"), contender.label());
            rounds.push(figures);
        }
    }

    println!();
    let mut rates = Vec::new();
    for (contender, rounds) in &results {
        let median = Figures::median(rounds);
        median.print("median", contender.label());
        rates.push(median.ops_per_second);
    }
    println!("\nEvery acknowledged row was found on all {COPIES} copies.");
    if let [ring, standbys] = rates[..] {
        println!("Ratio of pg_ring's rate to the standbys': {:.2}", ring / standbys);
    }
}

fn take_turn(contender: Contender, load: &Load) -> Figures {
    let system = contender.start(load.clients);
    let outcome = load.run(|client| system.connect(client));

    let load_ended = Instant::now();
    system.await_copies();
    let catch_up = load_ended.elapsed();

    for copy in 0..COPIES {
        let stored: HashSet<_> = system.stored_ids(copy).into_iter().collect();
        let missing = outcome.acknowledged.iter().filter(|id| !stored.contains(id)).count();
        assert_eq!(missing, 0, "acknowledged rows are missing from copy {copy}");
        assert_eq!(stored.len(), outcome.acknowledged.len(), "rows on copy {copy}");
    }
    Figures::new(&outcome.latencies_us, load.measured, catch_up)
}
