//! The time and memory that it takes to refuse a document past a limit, by each way in.

use std::time::Duration;

use pgrx_tests::memory::peak_during;
use pgrx_tests::oversize::{self, KEPT, MOST_BYTES, SHAPES, Shape, WAYS, Way, peak_bytes};
use pgrx_tests::{Cluster, Session, Sql};

use crate::timing::timed;

const LONGEST: Duration = Duration::from_secs(1);
/// Parsing takes seconds, and its noise must not pass for the cost of a refusal.
const TRIES: usize = 3;

#[derive(Clone, Copy, Default)]
struct Cost {
    time: Duration,
    bytes: u64,
}

impl Cost {
    fn least(mut measure: impl FnMut() -> Cost) -> Cost {
        (0..TRIES).map(|_| measure()).min_by_key(|cost| cost.time).expect("there is a try")
    }

    /// In a new session, whose peak is then this statement's.
    fn in_session(cluster: &Cluster, work: impl Fn(&mut Session)) -> Cost {
        Cost::least(|| {
            let mut session = cluster.session("a");
            let before = peak_bytes(&mut session);
            let ((), time) = timed(|| work(&mut session));
            Cost { time, bytes: peak_bytes(&mut session) - before }
        })
    }

    fn in_worker(cluster: &Cluster, work: impl Fn(&mut Session)) -> Cost {
        Cost::least(|| {
            let mut session = cluster.session("a");
            let (((), time), bytes) = peak_during(cluster, || timed(|| work(&mut session)));
            Cost { time, bytes }
        })
    }

    fn beyond(self, other: Cost) -> Cost {
        Cost {
            time: self.time.saturating_sub(other.time),
            bytes: self.bytes.saturating_sub(other.bytes),
        }
    }
}

/// Returns the bounds that were broken.
pub fn run() -> Vec<String> {
    println!("Refusals, each the quickest of {TRIES}. \"Alone\" is the same text parsed as plain");
    println!("jsonb, or a migration that changes nothing.\n");
    println!(
        "{:<22}{:<20}{:>8}{:>8}{:>11}{:>11}",
        "document", "way in", "ms", "MB", "alone, ms", "alone, MB"
    );
    let cluster = oversize::start();
    let idle_migration = Cost::in_worker(&cluster, |a| drop(oversize::migrate(a, "doc")));
    let mut broken = Vec::new();
    for shape in &SHAPES {
        shape.prepare(&cluster);
        let mut costs: Vec<_> = WAYS.iter().map(|way| measure(&cluster, shape, way)).collect();
        let migration = Cost::in_worker(&cluster, |a| shape.assert_refused_as_migrated(a));
        costs.push(("migrate", migration, idle_migration));
        for (way, cost, alone) in costs {
            println!(
                "{:<22}{way:<20}{:>8}{:>8}{:>11}{:>11}",
                shape.name,
                cost.time.as_millis(),
                cost.bytes >> 20,
                alone.time.as_millis(),
                alone.bytes >> 20
            );
            let Cost { time, bytes } = cost.beyond(alone);
            if time > LONGEST || bytes > MOST_BYTES {
                broken.push(format!(
                    "{way} took {time:.1?} and {} MB for {}",
                    bytes >> 20,
                    shape.name
                ));
            }
        }
    }
    assert_eq!(cluster.session("a").show("SELECT doc FROM docs"), KEPT);
    println!();
    broken
}

fn measure(cluster: &Cluster, shape: &Shape, way: &Way) -> (&'static str, Cost, Cost) {
    let refusal = Cost::in_session(cluster, |a| a.refuses(way.statement, "54000", shape.cause));
    let alone = way.parsing_alone.map(|sql| Cost::in_session(cluster, |a| a.run(sql)));
    (way.name, refusal, alone.unwrap_or_default())
}
