//! Finds out whether a query only filters, sorts and limits one collection, so that replicas need give
//! only their first rows.

use pgrx::pg_sys::{self, Node, Oid, PlannerInfo, RelOptInfo};
use ring_core::query::Order;
use ring_core::query::filter::ValueContent;
use serde::{Deserialize, Serialize};

use super::pushdown::{Template, Translation, has_default_collation};
use super::quals::Finder;
use crate::pg::nodes::items;

/// For more rows than this, reading everything costs little more.
pub const MOST_TOP_N: u32 = 10_000;

/// A limit of which replicas can evaluate the whole order, if there is one.
#[derive(Serialize, Deserialize)]
pub struct Limit {
    keys: Vec<SortKey>,
}

impl Limit {
    /// The expressions are the keys' values, the limit and the offset.
    ///
    /// # Safety
    /// As for [`bounds`].
    pub unsafe fn find(
        root: *mut PlannerInfo,
        rel: *mut RelOptInfo,
        finder: &Finder,
        filters: *mut pg_sys::List,
    ) -> Option<(Limit, Vec<*mut Node>)> {
        // SAFETY: the caller's promise.
        unsafe {
            let (query, bounds) = (&*(*root).parse, bounds(root, rel, finder, filters)?);
            let keys = items(query.sortClause).into_iter().map(|it| SortKey::of(finder, query, it));
            let (keys, values): (Vec<_>, Vec<_>) = keys.collect::<Option<_>>()?;
            let has_ties = query.limitOption == pg_sys::LimitOption::LIMIT_OPTION_WITH_TIES;
            (!has_ties)
                .then(|| (Limit { keys }, values.into_iter().flatten().chain(bounds).collect()))
        }
    }

    pub fn fill_in(
        &self,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Option<(u32, Vec<Order>)> {
        let order = self.keys.iter().map(|key| key.fill_in(values)).collect::<Option<_>>()?;
        Some((rows_wanted(values)?, order))
    }
}

#[derive(Serialize, Deserialize)]
pub struct SortKey {
    by: Template,
    descending: bool,
    nulls_first: bool,
}

impl SortKey {
    /// With the expressions for its values.
    ///
    /// # Safety
    /// The clause is one of that live query's.
    pub unsafe fn of(
        finder: &Finder,
        query: &pg_sys::Query,
        clause: *mut pg_sys::SortGroupClause,
    ) -> Option<(SortKey, Vec<*mut Node>)> {
        // SAFETY: the caller's promise.
        unsafe {
            let key = pg_sys::get_sortgroupclause_expr(clause, query.targetList);
            let pg_sys::SortGroupClause { sortop, nulls_first, .. } = *clause;
            let name = std::ffi::CStr::from_ptr(pg_sys::get_opname(sortop));
            let Translation { template: mut by, values, .. } = Translation::of(finder, key)?;
            by.orders_text |= pg_sys::exprCollation(key) != Oid::INVALID
                || pg_sys::exprType(key) == pg_sys::JSONBOID;
            let is_usual =
                sortop.to_u32() < pg_sys::FirstNormalObjectId && [c"<", c">"].contains(&name);
            (is_usual && has_default_collation(key))
                .then(|| (SortKey { by, descending: name == c">", nulls_first }, values))
        }
    }

    pub fn fill_in(
        &self,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Option<Order> {
        Some(Order {
            by: self.by.fill_in(values)?,
            descending: self.descending,
            nulls_first: self.nulls_first,
        })
    }
}

/// The expressions for the limit and the offset, if they count this table's rows.
///
/// # Safety
/// The arguments are the planner's live structures, and `filters` all the table's conditions.
pub unsafe fn bounds(
    root: *mut PlannerInfo,
    rel: *mut RelOptInfo,
    finder: &Finder,
    filters: *mut pg_sys::List,
) -> Option<[*mut Node; 2]> {
    // SAFETY: the caller's promise.
    unsafe {
        let query = &*(*root).parse;
        let reshapes =
            query.hasAggs || query.hasWindowFuncs || query.hasTargetSRFs || (*root).hasHavingQual;
        let clauses = [query.groupClause, query.groupingSets, query.distinctClause];
        // A row that cannot be locked, or has changed by then, gives its place to the next.
        let is_plain = !reshapes
            && query.rowMarks.is_null()
            && clauses.iter().all(|clause| clause.is_null())
            && pg_sys::bms_equal((*root).all_baserels, (*rel).relids);
        // The conditions run twice: once to count rows, and then in Postgres.
        if !is_plain
            || query.limitCount.is_null()
            || pg_sys::contain_volatile_functions(filters.cast())
            || pg_sys::contain_subplans(filters.cast())
        {
            return None;
        }
        let no_offset = || pg_sys::makeNullConst(pg_sys::INT8OID, -1, Oid::INVALID).cast();
        let bounds = [
            query.limitCount,
            if query.limitOffset.is_null() { no_offset() } else { query.limitOffset },
        ];
        bounds.iter().all(|&it| finder.is_known_in_advance(it)).then_some(bounds)
    }
}

/// Takes the values of the [`bounds`], and gives their sum unless that is too large.
pub fn rows_wanted(values: &mut impl Iterator<Item = Option<ValueContent>>) -> Option<u32> {
    let mut number = |if_null| match values.next()?? {
        ValueContent::One(Some(text)) => text.parse::<u32>().ok(),
        _ => if_null,
    };
    number(None)?.checked_add(number(Some(0))?).filter(|it| (1..=MOST_TOP_N).contains(it))
}
