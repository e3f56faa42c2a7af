//! Plans a scan: by id, key or partition where the filters or a join give one, and otherwise over
//! the whole collection. Postgres applies every filter to the rows that come back.

use std::ffi::c_void;
use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, List, LockClauseStrength, Oid, PlannerInfo, RelOptInfo, Relids, RestrictInfo,
};
use pgrx::{FromDatum, IntoDatum, pg_guard};
use ring_core::codec;
use ring_core::identity::Route;
use serde::{Deserialize, Serialize};

use super::grouping::{self, Grouping};
use super::nodes::{items, list_of};
use super::probe::{Probe, Subject};
use super::pushdown::{Template, Translation};
use super::quals::{Finder, Sighting, forecast};
use super::row;
use super::top::Top;
use crate::error::unsupported;
use crate::pg::compat;
use crate::settings;
use crate::store::catalog;

/// Before `ANALYZE`, assume enough rows that the planner avoids scanning them all.
const ASSUMED_ROWS: f64 = 100_000.0;
/// Postgres's own guess at the share of rows that equal a value.
const ASSUMED_PARTITIONS: f64 = 200.0;
const ASSUMED_LIST_LENGTH: f64 = 10.0;
const COST_PER_ROUND_TRIP: f64 = 5.0;
const COST_PER_ROW: f64 = 0.2;
const COST_PER_ROW_TESTED: f64 = 0.02;
const COST_OF_A_REFUSAL: f64 = 1e10;

/// What the executor needs. The values of its parts come from the plan's expressions, in this order.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub table: u32,
    pub probes: Vec<Probe>,
    pub conditions: Vec<Template>,
    pub top: Option<Top>,
    pub grouping: Option<Grouping>,
    pub needs_doc: bool,
}

impl Plan {
    /// A plan for the rows that meet these clauses, and its expressions.
    ///
    /// # Safety
    /// `clauses` is a list of `RestrictInfo`.
    pub unsafe fn for_clauses(
        table: Oid,
        finder: &Finder,
        clauses: *mut List,
    ) -> (Plan, Vec<*mut pg_sys::Node>) {
        // SAFETY: the caller's promise.
        unsafe {
            let (probes, mut values): (Vec<_>, Vec<_>) = finder.probes(clauses).into_iter().unzip();
            let mut conditions = Vec::new();
            for info in items::<RestrictInfo>(clauses) {
                if let Some(translation) = Translation::of(finder, (*info).clause.cast()) {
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
                    grouping: None,
                    needs_doc: true,
                },
                values,
            )
        }
    }

    /// # Safety
    /// `scan` was made by [`make_plan`].
    pub unsafe fn of(scan: *const pg_sys::ForeignScan) -> Plan {
        // SAFETY: the caller's promise: the private list is one bytea constant.
        let bytes = unsafe {
            Vec::<u8>::from_datum(
                (*items::<pg_sys::Const>((*scan).fdw_private)[0]).constvalue,
                false,
            )
        };
        codec::decode(&bytes.unwrap_or_default()).expect("a plan is read by the code that wrote it")
    }

