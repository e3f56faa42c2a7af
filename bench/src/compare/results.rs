//! What each run measured.

use std::collections::BTreeMap;

use super::contender::Contender;
use super::workload::Workload;
use crate::report::median;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Case {
    pub clients: usize,
    pub workload: Workload,
    pub contender: Contender,
}

#[derive(Clone, Copy)]
pub struct Figures {
    pub ops_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// How long the machine's cores were busy for each operation, with the client's share.
    pub machine_us: f64,
}

pub type Figure = fn(&Figures) -> f64;

/// For each case, the figures of each run.
#[derive(Default)]
pub struct Results(BTreeMap<Case, Vec<Figures>>);

impl Results {
    pub fn add(&mut self, case: Case, figures: Figures) {
        self.0.entry(case).or_default().push(figures);
    }

    pub fn median(&self, case: Case, figure: Figure) -> Option<f64> {
        Some(median(self.0.get(&case)?.iter().map(figure)))
    }

    /// The median of the runs' ratios.
    pub fn ratio(&self, case: Case, other: Case, figure: Figure) -> Option<f64> {
        let runs = self.0.get(&case)?.iter().zip(self.0.get(&other)?);
        Some(median(runs.map(|(own, its)| figure(own) / figure(its))))
    }

    pub fn print_against_release(&self) {
        for &released in self.0.keys().filter(|case| case.contender == Contender::Released) {
            let case @ Case { clients, workload, .. } =
                Case { contender: Contender::Ring, ..released };
            let ratio = |figure| self.ratio(case, released, figure);
            if let Some((rate, time)) = ratio(|it| it.ops_per_second).zip(ratio(|it| it.machine_us))
            {
                println!(
                    "Over the last release's, {clients:>2} clients, {workload:<11}rate {rate:.2}   machine time {time:.2}"
                );
            }
        }
    }

    pub fn print(&self) {
        println!(
            "{:>7}  {:<11}{:<19}{:>9}{:>9}{:>9}{:>12}  ops/s in each run",
            "clients", "workload", "system", "ops/s", "p50 ms", "p99 ms", "machine µs"
        );
        for (Case { clients, workload, contender }, runs) in &self.0 {
            let of = |figure: Figure| median(runs.iter().map(figure));
            let latency = |figure| match workload {
                Workload::Load => String::new(),
                _ => format!("{:.2}", of(figure)),
            };
            println!(
                "{clients:>7}  {workload:<11}{contender:<19}{:>9.0}{:>9}{:>9}{:>12.0}  {:.0?}",
                of(|it| it.ops_per_second),
                latency(|it| it.p50_ms),
                latency(|it| it.p99_ms),
                of(|it| it.machine_us),
                Vec::from_iter(runs.iter().map(|it| it.ops_per_second)),
            );
        }
    }
}
