//! The hooks that find the statements which change a collection's table, and prepare each such
//! `ModifyTable` node before it runs.
//!
//! Every statement of the server passes through them. So they call the next hook without a guard and
//! with nothing to drop, and its errors stay as they were raised.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use pgrx::pg_sys::{
    self, CmdType, ModifyTableState, Node, NodeTag, Oid, ParamListInfo, PlanState, PlannedStmt,
    Query, QueryDesc, TupleTableSlot,
};
use pgrx::{PgMemoryContexts, pg_guard};

use super::feed::Feed;
use super::modify::Modify;
use super::running::{self, Running};
use crate::pg::compat::tables;
use crate::pg::nodes::{has_row, items, list_of};
use crate::pg::{self, catalog};
use crate::runtime::error::unsupported;

static EARLIER: OnceLock<(
    pg_sys::planner_hook_type,
    pg_sys::ExecutorStart_hook_type,
    pg_sys::ExecutorFinish_hook_type,
)> = OnceLock::new();

unsafe extern "C-unwind" {
    pub fn standard_planner(
        query: *mut Query,
        text: *const c_char,
        options: c_int,
        parameters: ParamListInfo,
    ) -> *mut PlannedStmt;
    pub fn standard_ExecutorStart(query: *mut QueryDesc, flags: c_int);
    fn standard_ExecutorFinish(query: *mut QueryDesc);
}

pub fn install() {
    // SAFETY: the process has one thread, and the hooks live as long as it does.
    EARLIER.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::planner_hook).replace(Some(plan)),
            (&raw mut pg_sys::ExecutorStart_hook).replace(Some(start)),
            (&raw mut pg_sys::ExecutorFinish_hook).replace(Some(finish)),
        )
    });
}

unsafe extern "C-unwind" fn plan(
    query: *mut Query,
    text: *const c_char,
    options: c_int,
    parameters: ParamListInfo,
) -> *mut PlannedStmt {
    let next = EARLIER.get().and_then(|hooks| hooks.0).unwrap_or(standard_planner);
    // SAFETY: the next hook gets what Postgres gave us. It rewrites the query, so that is read first.
    unsafe {
        let may_write = (*query).commandType != CmdType::CMD_SELECT || (*query).hasModifyingCTE;
        let may_look_ahead = may_write && may_look_ahead(query);
        let planned = next(query, text, options, parameters);
        if may_look_ahead {
            allow_looking_ahead(planned);
        }
        planned
    }
}

/// Whether the statement changes a collection, and calls no function that could see its writes.
#[pg_guard]
unsafe extern "C-unwind" fn may_look_ahead(query: *mut Query) -> bool {
    #[pg_guard]
    unsafe extern "C-unwind" fn may_read_writes(function: Oid, _context: *mut c_void) -> bool {
        // SAFETY: catalog look-ups, which raise an error for an unknown id.
        function.to_u32() >= pg_sys::FirstNormalObjectId
            && unsafe {
                pg_sys::func_volatile(function) as u8 == pg_sys::PROVOLATILE_VOLATILE
                    && pg_sys::func_parallel(function) as u8 != pg_sys::PROPARALLEL_SAFE
            }
    }
    #[pg_guard]
    unsafe extern "C-unwind" fn calls_one(node: *mut Node, context: *mut c_void) -> bool {
        // SAFETY: the node is null or live, and neither function has a context.
        !node.is_null()
            && unsafe {
                pg_sys::check_functions_in_node(node, Some(may_read_writes), context)
                    || pg_sys::contain_volatile_functions(evaluated_in_turn(node))
                    || tables::walk_parts(node, calls_one, context)
            }
    }
    // SAFETY: the query is live, and its result relation is in its range table.
    unsafe {
        let is_on_collection = |target: usize| {
            let entries = items::<pg_sys::RangeTblEntry>((*query).rtable);
            target > 0 && catalog::uses_ring((*entries[target - 1]).relid)
        };
        ((*query).hasModifyingCTE || is_on_collection((*query).resultRelation as usize))
            && !calls_one(query.cast(), std::ptr::null_mut())
    }
}

/// The part of a node that reading ahead would evaluate twice, or out of step with the new rows.
unsafe fn evaluated_in_turn(node: *mut Node) -> *mut Node {
    // SAFETY: callers pass a live node, which is cast only to the type that its tag names.
    unsafe {
        match (*node).type_ {
            NodeTag::T_Query => (*node.cast::<Query>()).returningList.cast(),
            NodeTag::T_MergeAction => (*node.cast::<pg_sys::MergeAction>()).qual,
            _ => std::ptr::null_mut(),
        }
    }
}

