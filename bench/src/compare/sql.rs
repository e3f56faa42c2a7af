//! A client of PostgreSQL, with prepared statements on a collection or a plain table named `docs`.

use postgres::types::{Json, ToSql};
use postgres::{Client, Row, Statement};
use serde_json::Value;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::records::{LABEL, RECORD_BYTES, Records, SUMMARIZED, Summary};
use super::store::Session;
use crate::bulk;

const COUNT_UP: &str =
    "UPDATE docs SET doc['hits'] = to_jsonb(coalesce((doc->>'hits')::bigint, 0) + 1)
                        WHERE id = $1 RETURNING (doc->>'hits')::bigint";

/// The statements that differ. Each gives one row.
pub struct Dialect {
    /// If it takes an id, that comes second.
    pub insert: &'static str,
    pub put: &'static str,
    pub read: &'static str,
    pub update: &'static str,
    pub has_levels: bool,
}

pub struct SqlSession {
    client: Client,
    has_levels: bool,
    insert: Statement,
    put: Statement,
    read: Statement,
    update: Statement,
    count_up: Statement,
    query: Statement,
    aggregate: Statement,
}

impl SqlSession {
    pub fn new(mut client: Client, dialect: &Dialect) -> Self {
        let mut prepare = |sql: &str| client.prepare(sql).expect(sql);
        let label = format!("doc->>'{LABEL}'");
        Self {
            has_levels: dialect.has_levels,
            insert: prepare(dialect.insert),
            put: prepare(dialect.put),
            read: prepare(dialect.read),
            update: prepare(dialect.update),
            count_up: prepare(COUNT_UP),
            query: prepare(&format!("SELECT doc FROM docs WHERE {label} = $1")),
            aggregate: prepare(&format!(
                "SELECT count(*), max({label}) FROM docs WHERE {label} LIKE '{SUMMARIZED}%'"
            )),
            client,
        }
    }
}

impl Session for SqlSession {
    fn insert(&mut self, document: &Value) {
        match self.insert.params().len() {
            1 => write(&mut self.client, &self.insert, &[document]),
            // Time-ordered like pg_ring's ids. A server can make these only from version 18.
            _ => write(&mut self.client, &self.insert, &[document, &Uuid::now_v7()]),
        }
    }

    fn put(&mut self, id: Uuid, document: &Value) {
        write(&mut self.client, &self.put, &[&id, document]);
    }

    fn read(&mut self, id: Uuid) {
        check(&self.client.query_one(&self.read, &[&id]).expect("read"));
    }

    fn update(&mut self, id: Uuid, fields: &Value) {
        write(&mut self.client, &self.update, &[&id, fields]);
    }

    fn count_up(&mut self, id: Uuid) -> u64 {
        self.client.query_one(&self.count_up, &[&id]).expect("count up").get::<_, i64>(0) as u64
    }

    fn query(&mut self, label: &str) {
        check(&self.client.query_one(&self.query, &[&label]).expect("query"));
    }

    fn aggregate(&mut self) -> Summary {
        let row = self.client.query_one(&self.aggregate, &[]).expect("aggregate");
        (row.get::<_, i64>(0) as u64, row.get(1))
    }

    fn read_one_replica(&mut self, is_wanted: bool) {
        if self.has_levels {
            let level = if is_wanted { "one" } else { "DEFAULT" };
            let set = format!("SET ring.read_consistency TO {level}");
            self.client.batch_execute(&set).expect("set the level");
        }
    }
}

/// `execute` reads on to the end of the commit, and so reports its errors.
fn write(client: &mut Client, statement: &Statement, values: &[&(dyn ToSql + Sync)]) {
    assert_eq!(client.execute(statement, values).expect("write"), 1, "rows written");
}

fn check(row: &Row) {
    let Json(document): Json<&RawValue> = row.get(0);
    assert!(document.get().len() >= RECORD_BYTES, "a record is cut short");
}

pub fn load(mut client: Client, records: &Records) {
    let rows = records.all().map(|(id, text)| format!("{id}\t{text}"));
    bulk::copy_columns(&mut client, "id, doc", rows);
}

/// How many rows of `id` and `doc` there are in `source`, and the sum of a hash of each.
pub fn fingerprint(mut client: Client, source: &str) -> (u64, i64) {
    let sum = "coalesce(sum(jsonb_hash(doc) # uuid_hash(id)), 0)";
    let row = client.query_one(&format!("SELECT count(*), {sum} FROM {source}"), &[]);
    let row = row.expect("read a copy");
    (row.get::<_, i64>(0) as u64, row.get(1))
}
