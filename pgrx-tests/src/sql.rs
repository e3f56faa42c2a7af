//! Lets tests send statements as psql would, and compare the results as text.

use postgres::{Client, Error, SimpleQueryMessage};

use crate::assertions::{assert_sqlstate, sqlstate};
use crate::wait::{eventually, eventually_eq};

pub trait Sql {
    fn run(&mut self, sql: &str);
    /// Returns the result as text: columns joined by `|`, rows by `, `, and null as `null`.
    fn show(&mut self, sql: &str) -> String;
    /// [`Sql::show`], for statements that may fail.
    fn try_show(&mut self, sql: &str) -> Result<String, Error>;
    /// Waits until [`Sql::show`] gives `expected`.
    fn comes_to_show(&mut self, sql: &str, expected: &str);
    /// Asserts the SQLSTATE, and that the message, detail or hint names `cause`.
    fn refuses(&mut self, sql: &str, sqlstate: &str, cause: &str);
    /// [`Sql::try_show`] for a session with a short `ring.timeout`, which a stalled machine may use
    /// up. The statements are repeated for as long as they fail with `53000`.
    fn in_time(&mut self, sql: &str) -> Result<String, Error>;
}

impl Sql for Client {
    #[track_caller]
    fn run(&mut self, sql: &str) {
        self.show(sql);
    }

    #[track_caller]
    fn show(&mut self, sql: &str) -> String {
        self.try_show(sql).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    fn try_show(&mut self, sql: &str) -> Result<String, Error> {
        let messages = self.simple_query(sql)?;
        let print = |message: &SimpleQueryMessage| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let columns: Vec<_> = (0..row.len()).map(|at| row.get(at).unwrap_or("null")).collect();
            Some(columns.join("|"))
        };
        Ok(messages.iter().filter_map(print).collect::<Vec<_>>().join(", "))
    }

    #[track_caller]
    fn comes_to_show(&mut self, sql: &str, expected: &str) {
        eventually_eq(&format!("{sql} gives {expected:?}"), expected, || self.show(sql));
    }

    #[track_caller]
    fn in_time(&mut self, sql: &str) -> Result<String, Error> {
        let mut result = Ok(String::new());
        eventually(&format!("{sql} does not time out"), || {
            result = self.try_show(sql);
            sqlstate(&result) != Some("53000")
        });
        result
    }

    #[track_caller]
    fn refuses(&mut self, sql: &str, sqlstate: &str, cause: &str) {
        let error = assert_sqlstate(self.batch_execute(sql), sqlstate).to_string();
        assert!(error.contains(cause), "{sql}: expected {cause:?} in {error:?}");
    }
}
