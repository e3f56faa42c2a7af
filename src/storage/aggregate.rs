//! Computes partial aggregates in SQL: over this node's copies for `Store::query`, or over
//! documents that a scan has fetched for `txn::aggregate`. A slot's digest and its partials must
//! come from the same snapshot, since the coordinator trusts the partials only if replicas' digests
//! agree.

use ring_core::cluster::state::CollectionId;
use ring_core::document::json::Json;
use ring_core::document::key::Span;
use ring_core::query::{Aggregation, Content, Partial, Summary};
use uuid::Uuid;

use super::Tables;
use super::copies::{copy_hash, is_visible, slot_of_copy};
use super::expression::Parameters;
use super::spans::{OWN_PARAMETERS, ends, range_of};
use super::tables::copies_name;
use super::time_budget::{self, IN_TIME};
use crate::pg::spi::{self, Planning, Row, TextArgument};
use crate::pg::{sql_id, types, xact};

/// The limits on a summary's size. Past either, sending the documents costs hardly more than
/// sending their groups.
const MOST_PARTIALS: u32 = 100_000;
const MOST_BYTES: usize = 8 << 20;

/// An aggregation as pieces of SQL. Its inputs are the columns `input_0`, `input_1` and so on.
pub(super) struct Pieces {
    condition: String,
    inputs: Vec<String>,
    groups: Vec<String>,
    partial: String,
}

impl Pieces {
    pub fn new(
        Aggregation { conditions, groups, measures }: &Aggregation,
        parameters: &mut Parameters,
    ) -> Option<Pieces> {
        let condition = parameters.all_of(conditions)?;
        let mut inputs = Vec::new();
        let mut column = |expression| {
            inputs.push(parameters.sql(expression)?);
            Some(format!("input_{}", inputs.len() - 1))
        };
        let groups: Vec<String> = groups.iter().map(&mut column).collect::<Option<_>>()?;
        let mut outputs = groups.clone();
        for (function, of) in measures {
            outputs.push(format!(
                "{}({})",
                function.name(),
                of.as_ref().map_or(Some("*".into()), &mut column)?
            ));
        }
        let texts: Vec<String> = outputs.iter().map(|output| format!("{output}::text")).collect();
        Some(Pieces {
            condition,
            inputs,
            groups,
            partial: format!("ARRAY[{}]::text[]", texts.join(", ")),
        })
    }

    /// The query for the partial results. `rows` is what follows `FROM`, up to a last condition.
    pub fn over(&self, rows: &str) -> String {
        let Pieces { condition, groups, partial, .. } = self;
        let (inputs, groups) = (self.input_columns(str::to_string), groups.join(", "));
        format!(
            "SELECT {partial} FROM (SELECT 1 {inputs} FROM {rows} {condition}) AS inputs GROUP BY ({groups})"
        )
    }

    /// The inputs as select-list items, each preceded by a comma and wrapped by `guard`.
    fn input_columns(&self, guard: impl Fn(&str) -> String) -> String {
        self.inputs
            .iter()
            .enumerate()
            .map(|(at, input)| format!(", {} AS input_{at}", guard(input)))
            .collect()
    }
}

/// Each slot's digest, and the partial aggregates of the slots that `content` asks for. None if
/// this node cannot evaluate the aggregation, runs out of time, or the result is too large. The
/// coordinator then asks for fewer slots, or reads rows.
pub fn summarize(
    _: &Tables,
    collection: CollectionId,
    span: Span,
    aggregation: &Aggregation,
    content: &Content,
) -> Option<Summary> {
    let nothing = Aggregation { conditions: Vec::new(), groups: Vec::new(), measures: Vec::new() };
    let mut parameters = Parameters::after(OWN_PARAMETERS);
    let pieces = Pieces::new(
        if matches!(content, Content::None) { &nothing } else { aggregation },
        &mut parameters,
    )?;
    let slot = slot_of_copy();
    let is_wanted = match content {
        Content::None => "false".into(),
        Content::All => "true".into(),
        Content::Slots(slots) => {
            let wanted =
                (span.first.slot()..=span.last.slot()).filter(|&slot| slots.contains(slot));
            let text = Some(types::array_text(wanted.map(|slot| Some(slot.to_string())).collect()));
            parameters.values.push(TextArgument { type_id: pgrx::pg_sys::INT4ARRAYOID, text });
            format!("{slot} = ANY (${})", OWN_PARAMETERS + parameters.values.len())
        }
    };
    // One statement, so that the digests are of exactly the copies that were aggregated.
    let sql = format!(
        "SELECT slot, count(*), bit_xor(hash), CASE WHEN counts THEN {partial} END
         FROM (SELECT slot, hash, counts {inputs}
               FROM (SELECT {slot} AS slot, id, doc,
                            {hash} AS hash,
                            CASE WHEN {is_visible} AND {is_wanted} THEN {condition} END AS counts
                     FROM ring_store.{table} WHERE {range} AND {IN_TIME} OFFSET 0) AS copies) AS inputs
         GROUP BY slot, counts {groups} LIMIT $5",
        partial = pieces.partial,
        inputs = pieces.input_columns(|input| format!("CASE WHEN counts THEN {input} END")),
        hash = copy_hash(),
        is_visible = is_visible(),
        condition = pieces.condition,
        table = copies_name(collection),
        range = range_of(span),
        groups = pieces.groups.iter().map(|group| format!(", {group}")).collect::<String>(),
    );
    time_budget::renew();
    let run = || spi::query_once(&sql, ends(span, MOST_PARTIALS), &parameters.values, summary_of);
    xact::unless_data_error(run)?
}

fn summary_of(rows: &[Row]) -> Option<Summary> {
    let (mut summary, mut bytes) = (Summary::default(), 0);
    for row in rows {
        let slot = row.get::<i32>(1) as usize;
        let (count, hash) = summary.digests.entry(slot).or_default();
        (*count, *hash) = (*count + row.get::<i64>(2) as u64, *hash ^ row.get::<i64>(3) as u64);
        if let Some(partial) = row.optional::<Partial>(4) {
            bytes += partial.iter().flatten().map(String::len).sum::<usize>();
            summary.partials.push((slot, partial));
        }
        if bytes > MOST_BYTES {
            return None;
        }
    }
    (rows.len() < MOST_PARTIALS as usize).then_some(summary)
}

/// Partial aggregates of these documents. Errors are raised, since the same query on a plain table
/// would raise them too.
pub fn of_documents(
    _: &Tables,
    aggregation: &Aggregation,
    documents: &[(Uuid, Json)],
) -> Vec<Partial> {
    let mut parameters = Parameters::after(2);
    let pieces =
        Pieces::new(aggregation, &mut parameters).expect("this node planned the aggregation");
    let rows = "(SELECT id, text::jsonb AS doc FROM unnest($1, $2) AS given (id, text) OFFSET 0) AS documents";
    let sql = pieces.over(&format!("{rows} WHERE"));
    let columns: (Vec<_>, Vec<_>) =
        documents.iter().map(|(id, doc)| (sql_id(*id), doc.as_str())).unzip();
    // A planner that saw the values would evaluate their casts, even those that no document
    // reaches.
    spi::query_with(Planning::Blind, &sql, columns, &parameters.values, |rows| {
        rows.iter().map(|row| row.get(1)).collect()
    })
}
