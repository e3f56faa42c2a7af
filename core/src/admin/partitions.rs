//! Finds a collection's largest partitions, for the monitoring functions in `src/api/watch`.
//!
//! Memory must not grow with the collection. A partition's documents share a token, so a scan meets
//! them together, and only the largest partitions so far need to be kept.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::Collection;
use crate::coordinator::own_node::check_clock;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::document::identity::Path;
use crate::document::json::{Json, Scalar};
use crate::document::key::{Key, Span};
use crate::document::operations::number::without_trailing_zeros;
use crate::document::token::SLOTS;
use crate::ports::host::Host;

/// Values are cut off after this many characters, since one may be as large as a document.
const LONGEST_VALUE: usize = 200;
/// Bounds the partitions counted apart for one token. Any number of values can normalize alike, and
/// so share a token. Those beyond the bound are counted with the token's first partition.
const MOST_PER_TOKEN: usize = 100;

/// One partition's size. `bytes` comes first, so that the derived order is by size.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    /// The total size of its documents as text.
    pub bytes: u64,
    pub documents: u64,
    /// The key of one of its documents.
    pub key: Key,
    /// The partitioning values, as a JSON object with a field for each dotted path.
    pub values: String,
}

pub enum Ranking {
    /// The largest comes first.
    Complete(Vec<Partition>),
    /// The timeout came first, when this share of the ring had been read.
    OutOfTime(f64),
}

pub async fn largest(
    host: &impl Host,
    collection: &Collection,
    level: Level,
    count: usize,
    timeout: Duration,
) -> Result<Ranking, Error> {
    let deadline = host.now().saturating_add(timeout);
    let paths = &collection.definition.identity.partition_by;
    let mut cursor = Cursor::new(collection.id, level, Sources::Nearest, vec![Span::ALL]);
    // Otherwise the cursor would skip a long run of tombstones in one call, past any deadline.
    cursor.includes_dead = true;
    let mut largest = Largest { count, best: BinaryHeap::new(), of_token: BTreeMap::new() };
    let mut last: Option<Key> = None;
    while let Some(batch) = cursor.next_batch(host).await? {
        if let Some(last) = last.filter(|_| host.now() >= deadline) {
            return Ok(Ranking::OutOfTime(last.slot() as f64 / SLOTS as f64));
        }
        check_clock(host, cursor.has_used_clock)?;
        let now = host.wall_clock();
        for (key, document) in batch {
            if last.replace(key).is_some_and(|last| last.token != key.token) {
                largest.end_token();
            }
            if let Some(content) = document.visible(now) {
                largest.add(key, values(content, paths), content.bytes() as u64);
            }
        }
    }
    largest.end_token();
    Ok(Ranking::Complete(largest.best.into_sorted_vec().into_iter().map(|it| it.0).collect()))
}

struct Largest {
    count: usize,
    best: BinaryHeap<Reverse<Partition>>,
    /// The partitions of the token that the scan has reached, by their values.
    of_token: BTreeMap<String, Partition>,
}

impl Largest {
    fn add(&mut self, key: Key, values: String, bytes: u64) {
        let has_room = self.of_token.len() < MOST_PER_TOKEN || self.of_token.contains_key(&values);
        let values = self.of_token.keys().next().filter(|_| !has_room).cloned().unwrap_or(values);
        let new =
            |values: &String| Partition { bytes: 0, documents: 0, key, values: values.clone() };
        let partition = self.of_token.entry(values).or_insert_with_key(new);
        partition.bytes += bytes;
        partition.documents += 1;
    }

    fn end_token(&mut self) {
        self.best.extend(std::mem::take(&mut self.of_token).into_values().map(Reverse));
        while self.best.len() > self.count {
            self.best.pop();
        }
    }
}

fn values(content: &Json, paths: &[Path]) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    let field = |path: &Path| {
        let value = Scalar::at(content.as_str(), &path.0)?;
        let value = match (value.text().char_indices().nth(LONGEST_VALUE), &value) {
            (Some((end, _)), _) => quoted(&format!("{}…", &value.text()[..end])),
            (None, Scalar::String(text)) => quoted(text),
            (None, Scalar::Literal(text)) => without_trailing_zeros(text).into(),
        };
        Some(format!("{}: {value}", quoted(&path.to_string())))
    };
    format!("{{{}}}", paths.iter().filter_map(field).collect::<Vec<_>>().join(", "))
}
