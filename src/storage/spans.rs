//! Reads the copies in spans of keys, through a filter or an index where there is one.
//! `storage::copies` calls it for each page of a scan, and `scan::choice` to pick an index.
//!
//! It may return too many rows, since the coordinator filters again, but never too few. So a filter
//! that throws is dropped, and unindexed rows and those that are unsettled for the filter are
//! always included.

use std::collections::VecDeque;

use ring_core::cluster::state::{Collection, CollectionId};
use ring_core::document::key::{Key, Span};
use ring_core::ports::store::Visitor;
use ring_core::protocol::copies::ScanFilter;
use ring_core::query::filter::Filter;

use super::copies::{COLUMNS, columns, is_unsettled, key_of, visit_keys, visit_rows};
use super::expression::Parameters;
use super::tables::copies_name;
use super::time_budget::{self, IN_TIME, IS_LATE};
use super::{Tables, catalog, indexes, look_ups};
use crate::pg::spi::plan::PlanSummary;
use crate::pg::spi::{self, Arguments, Planning, Row, TextArgument};
use crate::pg::{self, sql_id, xact};

/// The most rows or index entries that one request examines.
pub(super) const MOST_ROWS_TESTED: u32 = 20_000;
/// Each statement on spans has this many parameters of its own, and an expression's follow them.
pub(super) const OWN_PARAMETERS: usize = 5;

/// Visits the first `limit` rows that may match. If it stops searching early, it returns the last
/// key that it examined.
pub fn visit(
    collection: CollectionId,
    spans: &[Span],
    limit: u32,
    scan_filter: Option<&ScanFilter>,
    visitor: &mut Visitor,
) -> Option<Key> {
    if let Some(ScanFilter { filter, index }) = scan_filter
        && let Some(search) = SpanSearch::new(collection, filter)
    {
        if let Some(keys) = search.indexed_keys(spans, *index) {
            let (page, rest) = keys.split_at(keys.len().min(limit as usize));
            visit_keys(collection, page, visitor);
            return page.last().copied().filter(|_| !rest.is_empty());
        }
        // The filter may throw on a stale copy, or without the conditions that guard it in the
        // query.
        if let Some(stopped_at) =
            xact::unless_data_error(|| search.in_key_order(spans, limit, visitor))
        {
            return stopped_at;
        }
    }
    spi::query(
        &format!("{} LIMIT $5", within(collection, spans, COLUMNS, "true")),
        bounds(spans, limit),
        |rows| visit_rows(rows, visitor),
    );
    None
}

/// Of the filters that one of the collection's indexes can serve, the one with the fewest matches,
/// judging by this node's copies.
pub fn find_index(
    _: &Tables,
    collection: &Collection,
    span: Span,
    filters: &[Filter],
) -> Option<ScanFilter> {
    let mut served = Vec::new();
    let mut filters = VecDeque::from(filters.to_vec());
    while let Some(filter) = filters.pop_front() {
        let Some(search) = SpanSearch::new(collection.id, &filter) else { continue };
        // No index narrows the unsettled copies, and each part has fewer of those.
        if search.of_parts.is_some() && search.has_unsettled(span) {
            filters.extend(filter.parts());
        }
        served.extend(search.best_index(collection, span).map(|job| (filter, search, job)));
    }
    if served.len() > 1 {
        served.sort_by_cached_key(|(_, search, job)| {
            search.count_matches(span, *job).unwrap_or(usize::MAX)
        });
    }
    served.into_iter().next().map(|(filter, _, job)| ScanFilter { filter, index: Some(job) })
}

/// How Postgres would run a statement on this span.
pub(super) fn plan_of(sql: &str, span: Span, values: &[TextArgument]) -> PlanSummary {
    spi::plan::summary_of(sql, ends(span, 1), values)
}

struct SpanSearch {
    collection: CollectionId,
    condition: String,
    values: Vec<TextArgument>,
    /// The condition for the copies that are returned whether they match or not.
    is_unsettled: String,
    /// If the filter has [parts](Filter::parts), what those copies must meet as well.
    of_parts: Option<String>,
    /// Whether `condition` is the same text for every value that is looked up, and short enough to
    /// cache.
    is_look_up: bool,
}