/// Marks each node that changes a collection, in a field that only a foreign table uses.
#[pg_guard]
unsafe extern "C-unwind" fn allow_looking_ahead(planned: *mut PlannedStmt) {
    // SAFETY: the plan is live, a node is cast only to the type that its tag names, and its result
    // relations are in the range table.
    unsafe {
        let entries = items::<pg_sys::RangeTblEntry>((*planned).rtable);
        for plan in items((*planned).subplans).into_iter().chain([(*planned).planTree]) {
            if pgrx::is_a(plan.cast(), NodeTag::T_ModifyTable)
                && let plan = &mut *plan.cast::<pg_sys::ModifyTable>()
                && let target = (*(*plan.resultRelations).elements).int_value as usize
                && catalog::uses_ring((*entries[target - 1]).relid)
            {
                plan.fdwPrivLists = list_of([list_of([pg_sys::makeBoolConst(true, false)])]);
            }
        }
    }
}

unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    let next = EARLIER.get().and_then(|hooks| hooks.1).unwrap_or(standard_ExecutorStart);
    // SAFETY: the next hook gets what Postgres gave us, and initializes the plan.
    unsafe {
        next(query, flags);
        prepare(query);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn prepare(query: *mut QueryDesc) {
    // SAFETY: the plan is initialized, and a node is cast only to the type that its tag names.
    unsafe {
        refuse_system_columns((*query).plannedstmt);
        let state = (*query).estate;
        let mut nodes = items::<ModifyTableState>((*state).es_auxmodifytables);
        let top = (*query).planstate.cast();
        if pgrx::is_a(top, NodeTag::T_ModifyTableState) && !nodes.contains(&top.cast()) {
            nodes.push(top.cast());
        }
        for node in nodes {
            if catalog::uses_ring((*(*(*node).resultRelInfo).ri_RelationDesc).rd_id) {
                pg::in_context((*state).es_query_cxt, || take_over(node));
            }
        }
    }
}

/// A TID lasts only for its statement, and a document has no transaction id.
unsafe fn refuse_system_columns(statement: *mut PlannedStmt) {
    let position = |column: i32| column - pg_sys::FirstLowInvalidHeapAttributeNumber;
    // SAFETY: callers pass a live statement.
    unsafe {
        for (table, columns) in tables::columns_read(statement) {
            let after_table_oid =
                || pg_sys::bms_next_member(columns, position(pg_sys::TableOidAttributeNumber));
            if !columns.is_null()
                && (0..position(0)).contains(&after_table_oid())
                && catalog::uses_ring(table)
            {
                unsupported("a collection has no ctid, xmin, xmax, cmin or cmax")
                    .hint("A row is identified by its id.")
                    .raise();
            }
        }
    }
}

unsafe fn take_over(node: *mut ModifyTableState) {
    // SAFETY: callers pass an initialized node that changes a collection, in the query's context, which
    // outlives the node and drops the state even on an error. The place for a foreign table's state
    // is free.
    unsafe {
        let (target, modify) = ((*node).resultRelInfo, Modify::of_node(node));
        let marks =
            items::<pg_sys::List>((*(*node).ps.plan.cast::<pg_sys::ModifyTable>()).fdwPrivLists);
        let may_look_ahead = marks.first().is_some_and(|mark| !mark.is_null());
        let needs_feed = modify.on_conflict.is_some()
            || (may_look_ahead && (*node).operation != CmdType::CMD_INSERT);
        let statement = Running {
            table: (*target).ri_RelationDesc,
            feed: needs_feed.then(|| Feed::install(node, may_look_ahead)),
            modify: Some(modify),
            wrapped: (*node).ps.ExecProcNodeReal,
        };
        (*target).ri_FdwState =
            PgMemoryContexts::CurrentMemoryContext.leak_and_drop_on_delete(statement).cast();
        pg_sys::ExecSetExecProcNode(node.cast(), Some(run));
    }
}

/// A caller of SPI may stop a statement after some of its rows, whose ids must still be checked. A
/// change in a `WITH` is always run to its end.
unsafe extern "C-unwind" fn finish(query: *mut QueryDesc) {
    let next = EARLIER.get().and_then(|hooks| hooks.2).unwrap_or(standard_ExecutorFinish);
    // SAFETY: the next hook gets what Postgres gave us, and the plan is live until it is ended.
    unsafe {
        finish_top_node((*query).planstate);
        next(query);
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn finish_top_node(top: *mut PlanState) {
    // SAFETY: the node is live, and is cast only to the type that its tag names. `take_over` has
    // prepared every such node of a collection.
    unsafe {
        if pgrx::is_a(top.cast(), NodeTag::T_ModifyTableState)
            && let target = (*top.cast::<ModifyTableState>()).resultRelInfo
            && (*target).ri_FdwRoutine.is_null()
            && !(*target).ri_FdwState.is_null()
            && catalog::uses_ring((*(*target).ri_RelationDesc).rd_id)
        {
            running::finish((*target).ri_FdwState.cast());
        }
    }
}

unsafe extern "C-unwind" fn run(node: *mut PlanState) -> *mut TupleTableSlot {
    // SAFETY: the executor passes a live node that `take_over` has prepared.
    unsafe {
        let statement: *mut Running =
            (*(*node.cast::<ModifyTableState>()).resultRelInfo).ri_FdwState.cast();
        let slot = running::during(statement, || (*statement).wrapped.unwrap_unchecked()(node));
        if !has_row(slot) {
            running::finish(statement);
        }
        slot
    }
}
