//! What an increment costs while a node is down, and what `put_if` costs beside `put`.

mod conditional;
mod counter;

use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};

use crate::report::median;

/// Calls behind each median.
const SAMPLE: usize = 2000;

#[derive(Args)]
pub struct Options {
    /// The part to run, if not both.
    #[arg(long)]
    only: Option<Part>,
    /// Increments of one counter before the second measurement.
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(2000..=900_000))]
    increments: u32,
    /// Read the counter through the returning node before it has caught up, which repairs it.
    #[arg(long)]
    read_on_return: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Counter,
    PutIf,
}

pub fn run(options: &Options) {
    if options.only != Some(Part::PutIf) {
        counter::run(options.increments as usize, options.read_on_return);
    }
    if options.only != Some(Part::Counter) {
        conditional::run();
    }
}

fn median_ms(times: impl IntoIterator<Item = Duration>) -> f64 {
    median(times.into_iter().map(|time| time.as_secs_f64() * 1000.0))
}

fn print_row(label: &str, figure: f64) {
    println!("{label:<52}{figure:>8.2}");
}
