//! Collects the partial results of an aggregation over a whole collection.

use ring_core::coordinator::query::Summaries;
use ring_core::coordinator::scan::{PAGE_ROWS, Scan};
use ring_core::placement::Span;
use ring_core::query::{Aggregation, Partial};
use ring_core::quorum::Level;
use ring_core::state::CollectionId;
use ring_core::write_set::Mark;

use super::transaction::WRITES;
use super::{document, host};
use crate::error::OrRaise;
use crate::store::{self, aggregate};

const BATCH_BYTES: usize = 1 << 20;

/// From the replicas where they agree, and from the scans that `scan_of` makes where they do not.
pub fn from_replicas(
    collection: CollectionId,
    level: Level,
    began: Mark,
    aggregation: &Aggregation,
    scan_of: impl Fn(Vec<Span>) -> Scan,
    keep: &mut impl FnMut(Partial),
) {
    let mut summaries = Summaries::new(collection, level);
    let has_own_writes =
        |span| WRITES.with_borrow(|writes| writes.first_key(collection, span, began).is_some());
    while let Some(run) =
        host::run(async |host| summaries.next(host, aggregation, has_own_writes).await).or_raise()
    {
        run.partials.into_iter().for_each(&mut *keep);
        from_rows(scan_of(run.disputed), aggregation, keep);
    }
}

pub fn from_rows(mut scan: Scan, aggregation: &Aggregation, keep: &mut impl FnMut(Partial)) {
    loop {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < PAGE_ROWS as usize
            && bytes < BATCH_BYTES
            && let Some(row) = document::next_row(&mut scan)
        {
            bytes += row.content.bytes();
            batch.push(row.content);
        }
        if batch.is_empty() {
            return;
        }
        store::open(|tables| aggregate::of_documents(tables, aggregation, &batch))
            .into_iter()
            .for_each(&mut *keep);
    }
}
