//! The seeded source of statements. Its grammar is in `filter`, `query` and `change`.

use std::collections::HashMap;

use fastrand::Rng;

use crate::collection::{self, Collection};
use crate::document;
use crate::statement::Statement;

/// The id of each collection's documents, by number.
pub type Ids = HashMap<&'static str, Vec<String>>;

pub struct Generator {
    pub rng: Rng,
    ids: Ids,
    /// The types and values of the parameters so far, while a prepared statement is being made.
    parameters: Option<Vec<(&'static str, String)>>,
    prepared: usize,
}

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Generator {
    pub fn new(seed: u64, ids: Ids) -> Self {
        Self { rng: Rng::with_seed(seed), ids, parameters: None, prepared: 0 }
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        document::pick(&mut self.rng, choices)
    }

    pub fn one_in(&mut self, times: u32) -> bool {
        self.rng.u32(..times) == 0
    }

    pub fn small_collection(&mut self) -> &'static Collection {
        self.pick(&collection::SMALL)
    }

    pub fn number(&mut self, collection: &Collection) -> usize {
        self.rng.usize(..collection.capacity)
    }

    pub fn id_of(&self, collection: &Collection, number: usize) -> String {
        self.ids[collection.name][number].clone()
    }

    pub fn id(&mut self, collection: &Collection) -> String {
        let number = self.number(collection);
        self.id_of(collection, number)
    }

    /// A constant, or in a prepared statement most often a parameter, now and then a null one.
    pub fn literal(&mut self, sql_type: &'static str, text: &str) -> String {
        match &mut self.parameters {
            Some(parameters) if self.rng.u8(..4) > 0 => {
                let is_null = self.rng.u8(..30) == 0;
                parameters.push((sql_type, if is_null { "NULL".to_owned() } else { quote(text) }));
                format!("${}", parameters.len())
            }
            _ => format!("{}::{sql_type}", quote(text)),
        }
    }

    pub fn draw(&mut self, sql_type: &'static str, source: impl Fn(&mut Rng) -> String) -> String {
        let text = source(&mut self.rng);
        self.literal(sql_type, &text)
    }

    /// One to four items, with commas between them.
    pub fn list(&mut self, mut item: impl FnMut(&mut Self) -> String) -> String {
        (0..self.rng.u8(1..=4)).map(|_| item(self)).collect::<Vec<_>>().join(", ")
    }

    /// Now and then makes a prepared statement of it. Sessions are set to use generic plans.
    pub fn maybe_prepared(&mut self, make: impl FnOnce(&mut Self) -> Statement) -> Statement {
        self.parameters = self.one_in(3).then(Vec::new);
        let mut statement = make(self);
        if let Some(parameters) = self.parameters.take().filter(|list| !list.is_empty()) {
            self.prepared += 1;
            let (types, values): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
            let (number, types, values) = (self.prepared, types.join(", "), values.join(", "));
            statement.sql = format!(
                "PREPARE q{number}({types}) AS {}; EXECUTE q{number}({values})",
                statement.sql
            );
        }
        statement
    }
}
