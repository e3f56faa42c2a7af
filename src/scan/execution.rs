//! Runs a scan, of rows or of groups.

mod excerpt;
mod rows;

use std::cell::Cell;
use std::rc::Rc;

use pgrx::pg_sys::{self, CustomScanState, ExprState, ScanState, TupleTableSlot};
use pgrx::{IntoDatum, PgMemoryContexts, pg_guard};
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::scan::Scan;
use ring_core::coordinator::write_set::LogPosition;
use ring_core::document::key::Span;
use ring_core::document::version::Micros;
use ring_core::protocol::copies::ScanFilter;
use ring_core::query::excerpt::ExcerptRow;
use ring_core::query::{Aggregation, Partial};

use super::choice::{Choice, best_scan_filter, refuse_full_scan};
use super::culprit::Culprit;
use super::grouping::Grouping;
use super::locking::{Ahead, Locking, ReadLock};
use super::node::State;
use super::plan::Plan;
use super::top::Bands;
use super::values::{Known, Values};
use crate::pg;
use crate::pg::jsonb::{Jsonb, StoredJsonb};
use crate::pg::nodes::items;
use crate::pg::tuplestore::{Results, TextRows, clear_slot};
use crate::runtime::settings;
use crate::storage::catalog::{self, Found};
use crate::storage::{self};
use crate::table::images::Images;
use crate::table::row;
use crate::txn::{aggregate, document, host, pg_dump};

pub struct Execution {
    pub collection: Found,
    pub level: Level,
    pub plan: Plan,
    pub culprit: Culprit,
    values: Values,
    sort_key: Option<*mut ExprState>,
    /// The rows that were given, if the executor may come back to them.
    pub images: Option<Rc<Images>>,
    began: LogPosition,
    source: Option<Source>,
    /// How many of its starts were answered by excerpts.
    pub excerpts: Cell<u64>,
}

enum Source {
    Rows(Box<Rows>),
    Groups(Results),
    Excerpt(std::vec::IntoIter<ExcerptRow>),
    /// This node's copy of the one row that is wanted, until it has been given.
    Own(uuid::Uuid, Option<(StoredJsonb, Option<Micros>)>),
}

struct Rows {
    choice: Choice,
    scan: Scan,
    bands: Option<Bands>,
    /// How many values were waiting for a subquery when the choice was made.
    waiting: usize,
    lock: Option<ReadLock>,
    ahead: Option<Ahead>,
}

