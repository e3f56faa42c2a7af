//! Turns pushed-down expressions into SQL, for filters, top-N and aggregates. Their values become
//! parameters or quoted literals, and never raw SQL. An expression that depends on the collation is
//! refused unless this database has the sender's, since it could otherwise miss rows.

use std::cell::Cell;
use std::sync::OnceLock;

use ring_core::query::filter::{Filter, Value, ValueContent};

use super::catalog;
use crate::pg::spi::{self, TextArgument};
use crate::pg::{self, types};

pub struct Parameters {
    /// How many of the statement's own parameters come before these.
    earlier: usize,
    pub values: Vec<TextArgument>,
    spells_names: bool,
}

impl Parameters {
    pub fn after(earlier: usize) -> Self {
        Parameters { earlier, values: Vec::new(), spells_names: false }
    }

    /// For a statement whose plan is cached. The names of fields become literals, so that a generic plan
    /// can still match an expression index.
    pub fn for_cached_plan(earlier: usize) -> Self {
        Parameters { spells_names: true, ..Parameters::after(earlier) }
    }

    /// The SQL for an expression on `id` and `doc`. None if this node cannot evaluate it as its sender
    /// would.
    pub fn sql(&mut self, expression: &Filter) -> Option<String> {
        match self.spells_names {
            true => self.typed_sql(expression, expression.are_names()),
            false => is_usable(expression).then(|| expression.to_sql(|value| self.add(value)))?,
        }
    }

    /// As [`Self::sql`], but only the last value becomes a parameter.
    pub fn sql_for_any_value(&mut self, look_up: &Filter) -> Option<String> {
        self.typed_sql(look_up, (0..look_up.are_names().count()).rev().map(|later| later > 0))
    }

    /// The text determines the types of its parameters, as a key of the plan cache must.
    fn typed_sql(
        &mut self,
        expression: &Filter,
        mut are_literal: impl Iterator<Item = bool>,
    ) -> Option<String> {
        let typed = |value: &Value| {
            let text = match are_literal.next() {
                Some(true) => {
                    argument(value.clone()).text.map_or("NULL".into(), |it| types::literal(&it))
                }
                _ => self.add(value),
            };
            let brackets = if matches!(value.content, ValueContent::Array(_)) { "[]" } else { "" };
            format!("{text}::{}{brackets}", value.type_name)
        };
        is_usable(expression).then(|| expression.to_sql(typed))?
    }

    fn add(&mut self, value: &Value) -> String {
        self.values.push(argument(value.clone()));
        format!("${}", self.earlier + self.values.len())
    }

    pub fn all_of(&mut self, conditions: &[Filter]) -> Option<String> {
        let each: Vec<String> =
            conditions.iter().map(|condition| self.sql(condition)).collect::<Option<_>>()?;
        Some(if each.is_empty() { "true".into() } else { each.join(" AND ") })
    }
}

fn is_usable(expression: &Filter) -> bool {
    expression.collation.as_ref().is_none_or(|theirs| *theirs == collation_for(expression))
}

/// A description of everything that decides how this database compares the expression's text.
pub fn collation_for(expression: &Filter) -> String {
    let mut collation = catalog::current().collation.clone();
    if expression.ignores_case() {
        collation += &format!(" {}", case_digest());
    }
    if expression.stems_words() {
        collation += &format!(" {}", text_search_digest());
    }
    collation
}

/// A hash of how this database lowercases text. `ILIKE` uses `lower`, which depends on `LC_CTYPE`
/// and on a library's Unicode tables. No catalog has a version for those, so this lowercases every
/// character of the Unicode planes that have case.
fn case_digest() -> i64 {
    static DIGEST: OnceLock<i64> = OnceLock::new();
    *DIGEST.get_or_init(|| {
        let characters: String = ('\u{1}'..='\u{1ffff}').collect();
        spi::query("SELECT hashtextextended(lower($1), 0)", (characters,), |rows| rows[0].get(1))
    })
}

/// A hash of all that decides what `to_tsvector` makes of a text. Its parser goes by `LC_CTYPE` under any
/// provider, stemmers change with the major version, and even a built-in configuration can be altered.
fn text_search_digest() -> i64 {
    thread_local! {
        static KNOWN: Cell<Option<(u64, i64)>> = const { Cell::new(None) };
    }
    let sql = "SELECT hashtextextended(concat(current_setting('server_version_num')::int / 10000,
                   (SELECT datctype FROM pg_database WHERE datname = current_database()),
                   string_agg(concat_ws(' ', cfgname, maptokentype, dictname, dictinitoption), ', '
                              ORDER BY cfgname, maptokentype, mapseqno)), 0)
               FROM pg_ts_config config JOIN pg_ts_config_map ON mapcfg = config.oid
               JOIN pg_ts_dict dictionary ON dictionary.oid = mapdict WHERE config.oid < 16384";
    let changes = pg::catalog::text_search_changes();
    let known = KNOWN.get().filter(|it| it.0 == changes);
    let digest = known.map_or_else(|| spi::query(sql, (), |rows| rows[0].get(1)), |it| it.1);
    KNOWN.set(Some((changes, digest)));
    digest
}

fn argument(Value { type_name, content }: Value) -> TextArgument {
    let known = types::by_name(&type_name).expect("a filter's types are checked before its values");
    match content {
        ValueContent::One(text) => TextArgument { type_id: known.id, text },
        ValueContent::Array(elements) => {
            TextArgument { type_id: known.array_id, text: elements.map(types::array_text) }
        }
    }
}
