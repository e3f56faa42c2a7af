//! How loading, scanning and querying a collection grow with its size.

use std::io::BufRead;
use std::time::Duration;

use clap::{Args, value_parser};
use pgrx_tests::memory::{self, SAMPLE_INTERVAL};
use postgres::Client;
use serde_json::Value;

use crate::bulk::{self, Fillers};
use crate::load::{FIELD_BYTES, FIELDS};
use crate::report::megabytes;
use crate::ring::{PATIENCE, Ring, await_sync};
use crate::system::{self, COPIES};
use crate::timing::timed;

/// The indexed field. Documents are numbered from 0, so every query's result is known.
const NUMBER: &str = "(doc->>'number')::bigint";

#[derive(Args)]
pub struct Options {
    /// Documents in the first run.
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(1..))]
    small: u32,
    /// Documents in the second run.
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    large: u32,
    /// Indexed look-ups in each run.
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    look_ups: u32,
}

pub fn run(options: &Options) {
    println!(
        "Documents of {FIELDS} fields of {FIELD_BYTES} bytes and a number, on {COPIES} nodes at quorum.\n\
         Memory is the private memory of the largest server process, sampled every {SAMPLE_INTERVAL:?}.\n"
    );
    let [small, large] = [options.small, options.large].map(|size| measure(size, options.look_ups));

    let growth = f64::from(options.large) / f64::from(options.small);
    println!("\n{:<28}{:>12}{:>12}{growth:>8.2}", "documents", options.small, options.large);
    for ((label, small), (_, large)) in small.into_iter().zip(large) {
        println!("{label:<28}{small:>12.2}{large:>12.2}{:>8.2}", large / small);
    }
    println!("\nThe last column is the ratio. Every result was checked.");
}

/// The labelled figures of one size, from servers that are gone before the next.
fn measure(size: u32, look_ups: u32) -> Vec<(&'static str, f64)> {
    let collection = Collection::start(size);
    let copy = collection.step("COPY FROM", Collection::copy_in);
    let vacuum = collection.step("VACUUM", |docs, _| docs.vacuum());
    let scan = collection.step("full scan", Collection::scan);
    let index = collection.step("create_index", |_, client| create_index(client));
    let analyze = collection.step("ANALYZE", |_, client| analyze(client));
    let look_up = collection.step("look-ups", |docs, client| docs.look_up(client, look_ups));
    let aggregate = collection.step("count and sum", Collection::aggregate);
    let top_ten = collection.step("ORDER BY, LIMIT 10", Collection::top_ten);

    let milliseconds = |time: Duration| time.as_secs_f64() * 1000.0;
    vec![
        ("COPY FROM, s", copy.time.as_secs_f64()),
        ("COPY FROM, peak MB", megabytes(copy.peak_bytes as f64)),
        ("VACUUM of all nodes, s", vacuum.as_secs_f64()),
        ("full scan, s", scan.time.as_secs_f64()),
        ("full scan, peak MB", megabytes(scan.peak_bytes as f64)),
        ("create_index, s", index.as_secs_f64()),
        ("ANALYZE, s", analyze.as_secs_f64()),
        ("indexed look-up, median ms", milliseconds(look_up)),
        ("count and sum, s", aggregate.as_secs_f64()),
        ("ORDER BY, LIMIT 10, ms", milliseconds(top_ten)),
    ]
}

struct Cost {
    time: Duration,
    peak_bytes: u64,
}

struct Collection {
    ring: Ring,
    size: i64,
    fillers: Fillers,
}

impl Collection {
    fn start(size: u32) -> Self {
        Self { ring: Ring::start(&system::settings(1)), size: size.into(), fillers: Fillers::new() }
    }

    /// Each step has a new session and a quiet cluster, so that none pays for the one before.
    fn step<T>(&self, name: &str, work: impl FnOnce(&Self, &mut Client) -> T) -> T {
        let mut client = self.ring.client(0);
        await_sync(&mut client);
        eprintln!("{} documents: {name}", self.size);
        work(self, &mut client)
    }

