//! The rate of writes with maintenance at its default interval, and at rest, in alternating rounds.
//!
//! A routine pass that is under way goes on in both, so the ratio leaves out most of its cost. The
//! CPU use of an idle node includes it.

use std::time::Duration;

use clap::{Args, value_parser};
use serde_json::Value;
use uuid::Uuid;

use super::Figures;
use super::collection::{CLIENTS, Collection, INTERVAL, parent_id};
use crate::load::Load;
use crate::report::median;

const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Seconds measured in each round. A multiple of the default interval is fairest.
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=3600))]
    cost_seconds: u64,
    /// Rounds with maintenance, and as many without.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(1..))]
    cost_rounds: u16,
    /// Follow each insert with a delete, and keep purge busy, as it is once tombstones are an hour
    /// old. Rounds should then last several intervals, to take in whole purges.
    #[arg(long)]
    cost_deletes: bool,
}

pub fn measure(docs: &mut Collection, options: &Options) -> Figures {
    docs.announce("cost");
    if options.cost_deletes {
        docs.set("ring.tombstone_min_age", "0");
    }
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for round in 0..options.cost_rounds {
        // The collection grows, so neither may always go first.
        for is_maintained in [round % 2 == 0, round % 2 != 0] {
            let rates = if is_maintained { &mut with } else { &mut without };
            rates.push(take_turn(docs, options, is_maintained));
        }
    }
    docs.announce(&format!("inserts a second with maintenance {with:.0?}, without {without:.0?}"));
    docs.check();

    let (with, without) = (median(with), median(without));
    vec![
        ("inserts a second with maintenance, median", with),
        ("  without", without),
        ("  cost of maintenance, %", 100.0 * (1.0 - with / without)),
        ("  documents by the end, thousands", docs.expected as f64 / 1000.0),
    ]
}

/// Returns the inserts a second, and leaves maintenance at rest.
fn take_turn(docs: &mut Collection, options: &Options, is_maintained: bool) -> f64 {
    let measured = Duration::from_secs(options.cost_seconds);
    let mut load = Load { warm_up: WARM_UP, measured };
    if options.cost_deletes {
        // No round may pay for the tombstones of the one before.
        docs.session(0).run("SELECT ring.purge('docs')");
        if is_maintained {
            // The first purge that has work comes an interval after the load begins.
            load.warm_up = INTERVAL;
        }
    }
    if is_maintained {
        docs.wake();
    }
    let outcome = load.run((0..CLIENTS).map(|client| connect(docs, client, options.cost_deletes)));
    if is_maintained {
        docs.rest();
    }
    docs.ring.await_copies();
    let added = if options.cost_deletes { CLIENTS } else { outcome.calls as usize };
    docs.expected += added as i64;
    outcome.answered as f64 / measured.as_secs_f64()
}

/// With `deletes`, each insert is followed by the delete of the client's one before.
fn connect(docs: &Collection, number: usize, deletes: bool) -> impl FnMut(&Value) + use<> {
    let mut client = docs.ring.client(number);
    let put = "SELECT ring.put('docs', $1::jsonb || jsonb_build_object('parent', $2::uuid))";
    let put = client.prepare(put).expect("prepare the put");
    let delete =
        client.prepare("SELECT ring.delete('docs', $1::uuid)").expect("prepare the delete");
    let (parents, mut random) = (docs.parents.clone(), fastrand::Rng::with_seed(number as u64));
    let mut previous = None::<Uuid>;
    move |document| {
        let parent = parent_id(random.u32(parents.clone()));
        let id = client.query_one(&put, &[document, &parent]).expect("put").get(0);
        if deletes && let Some(doomed) = previous.replace(id) {
            client.execute(&delete, &[&doomed]).expect("delete");
        }
    }
}
