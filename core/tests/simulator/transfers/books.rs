//! What the transactions of a run did and saw.
//!
//! Each write to a row is a step with a number of its own, and step `n` adds 4^n to the row's
//! counter. So a value says how often each step has counted, and a lost update is a missing step.

use std::collections::BTreeMap;
use std::rc::Rc;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::document::json::Json;

use crate::history::{DocumentId, Tick};
use crate::users::calls::Trace;

pub const COUNTER: &str = "steps";
pub const BALANCE: &str = "balance";
/// As many as a [`Counter`] has room for.
pub const MOST_STEPS: usize = 63;

/// A position in [`Books::transactions`].
pub type Number = usize;

#[derive(Clone, Copy, Default)]
pub struct Counter(pub u128);

impl Counter {
    pub fn of_step(step: usize) -> Counter {
        Counter(1 << (2 * step))
    }

    pub fn count_of(self, step: usize) -> u8 {
        (self.0 >> (2 * step)) as u8 & 3
    }
}

#[derive(Clone, Copy, Default)]
pub struct Account {
    pub counter: Counter,
    pub balance: i64,
}

impl Account {
    pub fn of(content: &Json) -> Account {
        let fields = content.fields();
        let (counter, balance) = (fields[COUNTER].parse(), fields[BALANCE].parse());
        Account { counter: Counter(counter.unwrap()), balance: balance.unwrap() }
    }

    pub fn to_text(self) -> String {
        format!(r#"{{"{COUNTER}": {}, "{BALANCE}": {}}}"#, self.counter.0, self.balance)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub transaction: Number,
    pub amount: i64,
    /// Its statement failed, or was rolled back to a savepoint.
    pub is_undone: bool,
}

/// A strong read. A row that is absent has counted no step.
pub struct Reading {
    /// The reader sees its own steps too, which are no part of the committed row.
    pub reader: Number,
    pub began: Tick,
    pub ended: Tick,
    pub counter: Counter,
}

#[derive(Default)]
pub struct Row {
    pub steps: Vec<Step>,
    pub readings: Vec<Reading>,
}

#[derive(Clone, Copy, Debug)]
pub struct Hold {
    pub row: DocumentId,
    pub mode: LockMode,
    pub since: Tick,
}

#[derive(Default)]
pub struct Transaction {
    /// Its row locks, less those that it gave up with a savepoint.
    pub holds: Vec<Hold>,
    pub commit_began: Option<Tick>,
    pub trace: Rc<Trace>,
    pub error: Option<Rc<Error>>,
}

#[derive(Default)]
pub struct Books {
    pub rows: BTreeMap<DocumentId, Row>,
    pub transactions: Vec<Transaction>,
}
