//! Puts, patches, deletes, rollbacks, reads and scans of a few hot documents.
//!
//! Documents with an even key are never deleted, and each of their two fields is a register. The
//! others are patched only in a field that no check follows, since a patch loses to an earlier delete.

use std::time::Duration;

use postgres::SimpleQueryRow;

use super::{Acts, Client, id, number_in};
use crate::history::{Act, Outcome, Subject};

pub const SET_UP: &str =
    "SELECT ring.await_job(ring.create_index('registers', 'by_block', '((doc->>''block''))'))";

const KEYS_PER_BLOCK: u64 = 8;
const BLOCK_PERIOD: Duration = Duration::from_secs(3);
/// More digits than any float keeps.
const EXACT: &str = "12345678901234567890123456789.0123456789012345678901234567890";
const COLUMNS: &str = "doc->>'key', doc->>'x', doc->>'y', doc->>'exact'";

fn fields(key: u64) -> &'static [char] {
    if key.is_multiple_of(2) { &['x', 'y'] } else { &['x'] }
}

fn on_each_field(key: u64, act: Act) -> Acts {
    fields(key).iter().map(|&field| (Subject::Register { key, field }, act.clone())).collect()
}

/// What these rows say of `keys`, all of which were asked for.
fn seen(keys: impl Iterator<Item = u64>, rows: &[SimpleQueryRow]) -> Acts {
    let mut acts = Acts::new();
    for key in keys {
        let text = key.to_string();
        match &Vec::from_iter(rows.iter().filter(|row| row.get(0) == Some(&text)))[..] {
            [] => acts.extend(on_each_field(key, Act::Read(None))),
            [row] if row.get(3) == Some(EXACT) => {
                for (&field, column) in fields(key).iter().zip(1..) {
                    acts.push((
                        Subject::Register { key, field },
                        Act::Read(Some(number_in(row, column))),
                    ));
                }
            }
            found => acts.extend(on_each_field(key, Act::Mangled(format!("{found:?}")))),
        }
    }
    acts
}

impl Client<'_> {
    pub(super) fn use_register(&mut self) {
        let block = self.mostly(self.current(BLOCK_PERIOD));
        let mut keys: Vec<u64> = (block * KEYS_PER_BLOCK..).take(KEYS_PER_BLOCK as usize).collect();
        self.rng.shuffle(&mut keys);
        let key = keys[0];
        match self.rng.u8(..100) {
            0..35 => self.get(key),
            35..45 => self.scan(block),
            45..65 => {
                let (sql, value) = self.put(key);
                self.write("put", &sql, on_each_field(key, Act::Write(value)))
            }
            65..80 => self.patch(key),
            80..90 => {
                let key = key | 1;
                let sql = format!("SELECT ring.delete('registers', {})", id(key));
                self.write("delete", &sql, on_each_field(key, Act::Delete))
            }
            _ => self.transact([key, keys[1], keys[2]]),
        };
    }

    /// The statement, and the value that it gives both fields.
    fn put(&mut self, key: u64) -> (String, u64) {
        let (value, block) = (self.number(), key / KEYS_PER_BLOCK);
        // Some take many packets, so that a fault can strike within one.
        let padding = if self.rng.u8(..50) == 0 { 200_000 } else { self.rng.u32(..200) };
        let sql = format!(
            "SELECT ring.put('registers', {}, jsonb_build_object('key', {key}, 'block', {block},
                 'x', {value}, 'y', {value}, 'exact', {EXACT}, 'padding', repeat('.', {padding})))",
            id(key)
        );
        (sql, value)
    }

    fn patch(&mut self, key: u64) -> bool {
        let value = self.number();
        let field =
            if key.is_multiple_of(2) { *self.rng.choice(fields(key)).unwrap() } else { 'z' };
        let sql =
            format!(r#"SELECT ring.patch('registers', {}, '{{"{field}": {value}}}')"#, id(key));
        self.call("patch", &sql, false, |outcome, _| match outcome {
            Outcome::Failed(code, _) if code == "P0002" => on_each_field(key, Act::Read(None)),
            _ if field == 'z' => Acts::new(),
            _ => vec![(Subject::Register { key, field }, Act::Write(value))],
        })
    }

    /// Three puts, of which a savepoint takes the second back. A rollback may take the others.
    fn transact(&mut self, keys: [u64; 3]) -> bool {
        let [(first, x), (second, y), (third, z)] = keys.map(|key| self.put(key));
        let (end, act): (_, fn(u64) -> Act) =
            if self.rng.bool() { ("COMMIT", Act::Write) } else { ("ROLLBACK", Act::Discard) };
        let sql = format!("BEGIN; {first}; SAVEPOINT s; {second}; ROLLBACK TO s; {third}; {end}");
        let acts = keys.into_iter().zip([act(x), Act::Discard(y), act(z)]);
        self.write(end, &sql, acts.flat_map(|(key, act)| on_each_field(key, act)).collect())
    }

    fn get(&mut self, key: u64) -> bool {
        let sql = format!(
            "SELECT {COLUMNS} FROM ring.get('registers', {}) doc WHERE doc IS NOT NULL",
            id(key)
        );
        self.read("get", &sql, |rows| match &rows[..] {
            [row] if row.get(0).is_none() => on_each_field(key, Act::Mangled(format!("{row:?}"))),
            _ => seen([key].into_iter(), &rows),
        })
    }

    fn scan(&mut self, block: u64) -> bool {
        let sql = format!("SELECT {COLUMNS} FROM registers WHERE doc->>'block' = '{block}'");
        self.read("scan", &sql, |rows| {
            seen(block * KEYS_PER_BLOCK..(block + 1) * KEYS_PER_BLOCK, &rows)
        })
    }

    pub(super) fn read_all_registers(&mut self) {
        for block in 0..=self.current(BLOCK_PERIOD) {
            assert!(self.scan(block), "the last read of block {block} failed");
        }
    }
}
