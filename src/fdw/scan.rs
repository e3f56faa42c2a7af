//! Runs a scan, of rows or of groups.

use std::cell::Cell;

use pgrx::pg_sys::{self, Datum, ExprContext, ExprState, ForeignScanState, Oid, TupleTableSlot};
use pgrx::{IntoDatum, PgMemoryContexts, pg_guard};
use ring_core::coordinator::scan::Scan;
use ring_core::message::Sieve;
use ring_core::placement::{Key, Span};
use ring_core::quorum::Level;
use ring_core::state::CollectionId;
use ring_core::write_set::{Mark, Seen};

use super::choice::{Choice, best_sieve, refuse_full_scan};
use super::nodes::{evaluate, items, printed};
use super::plan::Plan;
use super::row;
use super::top::Bands;
use crate::pg::jsonb::Jsonb;
use crate::pg::tuplestore::{Results, TextRows, clear_slot};
use crate::pg::{self, types};
use crate::session::{aggregate, document, transaction};
use crate::settings;
use crate::store;
use crate::store::catalog::{self, Found};

pub struct Execution {
    pub collection: Found,
    pub level: Level,
    pub plan: Plan,
    /// As the plan describes them.
    values: Vec<*mut ExprState>,
    sort_key: Option<*mut ExprState>,
    /// Whether the statement changes the rows that this finds.
    is_target: bool,
    began: Mark,
    source: Option<Source>,
}

enum Source {
    Rows(Box<Rows>),
    Groups(Results),
}

struct Rows {
    choice: Choice,
    scan: Scan,
    bands: Option<Bands>,
}

/// Which document was read, and at what level.
pub type Reading = (CollectionId, Key, Level);

