//! Collects the partial results of an aggregation over a whole collection, for `scan::execution`.
//!
//! A replica's result counts only where the replicas agree and this transaction has written
//! nothing. The rest is aggregated here from rows, or the result could differ from a plain scan's.

use std::cell::Cell;

use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::query::Summaries;
use ring_core::coordinator::scan::{PAGE_ROWS, Scan};
use ring_core::coordinator::write_set::LogPosition;
use ring_core::document::json::Json;
use ring_core::document::key::Span;
use ring_core::query::filter::Filter;
use ring_core::query::{Aggregation, Function, Partial};
use uuid::Uuid;

use super::transaction::WRITES;
use super::{document, host};
use crate::pg::xact;
use crate::runtime::error::OrRaise;
use crate::storage::{self, aggregate};

const BATCH_BYTES: usize = 1 << 20;

/// Passes the partial results to `keep`. They come from the replicas where those agree, and
/// otherwise from the rows of the scans that `scan_of` makes.
pub fn from_replicas(
    collection: CollectionId,
    level: Level,
    began: LogPosition,
    aggregation: &Aggregation,
    scan_of: impl Fn(Vec<Span>) -> Scan,
    culprit: &Cell<Option<Uuid>>,
    keep: &mut impl FnMut(Partial),
) {
    let mut summaries = Summaries::new(collection, level);
    let has_own_writes =
        |span| WRITES.with_borrow(|writes| writes.first_key(collection, span, began).is_some());
    while let Some(run) =
        host::read(async |host| summaries.next(host, aggregation, has_own_writes).await).or_raise()
    {
        run.partials.into_iter().for_each(&mut *keep);
        from_rows(scan_of(run.disputed), aggregation, culprit, keep);
    }
}

/// Aggregates the rows of `scan` here, and passes the partial results to `keep`. If a document
/// makes an expression raise an error, `culprit` holds that document's id.
pub fn from_rows(
    mut scan: Scan,
    aggregation: &Aggregation,
    culprit: &Cell<Option<Uuid>>,
    keep: &mut impl FnMut(Partial),
) {
    while let Some(partials) = of_next_batch(&mut scan, aggregation, culprit) {
        partials.into_iter().for_each(&mut *keep);
    }
}

/// Whether any row meets the conditions.
pub fn finds_any(mut scan: Scan, conditions: &[Filter], culprit: &Cell<Option<Uuid>>) -> bool {
    let measures = vec![(Function::Count, None)];
    let count = Aggregation { conditions: conditions.to_vec(), groups: Vec::new(), measures };
    std::iter::from_fn(|| of_next_batch(&mut scan, &count, culprit))
        .flatten()
        .any(|partial| partial[0].as_deref() != Some("0"))
}

/// Aggregates the next batch of rows, or returns `None` at the end of the scan. After a data error
/// the batch is tried again document by document, so that `culprit` can name the one at fault.
fn of_next_batch(
    scan: &mut Scan,
    aggregation: &Aggregation,
    culprit: &Cell<Option<Uuid>>,
) -> Option<Vec<Partial>> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while batch.len() < PAGE_ROWS as usize
        && bytes < BATCH_BYTES
        && let Some(row) = document::next_row(scan)
    {
        bytes += row.content.bytes();
        batch.push((row.key.id, row.content));
    }
    if batch.is_empty() {
        return None;
    }
    let of = |documents: &[(Uuid, Json)]| {
        storage::open(|tables| aggregate::of_documents(tables, aggregation, documents))
    };
    // Parallel mode allows no subtransaction.
    if !xact::can_query() {
        return Some(of(&batch));
    }
    xact::unless_data_error(|| of(&batch)).or_else(|| {
        let of_one = |document: &[(Uuid, Json)]| {
            culprit.set(Some(document[0].0));
            of(document)
        };
        let partials = batch.chunks(1).flat_map(of_one).collect();
        culprit.set(None);
        Some(partials)
    })
}
