//! Transactions that append to a few hot lists, each time by reading the list and writing it back.
//!
//! No two appends have the same item, so a list tells in which order its transactions took effect.

use std::time::Duration;

use postgres::SimpleQueryRow;

use super::{Acts, Client, id};
use crate::history::{Act, Outcome, Subject};

/// The kind of the calls that set `lock_timeout`.
pub const IMPATIENT_APPEND: &str = "impatient append";
const LISTS_PER_BLOCK: u64 = 6;
const BLOCK_PERIOD: Duration = Duration::from_secs(3);

fn keys(block: u64) -> impl Iterator<Item = u64> {
    (block * LISTS_PER_BLOCK..).take(LISTS_PER_BLOCK as usize)
}

fn append(key: u64, item: u64) -> String {
    format!(
        r#"INSERT INTO lists (id, doc) VALUES ({}, '{{"key": {key}, "items": [{item}]}}')
           ON CONFLICT (id) DO UPDATE SET doc['items'] = (lists.doc->'items') || '{item}'"#,
        id(key)
    )
}

fn select(keys: &[u64]) -> String {
    let ids = Vec::from_iter(keys.iter().copied().map(id)).join(", ");
    format!("SELECT doc->'key', doc->'items' FROM lists WHERE id IN ({ids})")
}

/// What these rows say of `keys`, all of which were asked for.
fn seen(keys: &[u64], rows: &[SimpleQueryRow]) -> Acts {
    let of_key = |&key: &u64| {
        let found = Vec::from_iter(rows.iter().filter(|row| row.get(0) == Some(&key.to_string())));
        let items = match found[..] {
            [] => Some(Vec::new()),
            [row] => row.get(1).and_then(|items| serde_json::from_str(items).ok()),
            _ => None,
        };
        (Subject::List(key), items.map_or_else(|| Act::Mangled(format!("{found:?}")), Act::Found))
    };
    keys.iter().map(of_key).collect()
}

impl Client<'_> {
    pub(super) fn use_lists(&mut self) {
        let mut keys = Vec::from_iter(keys(self.mostly(self.current(BLOCK_PERIOD))));
        match self.rng.u8(..4) {
            0 => self.read_lists(&keys),
            1 => {
                self.rng.shuffle(&mut keys);
                self.read_lists(&keys[..1])
            }
            _ => self.append_to_some(&keys),
        };
    }

    /// Up to three appends, perhaps to one list, and a read of its lists before it ends. A savepoint
    /// may take an append back, and a rollback all of them.
    fn append_to_some(&mut self, keys: &[u64]) -> bool {
        let (kind, begin) = match self.rng.u8(..4) {
            0 => (IMPATIENT_APPEND, "BEGIN; SET LOCAL lock_timeout = '20ms'"),
            _ => ("append", "BEGIN"),
        };
        let commits = self.rng.u8(..6) > 0;
        let (mut parts, mut acts, mut held) = (vec![begin.to_owned()], Acts::new(), Vec::new());
        for position in 0..self.rng.u8(1..=3) {
            let (key, item) = (*self.rng.choice(keys).unwrap(), self.number());
            let is_kept = position == 0 || self.rng.u8(..6) > 0;
            let statement = append(key, item);
            parts.push(match is_kept {
                true => statement,
                false => format!("SAVEPOINT s; {statement}; ROLLBACK TO s"),
            });
            let act = if is_kept && commits { Act::Write(item) } else { Act::Discard(item) };
            acts.push((Subject::List(key), act));
            held.extend((is_kept && !held.contains(&key)).then_some(key));
        }
        parts.push(select(&held));
        let end = if commits { "COMMIT" } else { "ROLLBACK" };
        self.call_in_parts(kind, &parts, end, false, |outcome, rows| {
            if commits && *outcome == Outcome::Done {
                acts.extend(seen(&held, &rows));
            }
            acts
        })
    }

    fn read_lists(&mut self, keys: &[u64]) -> bool {
        self.read("read lists", &select(keys), |rows| seen(keys, &rows))
    }

    pub(super) fn read_all_lists(&mut self) {
        for block in 0..=self.current(BLOCK_PERIOD) {
            let is_done = self.read_lists(&Vec::from_iter(keys(block)));
            assert!(is_done, "the last read of the lists of block {block} failed");
        }
    }
}
