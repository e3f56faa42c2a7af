//! Plans `count`, `sum`, `avg`, `min` and `max`, with or without `GROUP BY`, as a scan of their own.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Aggref, List, Node, NodeTag, Oid, PlannerInfo, RelOptInfo};
use ring_core::document::identity::Route;
use ring_core::query::filter::{Filter, ValueContent};
use ring_core::query::{Aggregation, Function};
use serde::{Deserialize, Serialize};

use super::node::{self, Estimate};
use super::plan::Plan;
use super::pushdown::{Template, Translation, has_default_collation};
use super::quals::{Finder, forecast};
use super::values::is_dependable;
use crate::pg::errors::keeping_fields;
use crate::pg::nodes::{items, list_of};
use crate::pg::types;
use crate::storage::catalog;
use crate::table::row;

/// Of reading the rows, which the plan that this one competes with must do.
const RELATIVE_COST: f64 = 0.5;

#[derive(Default, Serialize, Deserialize)]
pub struct Grouping {
    groups: Vec<Template>,
    measures: Vec<(Function, Option<Template>)>,
    /// Makes the scan's rows of the partial results in `stored`. It has no text of the user's.
    pub finish: String,
}

impl Grouping {
    pub fn fill_in(
        &self,
        conditions: Vec<Filter>,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Option<Aggregation> {
        let groups =
            self.groups.iter().map(|group| group.fill_in(values)).collect::<Option<_>>()?;
        let measure = |(function, of): &(Function, Option<Template>)| match of {
            Some(of) => Some((*function, Some(of.fill_in(values)?))),
            None => Some((*function, None)),
        };
        let measures = self.measures.iter().map(measure).collect::<Option<_>>()?;
        Some(Aggregation { conditions, groups, measures })
    }
}

/// # Safety
/// These are the planner's live structures for a grouping, whose input is the scan of `table`.
pub unsafe fn add_path(
    root: *mut PlannerInfo,
    table: Oid,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
) {
    // SAFETY: the caller's promise.
    keeping_fields(|| unsafe {
        if pg_sys::bms_num_members((*input).lateral_relids) == 0
            && let Some(private) = describe(root, table, input, output)
        {
            let groups = pg_sys::get_sortgrouplist_exprs(
                (*(*root).parse).groupClause,
                (*(*root).parse).targetList,
            );
            let rows = if groups.is_null() {
                1.0
            } else {
                pg_sys::estimate_num_groups(root, groups, (*input).rows, null_mut(), null_mut())
            };
            let cost = (*(*input).cheapest_total_path).total_cost * RELATIVE_COST;
            node::add_path(
                output,
                null_mut(),
                Estimate { rows, startup: cost, total: cost },
                private,
            );
        }
    })
}

/// # Safety
/// The arguments are those of a `PlanCustomPath` call for a path that [`add_path`] made.
pub unsafe fn make_plan(
    root: *mut PlannerInfo,
    path: *mut pg_sys::CustomPath,
    targets: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: the caller's promise. By now HAVING is a list of conditions.
    unsafe {
        let [plan, values, columns] = items::<List>((*path).custom_private)[..] else {
            unreachable!("a path has three parts")
        };
        let scan = pg_sys::CustomScan {
            custom_exprs: values,
            custom_private: plan,
            custom_scan_tlist: columns,
            ..Default::default()
        };
        node::new_plan(targets, (*(*root).parse).havingQual.cast(), 0, scan)
    }
}

/// The plan, its expressions and the scan's columns, if replicas can evaluate all that is needed.
unsafe fn describe(
    root: *mut PlannerInfo,
    table: Oid,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
) -> Option<*mut List> {
    // SAFETY: the planner's live structures. A node is cast only to the type that its tag names.
    unsafe {
        let query = &*(*root).parse;
        let collection = catalog::collection_behind(table);
        let finder = Finder::new(root, input, collection.identity());
        let clauses = (*input).baserestrictinfo;
        let (mut plan, mut values) = Plan::for_clauses(table, &collection, &finder, clauses);
        let is_narrow =
            forecast(finder.identity, &finder.probes(clauses)).route != Route::Everything;
        if is_narrow
            || !query.groupingSets.is_null()
            || plan.conditions.len() < items::<Node>(clauses).len()
        {
            return None;
        }

        let mut builder = Builder {
            finder: &finder,
            grouping: Grouping::default(),
            values: &mut values,
            columns: Vec::new(),
            outputs: Vec::new(),
        };
        for group in items(pg_sys::get_sortgrouplist_exprs(query.groupClause, query.targetList)) {
            builder.add_group(group)?;
        }
        for used in [(*(*output).reltarget).exprs.cast(), query.havingQual] {
            if cannot_supply(used, (&raw mut builder).cast()) {
                return None;
            }
        }
        let Builder { mut grouping, columns, outputs, .. } = builder;
        // Postgres sees no rows here, so it cannot make up for a condition that is left out.
        if !values.iter().all(|&value| is_dependable(root, value)) {
            return None;
        }
        let positions: Vec<String> =
            (1..=grouping.groups.len()).map(|position| position.to_string()).collect();
        let group_by = if positions.is_empty() { "()".into() } else { positions.join(", ") };
        grouping.finish = format!("SELECT {} FROM stored GROUP BY {group_by}", outputs.join(", "));
        plan.grouping = Some(grouping);
        let columns = (!columns.is_empty())
            .then(|| pg_sys::add_to_flat_tlist(null_mut(), list_of(columns)))?;
        Some(list_of([plan.to_list(), list_of(values), columns]))
    }
}

/// Adds the aggregates in an expression. True if it needs anything else that is not a group, which
/// happens when Postgres has simplified a grouped expression differently in two places.
#[pg_guard]
unsafe extern "C-unwind" fn cannot_supply(node: *mut Node, context: *mut std::ffi::c_void) -> bool {
    // SAFETY: the context is the builder, and a node is cast only to the type that its tag names.
    unsafe {
        let builder = context.cast::<Builder>();
        if node.is_null() || (*builder).has_column(node) {
            return false;
        }
        match (*node).type_ {
            NodeTag::T_Aggref => (*builder).add_aggregate(node.cast()).is_none(),
            NodeTag::T_Var | NodeTag::T_PlaceHolderVar | NodeTag::T_GroupingFunc => true,
            _ => pg_sys::expression_tree_walker(node, Some(cannot_supply), context),
        }
    }
}

struct Builder<'a> {
    finder: &'a Finder<'a>,
    grouping: Grouping,
    values: &'a mut Vec<*mut Node>,
    /// The scan's columns, and the SQL that makes each.
    columns: Vec<*mut Node>,
    outputs: Vec<String>,
}

