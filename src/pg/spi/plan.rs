//! How Postgres would run one of our statements, read from the planner's own tree.
//!
//! Nothing is executed, and nothing that points into the tree leaves this module. The storage layer
//! calls it to find out which index can serve a query.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, List, Node, NodeTag, Oid, Plan};

use super::{Arguments, TextArgument, connected, prepare};
use crate::pg::{copy_c_string, items, types};

#[derive(Default)]
pub struct PlanSummary {
    pub scans: Vec<IndexUse>,
    pub has_sort: bool,
}

pub struct IndexUse {
    pub index: Oid,
    /// The table's columns that the index is searched by. Empty if the whole index is read.
    pub searched_columns: Vec<String>,
}

/// Plans a query for these specific values, as [`super::query_once`] would.
pub fn summary_of<A: Arguments>(sql: &str, arguments: A, more: &[TextArgument]) -> PlanSummary {
    let type_ids: Vec<Oid> =
        A::types().into_iter().chain(more.iter().map(|it| it.type_id)).collect();
    // SAFETY: SPI is connected, so all that is made here lasts until the closure ends. The list of
    // parameters has room for each value, and the statement is prepared for exactly their types. A
    // plan that is not saved takes no resource owner.
    connected(|| unsafe {
        let parse = |it: &TextArgument| Some(types::parse(it.type_id, it.text.as_ref()?));
        let values = arguments.datums().into_iter().map(Some).chain(more.iter().map(parse));
        let parameters = pg_sys::makeParamList(type_ids.len() as i32);
        for (at, (value, &ptype)) in values.zip(&type_ids).enumerate() {
            (*parameters).params.as_mut_ptr().add(at).write(pg_sys::ParamExternData {
                value: value.unwrap_or(0.into()),
                isnull: value.is_none(),
                pflags: pg_sys::PARAM_FLAG_CONST as u16,
                ptype,
            });
        }
        let prepared = prepare(sql, type_ids, pg_sys::CURSOR_OPT_CUSTOM_PLAN);
        let source = items(pg_sys::SPI_plan_get_plan_sources(prepared))[0];
        let cached = pg_sys::GetCachedPlan(source, parameters, null_mut(), null_mut());
        let mut summary = PlanSummary::default();
        summary.add((*items::<pg_sys::PlannedStmt>((*cached).stmt_list)[0]).planTree);
        pg_sys::ReleaseCachedPlan(cached, null_mut());
        summary
    })
}

impl PlanSummary {
    /// Adds the index scans and sorts under `plan`. It handles only the nodes that a single-table
    /// query can have.
    ///
    /// # Safety
    /// `plan` is null or a live node of a finished plan.
    unsafe fn add(&mut self, plan: *mut Plan) {
        // SAFETY: the caller's promise. A node is read only as the type that its tag names.
        unsafe {
            let Some(node) = plan.as_ref() else { return };
            let mut children = vec![node.lefttree, node.righttree];
            match node.type_ {
                NodeTag::T_Sort | NodeTag::T_IncrementalSort => self.has_sort = true,
                NodeTag::T_IndexScan => {
                    let scan = &*plan.cast::<pg_sys::IndexScan>();
                    self.add_scan(scan.indexid, columns_in(scan.indexqualorig));
                }
                NodeTag::T_BitmapIndexScan => {
                    let scan = &*plan.cast::<pg_sys::BitmapIndexScan>();
                    self.add_scan(scan.indexid, columns_in(scan.indexqualorig));
                }
                NodeTag::T_IndexOnlyScan => {
                    // The conditions refer to the index's columns, which `indextlist` maps to the
                    // table's.
                    let scan = &*plan.cast::<pg_sys::IndexOnlyScan>();
                    let held = items::<pg_sys::TargetEntry>(scan.indextlist);
                    let searched = columns_in(scan.indexqual).into_iter();
                    let of_table =
                        searched.flat_map(|at| columns_in((*held[at as usize - 1]).expr));
                    self.add_scan(scan.indexid, of_table.collect());
                }
                NodeTag::T_BitmapAnd => {
                    children.extend(items((*plan.cast::<pg_sys::BitmapAnd>()).bitmapplans));
                }
                NodeTag::T_BitmapOr => {
                    children.extend(items((*plan.cast::<pg_sys::BitmapOr>()).bitmapplans));
                }
                NodeTag::T_SubqueryScan => {
                    children.push((*plan.cast::<pg_sys::SubqueryScan>()).subplan);
                }
                _ => {}
            }
            children.into_iter().for_each(|child| self.add(child));
        }
    }

    fn add_scan(&mut self, index: Oid, columns: Vec<i16>) {
        // SAFETY: catalog look-ups of an index that the planner has locked. A name is null or
        // valid.
        let name = |column| unsafe {
            copy_c_string(pg_sys::get_attname(pg_sys::IndexGetRelation(index, false), column, true))
        };
        let searched_columns = columns.into_iter().filter_map(name).collect();
        self.scans.push(IndexUse { index, searched_columns });
    }
}

/// The numbers of the columns that an expression mentions.
///
/// # Safety
/// `expression` is null, or a live expression or [`List`] of them, with no aggregate.
unsafe fn columns_in<T>(expression: *mut T) -> Vec<i16> {
    // SAFETY: the caller's promise. With no flags, the result is a list of variables.
    unsafe {
        let variables: *mut List = pg_sys::pull_var_clause(expression.cast::<Node>(), 0);
        items::<pg_sys::Var>(variables).into_iter().map(|variable| (*variable).varattno).collect()
    }
}
