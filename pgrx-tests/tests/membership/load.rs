//! Steady reads, writes and deletes at `quorum`, none of which may fail or be stale.

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};

use pgrx_tests::{Cluster, Documents, Id, Session, random};
use serde_json::json;

use crate::support::assert_reads;

/// Only these are written again and again, since that would cover up a loss among the others.
const HOT: std::ops::RangeInclusive<Id> = 1..=40;
const FIRST_NEW: Id = 10_000;
const REQUESTS_PER_ROUND: usize = 40;

enum Order {
    Report(Sender<()>),
    Stop,
}

/// It sends one request at a time, each through any of its nodes, so it knows every right answer.
pub struct Load {
    orders: Sender<Order>,
    thread: JoinHandle<Documents>,
}

impl Load {
    pub fn start(cluster: &Cluster, nodes: &[&str], documents: Documents) -> Self {
        let sessions = nodes.iter().map(|name| cluster.session(name)).collect();
        let (orders, inbox) = mpsc::channel();
        let client = Client { sessions, documents, last_id: FIRST_NEW, writes: 0 };
        Self { orders, thread: thread::spawn(move || client.run(&inbox)) }
    }

    /// Waits for a round of requests that all begin after this call.
    #[track_caller]
    pub fn await_round(&self) {
        let (report, reported) = mpsc::channel();
        self.orders.send(Order::Report(report)).expect("the load has failed");
        reported.recv().expect("the load has failed");
    }

    /// Returns the documents that must now exist.
    #[track_caller]
    pub fn finish(self) -> Documents {
        self.orders.send(Order::Stop).expect("the load has failed");
        self.thread.join().expect("the load has failed")
    }
}

struct Client {
    sessions: Vec<Session>,
    documents: Documents,
    last_id: Id,
    writes: u64,
}

impl Client {
    fn run(mut self, inbox: &Receiver<Order>) -> Documents {
        loop {
            match inbox.try_recv() {
                Ok(Order::Stop) | Err(TryRecvError::Disconnected) => return self.documents,
                Err(TryRecvError::Empty) => self.request(),
                Ok(Order::Report(report)) => {
                    (0..REQUESTS_PER_ROUND).for_each(|_| self.request());
                    report.send(()).expect("the test waits for the round");
                }
            }
        }
    }

    fn request(&mut self) {
        let hot = random().u128(HOT);
        match random().u8(..100) {
            0..10 => {
                self.last_id += 1;
                self.put(self.last_id);
            }
            10..35 => self.put(hot),
            35..50 => {
                self.any_node().delete(hot).expect("a delete");
                self.documents.remove(&hot);
            }
            50..99 => {
                let read = self.any_node().get(hot).expect("a read");
                assert_eq!(read.as_ref(), self.documents.get(&hot), "a stale read of {hot}");
            }
            _ => {
                let node = random().usize(..self.sessions.len());
                assert_reads(&mut self.sessions[node], &self.documents);
            }
        }
    }

    fn put(&mut self, id: Id) {
        self.writes += 1;
        let doc = json!({"write": self.writes});
        self.any_node().put(id, doc.clone()).expect("a write");
        self.documents.insert(id, doc);
    }

    fn any_node(&mut self) -> &mut Session {
        random().choice(&mut self.sessions).expect("a node")
    }
}
