//! The ways to scan a collection, and their costs: on its own, and once for each row of a join that
//! gives an id, a key, a partition or an indexed value.

use std::ffi::c_void;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, List, Node, Oid, PlannerInfo, RelOptInfo, Relids, RestrictInfo};
use ring_core::cluster::state::Index;
use ring_core::document::identity::Route;
use ring_core::query::filter::{Step, ValueContent};

use super::limit::MOST_TOP_N;
use super::node::{self, Estimate};
use super::probe::Subject;
use super::pushdown::Translation;
use super::quals::{Finder, forecast};
use super::top::Top;
use crate::pg::errors::keeping_fields;
use crate::pg::nodes::{constant_value, items};
use crate::runtime::settings;
use crate::storage::catalog;

/// Postgres's own guess at the share of rows that equal a value.
const ASSUMED_PARTITIONS: f64 = 200.0;
const ASSUMED_LIST_LENGTH: f64 = 10.0;
const COST_PER_ROUND_TRIP: f64 = 5.0;
const COST_PER_INDEX_SEARCH: f64 = 15.0;
const COST_PER_ROW: f64 = 0.2;
const COST_PER_ROW_TESTED: f64 = 0.02;
const COST_OF_A_REFUSAL: f64 = 1e10;

/// # Safety
/// Both are the planner's live structures, and `rel` scans `table`.
pub unsafe fn add(root: *mut PlannerInfo, rel: *mut RelOptInfo, table: Oid) {
    let collection = catalog::collection_behind(table);
    // SAFETY: the caller's promise. The planner's estimates call the query's stable functions.
    keeping_fields(|| unsafe {
        let planner = Planner {
            root,
            rel,
            finder: Finder::new(root, rel, collection.identity()),
            indexes: &collection.indexes,
        };
        let add = |outer, estimate| {
            let parameters = pg_sys::get_baserel_parampathinfo(root, rel, outer);
            node::add_path(rel, parameters, estimate, std::ptr::null_mut());
        };
        let alone = planner.estimate(&[(*rel).baserestrictinfo], (*rel).rows);
        (*rel).rows = alone.rows;
        add((*rel).lateral_relids, planner.under_limit(alone).unwrap_or(alone));
        for outer in planner.join_partners() {
            let joined = &*pg_sys::get_baserel_parampathinfo(root, rel, outer);
            let with_join =
                planner.estimate(&[(*rel).baserestrictinfo, joined.ppi_clauses], joined.ppi_rows);
            if with_join.total < alone.total {
                add(outer, with_join);
            }
        }
    })
}

/// Holds the planner's live structures for one collection.
struct Planner<'a> {
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    finder: Finder<'a>,
    indexes: &'a [Index],
}

