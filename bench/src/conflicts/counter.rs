//! One client increments a counter at `quorum` while the third node is down, so that nothing is
//! folded. Then that node comes back.

use std::iter::repeat_with;
use std::time::{Duration, Instant};

use postgres::{Client, Statement};
use uuid::Uuid;

use super::{SAMPLE, median_ms, print_row};
use crate::ring::{PATIENCE, Ring, await_sync};
use crate::system::{self, COPIES};
use crate::timing::timed;

struct Counters {
    client: Client,
    increment: Statement,
}

impl Counters {
    fn create(&mut self) -> Uuid {
        let put = self.client.query_one(r#"SELECT ring.put('docs', '{"n": 0}')"#, &[]);
        put.expect("put a counter").get(0)
    }

    fn increment(&mut self, id: Uuid) -> Duration {
        timed(|| self.client.query_one(&self.increment, &[&id]).expect("increment")).1
    }

    fn repeat(&mut self, id: Uuid, times: usize) -> f64 {
        median_ms(repeat_with(|| self.increment(id)).take(times))
    }
}

pub fn run(increments: usize, read_on_return: bool) {
    let ring = Ring::start(&system::settings(1));
    let mut client = ring.client(0);
    let increment = client.prepare("SELECT ring.increment('docs', $1::uuid, 'n')");
    let mut counters = Counters { increment: increment.expect("prepare the increment"), client };
    let [warm_up, hot, fresh] = [(); 3].map(|()| counters.create());
    await_sync(&mut counters.client);
    ring.cluster().kill("c");
    ring.cluster().await_down("a", "c");

    counters.repeat(warm_up, SAMPLE);
    let first = counters.repeat(hot, SAMPLE);
    (SAMPLE..increments).for_each(|_| _ = counters.increment(hot));
    // A fresh counter takes turns with it, to tell its cost from a drift of the machine.
    let turn = || (counters.increment(hot), counters.increment(fresh));
    let (last, beside): (Vec<_>, Vec<_>) = repeat_with(turn).take(SAMPLE).unzip();
    let (last, beside) = (median_ms(last), median_ms(beside));

    println!("One client increments at quorum with a node down. Medians of {SAMPLE}.\n");
    print_row("the first increments, ms", first);
    print_row(&format!("after {increments}, ms"), last);
    print_row("  ratio", last / first);
    print_row("those of a fresh counter in between, ms", beside);
    print_row("  ratio", last / beside);
    bring_back(&ring, hot, (increments + SAMPLE) as i64, read_on_return);
    println!("\nEvery increment was found on all {COPIES} copies.\n");
}

fn bring_back(ring: &Ring, id: Uuid, total: i64, read_on_return: bool) {
    ring.cluster().start_node("c");
    let (returned, mut c) = (Instant::now(), ring.client(2));
    c.batch_execute(&format!("SET ring.timeout = {}", PATIENCE.as_millis()))
        .expect("set a timeout");
    let count = |client: &mut Client, query: &str| {
        let (row, time) = timed(|| client.query_one(query, &[&id]).expect("read the counter"));
        assert_eq!(row.get::<_, i64>(0), total);
        time.as_secs_f64() * 1000.0
    };
    let read = "SELECT (ring.get('docs', $1::uuid)->'n')::bigint";
    if read_on_return {
        print_row("a read through the node as it returns, ms", count(&mut c, read));
    }
    await_sync(&mut ring.client(0));
    print_row("the node catches up, s", returned.elapsed().as_secs_f64());
    let own_copy = "SELECT (doc->'n')::bigint FROM ring.local('docs') WHERE id = $1";
    (0..COPIES).for_each(|node| _ = count(&mut ring.client(node), own_copy));
    print_row("a read through it then, ms", count(&mut c, read));
}
