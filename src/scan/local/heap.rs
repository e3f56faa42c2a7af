//! Puts a subquery on a heap of copies in the place of a collection's table, and has the planner see
//! that heap as it would a plain table with the same indexes.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Expr, NodeTag, Oid, PlannerInfo, Query, RangeTblEntry, RelOptInfo};
use pgrx::{IntoDatum, is_a};
use ring_core::document::version::NEVER;

use super::sources::{Source, Use};
use crate::pg::compat::tables;
use crate::pg::nodes::{items, list_of, new_node};
use crate::pg::{self, role, snapshot, xact};
use crate::storage::copies::{
    DOC_COLUMN, FIRST_UNKNOWN_FORMAT, ID_COLUMN, VERSIONS_COLUMN, VISIBLE_UNTIL_COLUMN,
};
use crate::table::row;

/// The operators `=` and `>` of `bigint`, and `<` of `bytea`.
const EQUAL: u32 = 410;
const GREATER: u32 = 413;
const LESS: u32 = 1957;

/// Makes it `SELECT id, doc, expiry FROM heap WHERE visible_until = NEVER OR visible_until > clock`. Unless
/// only ids are wanted, which an index has, it also checks each copy's format.
/// The table stays in that query's range table, so that it is locked and its privileges are checked.
///
/// # Safety
/// The query and its entry are live, and both tables are locked.
pub unsafe fn put_in_place(&Use { query, entry, .. }: &Use, source: &Source) {
    // SAFETY: the caller's promise. Each node is made for the types of the heap's columns.
    unsafe {
        let parser = pg_sys::make_parsestate(null_mut());
        let add = |table: u32, alias, is_read: bool| {
            let table = pg_sys::table_open(table.into(), pg_sys::NoLock as _);
            if !is_read {
                row::collection_of(table);
            }
            let mode = pg_sys::AccessShareLock as _;
            let item =
                pg_sys::addRangeTableEntryForRelation(parser, table, mode, alias, false, is_read);
            pg_sys::table_close(table, pg_sys::NoLock as _);
            (*item).p_rte
        };
        let alias = pg_sys::makeAlias((*(*entry).eref).aliasname, null_mut());
        let (heap, table) =
            (add(source.heap.table, alias, true), add(source.table, null_mut(), false));
        // Only the entry of a transition table has a name here, so it tells ours from a user's.
        (*heap).enrname = pg_sys::pstrdup(c"pg_ring".as_ptr());

        let column = |number: i32, type_id| {
            pg_sys::makeVar(1, number as i16, type_id, -1, Oid::INVALID, 0).cast::<Expr>()
        };
        let until = || column(VISIBLE_UNTIL_COLUMN, pg_sys::INT8OID);
        let has_ttl = pg_sys::makeBoolConst(source.has_ttl, false).cast();
        let columns = [
            column(ID_COLUMN, pg_sys::UUIDOID),
            column(DOC_COLUMN, pg_sys::JSONBOID),
            call(c"copy_expiry", &[until(), has_ttl], pg_sys::TIMESTAMPTZOID),
        ];
        let target = |(number, value)| pg_sys::makeTargetEntry(value, number, null_mut(), false);
        let compare = |column: *mut Expr, operator: u32, with: *mut Expr| {
            let (operator, none) = (operator.into(), Oid::INVALID);
            pg_sys::make_opclause(operator, pg_sys::BOOLOID, false, column, with, none, none)
        };
        let never = (NEVER as i64).into_datum().expect("a number is never null");
        let never = pg_sys::makeConst(pg_sys::INT8OID, -1, Oid::INVALID, 8, never, false, true);
        let is_visible = pg_sys::make_orclause(list_of([
            compare(until(), EQUAL, never.cast()),
            compare(until(), GREATER, call(c"copy_clock", &[], pg_sys::INT8OID)),
        ]));
        let versions = || column(VERSIONS_COLUMN, pg_sys::BYTEAOID);
        let unknown = (&[FIRST_UNKNOWN_FORMAT][..]).into_datum().expect("bytes are never null");
        let unknown =
            pg_sys::makeConst(pg_sys::BYTEAOID, -1, Oid::INVALID, -1, unknown, false, false);
        let is_known = pg_sys::make_orclause(list_of([
            compare(versions(), LESS, unknown.cast()),
            call(c"check_copy", &[versions()], pg_sys::BOOLOID),
        ]));
        let needed = &*tables::requirement_of(query, entry);
        let id = i32::from(row::ID) - pg_sys::FirstLowInvalidHeapAttributeNumber;
        let others = pg_sys::bms_del_member(pg_sys::bms_copy(needed.selectedCols), id);
        let condition = match pg_sys::bms_next_member(others, -1) < 0 {
            true => is_visible,
            false => pg_sys::make_andclause(list_of([is_visible, is_known])),
        };
        let from = new_node(pg_sys::RangeTblRef { type_: NodeTag::T_RangeTblRef, rtindex: 1 });
        let subquery = new_node(Query {
            type_: NodeTag::T_Query,
            commandType: pg_sys::CmdType::CMD_SELECT,
            canSetTag: true,
            jointree: pg_sys::makeFromExpr(list_of([from]), condition.cast()),
            targetList: list_of((1..).zip(columns).map(target)),
            ..Default::default()
        });
        tables::take_range_table(subquery, parser);

        let kept = &mut *tables::requirement_of(subquery, table);
        (kept.checkAsUser, kept.selectedCols) = (needed.checkAsUser, needed.selectedCols);
        (*tables::requirement_of(subquery, heap)).checkAsUser = role::id_of(c"ring_owner");
        *entry = RangeTblEntry {
            type_: NodeTag::T_RangeTblEntry,
            rtekind: pg_sys::RTEKind::RTE_SUBQUERY,
            subquery,
            alias: (*entry).alias,
            eref: (*entry).eref,
            inFromCl: (*entry).inFromCl,
            ..Default::default()
        };
    }
}

