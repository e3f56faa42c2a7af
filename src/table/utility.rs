//! The hook on commands that make no plan. It runs `TRUNCATE` and `COPY FROM` on a collection's table,
//! and shows the guard and `txn::pg_dump` the commands that they watch.
//!
//! Every such command of the server passes through it. So it calls the next hook without a guard and
//! with nothing to drop, and its errors stay as they were raised.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_sys::{self, NodeTag, Oid, PlannedStmt, RangeVar};
use pgrx::{PgMemoryContexts, pg_guard};

use super::guard::commands;
use super::guard::privileges::{self, Run, table_named};
use super::running::{self, Running};
use crate::pg::catalog::{primary_key, uses_ring};
use crate::pg::errors::keeping_fields;
use crate::pg::lock::{self, Mode};
use crate::pg::nodes::{items, list_of, new_node};
use crate::pg::role::{self, Privilege};
use crate::pg::{ddl, snapshot, xact};
use crate::storage::access;
use crate::txn::{declarations, pg_dump};

/// How `pg_restore --jobs` begins and ends the command with which it empties a table before loading it.
const RESTORES_TRUNCATE: [&[u8]; 2] = [b"TRUNCATE TABLE ONLY ", b";\n\n"];

static EARLIER_HOOK: OnceLock<pg_sys::ProcessUtility_hook_type> = OnceLock::new();

unsafe extern "C-unwind" {
    fn standard_ProcessUtility(
        planned: *mut PlannedStmt,
        text: *const c_char,
        is_read_only_tree: bool,
        context: pg_sys::ProcessUtilityContext::Type,
        parameters: pg_sys::ParamListInfo,
        environment: *mut pg_sys::QueryEnvironment,
        receiver: *mut pg_sys::DestReceiver,
        completion: *mut pg_sys::QueryCompletion,
    );
}

pub fn install() {
    // SAFETY: the process has one thread, and the hook lives as long as it does.
    EARLIER_HOOK.get_or_init(|| unsafe {
        (&raw mut pg_sys::ProcessUtility_hook).replace(Some(run_utility))
    });
}