impl SpanSearch {
    fn new(collection: CollectionId, filter: &Filter) -> Option<SpanSearch> {
        let mut parameters = Parameters::after(OWN_PARAMETERS);
        let condition = match filter.is_look_up() {
            true => parameters.sql_for_any_value(filter)?,
            false => parameters.sql(filter)?,
        };
        let unsettled_for = |filter: &Filter| is_unsettled(filter.heeded_keys().as_ref());
        let named_for =
            |part: &Filter| Some(format!("({}) OR {}", unsettled_for(part), parameters.sql(part)?));
        let parts: Vec<String> = filter.parts().iter().map(named_for).collect::<Option<_>>()?;
        let is_unsettled = unsettled_for(filter);
        Some(SpanSearch {
            collection,
            is_look_up: filter.is_look_up() && condition.len() <= look_ups::LONGEST,
            condition,
            values: parameters.values,
            is_unsettled,
            of_parts: (!parts.is_empty()).then(|| parts.join(" OR ")),
        })
    }

    /// Whether the best plan with this index is the same for every value that is looked up. With a
    /// partial index or a partition, it depends on the value.
    fn has_one_plan(&self, collection: &Collection, span: Span, job: u64) -> bool {
        self.is_look_up
            && span == Span::ALL
            && collection
                .indexes
                .iter()
                .any(|it| it.job == job && it.definition.predicate.is_none())
    }

    fn best_index(&self, collection: &Collection, span: Span) -> Option<u64> {
        let lasts = |&job: &u64| {
            self.has_one_plan(collection, span, job) && indexes::is_ready(collection.id, job)
        };
        if let Some(job) = look_ups::index_of(collection.id, &self.condition).filter(lasts) {
            return Some(job);
        }
        let job = self.planned_index(collection, span)?;
        if lasts(&job) {
            look_ups::remember_index(collection.id, &self.condition, job);
        }
        Some(job)
    }

    /// Asks the planner which index can serve the condition. An index that is searched by the
    /// document is preferred to a partial one that only leaves most rows out.
    fn planned_index(&self, collection: &Collection, span: Span) -> Option<u64> {
        let mut sparse = None;
        for index in &collection.indexes {
            let plan = xact::unless_data_error(|| {
                plan_of(&self.through(span, index.job), span, &self.values)
            })
            .unwrap_or_default();
            let id = pg::catalog::relation("ring_store", &indexes::name(collection.id, index.job));
            let Some(scan) = plan.scans.iter().find(|scan| Some(scan.index) == id) else {
                continue;
            };
            // A search by the partition's token alone narrows no more than the primary key does.
            if scan.searched_columns.iter().any(|column| column == "doc") {
                return Some(index.job);
            }
            sparse = sparse.or(index.definition.predicate.as_ref().map(|_| index.job));
        }
        sparse
    }

    fn has_unsettled(&self, span: Span) -> bool {
        let sql = format!("{} LIMIT $5", self.keys_where(span, &self.is_unsettled));
        spi::query_once(&sql, ends(span, 1), &[], |rows| !rows.is_empty())
    }

    /// Unsettled copies count too, since they have to be tested.
    fn count_matches(&self, span: Span, job: u64) -> Option<usize> {
        const MOST_COUNTED: u32 = 200;
        let unsettled = self.keys_where(span, &self.is_unsettled);
        let sql = format!("{} UNION ALL {unsettled} LIMIT $5", self.through(span, job));
        xact::unless_data_error(|| {
            spi::query_once(&sql, ends(span, MOST_COUNTED), &self.values, <[Row]>::len)
        })
    }