unsafe fn call(name: &CStr, arguments: &[*mut Expr], result: Oid) -> *mut Expr {
    // SAFETY: callers pass live expressions, of the types that the function takes.
    unsafe {
        let types = Vec::from_iter(arguments.iter().map(|it| pg_sys::exprType(it.cast())));
        let function = pg::catalog::function(c"ring", name, &types);
        let (arguments, none) = (list_of(arguments.iter().copied()), Oid::INVALID);
        let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
        pg_sys::makeFuncExpr(function, result, arguments, none, none, form).cast()
    }
}

/// Whether the relation is a heap that stands in for a collection's table.
///
/// # Safety
/// Both are the planner's live structures, and `rel` has an entry.
pub unsafe fn stands_in(root: *mut PlannerInfo, rel: *mut RelOptInfo) -> bool {
    // SAFETY: the caller's promise.
    unsafe { is_stand_in(&**(*root).simple_rte_array.add((*rel).relid as usize)) }
}

pub fn is_stand_in(entry: &RangeTblEntry) -> bool {
    entry.rtekind == pg_sys::RTEKind::RTE_RELATION && !entry.enrname.is_null()
}

/// Offers the index on ids as unique, and users' indexes as they were declared, and no other. The
/// predicate of those begins with two conditions, which every row meets if the plan is admitted.
///
/// # Safety
/// Both are live, and `rel` [stands in](stands_in).
pub unsafe fn offer_indexes(root: *mut PlannerInfo, rel: *mut RelOptInfo) {
    // SAFETY: the caller's promise. The predicates are the planner's own copies.
    let offer = |&index: &*mut pg_sys::IndexOptInfo| unsafe {
        let index = &mut *index;
        if xact::promises_isolation() && !snapshot::sees_index(index.indexoid) {
            // A cached plan is then made again in a later transaction.
            (*(*root).glob).transientPlan = true;
            return false;
        }
        match &items::<pg_sys::Node>(index.indpred)[..] {
            [] if *index.indexkeys == ID_COLUMN => index.unique = true,
            [flag, _, declared @ ..] if is_a(*flag, NodeTag::T_Var) => {
                index.indpred = list_of(declared.iter().copied());
                if declared.is_empty() {
                    index.tuples = (*rel).tuples;
                }
            }
            _ => return false,
        }
        true
    };
    // SAFETY: the caller's promise.
    unsafe { (*rel).indexlist = list_of(items((*rel).indexlist).into_iter().filter(offer)) };
}

/// A scan tests its cheapest condition first, and no other may see an expired or unknown document.
///
/// # Safety
/// `rel` is live, and [stands in](stands_in).
pub unsafe fn hide_dead_rows_first(rel: *mut RelOptInfo) {
    // SAFETY: the caller's promise. Users' expressions cannot name those columns in an `OR` of this shape.
    unsafe {
        for condition in items::<pg_sys::RestrictInfo>((*rel).baserestrictinfo) {
            if is_a((*condition).clause.cast(), NodeTag::T_BoolExpr)
                && let [first, _] =
                    items((*(*condition).clause.cast::<pg_sys::BoolExpr>()).args)[..]
                && is_a(first, NodeTag::T_OpExpr)
                && let [column, _] = items((*first.cast::<pg_sys::OpExpr>()).args)[..]
                && is_a(column, NodeTag::T_Var)
                && [VISIBLE_UNTIL_COLUMN, VERSIONS_COLUMN]
                    .contains(&(*column.cast::<pg_sys::Var>()).varattno.into())
            {
                (*condition).eval_cost = pg_sys::QualCost { startup: 0.0, per_tuple: -1e-9 };
            }
        }
    }
}
