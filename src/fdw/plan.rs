//! Plans a scan: every document is read, and Postgres applies the filters.

use std::ptr::null_mut;

use pgrx::PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, LockClauseStrength, Oid, PlannerInfo, RelOptInfo};

use crate::error;
use crate::pg::compat;

/// With no statistics, assume enough rows that the planner avoids scanning more than once.
const ASSUMED_ROWS: f64 = 100_000.0;
const STARTUP_COST: f64 = 100.0;
const COST_PER_ROW: f64 = 0.1;

#[pg_guard]
pub unsafe extern "C-unwind" fn estimate_size(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    _table: Oid,
) {
    // SAFETY: the planner passes its live structures.
    unsafe {
        (*rel).tuples = ASSUMED_ROWS;
        pg_sys::set_baserel_size_estimates(root, rel);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn add_paths(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    _table: Oid,
) {
    let total_cost = STARTUP_COST + COST_PER_ROW * ASSUMED_ROWS;
    // SAFETY: the planner passes its live structures.
    unsafe { pg_sys::add_path(rel, compat::foreign_scan_path(root, rel, STARTUP_COST, total_cost)) }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn make_plan(
    _root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    _table: Oid,
    _path: *mut pg_sys::ForeignPath,
    targets: *mut List,
    clauses: *mut List,
    outer_plan: *mut pg_sys::Plan,
) -> *mut pg_sys::ForeignScan {
    // SAFETY: the planner passes its live structures, and null is the empty list.
    unsafe {
        let filters = pg_sys::extract_actual_clauses(clauses, false);
        pg_sys::make_foreignscan(
            targets,
            filters,
            (*rel).relid,
            null_mut(),
            null_mut(),
            null_mut(),
            null_mut(),
            outer_plan,
        )
    }
}

/// Postgres would accept `FOR UPDATE` on a foreign table and lock nothing.
#[pg_guard]
pub extern "C-unwind" fn row_mark_type(
    _entry: *mut pg_sys::RangeTblEntry,
    strength: LockClauseStrength::Type,
) -> pg_sys::RowMarkType::Type {
    if strength != LockClauseStrength::LCS_NONE {
        error::new(
            ERRCODE_FEATURE_NOT_SUPPORTED,
            "documents cannot be locked with FOR UPDATE or FOR SHARE",
        )
        .detail("Any node may write any document, and the last write wins.")
        .raise();
    }
    pg_sys::RowMarkType::ROW_MARK_COPY
}