    /// The sorted keys that the index finds, with those of unindexed and unsettled rows. None if
    /// the index is not ready here, has too many matches or takes too long, or if the filter
    /// throws.
    fn indexed_keys(&self, spans: &[Span], index: Option<u64>) -> Option<Vec<Key>> {
        let (&[span], Some(job)) =
            (spans, index.filter(|&job| indexes::is_ready(self.collection, job)))
        else {
            return None;
        };
        let (is_unsettled, mut unsettled) =
            (&self.is_unsettled, self.keys_where(span, &self.is_unsettled));
        if let Some(parts) = &self.of_parts {
            unsettled += &format!(" AND CASE WHEN {is_unsettled} AND {IN_TIME} THEN {parts} END");
        }
        let unindexed = self.keys_where(span, "NOT indexed");
        let sql = format!(
            "{} AND {IN_TIME} UNION ALL {unindexed} UNION ALL {unsettled} LIMIT $5",
            self.through(span, job)
        );
        let read = |rows: &[Row]| {
            (rows.len() < MOST_ROWS_TESTED as usize).then(|| rows.iter().map(key_of).collect())
        };
        let catalog = catalog::current();
        let planning = match catalog.cluster.collection(self.collection) {
            Ok(it) if self.has_one_plan(it, span, job) => {
                look_ups::make_room_for(&sql);
                Planning::Kept
            }
            _ => Planning::Once,
        };
        time_budget::renew();
        let mut keys: Vec<Key> = xact::unless_data_error(|| {
            spi::query_with(planning, &sql, ends(span, MOST_ROWS_TESTED), &self.values, read)
        })??;
        keys.retain(|key| (span.first..=span.last).contains(key));
        keys.sort();
        keys.dedup();
        Some(keys)
    }

    fn keys_where(&self, span: Span, condition: &str) -> String {
        let (table, range) = (copies_name(self.collection), range_of(span));
        format!("SELECT token, id FROM ring_store.{table} WHERE {condition} AND {range}")
    }

    /// The query that goes through this job's index. It has no range of keys, because the planner
    /// could then choose the primary key instead.
    fn through(&self, span: Span, job: u64) -> String {
        let (table, admission) = (copies_name(self.collection), indexes::admission(job));
        format!(
            "SELECT token, id FROM ring_store.{table} WHERE {} AND {admission} AND {}",
            partition_of(span),
            self.condition
        )
    }

    /// Tests rows in key order without an index, and returns the last key examined if it stopped
    /// early.
    fn in_key_order(&self, spans: &[Span], limit: u32, visitor: &mut Visitor) -> Option<Key> {
        let last_tested = format!(
            "{} OFFSET $5 - 1 LIMIT 1",
            within(self.collection, spans, "token, id", "true")
        );
        let stop_at = spi::rows(&last_tested, bounds(spans, MOST_ROWS_TESTED), key_of).pop();
        let tested: Vec<Span> =
            spans.iter().filter_map(|span| span.up_to(stop_at.unwrap_or(Key::MAX))).collect();
        // Once the time is up, rows pass untested, which soon reaches the limit and ends the
        // statement. The first such row ends the page.
        let columns = format!("{COLUMNS}, {IS_LATE}");
        let test = format!(
            "CASE WHEN {IS_LATE} THEN true WHEN {} THEN {} ELSE {} END",
            self.is_unsettled,
            self.of_parts.as_deref().unwrap_or("true"),
            self.condition
        );
        let sql = format!("{} LIMIT $5", within(self.collection, &tested, &columns, &test));
        time_budget::renew();
        spi::query_once(&sql, bounds(&tested, limit), &self.values, |rows| {
            let first_late = rows.iter().position(|row| row.get(5));
            visit_rows(first_late.map_or(rows, |last| &rows[..=last]), visitor);
            first_late.map(|last| key_of(&rows[last])).or(stop_at)
        })
    }
}

/// The condition for the span's token, if it has only one.
pub(super) fn partition_of(span: Span) -> &'static str {
    if span.first.token == span.last.token { "token = $1" } else { "true" }
}

/// A query for the rows of each span in turn, at most `$5` of each.
fn within(collection: CollectionId, spans: &[Span], columns: &str, test: &str) -> String {
    // A row comparison would not stop the index scan before the end of the last token.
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
