//! Disk use while documents are inserted and deleted at a steady rate.
//!
//! The rate is fixed, so the sizes can run side by side: that is fair as long as each keeps it up.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use pgrx_tests::Session;
use uuid::Uuid;

use super::Figures;
use super::collection::Collection;
use crate::report::megabytes;
use crate::system::COPIES;
use crate::timing::sleep_until;

/// Autovacuum waits for a fifth of a table to be dead. Single writes would be too slow to get there
/// several times in ten minutes.
const BATCH: u32 = 100;
/// So many are inserted before the first is deleted.
const LIVE_BATCHES: usize = 10;
const TOMBSTONE_MIN_AGE: &str = "'10s'";
/// Divides into thirds and into tenths.
const SAMPLES: usize = 30;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Seconds of steady inserts and deletes.
    #[arg(long, default_value_t = 600, value_parser = value_parser!(u64).range(1..=86_400))]
    churn_seconds: u64,
    /// Documents that are inserted each second in each cluster, and as many deleted.
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    churn_rate: u32,
}

/// Of one node.
struct Sample {
    time: Duration,
    /// All tables in `ring_store`, with their indexes.
    megabytes: f64,
    tombstones: i64,
    vacuums: i64,
}

pub fn measure(collections: &mut [Collection], options: &Options) -> Vec<Figures> {
    thread::scope(|scope| {
        let runs: Vec<_> =
            collections.iter_mut().map(|docs| scope.spawn(|| run(docs, options))).collect();
        runs.into_iter().map(|run| run.join().expect("a cluster's churn failed")).collect()
    })
}

fn run(docs: &mut Collection, options: &Options) -> Figures {
    docs.announce("churn");
    docs.set("ring.tombstone_min_age", TOMBSTONE_MIN_AGE);
    docs.wake();
    let (start, length) = (Instant::now(), Duration::from_secs(options.churn_seconds));
    let ((inserted, left), samples) = thread::scope(|scope| {
        let writer = scope.spawn(|| write(docs, start, length, options.churn_rate));
        let mut session = docs.session(0);
        let samples: Vec<Sample> = (0..=SAMPLES)
            .map(|number| {
                sleep_until(start + length.mul_f64(number as f64 / SAMPLES as f64));
                sample(docs, &mut session, start)
            })
            .collect();
        (writer.join().expect("the writer failed"), samples)
    });
    docs.expected += left;
    docs.check();
    docs.rest();
    docs.set("ring.tombstone_min_age", "DEFAULT");

    print_series(docs, &samples);
    let third = SAMPLES / 3;
    let growth = |from: usize| samples[from + third].megabytes - samples[from].megabytes;
    let most_tombstones = samples.iter().map(|sample| sample.tombstones).max().unwrap_or(0);
    vec![
        ("churn, inserts and as many deletes a second", inserted as f64 / length.as_secs_f64()),
        ("  MB on a node at the start", samples[0].megabytes),
        ("  growth in the first third, MB", growth(0)),
        ("  growth in the second third, MB", growth(third)),
        ("  growth in the last third, MB", growth(2 * third)),
        ("  most tombstones, thousands", most_tombstones as f64 / 1000.0),
    ]
}

/// Returns how many documents it inserted, and how many of them it has not deleted.
fn write(docs: &Collection, start: Instant, length: Duration, rate: u32) -> (i64, i64) {
    let put = "SELECT array_agg(ring.put('docs', doc::jsonb)) FROM unnest($1::text[]) AS doc";
    let delete = "SELECT ring.delete('docs', id) FROM unnest($1::uuid[]) AS id";
    let mut sessions: Vec<Session> = docs.sessions().collect();
    let (mut live, mut batches) = (VecDeque::<Vec<Uuid>>::new(), 0);
    while start.elapsed() < length {
        let session = &mut sessions[batches as usize % COPIES];
        let first = i64::from(docs.size) + i64::from(batches) * i64::from(BATCH);
        let documents: Vec<String> =
            (first..).take(BATCH as usize).map(|number| docs.document(number)).collect();
        live.push_back(session.query_one(put, &[&documents]).expect("insert a batch").get(0));
        if live.len() > LIVE_BATCHES {
            session.execute(delete, &[&live.pop_front()]).expect("delete a batch");
        }
        batches += 1;
        sleep_until(start + length.min(Duration::from_secs(BATCH.into()) * batches / rate));
    }
    (i64::from(batches) * i64::from(BATCH), live.iter().flatten().count() as i64)
}

fn sample(docs: &Collection, session: &mut Session, start: Instant) -> Sample {
    let bytes = "SELECT sum(pg_total_relation_size(oid))::float8 FROM pg_class
                 WHERE relnamespace = 'ring_store'::regnamespace AND relkind = 'r'";
    let vacuums = format!("SELECT pg_stat_get_autovacuum_count('{}'::regclass)", docs.copies);
    Sample {
        time: start.elapsed(),
        megabytes: megabytes(session.value(bytes)),
        tombstones: docs.tombstones(session),
        vacuums: session.value(&vacuums),
    }
}

fn print_series(docs: &Collection, samples: &[Sample]) {
    let line = |sample: &Sample| {
        let Sample { time, megabytes, tombstones, vacuums } = sample;
        let (minute, vacuums) = (time.as_secs_f64() / 60.0, vacuums - samples[0].vacuums);
        format!("{minute:>8.1}{megabytes:>12.1}{tombstones:>12}{vacuums:>13}\n")
    };
    // In one piece, since the other sizes print theirs at the same time.
    let lines: String = samples.iter().step_by(SAMPLES / 10).map(line).collect();
    println!(
        "\nOne node under churn, on top of {} documents:\n  minute          MB  tombstones  autovacuums\n{lines}",
        docs.size
    );
}