    /// Postgres copies plans, so this must be a node.
    pub fn to_list(&self) -> *mut List {
        let bytes = (&codec::encode(self)[..]).into_datum().expect("bytes are never null");
        // SAFETY: the arguments describe a bytea.
        list_of([unsafe {
            pg_sys::makeConst(pg_sys::BYTEAOID, -1, Oid::INVALID, -1, bytes, false, false)
        }])
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn estimate_size(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    table: Oid,
) {
    let collection = catalog::collection_behind(table);
    // SAFETY: the planner passes its live structures.
    unsafe {
        if (*rel).tuples < 0.0 {
            (*rel).tuples = ASSUMED_ROWS;
        }
        pg_sys::set_baserel_size_estimates(root, rel);
        let finder = Finder::new(root, rel, collection.identity());
        let (_, fetched) = rows_fetched(&finder, rel, &finder.probes((*rel).baserestrictinfo));
        (*rel).rows = (*rel).rows.min(fetched);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn add_paths(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    table: Oid,
) {
    let collection = catalog::collection_behind(table);
    // SAFETY: the planner passes its live structures.
    unsafe {
        let finder = Finder::new(root, rel, collection.identity());
        let own = finder.probes((*rel).baserestrictinfo);
        let mut alone = rows_fetched(&finder, rel, &own);
        let is_sent =
            |&info: &*mut RestrictInfo| Translation::of(&finder, (*info).clause.cast()).is_some();
        if alone.0 == Route::Everything && items((*rel).baserestrictinfo).iter().any(is_sent) {
            // Which filter is sent, and whether an index serves it, is known only with its values.
            let tested = if collection.indexes.is_empty() { (*rel).tuples } else { 0.0 };
            alone.1 = (*rel).rows + tested * COST_PER_ROW_TESTED / COST_PER_ROW;
        }
        add_path(root, rel, (*rel).lateral_relids, (*rel).rows, alone);
        for outer in join_partners(root, rel, &finder) {
            let joined = &*pg_sys::get_baserel_parampathinfo(root, rel, outer);
            let with_join = rows_fetched(
                &finder,
                rel,
                &[own.clone(), finder.probes(joined.ppi_clauses)].concat(),
            );
            if with_join < alone {
                add_path(root, rel, outer, joined.ppi_rows.min(with_join.1), with_join);
            }
        }
    }
}

unsafe fn add_path(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    outer: Relids,
    rows: f64,
    (route, fetched): (Route, f64),
) {
    // SAFETY: the planner's live structure. A scan that brings less has a filter, and perhaps an index.
    let is_full = route == Route::Everything && fetched >= unsafe { (*rel).tuples };
    let is_refused = is_full && !settings::allow_full_scan();
    let startup = if is_refused { COST_OF_A_REFUSAL } else { COST_PER_ROUND_TRIP };
    // SAFETY: the planner's live structures.
    unsafe {
        let per_row = COST_PER_ROW + (*rel).baserestrictcost.per_tuple;
        pg_sys::add_path(
            rel,
            compat::foreign_scan_path(root, rel, outer, rows, startup, startup + per_row * fetched),
        );
    }
}

/// The route that these probes allow, and how many rows it is likely to bring.
unsafe fn rows_fetched(
    finder: &Finder,
    rel: *mut RelOptInfo,
    sightings: &[Sighting],
) -> (Route, f64) {
    // SAFETY: the planner's live structures.
    let (forecast, all) = unsafe { (forecast(finder.identity, sightings), (*rel).tuples) };
    let places = match &forecast.known {
        Some(known) => finder.identity.spans(known).1.len() as f64,
        None if sightings.iter().any(|(probe, _)| probe.is_list) => ASSUMED_LIST_LENGTH,
        None => 1.0,
    };
    let rows = match forecast.route {
        Route::Id | Route::Key => places,
        Route::Partition => places * (all / ASSUMED_PARTITIONS).max(1.0),
        Route::Everything => all,
    };
    (forecast.route, rows.min(all).max(1.0))
}

/// The sets of other relations that could give a probe its value.
unsafe fn join_partners(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    finder: &Finder,
) -> Vec<Relids> {
    #[pg_guard]
    unsafe extern "C-unwind" fn is_wanted(
        _root: *mut PlannerInfo,
        _rel: *mut RelOptInfo,
        _class: *mut pg_sys::EquivalenceClass,
        member: *mut pg_sys::EquivalenceMember,
        argument: *mut c_void,
    ) -> bool {
        // SAFETY: the argument is the pair that is passed below, and the member is live.
        unsafe {
            let (finder, wanted) = &*argument.cast::<(&Finder, Subject)>();
            finder.subject_of((*member).em_expr.cast()).as_ref() == Some(wanted)
        }
    }
    // SAFETY: the planner's live structures.
    unsafe {
        let mut clauses = items::<RestrictInfo>((*rel).joininfo);
        // Most equalities between tables are kept as equivalence classes, and not as clauses.
        for subject in
            finder.identity.fields().iter().cloned().map(Subject::Field).chain([Subject::Id])
        {
            let mut argument = (finder, subject);
            let (argument, barred) = ((&raw mut argument).cast(), (*rel).lateral_referencers);
            clauses.extend(items(pg_sys::generate_implied_equalities_for_column(
                root,
                rel,
                Some(is_wanted),
                argument,
                barred,
            )));
        }
        let mut partners: Vec<Relids> = Vec::new();
        for clause in clauses {
            if pg_sys::join_clause_is_movable_to(clause, rel)
                && finder.probe((*clause).clause.cast()).is_some()
            {
                let all = pg_sys::bms_union((*clause).clause_relids, (*rel).lateral_relids);
                let outer = pg_sys::bms_del_member(all, (*rel).relid as i32);
                if pg_sys::bms_num_members(outer) > 0
                    && !partners.iter().any(|&seen| pg_sys::bms_equal(seen, outer))
                {
                    partners.push(outer);
                }
            }
        }
        partners
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn make_plan(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    table: Oid,
    path: *mut pg_sys::ForeignPath,
    targets: *mut List,
    clauses: *mut List,
    outer_plan: *mut pg_sys::Plan,
) -> *mut pg_sys::ForeignScan {
    // SAFETY: the planner passes its live structures, and null is the empty list.
    unsafe {
        if (*rel).reloptkind == pg_sys::RelOptKind::RELOPT_UPPER_REL {
            return grouping::make_plan(root, path, targets);
        }
        let collection = catalog::collection_behind(table);
        let finder = Finder::new(root, rel, collection.identity());
        let (mut plan, mut values) = Plan::for_clauses(table, &finder, clauses);
        let filters = pg_sys::extract_actual_clauses(clauses, false);
        if let Some((top, its_values)) = Top::find(root, rel, &finder, filters) {
            plan.top = Some(top);
            values.extend(its_values);
        }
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
        let private = plan.to_list();
        pg_sys::make_foreignscan(
            targets,
            filters,
            (*rel).relid,
            list_of(values),
            private,
            null_mut(),
            null_mut(),
            outer_plan,
        )
    }
}

/// Postgres would accept `FOR UPDATE` on a foreign table and lock nothing.
#[pg_guard]
pub extern "C-unwind" fn row_mark_type(
    _entry: *mut pg_sys::RangeTblEntry,
    strength: LockClauseStrength::Type,
) -> pg_sys::RowMarkType::Type {
    if strength != LockClauseStrength::LCS_NONE {
        unsupported("documents cannot be locked with FOR UPDATE or FOR SHARE")
            .detail("Any node may write any document, and the last write wins.")
            .raise();
    }
    pg_sys::RowMarkType::ROW_MARK_COPY
}
