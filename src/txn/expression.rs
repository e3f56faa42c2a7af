//! Checks and evaluates a migration's expression, for `api::migrations` and `workers::migration`.
//!
//! The expression is the user's own SQL. It must run as that user, read-only and under the settings
//! of the user's session, or it could gain the worker's rights or change its meaning.

use ring_core::document::json::Json;
use ring_core::maintenance::migrate::Verdict;
use ring_core::protocol::jobs::Assignment;
use uuid::Uuid;

use super::document::describe_flaw;
use crate::pg::jsonb::Jsonb;
use crate::pg::{guc, role, spi, sql_id, xact};

/// The settings that decide what an expression's names and literals mean, or what it may read.
const SETTINGS: &[&str] = &[
    "search_path",
    "TimeZone",
    "timezone_abbreviations",
    "DateStyle",
    "IntervalStyle",
    "standard_conforming_strings",
    "backslash_quote",
    "array_nulls",
    "transform_null_equals",
    "quote_all_identifiers",
    "extra_float_digits",
    "bytea_output",
    "xmlbinary",
    "xmloption",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "default_text_search_config",
    "gin_fuzzy_search_limit",
    "row_security",
    "ring.allow_full_scan",
    "ring.read_consistency",
];

/// Once the results reach this size, the rest of the page is left for the migration's next step.
const RESULT_BYTES: usize = 4 << 20;

type ExpressionArguments = (pgrx::Uuid, Jsonb);

/// This session's values of [`SETTINGS`], for the worker to evaluate the expression under.
pub fn current_settings() -> Vec<(String, String)> {
    SETTINGS.iter().map(|&name| (name.into(), guc::show(name))).collect()
}

/// Raises Postgres's own error unless the assignment's text is a valid expression and filter.
pub fn check(assignment: &Assignment) {
    spi::check_users_query::<ExpressionArguments>(&sql(assignment));
}

/// Returns a verdict for each document in turn, until the results reach [`RESULT_BYTES`]. The
/// current transaction is read-only afterwards.
pub fn evaluate(assignment: &Assignment, documents: &[(Uuid, &Json)]) -> Vec<Verdict> {
    let sql = sql(assignment);
    let read = |rows: &[spi::Row]| match rows {
        [] => Ok(None),
        [row] => match row.users_document(1) {
            Some(result) => result.map(Some).map_err(|flaw| describe_flaw(&flaw, "the result")),
            None => Err("the result is null".into()),
        },
        _ => Err("the expression gave several results".into()),
    };
    let one = |&(id, content): &(Uuid, &Json)| {
        let arguments: ExpressionArguments = (sql_id(id), Jsonb(content.clone()));
        xact::catching_data_errors(|| spi::users_query(&sql, arguments, read))?
    };
    xact::become_read_only();
    role::acting_as(assignment.role.into(), || {
        guc::undoing_changes(&assignment.settings, || {
            let mut bytes = 0;
            let within_budget = |document| {
                let verdict: Verdict = (bytes < RESULT_BYTES).then(|| one(document))?;
                bytes += verdict.iter().flatten().map(Json::bytes).sum::<usize>();
                Some(verdict)
            };
            documents.iter().map_while(within_budget).collect()
        })
    })
}

/// The query for one document. The newlines end any `--` comment in the user's text.
fn sql(Assignment { expression, filter, .. }: &Assignment) -> String {
    let filter = filter.as_deref().unwrap_or("true");
    format!(
        "SELECT CAST(({expression}\n) AS pg_catalog.jsonb) FROM (SELECT $1, $2) AS document (id, doc) WHERE ({filter}\n)"
    )
}
