//! Clients that each insert documents, one after another, as fast as they are acknowledged.

use std::iter::repeat_with;
use std::thread;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde_json::Value;
use uuid::Uuid;

use crate::system::Insert;

pub const FIELDS: usize = 10;
pub const FIELD_BYTES: usize = 100;
/// Made beforehand and used in turn, since the clients share their cores with the servers.
const DISTINCT_DOCUMENTS: usize = 4096;

pub struct Load {
    pub clients: usize,
    pub warm_up: Duration,
    pub measured: Duration,
}

pub struct Outcome {
    /// Of the inserts that were acknowledged in the measured time.
    pub latencies_us: Histogram<u64>,
    /// All of them, the warm-up's included.
    pub acknowledged: Vec<Uuid>,
}

impl Outcome {
    fn new() -> Self {
        Self {
            latencies_us: Histogram::new(3).expect("a valid precision"),
            acknowledged: Vec::new(),
        }
    }
}

impl Load {
    /// `connect` is given each client's number.
    pub fn run(&self, connect: impl FnMut(usize) -> Insert) -> Outcome {
        let (documents, mut random) = (documents(), fastrand::Rng::with_seed(0));
        let connections: Vec<Insert> = (0..self.clients).map(connect).collect();
        let start = Instant::now() + self.warm_up;

        thread::scope(|scope| {
            let mut clients = Vec::new();
            for insert in connections {
                let documents = documents.iter().cycle().skip(random.usize(..DISTINCT_DOCUMENTS));
                clients.push(scope.spawn(move || self.run_client(insert, documents, start)));
            }
            let mut total = Outcome::new();
            for client in clients {
                let outcome = client.join().expect("a client failed");
                total.latencies_us += outcome.latencies_us;
                total.acknowledged.extend(outcome.acknowledged);
            }
            total
        })
    }

    fn run_client<'a>(
        &self,
        mut insert: Insert,
        documents: impl Iterator<Item = &'a Value>,
        start: Instant,
    ) -> Outcome {
        let mut outcome = Outcome::new();
        for document in documents {
            let sent = Instant::now();
            outcome.acknowledged.push(insert(document).expect("insert a document"));
            let acknowledged = Instant::now();
            if acknowledged >= start + self.measured {
                break;
            }
            if acknowledged >= start {
                outcome.latencies_us += (acknowledged - sent).as_micros() as u64;
            }
        }
        outcome
    }
}

pub fn documents() -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(0);
    repeat_with(|| document(&mut random)).take(DISTINCT_DOCUMENTS).collect()
}

fn document(random: &mut fastrand::Rng) -> Value {
    (0..FIELDS)
        .map(|field| {
            let text: String = repeat_with(|| random.alphanumeric()).take(FIELD_BYTES).collect();
            (format!("field{field}"), text)
        })
        .collect()
}
