//! The ratios that pg_ring is meant to reach, beside those that it did.

use clap::ValueEnum;

use super::contender::Contender::{self, Larger, Mongo, Nine, Plain, Ring, Single, Standbys};
use super::contender::{CLIENTS, FEW_CLIENTS, MANY_CLIENTS};
use super::results::{Case, Figure, Results};
use super::workload::Workload::{self, A, B, C, COne, D, F, Hot, Insert, Load, Put, Query};

/// Each with the least rate over that of the standbys.
const FLOORS: [(Workload, f64); 9] = [
    (Insert, 0.7),
    (Put, 0.6),
    (A, 0.6),
    (F, 0.5),
    (B, 0.8),
    (D, 0.8),
    (C, 0.85),
    (Query, 0.8),
    (Load, 0.5),
];

#[derive(Clone, Copy)]
enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

pub fn print(results: &Results) {
    use Bound::{AtLeast, AtMost};
    let show = |what: &str, figure: Figure, [case, other]: [Case; 2], bound| {
        let Some(ratio) = results.ratio(case, other, figure) else { return };
        let (sign, goal, is_met) = match bound {
            AtLeast(goal) => ('≥', goal, ratio >= goal),
            AtMost(goal) => ('≤', goal, ratio <= goal),
        };
        let verdict = if is_met { "met" } else { "MISSED" };
        println!("{what:<52}{:<11}{ratio:>6.2}   {sign} {goal:<6}{verdict}", case.workload);
    };
    let rate: Figure = |it| it.ops_per_second;
    let each = || Workload::value_variants().iter().copied();

    for (workload, floor) in FLOORS {
        show("Rate over the standbys'", rate, pair(workload, Ring, Standbys), AtLeast(floor));
    }
    for (workload, _) in FLOORS.into_iter().filter(|it| Ring.runs(it.0, CLIENTS)) {
        show("Rate over MongoDB's", rate, pair(workload, Ring, Mongo), AtLeast(2.0));
    }
    let [crowded, on_standbys] = pair(Hot, Ring, Standbys);
    show("Rate over the standbys'", rate, [crowded, on_standbys], AtLeast(0.3));
    let few = Case { clients: FEW_CLIENTS, ..crowded };
    show("Rate of 32 clients over that of 4", rate, [crowded, few], AtLeast(0.5));
    for (workload, most) in [(Insert, 1.5), (C, 1.2)] {
        let alone = pair(workload, Ring, Standbys).map(|case| Case { clients: 1, ..case });
        show("One client's p50 over the standbys'", |it| it.p50_ms, alone, AtMost(most));
    }
    for workload in each().filter(|&it| it != Load) {
        show("p99 over MongoDB's", |it| it.p99_ms, pair(workload, Ring, Mongo), AtMost(1.0));
    }
    show("Rate over a plain table's", rate, pair(Load, Ring, Plain), AtLeast(0.2));
    for workload in each() {
        let cases = pair(workload, Single, Plain);
        show("One node's rate over a plain table's", rate, cases, AtLeast(0.8));
    }
    for workload in each() {
        let cases = pair(workload, Larger, Ring);
        show("Rate that is left at ten times the records", rate, cases, AtLeast(0.7));
    }
    for workload in each() {
        let [usual, _] = pair(workload, Ring, Ring);
        let cases = [Case { clients: MANY_CLIENTS, ..usual }, usual];
        show("Rate that is left at 256 clients", rate, cases, AtLeast(0.7));
    }
    for workload in [Insert, Put] {
        let cases = pair(workload, Nine, Ring);
        show(
            "Machine time on nine nodes over that on three",
            |it| it.machine_us,
            cases,
            AtMost(1.5),
        );
    }
}

/// A store that has no choice of level stands against reads at `one` with its only kind of read.
fn pair(workload: Workload, own: Contender, other: Contender) -> [Case; 2] {
    let clients = if Ring.runs(workload, CLIENTS) { CLIENTS } else { 1 };
    let its_workload = if workload == COne && !other.runs(COne, clients) { C } else { workload };
    [
        Case { clients, workload, contender: own },
        Case { clients, workload: its_workload, contender: other },
    ]
}
