//! What clients asked and were told, and what befell the cluster meanwhile.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// Since the start of the run, by the one clock that all clients share.
pub type Time = Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// One field of one document. No two writes give it the same value.
    Register { key: u64, field: char },
    /// Numbered items, each of which is added once.
    Tally(Tally, u64),
    /// A parent and its children.
    Family(u64),
    /// An array that transactions read, append to and write back, together with others.
    List(u64),
    /// A few accounts, which all began with nothing, and between which transactions move money.
    Bank(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tally {
    /// An item is a decimal digit of a counter, so that the sum tells how often each one counted.
    Counter,
    /// An item is a `list_append`.
    List,
    /// An item is appended by a read and a `put_if`.
    Swap,
    /// An item is a document with a generated id.
    Entries,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Act {
    /// Sets a register or a parent, or adds an item or a child.
    Write(u64),
    Delete,
    /// A write that was rolled back, whatever became of the call.
    Discard(u64),
    /// Found a register with this value, or its document absent.
    Read(Option<u64>),
    /// Found something that nobody wrote.
    Mangled(String),
    /// Found these items or children, each as often as it was there.
    Found(Vec<u64>),
    /// Found these children in the sweeper's log, after all faults.
    Logged(Vec<u64>),
    /// Found these balances, while it held a lock on each account.
    Balances(Vec<i64>),
}

/// The value that a family's parent is written as. Its children are numbered from 1.
pub const PARENT: u64 = 0;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// With an SQLSTATE and a message.
    Failed(String, String),
    /// The session ended before it was told, with an SQLSTATE if the server gave one.
    CutOff(Option<String>),
}

#[derive(Clone, Debug)]
pub struct Call {
    /// Which of the workload's calls it is.
    pub kind: &'static str,
    pub node: char,
    pub began: Time,
    /// When the statement that ends its transaction was sent. None if the call failed before that.
    pub end_sent: Option<Time>,
    pub ended: Time,
    /// Its writes asked for less than a quorum.
    pub is_weak: bool,
    pub outcome: Outcome,
    pub acts: Vec<(Subject, Act)>,
}

impl Call {
    pub fn is_done(&self) -> bool {
        self.outcome == Outcome::Done
    }

    pub fn is_refused(&self) -> bool {
        matches!(&self.outcome, Outcome::Failed(code, _) if code != "40003")
    }
}

#[derive(Default)]
pub struct History {
    pub calls: Vec<Call>,
    /// The faults and their ends, in words.
    pub notes: Vec<(Time, String)>,
    /// When each `await_sync` that returned true began and ended.
    pub syncs: Vec<(Time, Time)>,
    pub disk_losses: Vec<Time>,
    /// When the last fault was over, and the replicas had been compared.
    pub calm_from: Option<Time>,
}

impl History {
    /// From when every read must see what this call wrote or read, if it ever must. Below a quorum
    /// that is once the write has been delivered, unless a disk was lost before.
    pub fn binding_from(&self, call: &Call) -> Option<Time> {
        if !call.is_done() {
            return None;
        }
        if !call.is_weak {
            return Some(call.ended);
        }
        let &(_, delivered) = self.syncs.iter().find(|(began, _)| *began > call.ended)?;
        let is_at_risk = self.disk_losses.iter().any(|at| (call.began..delivered).contains(at));
        (!is_at_risk).then_some(delivered)
    }

    pub fn is_final(&self, call: &Call) -> bool {
        self.calm_from.is_some_and(|calm| call.began >= calm)
    }
}

pub struct Recorder {
    start: Instant,
    history: Mutex<History>,
}

impl Recorder {
    pub fn start() -> Self {
        Self { start: Instant::now(), history: Mutex::default() }
    }

    pub fn now(&self) -> Time {
        self.start.elapsed()
    }

    pub fn with<T>(&self, action: impl FnOnce(&mut History) -> T) -> T {
        action(&mut self.history.lock().unwrap())
    }

    pub fn note(&self, text: String) {
        self.with(|history| {
            println!("{:8.1}s {:8} calls  {text}", self.now().as_secs_f64(), history.calls.len());
            history.notes.push((self.now(), text));
        });
    }
}