impl Builder<'_> {
    unsafe fn add_group(&mut self, group: *mut Node) -> Option<()> {
        // SAFETY: the expression is live.
        unsafe {
            if !self.has_column(group) {
                let template =
                    self.translate(group).filter(|_| !self.finder.is_known_in_advance(group))?;
                self.grouping.groups.push(template);
                self.outputs.push(self.last_partial(type_name(pg_sys::exprType(group))?));
                self.columns.push(group);
            }
        }
        Some(())
    }

    unsafe fn add_aggregate(&mut self, call: *mut Aggref) -> Option<()> {
        // SAFETY: the aggregate is live, and its arguments are target entries.
        unsafe {
            let Aggref { aggfnoid, aggtype, args, aggdistinct, aggorder, aggfilter, .. } = *call;
            if aggfnoid.to_u32() >= pg_sys::FirstNormalObjectId
                || !(aggdistinct.is_null() && aggorder.is_null() && aggfilter.is_null())
            {
                return None;
            }
            let of = items::<pg_sys::TargetEntry>(args)
                .first()
                .map(|&entry| (*entry).expr.cast::<Node>());
            let result = type_name(aggtype)?;
            let exact = if aggtype == pg_sys::FLOAT8OID { "float8" } else { "numeric" };
            let output = match CStr::from_ptr(pg_sys::get_func_name(aggfnoid)).to_bytes() {
                b"count" => {
                    // An id is never null.
                    let of = of.filter(|&of| !self.finder.is_column(of, row::ID));
                    format!("coalesce(sum({}), 0)", self.measure(Function::Count, of, "int8")?)
                }
                b"sum" => format!("sum({})", self.measure(Function::Sum, of, exact)?),
                b"avg" => format!(
                    "sum({}) / nullif(sum({}), 0)::{exact}",
                    self.measure(Function::Sum, of, exact)?,
                    self.measure(Function::Count, of, "int8")?
                ),
                b"min" => format!("min({})", self.measure(Function::Min, of, result)?),
                b"max" => format!("max({})", self.measure(Function::Max, of, result)?),
                _ => return None,
            };
            self.outputs.push(format!("({output})::{result}"));
            self.columns.push(call.cast());
        }
        Some(())
    }

    /// Returns the SQL for its partial results.
    unsafe fn measure(
        &mut self,
        function: Function,
        of: Option<*mut Node>,
        type_name: &str,
    ) -> Option<String> {
        let mut template = match of {
            // SAFETY: the expression is live.
            Some(of) => Some(unsafe { self.translate(of) }?),
            None => None,
        };
        template.iter_mut().for_each(|template| template.orders_text |= type_name == "text");
        self.grouping.measures.push((function, template));
        Some(self.last_partial(type_name))
    }

    fn last_partial(&self, type_name: &str) -> String {
        format!("texts[{}]::{type_name}", self.grouping.groups.len() + self.grouping.measures.len())
    }

    unsafe fn translate(&mut self, expression: *mut Node) -> Option<Template> {
        // SAFETY: the expression is live.
        let translation = unsafe {
            Translation::of(self.finder, expression).filter(|_| has_default_collation(expression))
        }?;
        self.values.extend(translation.values);
        Some(translation.template)
    }

    unsafe fn has_column(&self, expression: *mut Node) -> bool {
        // SAFETY: all are live expressions.
        self.columns.iter().any(|column| unsafe { pg_sys::equal(column.cast(), expression.cast()) })
    }
}

fn type_name(id: Oid) -> Option<&'static str> {
    types::all().find(|known| known.id == id).map(|known| known.name)
}
