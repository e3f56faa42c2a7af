//! Finds the values that come first in an order among this node's copies, for `ORDER BY … LIMIT`.
//! `Store::query` and `scan::top` call it. The values only suggest a bound for the scan, so a poor
//! answer costs time, but cannot make the result wrong.

use ring_core::cluster::state::{Collection, CollectionId};
use ring_core::document::key::{Key, Span};
use ring_core::query::{Order, TopN};

use super::copies::{is_visible, key_of};
use super::expression::Parameters;
use super::spans::{MOST_ROWS_TESTED, OWN_PARAMETERS, ends, partition_of, plan_of};
use super::tables::copies_name;
use super::time_budget::{self, IN_TIME, IS_LATE};
use super::{Tables, indexes};
use crate::pg::spi::{self, TextArgument};
use crate::pg::{types, xact};

/// Longer values make poor bounds, and are left out to keep the answer small.
const LONGEST_VALUE: usize = 256;

/// The first values and their keys, from an index that has them in order, or else from a sample.
/// They are only a hint, so a data error or an index scan that runs out of time gives an empty
/// list.
pub fn of(
    _: &Tables,
    collection: CollectionId,
    span: Span,
    TopN { order, conditions, count, index }: &TopN,
) -> Vec<(Key, String)> {
    let find = || {
        let mut parameters = Parameters::after(OWN_PARAMETERS);
        let (by, conditions) = (parameters.sql(&order.by)?, parameters.all_of(conditions)?);
        let index = index.filter(|&job| indexes::is_ready(collection, job));
        let sql = format!(
            "SELECT token, id, value::text FROM ({}) AS candidates
             WHERE CASE WHEN {} AND octet_length(value::text) <= {LONGEST_VALUE} THEN {conditions} END
             ORDER BY candidates.value {} LIMIT $5",
            candidates(collection, span, &by, order, index),
            is_visible(),
            direction(order)
        );
        let read = |rows: &[spi::Row]| rows.iter().map(|row| (key_of(row), row.get(3))).collect();
        time_budget::renew();
        Some(spi::query_once(&sql, ends(span, *count), &parameters.values, read))
    };
    xact::unless_data_error(find).flatten().unwrap_or_default()
}

/// The job id of an index that returns the span's rows in this order, judging by this node's
/// planner.
pub fn find_index(_: &Tables, collection: &Collection, span: Span, order: &Order) -> Option<u64> {
    let mut parameters = Parameters::after(OWN_PARAMETERS);
    let by = parameters.sql(&order.by)?;
    let needs_no_sort = |&job: &u64| {
        let sql = candidates(collection.id, span, &by, order, Some(job));
        xact::unless_data_error(|| plan_of(&sql, span, &parameters.values))
            .is_some_and(|plan| !plan.has_sort)
    };
    collection.indexes.iter().map(|index| index.job).find(needs_no_sort)
}

/// The value at `position`, counting from 1, when these are sorted in the order.
pub fn nth(
    _: &Tables,
    values: Vec<String>,
    type_name: &str,
    order: &Order,
    position: u32,
) -> Option<String> {
    let known = types::by_name(type_name)?;
    let sql = format!(
        "SELECT text FROM unnest($2) AS text ORDER BY text::{} {} OFFSET $1 - 1 LIMIT 1",
        known.name,
        direction(order)
    );
    let texts = TextArgument {
        type_id: pgrx::pg_sys::TEXTARRAYOID,
        text: Some(types::array_text(values.into_iter().map(Some).collect())),
    };
    spi::query_once(&sql, (i64::from(position),), &[texts], |rows| {
        rows.first().map(|row| row.get(1))
    })
}

fn candidates(
    collection: CollectionId,
    span: Span,
    by: &str,
    order: &Order,
    index: Option<u64>,
) -> String {
    let (value, rows, in_order) = match index {
        Some(job) => (
            by.into(),
            format!("{} AND {by} IS NOT NULL AND {IN_TIME}", indexes::admission(job)),
            format!("value {}", direction(order)),
        ),
        // When the time is up, the sample is what has been seen.
        None => {
            (format!("CASE WHEN NOT {IS_LATE} THEN {by} END"), "true".into(), "token, id".into())
        }
    };
    format!(
        "SELECT token, id, visible_until, doc, {value} AS value FROM ring_store.{} WHERE {} AND {rows}
         ORDER BY {in_order} LIMIT {MOST_ROWS_TESTED}",
        copies_name(collection),
        partition_of(span)
    )
}

/// Nulls are never among the values, so their position is left at the default, which matches a
/// plain index.
fn direction(order: &Order) -> &'static str {
    if order.descending { "DESC" } else { "ASC" }
}
