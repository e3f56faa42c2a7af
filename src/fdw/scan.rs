//! Runs a scan.

use pgrx::pg_sys::{self, ForeignScanState};
use pgrx::{IntoDatum, PgMemoryContexts, PgTupleDesc, pg_guard};
use ring_core::coordinator::scan::Scan;
use ring_core::quorum::Level;
use ring_core::state::CollectionId;
use ring_core::write_set::Mark;

use crate::error::{OrRaise, bad_argument};
use crate::pg::jsonb::Jsonb;
use crate::session::host;
use crate::session::transaction::WRITES;
use crate::settings;
use crate::store::catalog;

/// id, doc and expires_at.
const COLUMN_TYPES: [pg_sys::Oid; 3] = [pg_sys::UUIDOID, pg_sys::JSONBOID, pg_sys::TIMESTAMPTZOID];

struct Execution {
    collection: CollectionId,
    level: Level,
    began: Mark,
    scan: Option<Scan>,
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(node: *mut ForeignScanState, _flags: i32) {
    // SAFETY: the executor passes its live node, with the table open.
    let (table, columns) = unsafe {
        let relation = (*node).ss.ss_currentRelation;
        ((*relation).rd_id, PgTupleDesc::from_pg_unchecked((*relation).rd_att))
    };
    let collection = catalog::collection_behind(table);
    if !columns.iter().map(|column| column.atttypid).eq(COLUMN_TYPES) {
        bad_argument("the columns of this collection's table were altered").raise();
    }
    let began = WRITES.with_borrow(|writes| writes.mark());
    let execution = Execution { collection, level: settings::read_level(), began, scan: None };
    // SAFETY: as above. The query's context outlives the node, and drops the state even on an error.
    unsafe {
        let mut context = PgMemoryContexts::For((*(*node).ss.ps.state).es_query_cxt);
        (*node).fdw_state = context.leak_and_drop_on_delete(execution).cast();
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn next_row(
    node: *mut ForeignScanState,
) -> *mut pg_sys::TupleTableSlot {
    // SAFETY: the executor passes its live node, whose state `begin` set.
    let (execution, slot) =
        unsafe { (&mut *(*node).fdw_state.cast::<Execution>(), (*node).ss.ss_ScanTupleSlot) };
    let Execution { collection, level, began, scan } = execution;
    let row = WRITES.with(|writes| {
        let scan =
            scan.get_or_insert_with(|| Scan::new(*collection, *level, &writes.borrow(), *began));
        host::run(async |host| scan.next(host, writes).await).or_raise()
    });
    // SAFETY: `begin` checked that the slot has these three columns. The values are in the per-row
    // context, which the executor resets only when it wants the next row.
    unsafe {
        let clear = (*(*slot).tts_ops).clear.expect("every slot can be cleared");
        pg_sys::ffi::pg_guard_ffi_boundary(|| clear(slot));
        if let Some((key, content)) = row {
            let values = [
                pgrx::Uuid::from_bytes(key.id.into_bytes()).into_datum(),
                Jsonb(content).into_datum(),
                None,
            ];
            for (column, value) in values.into_iter().enumerate() {
                (*slot).tts_isnull.add(column).write(value.is_none());
                (*slot).tts_values.add(column).write(value.unwrap_or(0.into()));
            }
            pg_sys::ExecStoreVirtualTuple(slot);
        }
    }
    slot
}

#[pg_guard]
pub unsafe extern "C-unwind" fn restart(node: *mut ForeignScanState) {
    // SAFETY: the executor passes its live node, whose state `begin` set.
    unsafe { (*(*node).fdw_state.cast::<Execution>()).scan = None };
}

/// A scan holds nothing open on any node.
pub extern "C-unwind" fn end(_: *mut ForeignScanState) {}