thread_local! {
    /// What was committed under the last row found for changing. Unless a join has buffered rows,
    /// that is the next to be updated, which then needs no read of its own.
    pub static LAST_TARGET: Cell<Option<(Reading, Option<Seen>)>> = const { Cell::new(None) };
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(node: *mut ForeignScanState, _flags: i32) {
    // SAFETY: the executor passes its live node, with our plan in it and, for rows, the table open.
    // The query's context outlives the node, and drops the state even on an error.
    unsafe {
        let (state, planned) =
            ((*node).ss.ps.state, (*node).ss.ps.plan.cast::<pg_sys::ForeignScan>());
        let is_target = pg_sys::ExecRelationIsTargetRelation(state, (*planned).scan.scanrelid);
        let plan = Plan::of(planned);
        let mut values = items(pg_sys::ExecInitExprList((*planned).fdw_exprs, node.cast()));
        let execution = Execution {
            collection: match plan.grouping {
                Some(_) => catalog::collection_behind(plan.table.into()),
                None => row::collection_of((*node).ss.ss_currentRelation),
            },
            level: if is_target {
                settings::write_level().max(Level::One)
            } else {
                settings::read_level()
            },
            sort_key: values.pop_if(|_| plan.top.is_some()),
            plan,
            values,
            is_target,
            // A plain EXPLAIN may have no snapshot, and reads nothing.
            began: transaction::mark_before((*state).es_snapshot.as_ref().map_or(0, |s| s.curcid)),
            source: None,
        };
        // Choosing an index takes SQL that parallel mode forbids. Without this flag the leader runs
        // the plan's parallel parts alone, as it does when no worker is free.
        if !execution.collection.indexes.is_empty() {
            (*(*state).es_plannedstmt).parallelModeNeeded = false;
        }
        (*node).fdw_state =
            PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(execution).cast();
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next_row(node: *mut ForeignScanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes its live node, whose slot has the columns that the plan gives it.
    unsafe {
        let (execution, slot) = (Execution::of(node), (*node).ss.ss_ScanTupleSlot);
        let mut source = execution.source.take().unwrap_or_else(|| execution.start(node));
        let found = match &mut source {
            Source::Rows(rows) => execution.next_of(rows, node),
            Source::Groups(results) => results.next(slot),
        };
        execution.source = Some(source);
        if !found {
            clear_slot(slot);
        }
        slot
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn restart(node: *mut ForeignScanState) {
    // SAFETY: the executor passes its live node.
    if let Some(Source::Groups(results)) = unsafe { Execution::of(node) }.source.take() {
        results.close();
    }
}

/// A scan holds nothing open on any node.
#[pg_guard]
pub unsafe extern "C-unwind" fn end(node: *mut ForeignScanState) {
    LAST_TARGET.take();
    // SAFETY: the executor passes its live node.
    unsafe { restart(node) }
}

impl Execution {
    /// # Safety
    /// [`begin`] has run for this live node.
    pub unsafe fn of<'n>(node: *mut ForeignScanState) -> &'n mut Execution {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*node).fdw_state.cast() }
    }

    /// Values may come from a join's outer row, so they are worked out at each start.
    unsafe fn start(&self, node: *mut ForeignScanState) -> Source {
        // SAFETY: the node's own expressions and context.
        let value = |&state: &*mut ExprState| unsafe {
            printed(
                evaluate(state, (*node).ss.ps.ps_ExprContext),
                pg_sys::exprType((*state).expr.cast()),
            )
        };
        let mut values = self.values.iter().map(value).collect::<Vec<_>>().into_iter();
        let choice = Choice::new(&self.collection, &self.plan, &mut values);
        let mut bands = self
            .plan
            .top
            .as_ref()
            .and_then(|top| top.bands(&self.collection, &choice, &mut values));
        let has_order = bands.as_ref().is_some_and(|bands| bands.index.is_some());
        if choice.is_full_scan() && !has_order && !settings::allow_full_scan() {
            refuse_full_scan(&self.collection);
        }
        let Some(grouping) = &self.plan.grouping else {
            let scan = self.next_scan(&choice, bands.as_mut());
            return Source::Rows(Box::new(Rows { choice, scan, bands }));
        };

        let aggregation = grouping.fill_in(choice.conditions.clone(), &mut values);
        // SAFETY: the query's context and the slot's description outlive the node.
        unsafe {
            pg::in_context((*(*node).ss.ps.state).es_query_cxt, || {
                let mut partials = TextRows::new();
                let mut keep = |partial| partials.push(partial);
                let scan_of = |spans| self.scan(spans, choice.sieve.clone());
                // Digests cover every copy, which is more than an index or a key would read.
                if choice.is_full_scan() {
                    aggregate::from_replicas(
                        self.collection.id,
                        self.level,
                        self.began,
                        &aggregation,
                        scan_of,
                        &mut keep,
                    );
                } else {
                    aggregate::from_rows(scan_of(choice.spans.clone()), &aggregation, &mut keep);
                }
                let columns = (*(*node).ss.ss_ScanTupleSlot).tts_tupleDescriptor;
                Source::Groups(store::open(|_| partials.query(&grouping.finish, columns)))
            })
        }
    }

    fn next_scan(&self, choice: &Choice, bands: Option<&mut Bands>) -> Scan {
        let band = bands.and_then(|bands| bands.widen(&self.collection, choice));
        let filters = Vec::from_iter(band.map(|band| band.with_same_field(&choice.conditions)));
        let sieve = best_sieve(&self.collection, &choice.spans, filters);
        self.scan(choice.spans.clone(), sieve.or(choice.sieve.clone()))
    }

    fn scan(&self, spans: Vec<Span>, sieve: Option<Sieve>) -> Scan {
        let mut scan = Scan::new(self.collection.id, self.level, spans, self.began);
        scan.committed.sieve = sieve;
        scan
    }

    /// Puts the next row in the node's slot. Its values are in the per-row context, which the
    /// executor resets only when it wants another.
    unsafe fn next_of(&self, rows: &mut Rows, node: *mut ForeignScanState) -> bool {
        loop {
            let Some(found) = document::next_row(&mut rows.scan) else {
                let Some(bands) = rows.bands.as_mut().filter(|bands| !bands.is_last()) else {
                    return false;
                };
                rows.scan = self.next_scan(&rows.choice, Some(bands));
                continue;
            };
            if self.is_target {
                LAST_TARGET
                    .set(Some(((self.collection.id, found.key, self.level), found.committed)));
            }
            let doc = if self.plan.needs_doc { Jsonb(found.content).into_datum() } else { None };
            // SAFETY: the node is live, and `begin` checked its slot's columns.
            unsafe {
                let (slot, context) = ((*node).ss.ss_ScanTupleSlot, (*node).ss.ps.ps_ExprContext);
                row::store(
                    slot,
                    found.key.id,
                    doc,
                    self.collection.definition.shown_expiry(found.expires_at),
                );
                let Some(bands) = &mut rows.bands else { return true };
                (*context).ecxt_scantuple = slot;
                if self.is_in_band(bands, (*node).ss.ps.qual, context) && bands.admits(found.key.id)
                {
                    return true;
                }
                clear_slot(slot);
                pg_sys::MemoryContextReset((*context).ecxt_per_tuple_memory);
            }
        }
    }

    /// By this node's own operators. The conditions come first, as they may guard the sort key.
    unsafe fn is_in_band(
        &self,
        bands: &Bands,
        conditions: *mut ExprState,
        context: *mut ExprContext,
    ) -> bool {
        let (Some(bound), Some(top), Some(key)) = (&bands.bound, &self.plan.top, self.sort_key)
        else {
            return true;
        };
        let is_true = |value: Datum| value.value() != 0;
        let type_id = types::by_name(&bands.type_name).expect("the plan names a known type").id;
        // SAFETY: the node's own expressions, on its current row. The function takes two of that type.
        unsafe {
            (conditions.is_null() || evaluate(conditions, context).is_some_and(is_true))
                && evaluate(key, context).map_or(bands.order.nulls_first, |value| {
                    let (function, collation) =
                        (Oid::from(top.precedes.0), Oid::from(top.precedes.1));
                    !is_true(pg_sys::OidFunctionCall2Coll(
                        function,
                        collation,
                        types::parse(type_id, bound),
                        value,
                    ))
                })
        }
    }
}
