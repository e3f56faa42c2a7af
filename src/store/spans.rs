//! Reads the copies that lie in spans of keys, through a filter where there is one.

use ring_core::filter::Filter;
use ring_core::placement::{Key, Span};
use ring_core::state::CollectionId;

use super::copies::{COLUMNS, columns, key_of};
use super::expression::Parameters;
use super::tables::copies_name;
use super::{Tables, catalog, indexes};
use crate::pg::spi::{self, Arguments, Row, TextArgument};
use crate::pg::{self, sql_id, xact};

/// Without an index, one request tests this many rows at most, so that it answers in good time.
pub(super) const MOST_ROWS_TESTED: u32 = 20_000;
/// Each statement here has this many parameters of its own, and a filter's follow them.
const OWN_PARAMETERS: usize = 5;

/// Lends `read` the first `limit` rows that may match. If it did not look past some key, returns that.
pub fn query(
    collection: CollectionId,
    spans: &[Span],
    limit: u32,
    filter: Option<&Filter>,
    read: &mut dyn FnMut(&[Row]),
) -> Option<Key> {
    // The filter may throw on a stale copy, or without the conditions that guard it in the query.
    if let Some(condition) = filter.and_then(|filter| Condition::new(filter, OWN_PARAMETERS))
        && let Some(stopped_at) =
            xact::unless_data_error(|| matching(collection, spans, limit, &condition, read))
    {
        return stopped_at;
    }
    spi::query(
        &format!("{} LIMIT $5", within(collection, spans, COLUMNS, "true")),
        bounds(spans, limit),
        read,
    );
    None
}

/// Whether one of the collection's indexes on this node can serve the filter.
pub fn has_index_for(_: &Tables, collection: CollectionId, filter: &Filter) -> bool {
    let Some(Condition { sql, values }) = Condition::new(filter, 0) else { return false };
    let sql = format!("SELECT FROM ring_store.{} WHERE indexed AND {sql}", copies_name(collection));
    xact::unless_data_error(|| with_free_plans(|| uses_index(collection, &sql, (), &values)))
        == Some(true)
}

struct Condition {
    sql: String,
    values: Vec<TextArgument>,
}

impl Condition {
    fn new(filter: &Filter, earlier_parameters: usize) -> Option<Condition> {
        let mut parameters = Parameters::after(earlier_parameters);
        Some(Condition { sql: parameters.sql(filter)?, values: parameters.values })
    }
}

fn matching(
    collection: CollectionId,
    spans: &[Span],
    limit: u32,
    condition: &Condition,
    read: &mut dyn FnMut(&[Row]),
) -> Option<Key> {
    if let [span] = spans
        && with_free_plans(|| by_index(collection, *span, limit, condition, read))
    {
        return None;
    }
    let last_tested =
        format!("{} OFFSET $5 - 1 LIMIT 1", within(collection, spans, "token, id", "true"));
    let stop_at = spi::rows(&last_tested, bounds(spans, MOST_ROWS_TESTED), key_of).pop();
    let tested: Vec<Span> =
        spans.iter().filter_map(|span| span.up_to(stop_at.unwrap_or(Key::MAX))).collect();
    // No index of the user's can serve this, since it does not ask for `indexed` rows.
    let sql = format!("{} LIMIT $5", within(collection, &tested, COLUMNS, &condition.sql));
    spi::query_once(&sql, bounds(&tested, limit), &condition.values, read);
    stop_at
}

/// Reads through an index, if the planner thinks that better than going through the keys in order.
/// Rows on which an index throws are in none, so they all come along.
fn by_index(
    collection: CollectionId,
    span: Span,
    limit: u32,
    condition: &Condition,
    read: &mut dyn FnMut(&[Row]),
) -> bool {
    let page = |test: &str| {
        format!(
            "(SELECT {COLUMNS} FROM ring_store.{} WHERE {} AND {test}
              ORDER BY token, id LIMIT $5)",
            copies_name(collection),
            range_of(span)
        )
    };
    let indexed = page(&format!("indexed AND {}", condition.sql));
    let own = || ends(span, limit);
    let is_worth_it = uses_index(collection, &indexed, own(), &condition.values);
    if is_worth_it {
        let sql =
            format!("{indexed} UNION ALL {} ORDER BY token, id LIMIT $5", page("NOT indexed"));
        spi::query_once(&sql, own(), &condition.values, read);
    }
    is_worth_it
}

/// Whether the plan searches a declared index, or goes through one that leaves most rows out.
fn uses_index(
    collection: CollectionId,
    sql: &str,
    own: impl Arguments,
    values: &[TextArgument],
) -> bool {
    let cluster = &catalog::current().cluster;
    let declared = cluster.collection(collection).map_or(&[][..], |found| &found.indexes);
    let narrows = |plan_node: &str| {
        declared.iter().any(|index| {
            plan_node.contains(&format!("Index Name: \"{}\"", indexes::name(collection, index)))
                && (index.definition.predicate.is_some() || plan_node.contains("Index Cond: "))
        })
    };
    let explain = format!("EXPLAIN (FORMAT YAML, COSTS OFF) {sql}");
    !declared.is_empty()
        && spi::query_once(&explain, own, values, |rows| {
            rows[0].get::<String>(1).split("Node Type: ").any(narrows)
        })
}

/// Statements with a filter are planned each time, for their own values.
fn with_free_plans<T>(work: impl FnOnce() -> T) -> T {
    pg::guc::with(&[(c"enable_sort", c"on"), (c"enable_bitmapscan", c"on")], work)
}

/// The rows of each span in turn, at most $5 of each.
fn within(collection: CollectionId, spans: &[Span], columns: &str, test: &str) -> String {
    // A comparison of rows would not stop the index scan before the end of the last token.
    let range = if spans.iter().all(|span| span.first.token == span.last.token) {
        "token = first_token AND id BETWEEN first_id AND last_id"
    } else {
        "(token, id) >= (first_token, first_id) AND (token, id) <= (last_token, last_id)"
    };
    format!(
        "SELECT copy.* FROM unnest($1, $2, $3, $4) AS span (first_token, first_id, last_token, last_id),
         LATERAL (SELECT {columns} FROM ring_store.{} WHERE {range} AND {test} ORDER BY token, id LIMIT $5) AS copy",
        copies_name(collection)
    )
}

/// The condition for one span, whose parameters [`ends`] gives.
pub(super) fn range_of(span: Span) -> &'static str {
    match span {
        Span::ALL => "true",
        _ if span.first.token == span.last.token => "token = $1 AND id BETWEEN $2 AND $4",
        _ => "(token, id) >= ($1, $2) AND (token, id) <= ($3, $4)",
    }
}

pub(super) fn ends(Span { first, last }: Span, limit: u32) -> impl Arguments {
    (first.token, sql_id(first.id), last.token, sql_id(last.id), i64::from(limit))
}

fn bounds(spans: &[Span], limit: u32) -> impl Arguments {
    let (first_tokens, first_ids) = columns(spans.iter().map(|span| &span.first));
    let (last_tokens, last_ids) = columns(spans.iter().map(|span| &span.last));
    (first_tokens, first_ids, last_tokens, last_ids, i64::from(limit))
}
