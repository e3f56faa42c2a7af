//! Far more clients than three nodes can serve, while one node is at times slow or frozen.

use std::thread;
use std::time::{Duration, Instant};

use pgrx_tests::{Cluster, Fault, Sql, eventually_within};

use super::clients::Workload;
use super::gauges::{Gauges, Sampler};
use super::verdict::{OUTBOX_LIMIT, Period, broken_bounds};
use crate::ring::{Ring, await_sync};
use crate::system::{self, COPIES};
use crate::timing::{sleep_until, timed};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
/// Of each second, while it is slow.
const STOPPED_FOR: Duration = Duration::from_millis(800);
const TIME_TO_CONVERGE: Duration = Duration::from_secs(1200);

#[derive(Clone, Copy, Debug)]
enum NodeC {
    Up,
    Slow,
    Frozen,
}

const SCHEDULE: [NodeC; 10] = {
    use NodeC::{Frozen, Slow, Up};
    [Up, Up, Slow, Frozen, Up, Slow, Frozen, Up, Up, Up]
};

/// Returns the bounds that were broken.
pub fn run(clients: usize, duration: Duration) -> Vec<String> {
    let mut settings = system::settings(clients);
    settings.push(("ring.outbox_limit", format!("{}kB", OUTBOX_LIMIT >> 10)));
    // Checkpoints are part of a long run.
    settings.push(("max_wal_size", "1GB".into()));
    let ring = Ring::start_empty(Cluster::builder(COPIES).without_proxies(), &settings);
    let workload = &Workload::prepare(&ring);
    let connections: Vec<_> = (0..clients).map(|number| ring.client(number)).collect();
    // Node c cannot answer while it is frozen.
    let [ordinary, observers] = [(); 2].map(|()| vec![ring.client(0), ring.client(1)]);
    let mut sampler = Sampler::new(ring.cluster(), observers);
    // The first sample is the slowest, as it reads every title.
    sampler.raise(&mut Gauges::default());

    print_header(clients, duration);
    let (began, length) = (Instant::now(), duration / SCHEDULE.len() as u32);
    let periods: Vec<Period> = thread::scope(|scope| {
        for client in connections {
            scope.spawn(move || workload.flood(client, began + duration));
        }
        for client in ordinary {
            scope.spawn(move || workload.use_ordinary_table(client, began + duration));
        }
        let watch = |(number, state): (u32, NodeC)| {
            let (end, mut peaks, cluster) =
                (began + length * number, Gauges::default(), ring.cluster());
            thread::scope(|period| {
                period.spawn(|| impose(cluster, state, end));
                loop {
                    sampler.raise(&mut peaks);
                    sleep_until(end.min(Instant::now() + SAMPLE_EVERY));
                    if Instant::now() >= end {
                        break;
                    }
                }
            });
            let period = Period { peaks, tally: std::mem::take(&mut *workload.tally()) };
            print_row(number, state, &period, length);
            period
        };
        (1..).zip(SCHEDULE).map(watch).collect()
    });

    let ((), time) = timed(|| await_identical_copies(&ring));
    println!("\nThe replicas were identical {:.0} s after the last request.\n", time.as_secs_f64());
    broken_bounds(&periods)
}

fn impose(cluster: &Cluster, state: NodeC, until: Instant) {
    let freeze_until = |time| cluster.with_fault(Fault::Frozen, "c", || sleep_until(time));
    match state {
        NodeC::Up => {}
        NodeC::Frozen => freeze_until(until),
        NodeC::Slow => {
            while Instant::now() < until {
                freeze_until(until.min(Instant::now() + STOPPED_FOR));
                thread::sleep(Duration::from_secs(1) - STOPPED_FOR);
            }
        }
    }
}

/// By background work alone: nothing here reads in a way that repairs.
fn await_identical_copies(ring: &Ring) {
    let digest = "SELECT count(*), sum(hashtextextended(id || doc::text, 0))
                  FROM (SELECT * FROM ring.local('docs') UNION ALL SELECT * FROM ring.local('large')) AS copies";
    let mut nodes: Vec<_> = (0..COPIES).map(|node| ring.client(node)).collect();
    await_sync(&mut nodes[0]);
    eventually_within(TIME_TO_CONVERGE, "the replicas are identical", || {
        let digests: Vec<String> = nodes.iter_mut().map(|node| node.show(digest)).collect();
        let are_identical = digests.iter().all(|digest| *digest == digests[0]);
        if !are_identical {
            thread::sleep(SAMPLE_EVERY);
        }
        are_identical
    });
}

fn print_header(clients: usize, duration: Duration) {
    println!(
        "{clients} clients for {} s. Each gauge is the peak of a period, on any node.\n",
        duration.as_secs()
    );
    println!("{:24}{:^32}{:7}{:^25}{:^22}", "", "private MB", "", "outbox", "ordinary updates");
    println!(
        "period  node c  served/s    link  keeper backend     all  peers      MB  hinted  counted  p50 ms   p99   max  fail  samples  errors"
    );
}

fn print_row(number: u32, state: NodeC, Period { peaks, tally }: &Period, length: Duration) {
    let [link, maintenance_worker, backend, all, outbox] = [
        peaks.link,
        peaks.maintenance_worker,
        peaks.largest_backend,
        peaks.all_processes,
        peaks.outbox_bytes,
    ]
    .map(|bytes| bytes >> 20);
    let [median, p99, longest] = [0.5, 0.99, 1.0].map(|at| tally.ordinary_ms.value_at_quantile(at));
    println!(
        "{number:>6}  {:<6}{:>10.0}{link:>8}{maintenance_worker:>8}{backend:>8}{all:>8}{:>7}{outbox:>8}{:>8}{:>9}{median:>8}{p99:>6}{longest:>6}{:>6}{:>9}  {:?}",
        format!("{state:?}").to_lowercase(),
        tally.served as f64 / length.as_secs_f64(),
        peaks.peer_connections,
        peaks.hinted_writes,
        peaks.counted_writes,
        tally.ordinary_failures,
        peaks.samples,
        tally.errors,
    );
}
