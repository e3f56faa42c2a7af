//! Makes SQL of the expressions that a query sends. Their values become parameters.

use std::sync::OnceLock;

use ring_core::filter::{Filter, Value, ValueContent};

use super::catalog;
use crate::pg::spi::{self, TextArgument};
use crate::pg::types;

pub struct Parameters {
    /// How many of the statement's own come before these.
    earlier: usize,
    pub values: Vec<TextArgument>,
}

impl Parameters {
    pub fn after(earlier: usize) -> Self {
        Parameters { earlier, values: Vec::new() }
    }

    /// An expression on `doc`. None if this node cannot evaluate it as its sender would.
    pub fn sql(&mut self, expression: &Filter) -> Option<String> {
        if expression.collation.as_ref().is_some_and(|theirs| *theirs != collation_for(expression))
        {
            return None;
        }
        expression.to_sql(|value| {
            self.values.push(argument(value.clone()));
            format!("${}", self.earlier + self.values.len())
        })
    }

    pub fn all_of(&mut self, conditions: &[Filter]) -> Option<String> {
        let each: Vec<String> =
            conditions.iter().map(|condition| self.sql(condition)).collect::<Option<_>>()?;
        Some(if each.is_empty() { "true".into() } else { each.join(" AND ") })
    }
}

/// Names all that decides how this database treats the expression's text.
pub fn collation_for(expression: &Filter) -> String {
    let collation = catalog::current().collation.clone();
    if expression.ignores_case() { format!("{collation} {}", case_digest()) } else { collation }
}

/// `ILIKE` goes by `lower`, which depends on `LC_CTYPE` and on a library's Unicode tables. No catalog
/// has a version for those, so this tries every character of the planes that have case.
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