#[allow(clippy::too_many_arguments, reason = "they are the hook's")]
unsafe extern "C-unwind" fn run_utility(
    mut planned: *mut PlannedStmt,
    text: *const c_char,
    is_read_only_tree: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let next = EARLIER_HOOK.get().copied().flatten().unwrap_or(standard_ProcessUtility);
    // SAFETY: the next hook gets what Postgres gave us, and the command is cast only to the type that
    // its tag names.
    unsafe {
        let (node, mut copy) = ((*planned).utilityStmt, null_mut());
        let kind = (*node).type_;
        snapshot::note_command(node);
        match kind {
            NodeTag::T_AlterTableStmt => commands::check_alteration(node.cast()),
            NodeTag::T_IndexStmt => planned = ddl::extensions::resolved_if_ours(planned),
            NodeTag::T_LockStmt => commands::check_lock(node.cast()),
            NodeTag::T_TruncateStmt => planned = truncate_collections(planned, text),
            NodeTag::T_CopyStmt => copy = begin_copy(node.cast()),
            _ => {}
        }
        if !copy.is_null() {
            planned = row_by_row(planned);
        }
        if matches!(kind, NodeTag::T_VariableSetStmt | NodeTag::T_LockStmt)
            && xact::promises_isolation()
        {
            show_to_dump(text);
        }
        let run = || {
            next(
                planned,
                text,
                is_read_only_tree,
                context,
                parameters,
                environment,
                receiver,
                completion,
            )
        };
        if !copy.is_null() {
            running::during(copy, run);
            return end_copy(copy);
        }
        let has_run = (kind == NodeTag::T_AlterTableStmt
            && add_primary_key(node.cast(), &Run(&run)))
            || (privileges::may_change(kind) && privileges::follow(node, &Run(&run)));
        if !has_run {
            run();
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn show_to_dump(text: *const c_char) {
    // SAFETY: Postgres passes a valid string.
    unsafe { CStr::from_ptr(text) }.to_str().into_iter().for_each(pg_dump::on_command);
}

/// Null unless the command loads a collection's table.
#[pg_guard]
unsafe extern "C-unwind" fn begin_copy(command: *mut pg_sys::CopyStmt) -> *mut Running {
    // SAFETY: the command is live, and `COPY FROM` has a table. The current context outlives it, and
    // drops the state even on an error.
    unsafe {
        if !((*command).is_from && uses_ring(table_named((*command).relation))) {
            return null_mut();
        }
        let table = pg_sys::table_openrv((*command).relation, pg_sys::RowExclusiveLock as _);
        if !uses_ring((*table).rd_id) {
            pg_sys::table_close(table, pg_sys::NoLock as _);
            return null_mut();
        }
        let copy = Running { table, modify: None, feed: None, wrapped: None };
        PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(copy)
    }
}

/// Returns the `COPY FROM` with a volatile condition that always holds. Postgres would otherwise hand
/// its rows over a thousand at a time, and an error in one would name the line of the last.
#[pg_guard]
unsafe extern "C-unwind" fn row_by_row(planned: *mut PlannedStmt) -> *mut PlannedStmt {
    // SAFETY: callers pass a live `COPY`. Only copies are changed, and the name is a static string.
    unsafe {
        let command = &*(*planned).utilityStmt.cast::<pg_sys::CopyStmt>();
        let name = pg_sys::SystemFuncName(c"clock_timestamp".as_ptr().cast_mut());
        let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
        let always = new_node(pg_sys::NullTest {
            xpr: pg_sys::Expr { type_: NodeTag::T_NullTest },
            arg: pg_sys::makeFuncCall(name, null_mut(), form, -1).cast(),
            nulltesttype: pg_sys::NullTestType::IS_NOT_NULL,
            argisrow: false,
            location: -1,
        });
        let parts = [command.whereClause, always.cast()].into_iter().filter(|it| !it.is_null());
        let both = pg_sys::makeBoolExpr(pg_sys::BoolExprType::AND_EXPR, list_of(parts), -1);
        let command = new_node(pg_sys::CopyStmt { whereClause: both.cast(), ..*command });
        new_node(PlannedStmt { utilityStmt: command.cast(), ..*planned })
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn end_copy(copy: *mut Running) {
    // SAFETY: callers pass what `begin_copy` returned, whose table is still open.
    unsafe {
        if let Some(mut modify) = (*copy).modify.take() {
            modify.finish();
        }
        pg_sys::table_close((*copy).table, pg_sys::NoLock as _);
    }
}

/// Returns the command for the other tables that it names.
#[pg_guard]
unsafe extern "C-unwind" fn truncate_collections(
    planned: *mut PlannedStmt,
    text: *const c_char,
) -> *mut PlannedStmt {
    // SAFETY: callers pass a live `TRUNCATE` and its text. Only copies are changed.
    unsafe {
        let command = &*(*planned).utilityStmt.cast::<pg_sys::TruncateStmt>();
        let (ours, others): (Vec<*mut RangeVar>, _) =
            items(command.relations).into_iter().partition(|&name| uses_ring(table_named(name)));
        if ours.is_empty() {
            return planned;
        }
        xact::refuse_if_read_only(c"TRUNCATE TABLE");
        let text = CStr::from_ptr(text).to_bytes();
        let is_of_restore =
            text.starts_with(RESTORES_TRUNCATE[0]) && text.ends_with(RESTORES_TRUNCATE[1]);
        let mut tables = Vec::new();
        for name in ours {
            access::require(table_named(name), Privilege::Truncate);
            // The documents come through `ring.dump`, perhaps earlier, and the primary key comes later.
            if is_of_restore && !has_primary_key(table_named(name)) {
                continue;
            }
            let table = pg_sys::table_openrv(name, pg_sys::AccessExclusiveLock as _);
            pg_sys::CheckTableNotInUse(table, c"TRUNCATE".as_ptr());
            tables.extend(Some((*table).rd_id).filter(|id| !tables.contains(id)));
            pg_sys::table_close(table, pg_sys::NoLock as _);
        }
        if !tables.is_empty() {
            declarations::truncate(&tables);
        }
        let rest = new_node(pg_sys::TruncateStmt { relations: list_of(others), ..*command });
        new_node(PlannedStmt { utilityStmt: rest.cast(), ..*planned })
    }
}

fn has_primary_key(table: Oid) -> bool {
    lock::table(table, Mode::AccessShare);
    primary_key(table).is_some()
}

/// Runs the command with which a restore adds a collection's primary key, and returns whether it was
/// that. A restore may be one transaction, and the locks on thousands of new indexes would not fit in
/// the lock table.
#[pg_guard]
unsafe extern "C-unwind" fn add_primary_key(
    command: *mut pg_sys::AlterTableStmt,
    run: &Run,
) -> bool {
    // SAFETY: the command is live, and the boundary turns the next hook's error into a panic.
    unsafe {
        let table = table_named((*command).relation);
        let adds_key = matches!(items::<pg_sys::AlterTableCmd>((*command).cmds)[..],
            [only] if (*only).subtype == pg_sys::AlterTableType::AT_AddConstraint);
        if !(adds_key && uses_ring(table) && role::owns(table)) {
            return false;
        }
        lock::table(table, Mode::AccessExclusive);
        let run = || keeping_fields(|| pg_sys::ffi::pg_guard_ffi_boundary(run.0));
        lock::released_if_new(|| primary_key(table), run);
        true
    }
}
