//! Turns pushed-down expressions into SQL, for filters, top-N and aggregates. Their values become
//! parameters or quoted literals, and never raw SQL. An expression that depends on the collation is
//! refused unless this database has the sender's, since it could otherwise miss rows.

use std::sync::OnceLock;

use ring_core::query::filter::{Filter, Step, Value, ValueContent};

use super::catalog;
use crate::pg::spi::{self, TextArgument};
use crate::pg::types;

pub struct Parameters {
    /// How many of the statement's own parameters come before these.
    earlier: usize,
    pub values: Vec<TextArgument>,
}

impl Parameters {
    pub fn after(earlier: usize) -> Self {
        Parameters { earlier, values: Vec::new() }
    }

    /// The SQL for an expression on `doc`. None if this node cannot evaluate it as its sender
    /// would.
    pub fn sql(&mut self, expression: &Filter) -> Option<String> {
        is_usable(expression).then(|| expression.to_sql(|value| self.add(value)))?
    }

    /// As [`Self::sql`], but only the last value becomes a parameter. The others name fields and
    /// become literals, so that a generic plan can still match an expression index.
    pub fn sql_for_any_value(&mut self, look_up: &Filter) -> Option<String> {
        let mut left = look_up.steps.iter().filter(|step| matches!(step, Step::Value(_))).count();
        let typed = |value: &Value| {
            left -= 1;
            let text = match left {
                0 => self.add(value),
                _ => argument(value.clone()).text.map_or("NULL".into(), |it| types::literal(&it)),
            };
            let brackets = if matches!(value.content, ValueContent::Array(_)) { "[]" } else { "" };
            format!("{text}::{}{brackets}", value.type_name)
        };
        is_usable(look_up).then(|| look_up.to_sql(typed))?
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
    let collation = catalog::current().collation.clone();
    if expression.ignores_case() { format!("{collation} {}", case_digest()) } else { collation }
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

fn argument(Value { type_name, content }: Value) -> TextArgument {
    let known = types::by_name(&type_name).expect("a filter's types are checked before its values");
    match content {
        ValueContent::One(text) => TextArgument { type_id: known.id, text },
        ValueContent::Array(elements) => {
            TextArgument { type_id: known.array_id, text: elements.map(types::array_text) }
        }
    }
}
