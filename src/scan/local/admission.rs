//! Decides, as a local plan starts, whether this node's copies under its snapshot are the answer.
//!
//! The snapshot must be taken after the writes that were staged when the statement began have been
//! merged, and before the lease is checked. A client's own statement is given a new one. Any other
//! may share its snapshot with an outer statement, so it keeps that, if no copy has changed since.

use std::cell::Cell;

use pgrx::PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE;
use pgrx::pg_sys::QueryDesc;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::own_copies::{self, settle_for_all};
use ring_core::document::key::Span;
use ring_core::ports::stats::{StatsKind, Timer};

use super::repeatable;
use super::sources::{self, Source};
use crate::pg::heap::finds_none;
use crate::pg::{snapshot, xact};
use crate::runtime::{error, settings};
use crate::storage::catalog::{self, Found};
use crate::storage::{self, heaps};
use crate::txn::host;
use crate::txn::transaction::{self, WRITES};

/// How many unsettled writes even the cheapest plan waits for. It is about as many as a round trip takes.
const LEAST_SETTLED: f64 = 32.0;

/// `cost` is the plan's.
///
/// # Safety
/// The statement is about to start, and its heaps are locked.
pub unsafe fn admit(query: *mut QueryDesc, sources: &[Source], cost: f64) -> bool {
    if !sources::are_allowed() || !sources.iter().all(is_current) {
        return false;
    }
    if xact::promises_isolation() {
        // SAFETY: the caller's promise.
        return unsafe { repeatable::admit(query, sources) && are_all_indexed(query, sources) };
    }
    let (level, insists) = (settings::read_level(), settings::require_whole_reads());
    let collections = Vec::from_iter(sources.iter().map(|it| it.collection));
    let is_outdated = Cell::new(false);
    // SAFETY: the caller's promise.
    let take = async || unsafe {
        is_outdated.set(!catch_up(query, &collections));
        (!is_outdated.get() && are_all_indexed(query, sources)).then_some(())
    };
    let admitted = storage::open(|tables| {
        host::read(async |host| {
            let timer = Timer::start(host, StatsKind::Scan);
            let admitted =
                own_copies::snapshot(host, tables, &collections, level, insists, take).await;
            match admitted {
                Some(_) => timer.succeed(),
                None => timer.discard(),
            }
            admitted
        })
    });
    if insists && is_outdated.get() {
        let message = "a collection has changed since this function's statement took its snapshot";
        error::new(ERRCODE_T_R_SERIALIZATION_FAILURE, message)
            .detail("ring.require_whole_reads is on, and only a client's own statement can take another.")
            .hint("Run the transaction again, or send the query by itself.")
            .raise();
    }
    let Some(((), unsettled)) = admitted else { return false };
    // The custom scan takes at least ten times as long as this plan, and settles only what it meets.
    (insists || unsettled.iter().map(Vec::len).sum::<usize>() as f64 <= LEAST_SETTLED + cost)
        && sources.iter().zip(unsettled).all(|(Source { collection, .. }, marks)| {
            marks.is_empty()
                || storage::open(|tables| {
                    host::run(async |host| settle_for_all(host, tables, *collection, &marks).await)
                })
                .is_ok()
        })
}

/// Whether the table still stands for that collection, and this transaction has not written to it.
fn is_current(source: &Source) -> bool {
    let (found, id) = (catalog::collection_behind(source.table.into()), source.collection);
    let has_written =
        || WRITES.with_borrow(|it| it.first_key(id, Span::ALL, transaction::mark()).is_some());
    matches!(found, Found::Installed(..))
        && (found.id, found.definition.ttl.is_some()) == (id, source.has_ttl)
        && host::may_read_itself(id)
        && !has_written()
}

/// Whether the statement's snapshot shows the heaps as they are now.
pub(super) unsafe fn catch_up(query: *mut QueryDesc, collections: &[CollectionId]) -> bool {
    // SAFETY: callers pass a statement that is about to start.
    unsafe {
        snapshot::renew_if_own(query)
            || snapshot::first_missed_by((*query).snapshot)
                .is_none_or(|first| collections.iter().all(|&it| heaps::last_writer(it) < first))
    }
}

unsafe fn are_all_indexed(query: *mut QueryDesc, sources: &[Source]) -> bool {
    sources.iter().all(|Source { heap, .. }| {
        // SAFETY: callers pass a statement that is about to start, and whose heaps are locked.
        let has_none =
            |index: u32| unsafe { finds_none(heap.table.into(), index.into(), (*query).snapshot) };
        heap.unindexed_rows.is_none_or(has_none)
    })
}
