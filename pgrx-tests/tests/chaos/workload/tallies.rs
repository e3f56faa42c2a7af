//! Increments, appends, `put_if` calls and inserts, at every level, each of which must count once.

use std::collections::HashMap;
use std::iter;
use std::sync::Mutex;
use std::time::Duration;

use pgrx_tests::sql_id;
use postgres::SimpleQueryRow;

use super::{Acts, Client, id, number_in};
use crate::history::{Act, Subject, Tally};

const KINDS: [Tally; 4] = [Tally::Counter, Tally::List, Tally::Swap, Tally::Entries];
const PERIOD: Duration = Duration::from_secs(10);
/// A counter's step has at most 1,000 digits.
const MOST_ITEMS: u64 = 900;

/// Hands out the items' numbers.
pub(super) struct Book {
    periods: u64,
    added: Mutex<HashMap<u64, u64>>,
}

impl Book {
    pub fn new(length: Duration) -> Self {
        Self { periods: length.as_secs() / PERIOD.as_secs() + 30, added: Mutex::default() }
    }

    /// The documents are made before any fault, since a late put would rightly reset one.
    pub fn set_up(&self) -> String {
        format!(
            r#"SELECT ring.await_job(ring.create_index('entries', 'by_period', '((doc->>''period''))'));
               INSERT INTO tallies (id, doc) SELECT {}, '{{"sum": 0, "items": []}}' FROM generate_series(0, {}) n"#,
            sql_id("n"),
            key(Tally::Counter, self.periods)
        )
    }

    fn next_item(&self, kind: Tally, period: u64) -> Option<u64> {
        let mut added = self.added.lock().unwrap();
        let count = added.entry(key(kind, period)).or_default();
        *count += 1;
        (*count <= MOST_ITEMS).then_some(*count)
    }
}

fn key(kind: Tally, period: u64) -> u64 {
    period * KINDS.len() as u64 + kind as u64
}

fn items_in(kind: Tally, rows: &[SimpleQueryRow]) -> Act {
    let text = rows.first().and_then(|row| row.get(0));
    let items = match kind {
        Tally::Entries => Some(rows.iter().map(|row| number_in(row, 0)).collect()),
        Tally::List | Tally::Swap => text.and_then(|list| serde_json::from_str(list).ok()),
        Tally::Counter => {
            text.filter(|sum| sum.bytes().all(|byte| byte.is_ascii_digit())).map(|sum| {
                let digits = sum.bytes().rev().map(|digit| usize::from(digit - b'0'));
                digits.zip(0..).flat_map(|(times, item)| iter::repeat_n(item, times)).collect()
            })
        }
    };
    items.map_or_else(|| Act::Mangled(format!("{text:?}")), Act::Found)
}

impl Client<'_> {
    pub(super) fn use_tally(&mut self) {
        let kind = *self
            .rng
            .choice(&[Tally::Counter; 2].iter().chain(&KINDS).collect::<Vec<_>>())
            .unwrap();
        let period = self.mostly(self.current(PERIOD).min(self.workload.tallies.periods - 1));
        let item = (self.rng.u8(..4) > 0).then(|| self.workload.tallies.next_item(*kind, period));
        match item.flatten() {
            Some(item) => self.add(*kind, period, item),
            None => self.count(*kind, period).is_some(),
        };
    }

    fn add(&mut self, kind: Tally, period: u64, item: u64) -> bool {
        let id = id(key(kind, period));
        let sql = match kind {
            Tally::Counter => format!("SELECT ring.increment('tallies', {id}, 'sum', 1e{item})"),
            Tally::List => format!("SELECT ring.list_append('tallies', {id}, 'items', '{item}')"),
            Tally::Entries => {
                format!(
                    r#"INSERT INTO entries (doc) VALUES ('{{"period": {period}, "item": {item}}}')"#
                )
            }
            Tally::Swap => {
                let Some(rows) = self.count(kind, period) else { return false };
                let [Some(items), Some(version)] = [0, 1].map(|at| rows[0].get(at)) else {
                    return false;
                };
                format!(
                    "SELECT ring.put_if('tallies', {id}, jsonb_build_object('items', '{items}'::jsonb || '{item}'), '{version}')"
                )
            }
        };
        let level = self.rng.choice(["any", "one", "quorum", "quorum", "quorum", "all"]).unwrap();
        let is_weak = matches!(level, "any" | "one") && kind != Tally::Swap;
        // Statements that are sent together are one transaction.
        let sql = format!("SET LOCAL ring.write_consistency = '{level}'; {sql}");
        let name = ["increment", "list_append", "put_if", "INSERT"][kind as usize];
        self.call(name, &sql, is_weak, |_, _| {
            vec![(Subject::Tally(kind, period), Act::Write(item))]
        })
    }

    /// Reads a tally, and returns the rows if that succeeds.
    fn count(&mut self, kind: Tally, period: u64) -> Option<Vec<SimpleQueryRow>> {
        let id = id(key(kind, period));
        let sql = match kind {
            Tally::Counter => format!("SELECT ring.get('tallies', {id})->'sum'"),
            Tally::List | Tally::Swap => {
                format!("SELECT doc->'items', version FROM ring.get_versioned('tallies', {id})")
            }
            Tally::Entries => {
                format!("SELECT doc->'item' FROM entries WHERE doc->>'period' = '{period}'")
            }
        };
        let mut answer = None;
        self.read("count", &sql, |rows| -> Acts {
            vec![(Subject::Tally(kind, period), items_in(kind, answer.insert(rows)))]
        });
        answer
    }

    pub(super) fn read_all_tallies(&mut self) {
        for period in 0..self.workload.tallies.periods {
            for kind in KINDS {
                assert!(
                    self.count(kind, period).is_some(),
                    "the last read of {kind:?} {period} failed"
                );
            }
        }
    }
}
