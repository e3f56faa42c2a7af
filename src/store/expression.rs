//! Makes SQL of the expressions that a query sends. Their values become parameters.

use ring_core::filter::{Filter, Value, ValueContent};

use super::catalog;
use crate::pg::spi::TextArgument;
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
        if expression
            .collation
            .as_ref()
            .is_some_and(|theirs| *theirs != catalog::current().collation)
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

fn argument(Value { type_name, content }: Value) -> TextArgument {
    let known = types::by_name(&type_name).expect("a filter's types are checked before its values");
    match content {
        ValueContent::One(text) => TextArgument { type_id: known.id, text },
        ValueContent::Array(elements) => {
            TextArgument { type_id: known.array_id, text: elements.map(types::array_text) }
        }
    }
}
