//! Makes the plan of a scan, once its path is chosen. Postgres applies every filter to the rows
//! that come back, whatever the replicas have done with it.

use std::cell::Cell;
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Oid, PlannerInfo, RelOptInfo, RestrictInfo};
use serde::{Deserialize, Serialize};

use super::grouping::{self, Grouping};
use super::limit::Limit;
use super::locking::Locking;
use super::node;
use super::paths::seems_indexed;
use super::probe::{Probe, Subject};
use super::pushdown::{Template, Translation};
use super::quals::Finder;
use super::top::Top;
use crate::pg::nodes::{items, list_of, pack, unpack};
use crate::runtime::error::unsupported;
use crate::storage::catalog::{self, Found};
use crate::table::images::Keep;
use crate::table::row;

thread_local! {
    /// Set by each plan that narrows its scan by a field of a key or a partition.
    pub static ROUTED_BY_FIELD: Cell<bool> = const { Cell::new(false) };
}

/// What the executor needs. The values of its parts come from the plan's expressions, in this order.
/// If there is a `top`, the last expression is its sort key.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub table: u32,
    pub probes: Vec<Probe>,
    pub conditions: Vec<Template>,
    pub top: Option<Top>,
    /// With the position of its first value. There is none unless `conditions` has all of the table's.
    pub limit: Option<(usize, Limit)>,
    pub grouping: Option<Grouping>,
    pub needs_doc: bool,
    /// What to keep of each row, if the executor may come back to it by its TID.
    pub images: Option<Keep>,
    pub locking: Option<Locking>,
    /// The positions of the values that are looked up by id, by key or in an index.
    pub keys: Vec<usize>,
}

impl Plan {
    /// A plan for the rows that meet these clauses, and its expressions.
    ///
    /// # Safety
    /// `clauses` is a list of `RestrictInfo`.
    pub unsafe fn for_clauses(
        table: Oid,
        collection: &Found,
        finder: &Finder,
        clauses: *mut List,
    ) -> (Plan, Vec<*mut pg_sys::Node>) {
        // SAFETY: the caller's promise.
        unsafe {
            let (probes, mut values): (Vec<_>, Vec<_>) = finder.probes(clauses).into_iter().unzip();
            if probes.iter().any(|probe: &Probe| probe.subject != Subject::Id) {
                ROUTED_BY_FIELD.set(true);
            }
            let (mut conditions, mut keys) = (Vec::new(), Vec::from_iter(0..values.len()));
            for info in items::<RestrictInfo>(clauses) {
                // A scan that has its ids sends no condition, so this one's value need not be worked out twice.
                let gives_ids = |(probe, _): (Probe, _)| probe.subject == Subject::Id;
                if !finder.probe((*info).clause.cast()).is_some_and(gives_ids)
                    && let Some(translation) = Translation::of(finder, (*info).clause.cast())
                {
                    if seems_indexed(finder, &collection.indexes, (*info).clause.cast()) {
                        keys.extend((values.len()..).take(translation.values.len()));
                    }
                    conditions.push(translation.template);
                    values.extend(translation.values);
                }
            }
            (
                Plan {
                    table: table.to_u32(),
                    probes,
                    conditions,
                    top: None,
                    limit: None,
                    grouping: None,
                    needs_doc: true,
                    images: None,
                    locking: None,
                    keys,
                },
                values,
            )
        }
    }

    /// # Safety
    /// `scan` was made by [`make_plan`].
    pub unsafe fn of(scan: *const pg_sys::CustomScan) -> Plan {
        // SAFETY: the caller's promise: the private list is what `to_list` made.
        unsafe { unpack(items((*scan).custom_private)[0]) }
    }

    pub fn to_list(&self) -> *mut List {
        list_of([pack(self)])
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn make_plan(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    path: *mut pg_sys::CustomPath,
    targets: *mut List,
    clauses: *mut List,
    _children: *mut List,
) -> *mut pg_sys::Plan {
    // SAFETY: the planner passes its live structures, and null is the empty list.
    unsafe {
        if (*rel).reloptkind == pg_sys::RelOptKind::RELOPT_UPPER_REL {
            return grouping::make_plan(root, path, targets);
        }
        let table = (**(*root).simple_rte_array.add((*rel).relid as usize)).relid;
        let collection = catalog::collection_behind(table);
        let finder = Finder::new(root, rel, collection.identity());
        let (mut plan, mut values) = Plan::for_clauses(table, &collection, &finder, clauses);
        let filters = pg_sys::extract_actual_clauses(clauses, false);
        if items(filters).into_iter().any(|it| pgrx::is_a(it, pg_sys::NodeTag::T_CurrentOfExpr)) {
            unsupported("WHERE CURRENT OF cannot name a row of a collection")
                .hint("Fetch the row's id, and name it by that.")
                .raise();
        }
        let mut sort_key = None;
        if let Some((top, mut its_values)) = Top::find(root, rel, &finder, filters) {
            (plan.top, sort_key) = (Some(top), its_values.pop());
            values.extend(its_values);
        }
        if plan.conditions.len() == items::<RestrictInfo>(clauses).len()
            && let Some((limit, its_values)) = Limit::find(root, rel, &finder, filters)
        {
            plan.limit = Some((values.len(), limit));
            values.extend(its_values);
        }
        values.extend(sort_key);
        let mut used = null_mut();
        for expressions in [(*(*rel).reltarget).exprs, filters] {
            pg_sys::pull_varattnos(expressions.cast(), (*rel).relid, &raw mut used);
        }
        let uses = |column: i16| {
            pg_sys::bms_is_member(
                i32::from(column) - pg_sys::FirstLowInvalidHeapAttributeNumber,
                used,
            )
        };
        // Column 0 is the whole row.
        plan.needs_doc = uses(row::DOC) || uses(0);
        let query = &*(*root).parse;
        let needs_old_doc = query.resultRelation as pg_sys::Index == (*rel).relid
            && (query.commandType != pg_sys::CmdType::CMD_DELETE || !query.returningList.is_null());
        plan.images = uses(pg_sys::SelfItemPointerAttributeNumber as i16)
            .then_some(if plan.needs_doc || needs_old_doc { Keep::Whole } else { Keep::Versions });
        plan.locking = Locking::of(root, rel, &plan.probes);
        let scan = pg_sys::CustomScan {
            custom_exprs: list_of(values),
            custom_private: plan.to_list(),
            ..Default::default()
        };
        node::new_plan(targets, filters, (*rel).relid, scan)
    }
}
