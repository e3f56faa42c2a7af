//! Works out a scan's values before it starts, so that they can be sent to replicas.
//!
//! Postgres would work one out only for a row that gets that far, so here none may fail the query.
//! One that throws, or cannot travel, is left out. That only makes the scan wider, and Postgres still
//! applies every condition to the rows.
//!
//! A subquery cannot be tried in this way, since an error would leave its plan half run. Where it gives
//! a key or an indexed value, it runs first, as it would for an index scan. Otherwise Postgres runs it
//! for the first row that needs it, and the scan narrows from there.

use std::ffi::c_void;

use pgrx::PgSqlErrorCode::ERRCODE_QUERY_CANCELED;
use pgrx::pg_guard;
use pgrx::pg_sys::{self, ExprContext, ExprState, Node, NodeTag, PlannerInfo};
use ring_core::query::filter::ValueContent;

use crate::pg::nodes::{evaluate, items, printed};
use crate::pg::{types, xact};

/// In the plan's order, with none for each that is left out.
pub type Known = Vec<Option<ValueContent>>;

/// Holds the expressions and the context of one live plan node.
pub struct Values {
    context: *mut ExprContext,
    all: Vec<Expression>,
}

struct Expression {
    state: *mut ExprState,
    can_throw: bool,
    is_key: bool,
    /// The executor's parameters in it, of which some may be the results of subqueries.
    parameters: Vec<i32>,
}

impl Values {
    /// `keys` has the positions of those that say where to look.
    ///
    /// # Safety
    /// The expressions and the context are those of one plan node, which outlives the result.
    pub unsafe fn new(
        states: Vec<*mut ExprState>,
        keys: &[usize],
        context: *mut ExprContext,
    ) -> Values {
        // SAFETY: the caller's promise.
        let describe = |(position, state): (usize, *mut ExprState)| unsafe {
            let node = (*state).expr.cast();
            let (can_throw, parameters) = (!is_plain(node), parameters_in(node));
            Expression { state, can_throw, is_key: keys.contains(&position), parameters }
        };
        Values { context, all: states.into_iter().enumerate().map(describe).collect() }
    }

    /// Trying a value takes a subtransaction, which parallel mode forbids.
    pub fn need_trying(&self) -> bool {
        self.all.iter().any(|expression| expression.can_throw)
    }

    /// How many wait for a subquery that has not run.
    pub fn waiting(&self) -> usize {
        self.all.iter().filter(|expression| self.waits(expression)).count()
    }

    pub fn attempt(&self) -> Known {
        let attempt = |expression: &Expression| {
            if self.waits(expression) {
                expression.is_key.then(|| self.work_out(expression))?
            } else if expression.can_throw && xact::can_query() {
                let is_own = |aborted: &xact::Aborted| aborted.code != ERRCODE_QUERY_CANCELED;
                xact::catching(is_own, || self.work_out(expression)).ok()?
            } else {
                self.work_out(expression)
            }
        };
        self.all.iter().map(attempt).collect()
    }

    /// Raises the error of the first that throws.
    pub fn insist(&self) -> Known {
        self.all.iter().map(|expression| self.work_out(expression)).collect()
    }

    fn waits(&self, expression: &Expression) -> bool {
        // SAFETY: the context is live, and has an entry for each of the plan's parameters.
        expression.parameters.iter().any(|&number| unsafe {
            !(*(*self.context).ecxt_param_exec_vals.add(number as usize)).execPlan.is_null()
        })
    }

    fn work_out(&self, expression: &Expression) -> Option<ValueContent> {
        // SAFETY: the node's own expression and context, and a value of that expression's type.
        unsafe {
            let node: *mut Node = (*expression.state).expr.cast();
            let (value, type_id) =
                (evaluate(expression.state, self.context), pg_sys::exprType(node));
            // A constant was checked when the query was planned.
            let travels = (*node).type_ == NodeTag::T_Const
                || value.is_none_or(|value| types::reads_back(value, type_id));
            travels.then(|| printed(value, type_id))
        }
    }
}

/// Whether [`Values::insist`] gives it, and may be called as soon as one row meets the other conditions.
///
/// # Safety
/// Both are the planner's live structures.
pub unsafe fn is_dependable(root: *mut PlannerInfo, value: *mut Node) -> bool {
    // SAFETY: the caller's promise. Each level's init plans are subplans, which list their parameters.
    unsafe {
        let levels = std::iter::successors(root.as_ref(), |level| level.parent_root.as_ref());
        let mut subqueries = levels.flat_map(|level| items::<pg_sys::SubPlan>(level.init_plans));
        let parameters = parameters_in(value);
        let feeds = |plan: *mut pg_sys::SubPlan| {
            parameters.iter().any(|&number| pg_sys::list_member_int((*plan).setParam, number))
        };
        ((*value).type_ == NodeTag::T_Const || !types::may_misprint(pg_sys::exprType(value)))
            && !subqueries.any(feeds)
    }
}

/// Constants and parameters, also under another type's name or in a list.
unsafe fn is_plain(node: *mut Node) -> bool {
    // SAFETY: the node is live, and is cast only to the type that its tag names.
    unsafe {
        match (*node).type_ {
            NodeTag::T_Const | NodeTag::T_Param => true,
            NodeTag::T_RelabelType => is_plain((*node.cast::<pg_sys::RelabelType>()).arg.cast()),
            NodeTag::T_ArrayExpr => {
                let array = &*node.cast::<pg_sys::ArrayExpr>();
                !array.multidims && items(array.elements).into_iter().all(|each| is_plain(each))
            }
            _ => false,
        }
    }
}

unsafe fn parameters_in(node: *mut Node) -> Vec<i32> {
    #[pg_guard]
    unsafe extern "C-unwind" fn collect(node: *mut Node, found: *mut c_void) -> bool {
        // SAFETY: the context is the list below, and a node is cast only to the type that its tag names.
        unsafe {
            if !pgrx::is_a(node, NodeTag::T_Param) {
                return pg_sys::expression_tree_walker(node, Some(collect), found);
            }
            let parameter = &*node.cast::<pg_sys::Param>();
            if parameter.paramkind == pg_sys::ParamKind::PARAM_EXEC {
                (*found.cast::<Vec<i32>>()).push(parameter.paramid);
            }
            false
        }
    }
    let mut found = Vec::new();
    // SAFETY: the node is live, and the list outlives the walk.
    unsafe { collect(node, (&raw mut found).cast()) };
    found
}
