//! The foreign data wrapper that makes a collection act as a table, and the guard on that table's
//! DDL and privileges. Postgres's planner and executor call the callbacks that are registered here.
//!
//! Pushdown may only save work: a query must give the rows that it would give without it. This
//! layer may use `txn`, `storage`, `runtime` and `pg`, and is the only one besides `pg` with
//! `unsafe`.

mod analyze;
mod choice;
mod culprit;
mod explain;
mod grouping;
pub mod guard;
pub mod indexable;
mod modify;
mod nodes;
mod paths;
mod plan;
mod probe;
mod pushdown;
mod quals;
mod row;
mod scan;
mod top;
mod values;

use pgrx::pg_sys::{self, NodeTag};
use pgrx::{Internal, PgBox, pg_extern};

#[pg_extern]
fn fdw_handler() -> Internal {
    // SAFETY: the tag is that of the type, and all zeros means that no callback is set.
    let mut routine = unsafe { PgBox::<pg_sys::FdwRoutine>::alloc_node(NodeTag::T_FdwRoutine) };
    routine.GetForeignRelSize = Some(paths::estimate_size);
    routine.GetForeignPaths = Some(paths::add_paths);
    routine.GetForeignUpperPaths = Some(grouping::add_path);
    routine.GetForeignPlan = Some(plan::make_plan);
    routine.GetForeignRowMarkType = Some(plan::row_mark_type);
    routine.BeginForeignScan = Some(scan::begin);
    routine.IterateForeignScan = Some(scan::next_row);
    routine.RecheckForeignScan = Some(scan::recheck);
    routine.ReScanForeignScan = Some(scan::restart);
    routine.EndForeignScan = Some(scan::end);
    routine.ExplainForeignScan = Some(explain::explain_scan);
    routine.AnalyzeForeignTable = Some(analyze::can_analyze);
    routine.AddForeignUpdateTargets = Some(modify::add_old_columns);
    routine.BeginForeignModify = Some(modify::begin);
    routine.BeginForeignInsert = Some(modify::begin_copy);
    routine.GetForeignModifyBatchSize = Some(modify::batch_size);
    routine.ExecForeignInsert = Some(modify::insert);
    routine.ExecForeignBatchInsert = Some(modify::insert_batch);
    routine.ExecForeignUpdate = Some(modify::update);
    routine.ExecForeignDelete = Some(modify::delete);
    routine.EndForeignModify = Some(modify::end);
    routine.EndForeignInsert = Some(modify::end);
    routine.ExecForeignTruncate = Some(modify::truncate);
    Internal::from(Some(pg_sys::Datum::from(routine.into_pg())))
}
