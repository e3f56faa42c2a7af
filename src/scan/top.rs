//! `ORDER BY … LIMIT`: reads only the band of values in which the first rows lie.
//!
//! Replicas name their leading values, and the n-th of those becomes a bound. The scan then asks
//! for everything up to the bound, as it would for any filter, and Postgres sorts what comes. If
//! fewer than n rows are in the band, because a hint was stale, a wider one is read. So the hints
//! decide only how much is read, and neither a stale replica nor its collation can spoil the order.

use std::collections::HashSet;

use pgrx::pg_sys::{self, Node, PlannerInfo, RelOptInfo};
use ring_core::coordinator::query;
use ring_core::document::identity::Route;
use ring_core::query::filter::{Filter, ValueContent};
use ring_core::query::{Order, TopN};
use serde::{Deserialize, Serialize};

use super::choice::{Choice, can_choose_index};
use super::limit::{MOST_TOP_N, SortKey, bounds, rows_wanted};
use super::quals::Finder;
use crate::pg::nodes::items;
use crate::pg::types;
use crate::runtime::error::OrRaise;
use crate::storage::catalog::Found;
use crate::storage::{self, top_n};
use crate::txn::host;

const WIDENING: u32 = 8;

#[derive(Serialize, Deserialize)]
pub struct Top {
    by: SortKey,
    type_name: String,
    /// The function that says whether one value comes before another, and its collation.
    pub precedes: (u32, u32),
}

impl Top {
    /// If the query only filters, sorts and limits this table. The expressions are the template's
    /// values, the limit, the offset, and last the sort key itself.
    ///
    /// # Safety
    /// The arguments are the planner's live structures, and `filters` all the table's conditions.
    pub unsafe fn find(
        root: *mut PlannerInfo,
        rel: *mut RelOptInfo,
        finder: &Finder,
        filters: *mut pg_sys::List,
    ) -> Option<(Top, Vec<*mut Node>)> {
        // SAFETY: the caller's promise.
        unsafe {
            let (query, bounds) = (&*(*root).parse, bounds(root, rel, finder, filters)?);
            let first = *items::<pg_sys::SortGroupClause>(query.sortClause).first()?;
            let key = pg_sys::get_sortgroupclause_expr(first, query.targetList);
            let type_name =
                types::all().find(|known| known.id == pg_sys::exprType(key))?.name.into();
            let (by, mut values) = SortKey::of(finder, query, first)?;
            values.extend(bounds.into_iter().chain([key]));
            let precedes =
                (pg_sys::get_opcode((*first).sortop).to_u32(), pg_sys::exprCollation(key).to_u32());
            Some((Top { by, type_name, precedes }, values))
        }
    }

    /// None if bounding the order would not help this scan.
    pub fn bands(
        &self,
        collection: &Found,
        choice: &Choice,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Option<Bands> {
        let (order, wanted) = (self.by.fill_in(values)?, rows_wanted(values)?);
        let has_better_filter = choice.has_index()
            && !choice
                .scan_filter
                .as_ref()
                .is_some_and(|scan_filter| scan_filter.filter.shares_field_with(&order.by));
        let helps = choice.route >= Route::Partition
            && choice.spans.len() == 1
            && order.by.is_of_one_field()
            && !has_better_filter;
        helps.then(|| Bands {
            index: can_choose_index(collection)
                .then(|| {
                    storage::open(|tables| {
                        top_n::find_index(tables, collection, choice.spans[0], &order)
                    })
                })
                .flatten(),
            order,
            type_name: self.type_name.clone(),
            wanted,
            top_n_to_ask: wanted,
            bound: None,
            given: HashSet::new(),
        })
    }
}

pub struct Bands {
    pub order: Order,
    pub index: Option<u64>,
    pub type_name: String,
    pub wanted: u32,
    top_n_to_ask: u32,
    /// The current band's last value. With none, it is everything.
    pub bound: Option<String>,
    /// Each band holds the one before, so that a document that moves meanwhile is not missed. These
    /// are the rows that were given already, until there are enough.
    given: HashSet<uuid::Uuid>,
}

impl Bands {
    /// Moves on to the next band, and returns its filter if it has a bound.
    pub fn widen(&mut self, collection: &Found, choice: &Choice) -> Option<Filter> {
        let count = self.top_n_to_ask;
        self.top_n_to_ask = count.saturating_mul(WIDENING);
        self.bound = None;
        if count <= MOST_TOP_N {
            let question = TopN {
                order: self.order.clone(),
                conditions: choice.conditions.clone(),
                count,
                index: self.index,
            };
            let values = host::run(async |host| {
                query::top_n(host, collection.id, choice.spans[0], &question).await
            })
            .or_raise();
            self.bound = storage::open(|tables| {
                top_n::nth(tables, values, &self.type_name, &self.order, count)
            });
        }
        Some(self.order.up_to(&self.type_name, self.bound.clone()?))
    }

    /// Whether a row of the band, which meets the query's conditions, has not been given before.
    pub fn admits(&mut self, id: uuid::Uuid) -> bool {
        if self.has_enough() || self.bound.is_none() {
            !self.given.contains(&id)
        } else {
            self.given.insert(id)
        }
    }

    pub fn is_last(&self) -> bool {
        self.has_enough() || self.bound.is_none()
    }

    fn has_enough(&self) -> bool {
        self.given.len() >= self.wanted as usize
    }
}
