//! One document of the load, and the requests that read and change it.
//!
//! Only one client holds a register at a time, so its content is known exactly, and each answer is checked.

use pgrx_tests::{Id, Session, Sql, sql_id, sqlstate};
use postgres::Error;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Request {
    Put,
    Patch,
    Update,
    Delete,
    Increment,
    Append,
    PutIf,
    Get,
    Scan,
    IndexScan,
    Aggregate,
    /// Not of a register: an increment of the counter that all clients share.
    Count,
}

impl Request {
    pub const ALL: [Self; 12] = {
        use Request::*;
        [
            Put, Patch, Update, Delete, Increment, Append, PutIf, Get, Scan, IndexScan, Aggregate,
            Count,
        ]
    };
}

#[derive(Debug)]
pub struct Register {
    pub id: Id,
    /// What the last acknowledged write left.
    pub doc: Option<Value>,
    /// What the last write leaves if it took effect. It differs from `doc` only while that is in doubt.
    pub attempted: Option<Value>,
    /// As read since the last write, most likely through another node than the next `put_if` uses.
    version: Option<String>,
}

impl Register {
    pub fn new(id: Id, doc: Option<Value>) -> Self {
        Self { id, attempted: doc.clone(), doc, version: None }
    }

    /// Folding changes a version. So half of the registers take operations, and the others `put_if`.
    pub fn takes(&self, request: Request) -> bool {
        let (exists, is_guarded) = (self.doc.is_some(), self.id.is_multiple_of(2));
        match request {
            Request::Increment | Request::Append => exists && !is_guarded,
            Request::PutIf => is_guarded,
            Request::Patch | Request::Update | Request::Delete => exists,
            _ => true,
        }
    }

    /// A write uses `n`, which no other write has. A wrong answer fails the test.
    pub fn make(&mut self, request: Request, n: u64, node: &mut Session) -> Result<(), Error> {
        let id = sql_id(&self.id.to_string());
        let whole = json!({"register": self.id, "n": n, "hits": 0, "log": []});
        let mut next = self.doc.clone().unwrap_or_default();
        let statement = match request {
            Request::Put => {
                next = whole;
                format!("SELECT ring.put('load', {id}, '{next}')")
            }
            Request::PutIf => {
                if self.version.is_none() {
                    self.read_version(node)?;
                }
                next = whole;
                let expected = self.version.as_ref().expect("it was just read");
                format!("SELECT ring.put_if('load', {id}, '{next}', {expected})")
            }
            Request::Patch => {
                next["patched"] = n.into();
                next.as_object_mut().unwrap().remove("updated");
                format!(r#"SELECT ring.patch('load', {id}, '{{"patched": {n}}}', '{{updated}}')"#)
            }
            Request::Update => {
                next["updated"] = n.into();
                format!(r#"UPDATE load SET doc = doc || '{{"updated": {n}}}' WHERE id = {id}"#)
            }
            Request::Increment => {
                next["hits"] = (next["hits"].as_u64().unwrap() + n).into();
                format!("SELECT ring.increment('load', {id}, 'hits', {n})")
            }
            Request::Append => {
                next["log"].as_array_mut().unwrap().push(n.into());
                format!("SELECT ring.list_append('load', {id}, 'log', '{n}')")
            }
            Request::Delete => {
                next = Value::Null;
                format!("SELECT ring.delete('load', {id})")
            }
            _ => return self.read(request, node),
        };
        self.write(&statement, Some(next).filter(Value::is_object), node)?;
        if self.takes(Request::PutIf) { self.read_version(node) } else { Ok(()) }
    }

    fn write(&mut self, sql: &str, next: Option<Value>, node: &mut Session) -> Result<(), Error> {
        let result = node.batch_execute(sql);
        if !has_written_nothing(&result) {
            (self.attempted, self.version) = (next, None);
        }
        if result.is_ok() {
            self.doc.clone_from(&self.attempted);
        }
        result
    }

    fn read_version(&mut self, node: &mut Session) -> Result<(), Error> {
        let id = sql_id(&self.id.to_string());
        let query = format!("SELECT quote_nullable(ring.version('load', {id}))");
        self.version = Some(node.try_show(&query)?);
        Ok(())
    }

    fn read(&self, request: Request, node: &mut Session) -> Result<(), Error> {
        let number = self.id;
        let found = match request {
            Request::Get => node.get(number)?,
            Request::Scan => node.scan()?.remove(&number),
            Request::IndexScan => {
                let filter = format!("(doc->>'register')::int = {number}");
                node.documents(&format!("SELECT id, doc FROM load WHERE {filter}"))?.remove(&number)
            }
            _ => {
                let query = format!(
                    r#"SELECT sum((doc->>'n')::int) FROM load WHERE doc @> '{{"register": {number}}}'"#
                );
                let expected = self.doc.as_ref().map_or(&Value::Null, |doc| &doc["n"]);
                assert_eq!(node.try_show(&query)?, expected.to_string(), "{query}");
                return Ok(());
            }
        };
        assert_eq!(found, self.doc, "{request:?} of register {number}");
        Ok(())
    }
}

/// Whether a write was refused. After any other failure it may have taken effect.
pub fn has_written_nothing(result: &Result<(), Error>) -> bool {
    matches!(sqlstate(result), Some("53000" | "55000"))
}
