//! Finds out whether a function call is the client's whole transaction. A call that cannot be
//! rolled back needs that, or a later failure would report a rollback of something that took
//! effect. Declarations, `ring.migrate` and `ring.cancel_job` ask.

use std::ffi::CStr;

use pgrx::pg_sys::{self, List, Node, NodeTag};

use super::{c_string, copy_c_string};

/// Whether the whole transaction is one `SELECT` of a single call of `ring.<function>`, perhaps
/// inside `ring.await_job`, so that nothing can fail after it. If so, it commits as soon as it
/// ends, even in a pipeline, as `VACUUM` does.
pub fn is_only_a_call_of(function: &str) -> bool {
    // SAFETY: both pointers are checked for null. The active portal, its text and its plans outlive
    // this call.
    unsafe {
        let (portal, sent) = (pg_sys::ActivePortal, pg_sys::debug_query_string);
        // A function's cursors are portals too, but their text differs from the client's.
        let is_alone = !pg_sys::IsInTransactionBlock(true)
            && !portal.is_null()
            && !sent.is_null()
            && CStr::from_ptr((*portal).sourceText) == CStr::from_ptr(sent)
            && only_expression(portal).is_some_and(|it| is_call_of(function, it));
        if is_alone {
            pg_sys::PreventInTransactionBlock(true, c_string(function).as_ptr());
        }
        is_alone
    }
}

/// The expression of a statement of the form `SELECT f()` or `SELECT * FROM f()`.
///
/// # Safety
/// The portal is running.
unsafe fn only_expression(portal: pg_sys::Portal) -> Option<*mut Node> {
    // SAFETY: the caller's promise. Each node is cast to what its list or its tag says it is.
    unsafe {
        let statement = only::<pg_sys::PlannedStmt>((*portal).stmts)?;
        if (*statement).commandType != pg_sys::CmdType::CMD_SELECT || (*statement).hasModifyingCTE {
            return None;
        }
        let plan = (*statement).planTree;
        let target: *mut Node = (*only::<pg_sys::TargetEntry>((*plan).targetlist)?).expr.cast();
        match (*plan).type_ {
            _ if !(*plan).lefttree.is_null() || !(*plan).qual.is_null() => None,
            NodeTag::T_Result => Some(target),
            NodeTag::T_FunctionScan if pgrx::is_a(target, NodeTag::T_Var) => {
                let functions = (*plan.cast::<pg_sys::FunctionScan>()).functions;
                Some((*only::<pg_sys::RangeTblFunction>(functions)?).funcexpr)
            }
            _ => None,
        }
    }
}

/// Whether the node calls `ring.<function>`, directly or inside `ring.await_job`. It does not count
/// if an argument could itself make such a call.
///
/// # Safety
/// The node is a live expression.
unsafe fn is_call_of(function: &str, node: *mut Node) -> bool {
    // SAFETY: the caller guarantees a live node, which is cast only after its tag is checked.
    // `ring.await_job` has two arguments, so both list cells exist.
    unsafe {
        if !pgrx::is_a(node, NodeTag::T_FuncExpr) {
            return false;
        }
        let pg_sys::FuncExpr { funcid, args, .. } = *node.cast();
        let schema = copy_c_string(pg_sys::get_namespace_name(pg_sys::get_func_namespace(funcid)));
        let name = copy_c_string(pg_sys::get_func_name(funcid));
        match name.filter(|_| schema.as_deref() == Some("ring")).as_deref() {
            Some("await_job") => {
                let [job, timeout] = [0, 1].map(|at| (*(*args).elements.add(at)).ptr_value.cast());
                let is_value = |tag| pgrx::is_a(timeout, tag);
                is_call_of(function, job)
                    && (is_value(NodeTag::T_Const) || is_value(NodeTag::T_Param))
            }
            name => name == Some(function) && !pg_sys::contain_volatile_functions(args.cast()),
        }
    }
}

/// # Safety
/// `list` is null, or a list of pointers to `T`.
unsafe fn only<T>(list: *const List) -> Option<*mut T> {
    // SAFETY: the caller's promise.
    unsafe { Some((*list.as_ref().filter(|list| list.length == 1)?.elements).ptr_value.cast()) }
}