/// What follows from the values that are known.
struct Approach {
    choice: Choice,
    bands: Option<Bands>,
    /// For a grouping that has all of its values.
    aggregation: Option<Aggregation>,
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(
    node: *mut CustomScanState,
    state: *mut pg_sys::EState,
    flags: i32,
) {
    // SAFETY: the executor passes its live node, with our plan in it and, for rows, the table open.
    // The query's context outlives the node, and drops the state even on an error.
    unsafe {
        // Only a plan that was cached earlier gets here then, and its privileges were not all checked.
        if pg_dump::skips_rows() {
            document::refuse_isolated_read();
        }
        let planned = (*node).ss.ps.plan.cast::<pg_sys::CustomScan>();
        let plan = Plan::of(planned);
        let mut values = items(pg_sys::ExecInitExprList((*planned).custom_exprs, node.cast()));
        let collection = match plan.grouping {
            Some(_) => catalog::collection_behind(plan.table.into()),
            None => row::collection_of((*node).ss.ss_currentRelation),
        };
        plan.locking.iter().for_each(|locking| locking.check(&collection));
        let level = if plan.locking.is_some() {
            settings::write_level().max(Level::One)
        } else {
            if flags & pg_sys::EXEC_FLAG_EXPLAIN_ONLY as i32 == 0 {
                document::refuse_if_wanted_whole();
            }
            settings::read_level()
        };
        let began = row::writes_seen_by((*state).es_snapshot);
        let execution = Execution {
            images: plan.images.map(|keep| Images::new(collection.clone(), began, keep)),
            collection,
            level,
            sort_key: values.pop_if(|_| plan.top.is_some()),
            culprit: Culprit::new(plan.table.into()),
            values: Values::new(values, &plan.keys, (*node).ss.ps.ps_ExprContext),
            plan,
            began,
            source: None,
            excerpts: Cell::default(),
        };
        // Choosing an index takes SQL that parallel mode forbids. Without this flag the leader runs
        // the plan's parallel parts alone, as it does when no worker is free.
        if !execution.collection.indexes.is_empty() || execution.values.need_trying() {
            (*(*state).es_plannedstmt).parallelModeNeeded = false;
        }
        (*node.cast::<State>()).execution =
            PgMemoryContexts::For((*state).es_query_cxt).leak_and_drop_on_delete(execution);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next_row(node: *mut ScanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes its live node, whose slot has the columns that the plan gives it.
    unsafe {
        let slot = (*node).ss_ScanTupleSlot;
        fetch(node.cast(), slot);
        slot
    }
}

/// Fills the node's slot, or clears it at the end.
unsafe fn fetch(node: *mut CustomScanState, slot: *mut TupleTableSlot) -> bool {
    // SAFETY: callers pass the live node and its slot. The executor resets the context for each row.
    unsafe {
        pg::in_context((*(*node).ss.ps.ps_ExprContext).ecxt_per_tuple_memory, || {
            let execution = Execution::of(node);
            execution.culprit.id.set(None);
            let mut source = execution.source.take().unwrap_or_else(|| execution.start(node));
            let found = match &mut source {
                Source::Rows(rows) => execution.next_of(rows, node),
                Source::Groups(results) => results.next(slot),
                Source::Excerpt(rows) => (rows.next())
                    .map(|ExcerptRow { id, content, expires_at }| {
                        execution.show_row(
                            id,
                            content.and_then(|it| Jsonb(it).into_datum()),
                            expires_at,
                            node,
                        )
                    })
                    .is_some(),
                Source::Own(id, copy) => (copy.take())
                    .map(|(doc, expiry)| {
                        execution.show_row(*id, Some(doc.to_datum()), expiry, node)
                    })
                    .is_some(),
            };
            execution.source = Some(source);
            if !found {
                clear_slot(slot);
            }
            found
        })
    }
}

/// Postgres runs part of a plan again for a row that another transaction has just updated. In older
/// minor versions, such as 15.14, it takes any scan without a table of its own for a join, and asks
/// this for its rows. Later ones do not call this for a grouping.
#[pg_guard]
pub unsafe extern "C-unwind" fn recheck(node: *mut ScanState, slot: *mut TupleTableSlot) -> bool {
    // SAFETY: the executor passes its live node and that node's slot.
    unsafe { Execution::of(node.cast()).plan.grouping.is_none() || fetch(node.cast(), slot) }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn restart(node: *mut CustomScanState) {
    // SAFETY: the executor passes its live node.
    unsafe {
        Execution::of(node).stop();
        pg_sys::ExecScanReScan(node.cast());
    }
}

/// A scan holds nothing open on any node.
#[pg_guard]
pub unsafe extern "C-unwind" fn end(node: *mut CustomScanState) {
    // SAFETY: the executor passes its live node.
    let execution = unsafe { Execution::of(node) };
    execution.stop();
    execution.images.iter().for_each(|images| images.close());
}

impl Execution {
    /// # Safety
    /// [`begin`] has run for this live node.
    pub unsafe fn of<'n>(node: *mut CustomScanState) -> &'n mut Execution {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*node.cast::<State>()).execution }
    }

    fn stop(&mut self) {
        if let Some(Source::Groups(results)) = self.source.take() {
            results.close();
        }
    }

    /// Values may come from a join's outer row, so they are worked out at each start.
    unsafe fn start(&self, node: *mut CustomScanState) -> Source {
        document::refuse_isolated_scan();
        let known = self.values.attempt();
        match (self.excerpt(&known), &self.plan.grouping) {
            (Some(excerpt), None) => return Source::Excerpt(excerpt.rows.into_iter()),
            (Some(excerpt), Some(grouping)) => {
                let collect =
                    |keep: &mut dyn FnMut(Partial)| excerpt.partials.into_iter().for_each(keep);
                // SAFETY: the node is live.
                return Source::Groups(unsafe { finish(grouping, node, collect) });
            }
            (None, _) => {}
        }
        let is_complete = known.iter().all(Option::is_some);
        let mut approach = self.approach(known);
        let is_refused = |Approach { choice, bands, .. }: &Approach| {
            let has_order = bands.as_ref().is_some_and(|bands| bands.index.is_some());
            choice.is_full_scan() && !has_order && !settings::allow_full_scan()
        };
        // The error of a value says more than the refusal that follows from its lack.
        if !is_complete && is_refused(&approach) {
            approach = self.approach(self.values.insist());
        }
        if is_refused(&approach) {
            refuse_full_scan(&self.collection);
        }
        match &self.plan.grouping {
            // SAFETY: the node is live.
            Some(grouping) => Source::Groups(unsafe { self.groups(grouping, approach, node) }),
            None => {
                let Approach { choice, mut bands, .. } = approach;
                if let Some(own) = self.own_copy(&choice) {
                    return own;
                }
                let (scan, waiting) =
                    (self.next_scan(&choice, bands.as_mut()), self.values.waiting());
                let lock = self
                    .plan
                    .locking
                    .and_then(|it| it.before_reading(&self.collection, &choice.spans));
                let ahead = self.plan.locking.filter(|_| lock.is_none()).and_then(Locking::ahead);
                Source::Rows(Box::new(Rows { choice, scan, bands, waiting, lock, ahead }))
            }
        }
    }

    /// Saves a plain read of one row from printing and parsing it.
    fn own_copy(&self, choice: &Choice) -> Option<Source> {
        let [Span { first: key, last }] = choice.spans[..] else { return None };
        if key != last || self.plan.locking.is_some() || self.images.is_some() {
            return None;
        }
        let copy = host::read(async |host| {
            document::own_copy(&document::target(host, &self.collection, key, self.level))
        });
        Some(Source::Own(key.id, copy?))
    }

    fn approach(&self, known: Known) -> Approach {
        let (Execution { collection, plan, .. }, mut values) = (self, known.into_iter());
        let choice = Choice::new(collection, plan, &mut values);
        let bands = plan.top.as_ref().and_then(|top| top.bands(collection, &choice, &mut values));
        let aggregation = (plan.grouping.as_ref())
            .filter(|_| choice.conditions.len() == plan.conditions.len())
            .and_then(|grouping| grouping.fill_in(choice.conditions.clone(), &mut values));
        Approach { choice, bands, aggregation }
    }

    unsafe fn groups(
        &self,
        grouping: &Grouping,
        mut approach: Approach,
        node: *mut CustomScanState,
    ) -> Results {
        // A value that throws fails the query only if a row gets to it. Otherwise there are no rows.
        if approach.aggregation.is_none() {
            let Choice { spans, scan_filter, conditions, .. } = &approach.choice;
            let scan = self.scan(spans.clone(), scan_filter.clone());
            if aggregate::finds_any(scan, conditions, &self.culprit.id) {
                approach = self.approach(self.values.insist());
                assert!(approach.aggregation.is_some(), "a grouping's values are dependable");
            }
        }
        let Approach { choice, aggregation, .. } = approach;
        let (scan_of, culprit) =
            (|spans| self.scan(spans, choice.scan_filter.clone()), &self.culprit.id);
        let collect = |mut keep: &mut dyn FnMut(Partial)| match &aggregation {
            // Digests cover every copy, which is more than an index or a key would read.
            Some(aggregation) if choice.is_full_scan() => aggregate::from_replicas(
                self.collection.id,
                self.level,
                self.began,
                aggregation,
                scan_of,
                culprit,
                &mut keep,
            ),
            Some(aggregation) => {
                aggregate::from_rows(scan_of(choice.spans.clone()), aggregation, culprit, &mut keep)
            }
            None => {}
        };
        // SAFETY: the node is live.
        unsafe { finish(grouping, node, collect) }
    }

    /// Takes in the subqueries that Postgres has run since the scan began.
    fn narrow(&self, rows: &mut Rows) {
        if rows.waiting == 0 || self.values.waiting() == rows.waiting {
            return;
        }
        rows.waiting = self.values.waiting();
        self.culprit.id.set(None);
        let Choice { conditions, scan_filter, .. } =
            Choice::new(&self.collection, &self.plan, &mut self.values.attempt().into_iter());
        // The scan tells by its filter which of our own patches to look under, so that must not change.
        if rows.scan.committed.scan_filter.is_none() {
            rows.scan.committed.scan_filter.clone_from(&scan_filter);
        }
        (rows.choice.conditions, rows.choice.scan_filter) = (conditions, scan_filter);
    }

    fn next_scan(&self, choice: &Choice, bands: Option<&mut Bands>) -> Scan {
        let band = bands.and_then(|bands| bands.widen(&self.collection, choice));
        let filters = Vec::from_iter(band.map(|band| band.with_same_field(&choice.conditions)));
        let scan_filter = best_scan_filter(&self.collection, &choice.spans, filters);
        self.scan(choice.spans.clone(), scan_filter.or(choice.scan_filter.clone()))
    }

    fn scan(&self, spans: Vec<Span>, scan_filter: Option<ScanFilter>) -> Scan {
        let mut scan = Scan::new(self.collection.id, self.level, spans, self.began);
        scan.committed.scan_filter = scan_filter;
        scan
    }
}

/// Makes the groups of the partial results that `collect` passes on.
unsafe fn finish(
    grouping: &Grouping,
    node: *mut CustomScanState,
    collect: impl FnOnce(&mut dyn FnMut(Partial)),
) -> Results {
    // SAFETY: callers pass the live node. The query's context and the slot's description outlive it.
    unsafe {
        pg::in_context((*(*node).ss.ps.state).es_query_cxt, || {
            let mut partials = TextRows::new();
            collect(&mut |partial| partials.push(partial));
            let columns = (*(*node).ss.ss_ScanTupleSlot).tts_tupleDescriptor;
            storage::open(|_| partials.query(&grouping.finish, columns))
        })
    }
}
