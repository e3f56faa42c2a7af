//! pg_ring beside other stores, on YCSB's workloads. Those with three copies all acknowledge a write
//! once two are on disk.
//!
//! - Each `contender` is a `store`: `ring` and `table`, which share `sql`, or `mongo`.
//! - In its `turn` it runs each `workload` on the `records`.
//! - The `results` are shown as a table, against the `goals`, and as a `chart`.

mod chart;
mod contender;
mod goals;
#[cfg(feature = "mongodb")]
mod mongo;
mod records;
mod results;
mod ring;
mod sql;
mod store;
mod table;
mod turn;
mod workload;

use std::path::PathBuf;
use std::process;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Args, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};

use contender::{CLIENTS, Contender, FEW_CLIENTS, MANY_CLIENTS, released_programs};
use results::{Case, Results};
use workload::Workload;

/// The exit status on which `scripts/bench.sh` stages the last release, and runs this again.
const NEEDS_RELEASE: i32 = 3;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Only these, separated by commas.
    #[arg(long, value_delimiter = ',')]
    systems: Vec<Contender>,
    /// Only these, separated by commas.
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Concurrent connections, separated by commas. Only pg_ring gets 256. With 32, the hot row also gets 4.
    #[arg(long, value_delimiter = ',', default_values_t = [1, CLIENTS as u16, MANY_CLIENTS as u16],
          value_parser = value_parser!(u16).range(1..=MANY_CLIENTS as i64))]
    clients: Vec<u16>,
    #[arg(long, default_value_t = 50_000, value_parser = value_parser!(u64).range(1..=10_000_000))]
    records: u64,
    /// Seconds measured in each case, or half of that with one client.
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Turns that each system takes.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    runs: u16,
    /// Where to write the chart.
    #[arg(long, default_value = "target/bench.svg")]
    chart: PathBuf,
}

impl Options {
    /// In the order in which they run. Every number of clients has a stage before any has the next.
    fn cases(&self, contender: Contender) -> Vec<Case> {
        let case = |workload, &clients: &u16| Case { clients: clients.into(), workload, contender };
        let mut cases: Vec<Case> = chosen(&self.workloads)
            .flat_map(|workload| self.clients.iter().map(move |clients| case(workload, clients)))
            .filter(|case| contender.runs(case.workload, case.clients))
            .collect();
        let hot = Case { clients: CLIENTS, workload: Workload::Hot, contender };
        if cases.contains(&hot) {
            cases.push(Case { clients: FEW_CLIENTS, ..hot });
        }
        cases.sort_by_key(|&case| (case.workload.stage(), case));
        cases.dedup();
        cases
    }

    fn duration(&self, clients: usize) -> Duration {
        Duration::from_secs(self.seconds) / if clients == 1 { 2 } else { 1 }
    }
}

fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> impl Iterator<Item = T> {
    T::value_variants().iter().filter(|it| named.is_empty() || named.contains(it)).cloned()
}

pub fn run(options: &Options) {
    if options.systems.contains(&Contender::Released) && released_programs().is_none() {
        eprintln!("The last release is not staged yet.");
        process::exit(NEEDS_RELEASE);
    }
    let wanted = chosen(&options.systems).filter(|&it| !options.cases(it).is_empty());
    let mut contenders = Vec::new();
    for contender in wanted {
        match contender.obstacle() {
            Some(obstacle) => println!("{contender} is left out, as {obstacle}."),
            None => contenders.push(contender),
        }
    }

    let cases: usize = contenders.iter().map(|&it| options.cases(it).len()).sum();
    if cases == 0 {
        let message = "none of these systems runs these workloads with that many clients\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    let style =
        ProgressStyle::with_template("{bar:30} {elapsed:>3}  {msg}").expect("a valid style");
    let bar = ProgressBar::new(cases as u64 * u64::from(options.runs)).with_style(style);
    let mut results = Results::default();
    for _ in 0..options.runs {
        contenders.iter().for_each(|&it| turn::take(it, options, &mut results, &bar));
    }
    bar.finish_and_clear();

    println!("Medians of {} runs, with {} records.\n", options.runs, options.records);
    results.print();
    println!();
    goals::print(&results);
    results.print_against_release();
    println!(
        "\nAfter each turn, all copies were alike and had as many documents as were acknowledged."
    );
    let path = options.chart.display();
    match chart::draw(&results, &options.chart) {
        Ok(()) => println!("The chart is in {path}."),
        Err(error) => panic!("could not write {path}: {error}"),
    }
}