impl Planner<'_> {
    /// `rows` is Postgres's guess at how many meet all the clauses.
    unsafe fn estimate(&self, clauses: &[*mut List], rows: f64) -> Estimate {
        // SAFETY: callers pass lists of `RestrictInfo`.
        unsafe {
            let (all, finder) = ((*self.rel).tuples.max(1.0), &self.finder);
            let sightings: Vec<_> = clauses.iter().flat_map(|&list| finder.probes(list)).collect();
            let forecast = forecast(finder.identity, &sightings);
            let places = match &forecast.known {
                Some(known) => finder.identity.spans(known).1.len().max(1) as f64,
                None if sightings.iter().any(|(probe, _)| probe.is_list) => ASSUMED_LIST_LENGTH,
                None => 1.0,
            };
            let conditions = || {
                clauses
                    .iter()
                    .flat_map(|&list| items::<RestrictInfo>(list))
                    .map(|info| (*info).clause.cast())
            };
            let full_scan =
                if settings::allow_full_scan() { COST_PER_ROUND_TRIP } else { COST_OF_A_REFUSAL };
            let (startup, fetched) = match forecast.route {
                Route::Id | Route::Key => (COST_PER_ROUND_TRIP, places),
                Route::Partition => {
                    (COST_PER_ROUND_TRIP, places * (all / ASSUMED_PARTITIONS).max(1.0))
                }
                Route::Everything
                    if conditions().any(|condition| self.seems_indexed(condition)) =>
                {
                    (COST_PER_INDEX_SEARCH, rows)
                }
                Route::Everything
                    if conditions()
                        .any(|condition| Translation::of(finder, condition).is_some()) =>
                {
                    (full_scan + all * COST_PER_ROW_TESTED, rows)
                }
                Route::Everything => (full_scan, all),
            };
            let per_row = COST_PER_ROW + (*self.rel).baserestrictcost.per_tuple;
            Estimate {
                rows: rows.min(fetched),
                startup,
                total: startup + per_row * fetched.min(all),
            }
        }
    }

    /// The lower estimate for a scan that reads only the first rows of an order. Costed as the `whole`
    /// scan, a query of a few milliseconds would spend many more on JIT compilation.
    unsafe fn under_limit(&self, whole: Estimate) -> Option<Estimate> {
        // SAFETY: the planner's live structures, and an expression from them.
        unsafe {
            let wanted = Some((*self.root).limit_tuples)
                .filter(|wanted| (1.0..=MOST_TOP_N.into()).contains(wanted))?;
            let filters = pg_sys::extract_actual_clauses((*self.rel).baserestrictinfo, false);
            let sort_key = Top::find(self.root, self.rel, &self.finder, filters)?.1.pop()?;
            let startup = if self.seems_indexed(sort_key) {
                COST_PER_INDEX_SEARCH
            } else {
                whole.startup.max((*self.rel).tuples * COST_PER_ROW_TESTED)
            };
            let rows = whole.rows.min(wanted);
            let total = startup + rows * COST_PER_ROW;
            (total < whole.total).then_some(Estimate { rows, startup, total })
        }
    }

    unsafe fn seems_indexed(&self, expression: *mut Node) -> bool {
        // SAFETY: the expression is live.
        unsafe { seems_indexed(&self.finder, self.indexes, expression) }
    }

    /// The sets of other relations that could give a probe or an index its value.
    unsafe fn join_partners(&self) -> Vec<Relids> {
        /// With no subject, what is wanted is anything indexed.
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
                let ((planner, wanted), expression) =
                    (&*argument.cast::<(&Planner, Option<Subject>)>(), (*member).em_expr.cast());
                if wanted.is_some() {
                    planner.finder.subject_of(expression) == *wanted
                } else {
                    planner.seems_indexed(expression)
                }
            }
        }
        let Planner { root, rel, .. } = *self;
        // SAFETY: the planner's live structures.
        unsafe {
            let mut clauses = items::<RestrictInfo>((*rel).joininfo);
            // Most equalities between tables are kept as equivalence classes, and not as clauses.
            let fields = self.finder.identity.fields().iter().cloned().map(Subject::Field);
            for subject in fields.chain([Subject::Id]).map(Some).chain([None]) {
                let mut argument = (self, subject);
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
                let condition = (*clause).clause.cast();
                if pg_sys::join_clause_is_movable_to(clause, rel)
                    && (self.finder.probe(condition).is_some() || self.seems_indexed(condition))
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
}

/// Whether an index mentions the field that the expression looks at. Only its values, when the
/// scan starts, tell for sure.
///
/// # Safety
/// `expression` is live.
pub unsafe fn seems_indexed(finder: &Finder, indexes: &[Index], expression: *mut Node) -> bool {
    // SAFETY: the expression is live, and so are the values in it.
    let first_use = || unsafe {
        let Translation { template, values, .. } = Translation::of(finder, expression)?;
        let at = template.steps.iter().position(|step| *step == Step::Doc)?;
        let earlier =
            template.steps[..at].iter().filter(|step| matches!(step, Step::Value(_))).count();
        let searches_whole = matches!(template.steps.get(at + 2), Some(Step::Apply(name)) if name.starts_with(['@', '?']));
        Some((searches_whole, constant_value(*values.get(earlier)?)))
    };
    let Some((searches_whole, name)) = (!indexes.is_empty()).then(first_use).flatten() else {
        return false;
    };
    let mention = match name {
        Some(ValueContent::One(Some(name))) => format!("'{name}'"),
        Some(ValueContent::Array(Some(path))) => {
            format!("'{{{}", path.into_iter().next().flatten().unwrap_or_default())
        }
        _ => "doc".into(),
    };
    indexes.iter().map(|index| &index.definition).any(|definition| {
        (searches_whole && definition.columns.starts_with("USING gin (doc"))
            || definition
                .predicate
                .iter()
                .chain([&definition.columns])
                .any(|text| text.contains(&mention))
    })
}
