//! What clients notice when a node fails, and how fast a new node gets its documents.

mod outage;
mod streaming;

use clap::{Args, ValueEnum, value_parser};

#[derive(Args)]
pub struct Options {
    /// The part to run, if not both.
    #[arg(long)]
    only: Option<Part>,
    /// Documents to stream.
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    documents: u32,
    /// Seconds of load in each kind of outage.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u64).range(15..=3600))]
    seconds: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Outage,
    Streaming,
}

pub fn run(options: &Options) {
    if options.only != Some(Part::Streaming) {
        outage::run(options.seconds);
    }
    if options.only != Some(Part::Outage) {
        streaming::run(options.documents);
    }
}
