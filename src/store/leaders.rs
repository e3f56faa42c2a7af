//! The values that come first in an order, among this node's copies.

use ring_core::placement::{Key, Span};
use ring_core::query::{Leaders, Order};
use ring_core::state::CollectionId;

use super::copies::key_of;
use super::expression::Parameters;
use super::spans::{MOST_ROWS_TESTED, ends, range_of};
use super::tables::copies_name;
use super::{Tables, catalog};
use crate::pg::spi::{self, TextArgument};
use crate::pg::{self, types, xact};

/// Longer values make poor bounds, and are left out to keep the answer small.
const LONGEST_VALUE: usize = 256;

/// From an index that has them in order, or else from a sample. It is only a hint, so whatever
/// goes wrong gives none.
pub fn of(
    tables: &Tables,
    collection: CollectionId,
    span: Span,
    Leaders { order, conditions, count }: &Leaders,
) -> Vec<(Key, String)> {
    let find = || {
        let mut parameters = Parameters::after(5);
        let (by, conditions) = (parameters.sql(&order.by)?, parameters.all_of(conditions)?);
        let in_order = if has_index(tables, collection, span, order) {
            format!("value {}", direction(order))
        } else {
            "token, id".into()
        };
        let sql = format!(
            "SELECT token, id, value::text
             FROM ({} ORDER BY {in_order} LIMIT {MOST_ROWS_TESTED}) AS candidates
             WHERE live AND octet_length(value::text) <= {LONGEST_VALUE} AND {conditions}
             ORDER BY candidates.value {} LIMIT $5",
            candidates(collection, span, &by),
            direction(order)
        );
        let read = |rows: &[spi::Row]| rows.iter().map(|row| (key_of(row), row.get(3))).collect();
        Some(spi::query_once(&sql, ends(span, *count), &parameters.values, read))
    };
    xact::unless_data_error(|| pg::guc::with(&[(c"extra_float_digits", c"1")], find))
        .flatten()
        .unwrap_or_default()
}

/// Whether an index on this node has the span's rows in that order.
pub fn has_index(_: &Tables, collection: CollectionId, span: Span, order: &Order) -> bool {
    let mut parameters = Parameters::after(5);
    let Some(by) = parameters.sql(&order.by) else { return false };
    let explain = format!(
        "EXPLAIN (FORMAT YAML, COSTS OFF) {} ORDER BY value {} LIMIT $5",
        candidates(collection, span, &by),
        direction(order)
    );
    let needs_no_sort = |rows: &[spi::Row]| !rows[0].get::<String>(1).contains("Sort Key");
    catalog::current().cluster.collection(collection).is_ok_and(|found| !found.indexes.is_empty())
        && spi::query_once(&explain, ends(span, 1), &parameters.values, needs_no_sort)
}

/// The value that has `position` before or at it, among these.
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

fn candidates(collection: CollectionId, span: Span, by: &str) -> String {
    let (table, range) = (copies_name(collection), range_of(span));
    format!(
        "SELECT token, id, live, doc, {by} AS value FROM ring_store.{table} WHERE {range} AND indexed AND {by} IS NOT NULL"
    )
}

/// Nulls are never among the values, so they go wherever a plain index has them.
fn direction(order: &Order) -> &'static str {
    if order.descending { "DESC" } else { "ASC" }
}
