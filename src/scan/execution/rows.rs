//! Gives a scan's rows to the executor, one at a time.
//!
//! A row's values are in the per-row memory context, which the executor resets only when it wants
//! another. So that is reset here for each row that the executor never sees.

use pgrx::IntoDatum;
use pgrx::pg_sys::{self, CustomScanState, Datum, Oid};
use ring_core::coordinator::scan::ScanRow;
use ring_core::document::version::Micros;

use super::{Execution, Rows};
use crate::pg::jsonb::Jsonb;
use crate::pg::nodes::{evaluate, holds};
use crate::pg::tuplestore::clear_slot;
use crate::pg::types;
use crate::scan::top::Bands;
use crate::table::row;
use crate::txn::document;

impl Execution {
    /// Puts the next row in the node's slot.
    pub(super) unsafe fn next_of(&self, rows: &mut Rows, node: *mut CustomScanState) -> bool {
        // SAFETY: callers pass the live node.
        unsafe {
            loop {
                self.narrow(rows);
                let Some(found) = self.read(rows, node) else {
                    let Some(bands) = rows.bands.as_mut().filter(|bands| !bands.is_last()) else {
                        return false;
                    };
                    rows.scan = self.next_scan(&rows.choice, Some(bands));
                    continue;
                };
                let id = found.key.id;
                self.show(&found, node);
                if let Some(images) = &self.images {
                    let lock = rows.lock.map(|lock| lock.mode);
                    (*(*node).ss.ss_ScanTupleSlot).tts_tid = images.offer(found, lock);
                }
                if rows.bands.as_mut().is_none_or(|it| self.is_in_band(it, node) && it.admits(id)) {
                    return true;
                }
                discard(node);
            }
        }
    }

    unsafe fn read(&self, rows: &mut Rows, node: *mut CustomScanState) -> Option<ScanRow> {
        let Rows { scan, lock, ahead, .. } = rows;
        let Some((ahead, images)) = ahead.as_mut().zip(self.images.as_ref()) else {
            let found = document::next_row(scan);
            lock.iter_mut().for_each(|lock| lock.after_reading(found.is_some()));
            return found;
        };
        // SAFETY: callers pass the live node.
        let passes = |found: &ScanRow| unsafe {
            (*node).ss.ps.qual.is_null() || {
                self.show(found, node);
                let passes = meets_conditions(node);
                discard(node);
                passes
            }
        };
        ahead.next(images, || std::iter::from_fn(|| document::next_row(scan)).find(passes))
    }

    /// Makes it the row that the node's expressions see.
    unsafe fn show(&self, found: &ScanRow, node: *mut CustomScanState) {
        let content = self.plan.needs_doc.then(|| found.content.clone());
        let doc = content.and_then(|content| Jsonb(content).into_datum());
        // SAFETY: callers pass the live node.
        unsafe { self.show_row(found.key.id, doc, found.expires_at, node) }
    }

    /// `doc` is in the per-row context.
    pub(super) unsafe fn show_row(
        &self,
        id: uuid::Uuid,
        doc: Option<Datum>,
        expires_at: Option<Micros>,
        node: *mut CustomScanState,
    ) {
        self.culprit.id.set(Some(id));
        let expires_at = self.collection.definition.shown_expiry(expires_at);
        // SAFETY: callers pass the live node, and `begin` checked its slot's columns.
        unsafe {
            let slot = (*node).ss.ss_ScanTupleSlot;
            row::store(slot, id, doc, expires_at);
            (*slot).tts_tableOid = self.plan.table.into();
            (*(*node).ss.ps.ps_ExprContext).ecxt_scantuple = slot;
        }
    }

    /// By this node's own operators. The conditions come first, as they may guard the sort key.
    unsafe fn is_in_band(&self, bands: &Bands, node: *mut CustomScanState) -> bool {
        let (Some(bound), Some(top), Some(key)) = (&bands.bound, &self.plan.top, self.sort_key)
        else {
            return true;
        };
        let type_id = types::by_name(&bands.type_name).expect("the plan names a known type").id;
        // SAFETY: the node's own expressions, on its current row. The function takes two of that type.
        unsafe {
            meets_conditions(node)
                && evaluate(key, (*node).ss.ps.ps_ExprContext).map_or(
                    bands.order.nulls_first,
                    |value| {
                        let (function, collation) =
                            (Oid::from(top.precedes.0), Oid::from(top.precedes.1));
                        let bound = types::parse(type_id, bound);
                        pg_sys::OidFunctionCall2Coll(function, collation, bound, value).value() == 0
                    },
                )
        }
    }
}

unsafe fn meets_conditions(node: *mut CustomScanState) -> bool {
    // SAFETY: callers pass the live node, which shows a row.
    unsafe { holds((*node).ss.ps.qual, (*node).ss.ps.ps_ExprContext) }
}

unsafe fn discard(node: *mut CustomScanState) {
    // SAFETY: callers pass the live node, and keep nothing of its row.
    unsafe {
        clear_slot((*node).ss.ss_ScanTupleSlot);
        pg_sys::MemoryContextReset((*(*node).ss.ps.ps_ExprContext).ecxt_per_tuple_memory);
    }
}
