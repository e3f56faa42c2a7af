//! A statement, and all of its outcome that must not depend on the kind of table.

use std::io::Write;

use postgres::{Client, Error, SimpleQueryMessage};

const ROWS_SHOWN: usize = 5;

pub struct Statement {
    pub sql: String,
    /// What `COPY` reads.
    pub input: Option<String>,
    is_ordered: bool,
}

impl From<String> for Statement {
    fn from(sql: String) -> Self {
        Self { sql, input: None, is_ordered: false }
    }
}

impl From<&str> for Statement {
    fn from(sql: &str) -> Self {
        sql.to_owned().into()
    }
}

#[derive(Default, PartialEq)]
pub struct Rows {
    /// As the server printed them, so that every digit counts.
    lines: Vec<String>,
    count: u64,
}

pub struct Outcome(pub Result<Rows, Error>);

impl Statement {
    pub fn ordered(sql: String) -> Self {
        Self { is_ordered: true, ..sql.into() }
    }

    pub fn copy(sql: String, input: String) -> Self {
        Self { input: Some(input), ..sql.into() }
    }

    pub fn run(&self, client: &mut Client) -> Outcome {
        Outcome(match &self.input {
            Some(input) => self.run_copy(client, input),
            None => self.run_query(client),
        })
    }

    fn run_copy(&self, client: &mut Client, input: &str) -> Result<Rows, Error> {
        let mut writer = client.copy_in(&self.sql)?;
        writer.write_all(input.as_bytes()).expect("send the rows");
        Ok(Rows { lines: Vec::new(), count: writer.finish()? })
    }

    fn run_query(&self, client: &mut Client) -> Result<Rows, Error> {
        let mut rows = Rows::default();
        for message in client.simple_query(&self.sql)? {
            match message {
                SimpleQueryMessage::Row(row) => {
                    let columns = (0..row.len()).map(|column| row.get(column).unwrap_or("NULL"));
                    rows.lines.push(columns.collect::<Vec<_>>().join(" | "));
                }
                SimpleQueryMessage::CommandComplete(count) => rows.count = count,
                _ => {}
            }
        }
        if !self.is_ordered {
            rows.lines.sort();
        }
        Ok(rows)
    }
}

impl Outcome {
    /// The first two characters of a failure's SQLSTATE.
    pub fn error_class(&self) -> Option<&str> {
        Some(&self.0.as_ref().err()?.code()?.code()[..2])
    }

    pub fn agrees_with(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Ok(ours), Ok(theirs)) => ours == theirs,
            (Err(_), Err(_)) => self.error_class() == other.error_class(),
            _ => false,
        }
    }

    /// The error, or the rows from the first in which it differs from `other`.
    pub fn contrast(&self, other: &Self) -> String {
        let rows = match &self.0 {
            Ok(rows) => rows,
            Err(error) => return format!("{error:?}"),
        };
        let theirs = other.0.as_ref().map_or(&[][..], |rows| &rows.lines);
        let same =
            rows.lines.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let shown: Vec<_> = rows.lines.iter().skip(same).take(ROWS_SHOWN).cloned().collect();
        format!("a count of {}, and after {same} equal rows:\n{}", rows.count, shown.join("\n"))
    }
}
