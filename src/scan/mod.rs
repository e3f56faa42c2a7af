//! The custom scan that reads a collection's table, from the planner's hooks that are installed
//! here to `EXPLAIN`. It takes the place of every path that Postgres makes for such a table, unless
//! [`local`] has put this node's heap of copies in the table's place.
//!
//! Pushdown may only save work: a query must give the rows that it would give without it. This
//! layer may use `table`, `txn`, `storage`, `runtime` and `pg`.

mod choice;
mod culprit;
mod execution;
mod explain;
mod grouping;
pub mod indexable;
mod limit;
mod local;
mod locking;
mod node;
mod paths;
mod plan;
mod probe;
mod pushdown;
mod quals;
mod top;
mod values;

use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, CmdType, Index, Oid, PlannerInfo, RangeTblEntry, RelOptInfo};

use crate::pg;
use crate::pg::errors::keeping_fields;
use crate::runtime::error::unsupported;
use crate::table::assigned;
use crate::txn::pg_dump;

struct Hooks {
    on_table: pg_sys::get_relation_info_hook_type,
    on_paths: pg_sys::set_rel_pathlist_hook_type,
    on_upper_paths: pg_sys::create_upper_paths_hook_type,
}

static EARLIER: OnceLock<Hooks> = OnceLock::new();

pub fn install() {
    local::install();
    // SAFETY: the process has one thread, and the callbacks live as long as it does.
    EARLIER.get_or_init(|| unsafe {
        pg_sys::RegisterCustomScanMethods(&raw const node::SCAN.0);
        Hooks {
            on_table: (&raw mut pg_sys::get_relation_info_hook).replace(Some(on_table)),
            on_paths: (&raw mut pg_sys::set_rel_pathlist_hook).replace(Some(on_paths)),
            on_upper_paths: (&raw mut pg_sys::create_upper_paths_hook)
                .replace(Some(on_upper_paths)),
        }
    });
}

/// Runs before the planner has looked at which columns a statement needs.
#[pg_guard]
unsafe extern "C-unwind" fn on_table(
    root: *mut PlannerInfo,
    table: Oid,
    is_parent: bool,
    rel: *mut RelOptInfo,
) {
    // SAFETY: the planner passes its live structures, and the earlier hook gets the same.
    unsafe {
        if let Some(earlier) = EARLIER.get().and_then(|hooks| hooks.on_table) {
            keeping_fields(|| pg_guard_ffi_boundary(|| earlier(root, table, is_parent, rel)));
        }
        if local::stands_in(root, rel) {
            return local::offer_indexes(root, rel);
        }
        if !pg::catalog::uses_ring(table) {
            return;
        }
        // The primary key's index is empty, so not even an estimate may look into it.
        (*rel).indexlist = null_mut();
        // Nor may its build start workers.
        (*rel).rel_parallel_workers = 0;
        let query = &*(*root).parse;
        if query.commandType == CmdType::CMD_UPDATE && query.resultRelation as Index == (*rel).relid
        {
            assigned::add_columns(root, (*rel).relid);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_paths(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    index: Index,
    entry: *mut RangeTblEntry,
) {
    // SAFETY: the planner passes its live structures, and the earlier hook gets the same.
    unsafe {
        if let Some(earlier) = EARLIER.get().and_then(|hooks| hooks.on_paths) {
            keeping_fields(|| pg_guard_ffi_boundary(|| earlier(root, rel, index, entry)));
        }
        if local::stands_in(root, rel) {
            return local::hide_dead_rows_first(rel);
        }
        let Some(table) = collection_table(root, rel) else { return };
        if pg_dump::skips_rows() {
            return pg_sys::mark_dummy_rel(rel);
        }
        if !(*entry).tablesample.is_null() {
            unsupported("TABLESAMPLE cannot sample a collection")
                .hint("ring.scan reads one part of a collection, which is an even sample.")
                .raise();
        }
        ((*rel).pathlist, (*rel).partial_pathlist) = (null_mut(), null_mut());
        // A parallel worker has neither the write set nor a channel to other nodes.
        (*rel).consider_parallel = false;
        paths::add(root, rel, table);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn on_upper_paths(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut std::ffi::c_void,
) {
    // SAFETY: the planner passes its live structures, and the earlier hook gets the same.
    unsafe {
        if let Some(earlier) = EARLIER.get().and_then(|hooks| hooks.on_upper_paths) {
            keeping_fields(|| pg_guard_ffi_boundary(|| earlier(root, stage, input, output, extra)));
        }
        if stage == pg_sys::UpperRelationKind::UPPERREL_GROUP_AGG
            && (*input).reloptkind == pg_sys::RelOptKind::RELOPT_BASEREL
            && let Some(table) = collection_table(root, input)
        {
            grouping::add_path(root, table, input, output);
        }
    }
}

/// The table that a base relation scans, if it uses `ring` and may give a row.
unsafe fn collection_table(root: *mut PlannerInfo, rel: *mut RelOptInfo) -> Option<Oid> {
    // SAFETY: callers pass the planner's live structures, and a base relation has an entry.
    unsafe {
        let entry = &**(*root).simple_rte_array.add((*rel).relid as usize);
        let is_ours = entry.rtekind == pg_sys::RTEKind::RTE_RELATION
            && pg::catalog::uses_ring(entry.relid)
            && !pg_sys::is_dummy_rel(rel);
        is_ours.then_some(entry.relid)
    }
}
