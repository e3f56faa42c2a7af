//! Stock PostgreSQL: one table, on a primary with or without standbys.

use super::records::{LABEL, Records};
use super::sql::{self, Dialect, SqlSession};
use super::store::{Session, Store};
use crate::standbys::Standbys;

const DIALECT: Dialect = Dialect {
    insert: "INSERT INTO docs (doc, id) VALUES ($1, $2)",
    put: "INSERT INTO docs VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET doc = excluded.doc",
    read: "SELECT doc FROM docs WHERE id = $1",
    update: "UPDATE docs SET doc = doc || $2 WHERE id = $1",
    has_levels: false,
};

pub fn start(copies: usize, settings: &[(&str, String)]) -> Standbys {
    let servers = Standbys::start(copies, settings, None);
    servers.run("CREATE TABLE docs (id uuid PRIMARY KEY, doc jsonb)");
    servers
}

impl Store for Standbys {
    fn session(&self, _number: usize) -> Box<dyn Session> {
        Box::new(SqlSession::new(self.primary(), &DIALECT))
    }

    fn load(&self, records: &Records) {
        sql::load(self.primary(), records);
    }

    fn settle(&self) {
        self.run("VACUUM ANALYZE");
    }

    fn create_index(&self) {
        self.run(&format!("CREATE INDEX by_label ON docs ((doc->>'{LABEL}')); ANALYZE docs"));
    }

    fn drop_index(&self) {
        self.run("DROP INDEX by_label");
    }

    fn check_copies(&self, documents: u64) {
        self.await_copies();
        let held =
            Vec::from_iter(self.servers.iter().map(|it| sql::fingerprint(it.client(), "docs")));
        assert!(held.iter().all(|&copy| copy == (documents, held[0].1)), "{held:?} of {documents}");
    }
}