    fn document(&self, number: i64) -> String {
        self.fillers.document(number, "")
    }

    fn copy_in(&self, client: &mut Client) -> Cost {
        let (time, peak_bytes) = memory::peak_during(self.ring.cluster(), || {
            let documents = (0..self.size).map(|number| self.document(number));
            let (_, time) = timed(|| bulk::copy_in(client, documents));
            // The commit need not wait for the third copy, but its delivery takes memory too.
            await_sync(client);
            time
        });
        Cost { time, peak_bytes }
    }

    /// Otherwise autovacuum does it during whichever steps come next, but only after a load that
    /// takes longer than its nap.
    fn vacuum(&self) -> Duration {
        timed(|| self.ring.run_everywhere("VACUUM")).1
    }

    fn scan(&self, client: &mut Client) -> Cost {
        let ((rows, time), peak_bytes) = memory::peak_during(self.ring.cluster(), || {
            timed(|| {
                let copy = client.copy_out("COPY (SELECT doc FROM docs) TO STDOUT").expect("COPY");
                copy.lines().try_fold(0, |rows, line| line.map(|_| rows + 1)).expect("read a row")
            })
        });
        assert_eq!(self.size, rows, "rows scanned");
        Cost { time, peak_bytes }
    }

    /// Returns the median time.
    fn look_up(&self, client: &mut Client, count: u32) -> Duration {
        // If the index were not used, this would otherwise go on for hours.
        client.batch_execute("SET ring.allow_full_scan = off").expect("forbid full scans");
        let query = format!("SELECT doc FROM docs WHERE {NUMBER} = $1");
        let statement = client.prepare(&query).expect("prepare the look-up");
        let mut random = fastrand::Rng::with_seed(0);
        let mut times = Vec::new();
        for _ in 0..count {
            let number = random.i64(0..self.size);
            let (row, time) = timed(|| client.query_one(&statement, &[&number]));
            let expected: Value = self.document(number).parse().expect("valid JSON");
            assert_eq!(row.expect("look up a document").get::<_, Value>(0), expected);
            times.push(time);
        }
        times.sort();
        times[times.len() / 2]
    }

    fn aggregate(&self, client: &mut Client) -> Duration {
        let query = format!("SELECT count(*), sum({NUMBER})::bigint FROM docs");
        let (row, time) = timed(|| client.query_one(&query, &[]).expect("count and sum"));
        assert_eq!((row.get(0), row.get(1)), (self.size, (0..self.size).sum::<i64>()));
        time
    }

    fn top_ten(&self, client: &mut Client) -> Duration {
        let query = format!("SELECT doc FROM docs ORDER BY {NUMBER} DESC LIMIT 10");
        let (rows, time) = timed(|| client.query(&query, &[]).expect("read the top ten"));
        let numbers = rows.iter().map(|row| row.get::<_, Value>(0)["number"].clone());
        let expected: Vec<i64> = (0..self.size).rev().take(10).collect();
        assert_eq!(numbers.collect::<Vec<_>>(), expected);
        time
    }
}

/// Returns the time that the build took, once queries can use the index.
fn create_index(client: &mut Client) -> Duration {
    let ((), time) = timed(|| {
        let create = "SELECT ring.create_index('docs', 'by_number', $1)";
        let row = client.query_one(create, &[&format!("(({NUMBER}))")]);
        let job: i64 = row.expect("ring.create_index").get(0);
        let wait = "SELECT ring.await_job($1, make_interval(secs => $2))";
        let built = client.query_one(wait, &[&job, &PATIENCE.as_secs_f64()]);
        assert!(built.expect("ring.await_job").get::<_, bool>(0), "the index was not built");
    });
    time
}

fn analyze(client: &mut Client) -> Duration {
    timed(|| client.batch_execute("ANALYZE docs").expect("ANALYZE")).1
}
