//! A client session with methods for documents, so that a test need not spell out each statement.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use postgres::types::{FromSqlOwned, ToSql};
use postgres::{Client, Error, Row};
use serde_json::Value;
use uuid::Uuid;

use crate::wait::eventually;

/// A UUID as a number, so that a test can write `1`.
pub type Id = u128;
pub type Documents = BTreeMap<Id, Value>;

/// Long enough that a busy machine does not fail a request that should succeed.
const PATIENT_TIMEOUT: &str = "30s";
const IMPATIENT_TIMEOUT: &str = "200ms";

/// SQL for the UUID that is the [`Id`] with the value of an integer expression.
pub fn sql_id(integer: &str) -> String {
    format!("lpad(to_hex({integer}), 32, '0')::uuid")
}

/// A client that works on one collection, by default `docs`. Documents pass through `serde_json`,
/// which rounds long numbers, so a test of those must use the [`Client`] within.
pub struct Session {
    client: Client,
    collection: String,
}

impl Session {
    /// Sets a long `ring.timeout`, unless the test has set one for the server or the role.
    pub fn new(mut client: Client) -> Result<Self, Error> {
        client.batch_execute(&format!(
            "SELECT pg_catalog.set_config(name, '{PATIENT_TIMEOUT}', false)
             FROM pg_catalog.pg_show_all_settings()
             WHERE name OPERATOR(pg_catalog.=) 'ring.timeout' AND source OPERATOR(pg_catalog.=) 'default'"
        ))?;
        Ok(Self { client, collection: "docs".to_owned() })
    }

    #[must_use]
    pub fn on(self, collection: &str) -> Self {
        Self { collection: collection.to_owned(), ..self }
    }

    /// Sets the level of writes and, unless it is `any`, of reads.
    #[track_caller]
    pub fn at(&mut self, level: &str) -> &mut Self {
        self.run(&format!("SET ring.write_consistency = '{level}'"));
        if level != "any" {
            self.run(&format!("SET ring.read_consistency = '{level}'"));
        }
        self
    }

    /// Sets a short `ring.timeout`, for requests that are meant to time out.
    #[must_use]
    pub fn impatient(mut self) -> Self {
        self.run(&format!("SET ring.timeout = '{IMPATIENT_TIMEOUT}'"));
        self
    }

    /// Runs statements, and panics if one fails.
    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        if let Err(error) = self.client.batch_execute(sql) {
            panic!("{sql}: {error:?}");
        }
    }

    /// The one value of a query that must succeed.
    #[track_caller]
    pub fn value<T: FromSqlOwned>(&mut self, sql: &str) -> T {
        match self.client.query_one(sql, &[]) {
            Ok(row) => row.get(0),
            Err(error) => panic!("{sql}: {error:?}"),
        }
    }

    /// Sends statements without waiting for their result.
    pub fn start(mut self, sql: &str) -> Running {
        let sql = sql.to_owned();
        Running(thread::spawn(move || {
            let result = self.client.batch_execute(&sql);
            (self, result)
        }))
    }
}

/// Documents.
impl Session {
    pub fn put(&mut self, id: Id, doc: Value) -> Result<(), Error> {
        self.call("put", "$1::uuid, $2", &[&Uuid::from_u128(id), &doc]).map(drop)
    }

    /// Puts a document under a generated id, so that the commit need not ask replicas for the
    /// current version.
    pub fn put_new(&mut self, doc: Value) -> Result<Id, Error> {
        Ok(self.call("put", "$1::jsonb", &[&doc])?.get::<_, Uuid>(0).as_u128())
    }

    pub fn patch(&mut self, id: Id, fields: Value) -> Result<(), Error> {
        self.call("patch", "$1::uuid, $2", &[&Uuid::from_u128(id), &fields]).map(drop)
    }

    pub fn unset(&mut self, id: Id, field: &str) -> Result<(), Error> {
        self.call("patch", "$1::uuid, unset => $2", &[&Uuid::from_u128(id), &vec![field]]).map(drop)
    }

    pub fn delete(&mut self, id: Id) -> Result<(), Error> {
        self.call("delete", "$1::uuid", &[&Uuid::from_u128(id)]).map(drop)
    }

    pub fn get(&mut self, id: Id) -> Result<Option<Value>, Error> {
        Ok(self.call("get", "$1::uuid", &[&Uuid::from_u128(id)])?.get(0))
    }

    pub fn writetime(&mut self, id: Id) -> Result<Option<SystemTime>, Error> {
        Ok(self.call("writetime", "$1::uuid", &[&Uuid::from_u128(id)])?.get(0))
    }

    #[track_caller]
    pub fn replicas(&mut self, id: Id) -> Vec<String> {
        self.call("replicas", "$1::uuid", &[&Uuid::from_u128(id)]).expect("ring.replicas").get(0)
    }

    #[track_caller]
    pub fn scan(&mut self) -> Result<Documents, Error> {
        self.documents(&format!("SELECT id, doc FROM {}", self.collection))
    }

    /// The visible documents among this node's own copies. Looking at them repairs nothing.
    #[track_caller]
    pub fn local(&mut self) -> Documents {
        let collection = &self.collection;
        let sql = format!("SELECT id, doc FROM ring.local('{collection}') WHERE doc IS NOT NULL");
        self.documents(&sql).expect("ring.local")
    }

    /// The rows of a query for `id` and `doc`, in which no id may come twice.
    #[track_caller]
    pub fn documents(&mut self, sql: &str) -> Result<Documents, Error> {
        let rows = self.client.query(sql, &[])?;
        let document = |row: &Row| (row.get::<_, Uuid>("id").as_u128(), row.get("doc"));
        let documents: Documents = rows.iter().map(document).collect();
        assert_eq!(documents.len(), rows.len(), "an id came twice from {sql}");
        Ok(documents)
    }

    fn call(
        &mut self,
        function: &str,
        arguments: &str,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<Row, Error> {
        let sql = format!("SELECT ring.{function}('{}', {arguments})", self.collection);
        // The row comes before the commit's outcome, so this must read to the end of the reply.
        self.client.query_one(&sql, values)
    }
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

/// Made by [`Session::start`].
pub struct Running(JoinHandle<(Session, Result<(), Error>)>);

impl Running {
    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for the result. Fails the test, rather than hanging it, if the statements never end.
    #[track_caller]
    pub fn finish(self) -> (Session, Result<(), Error>) {
        eventually("the statement ends", || self.has_ended());
        self.0.join().expect("the session's thread")
    }
}
