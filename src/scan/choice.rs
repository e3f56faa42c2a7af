//! Decides, once a scan's values are known, where it looks and which filter it sends.

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use ring_core::document::identity::{KnownValues, Path, Route};
use ring_core::document::key::Span;
use ring_core::protocol::copies::ScanFilter;
use ring_core::query::filter::{Filter, ValueContent};

use super::plan::Plan;
use crate::pg;
use crate::runtime::error;
use crate::storage::catalog::Found;
use crate::storage::{self, spans};

pub struct Choice {
    pub route: Route,
    pub spans: Vec<Span>,
    /// All that a replica could evaluate.
    pub conditions: Vec<Filter>,
    pub scan_filter: Option<ScanFilter>,
}

impl Choice {
    /// Takes the first of the values of the plan's expressions: the probes' and the conditions'.
    /// Those that lack a value narrow nothing.
    pub fn new(
        collection: &Found,
        plan: &Plan,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Choice {
        let choice = Choice::without_filter(collection, plan, values);
        // Planning a filter on each replica costs more than sending a few documents.
        let candidates = if choice.route <= Route::Key {
            Vec::new()
        } else {
            Filter::candidates(choice.conditions.clone())
        };
        Choice { scan_filter: best_scan_filter(collection, &choice.spans, candidates), ..choice }
    }

    /// As [`Self::new`], but saves the search for an index.
    pub fn without_filter(
        collection: &Found,
        plan: &Plan,
        values: &mut impl Iterator<Item = Option<ValueContent>>,
    ) -> Choice {
        let mut known = KnownValues::default();
        for (probe, value) in plan.probes.iter().zip(&mut *values) {
            if let Some(value) = value {
                probe.narrow(collection.identity(), value, &mut known);
            }
        }
        let (route, spans) = collection.identity().spans(&known);
        let conditions: Vec<Filter> =
            plan.conditions.iter().filter_map(|condition| condition.fill_in(values)).collect();
        Choice { route, spans, conditions, scan_filter: None }
    }

    pub fn has_index(&self) -> bool {
        self.scan_filter.as_ref().is_some_and(|scan_filter| scan_filter.index.is_some())
    }

    pub fn is_full_scan(&self) -> bool {
        self.route == Route::Everything && !self.has_index()
    }
}

/// That takes SQL, which a function that runs inside a parallel query is not allowed.
pub fn can_choose_index(collection: &Found) -> bool {
    !collection.indexes.is_empty() && pg::xact::can_query()
}

/// One that an index serves, or else the first.
pub fn best_scan_filter(
    collection: &Found,
    spans: &[Span],
    candidates: Vec<Filter>,
) -> Option<ScanFilter> {
    let indexed = match spans {
        [span] if can_choose_index(collection) && !candidates.is_empty() => {
            storage::open(|tables| spans::find_index(tables, collection, *span, &candidates))
        }
        _ => None,
    };
    indexed.or_else(|| Some(ScanFilter { filter: candidates.into_iter().next()?, index: None }))
}

pub fn refuse_full_scan(collection: &Found) -> ! {
    let identity = collection.identity();
    let fields =
        if identity.partition_by.is_empty() { &identity.key } else { &identity.partition_by };
    let names: Vec<String> = fields.iter().map(Path::to_string).collect();
    let or_fields =
        if names.is_empty() { String::new() } else { format!(" or for {}", names.join(" and ")) };
    error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("this query would read all of collection \"{}\"", collection.name))
        .hint(format!("Give values for id{or_fields}, add an index with ring.create_index, or set ring.allow_full_scan = on."))
        .raise()
}
