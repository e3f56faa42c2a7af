//! This node's copies of a collection's documents.

use ring_core::codec::STORED;
use ring_core::merge::Document;
use ring_core::message::Select;
use ring_core::placement::Key;
use ring_core::state::CollectionId;
use ring_core::store::Visitor;
use uuid::Uuid;

use super::tables::copies_name;
use crate::error::OrRaise;
use crate::pg::spi::{self, Row};
use crate::pg::{sql_id, xact};

pub fn visit(collection: CollectionId, select: &Select, visitor: &mut Visitor) {
    let rows =
        format!("SELECT token, id, versions, doc FROM ring_store.{}", copies_name(collection));
    let visit_rows = |rows: &[Row]| {
        let _ = rows.iter().try_for_each(|row| {
            let versions = STORED.decode(&row.get::<Vec<u8>>(3)).or_raise();
            visitor(key_of(row), versions, &|| row.document(4))
        });
    };
    match select {
        Select::Keys(keys) if keys.len() == 1 => {
            let sql = format!("{rows} WHERE token = $1 AND id = $2");
            spi::query(&sql, (keys[0].token, sql_id(keys[0].id)), visit_rows);
        }
        Select::Keys(keys) => {
            // OFFSET keeps this a look-up for each key, in the order given.
            let sql = format!(
                "SELECT copy.* FROM unnest($1, $2) AS wanted (token, id),
                 LATERAL ({rows} WHERE token = wanted.token AND id = wanted.id OFFSET 0) AS copy"
            );
            spi::query(&sql, columns(keys.iter()), visit_rows);
        }
        Select::Spans { spans, limit } => {
            let sql = format!(
                "SELECT copy.* FROM unnest($1, $2, $3, $4) AS span (first_token, first_id, last_token, last_id),
                 LATERAL ({rows} WHERE (token, id) >= (first_token, first_id) AND (token, id) <= (last_token, last_id)
                          ORDER BY token, id LIMIT $5) AS copy
                 LIMIT $5"
            );
            let (first_tokens, first_ids) = columns(spans.iter().map(|span| &span.first));
            let (last_tokens, last_ids) = columns(spans.iter().map(|span| &span.last));
            spi::query(
                &sql,
                (first_tokens, first_ids, last_tokens, last_ids, i64::from(*limit)),
                visit_rows,
            );
        }
    }
}

pub fn insert_or_lock(collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key> {
    xact::commit_durably();
    // An update that applies to no row still locks the one in its way.
    let insert = |rows: &str| {
        format!(
            "INSERT INTO ring_store.{} (token, id, live, versions, doc) {rows}
             ON CONFLICT (token, id) DO UPDATE SET live = false WHERE false
             RETURNING token, id",
            copies_name(collection)
        )
    };
    // Most commits write one document, which is quicker without arrays.
    if let [(key, Document { versions, content })] = documents {
        let row = (
            key.token,
            sql_id(key.id),
            versions.is_live(),
            &STORED.encode(versions)[..],
            content.as_str(),
        );
        return spi::rows(&insert("VALUES ($1, $2, $3, $4, $5::jsonb)"), row, key_of);
    }
    let sql = insert(
        "SELECT token, id, live, versions, doc::jsonb
         FROM unnest($1, $2, $3, $4, $5) AS new (token, id, live, versions, doc)",
    );
    let (tokens, ids) = columns(documents.iter().map(|(key, _)| key));
    let documents = || documents.iter().map(|(_, document)| document);
    let live: Vec<bool> = documents().map(|document| document.versions.is_live()).collect();
    let versions: Vec<Vec<u8>> =
        documents().map(|document| STORED.encode(&document.versions).into()).collect();
    let contents: Vec<&str> = documents().map(|document| document.content.as_str()).collect();
    spi::rows(&sql, (tokens, ids, live, versions, contents), key_of)
}

pub fn replace(collection: CollectionId, key: Key, Document { versions, content }: &Document) {
    let sql = format!(
        "UPDATE ring_store.{} SET live = $3, versions = $4, doc = $5::jsonb WHERE token = $1 AND id = $2",
        copies_name(collection)
    );
    spi::execute(
        &sql,
        (
            key.token,
            sql_id(key.id),
            versions.is_live(),
            &STORED.encode(versions)[..],
            content.as_str(),
        ),
    );
}

fn key_of(row: &Row) -> Key {
    Key { token: row.get(1), id: Uuid::from_bytes(*row.get::<pgrx::Uuid>(2).as_bytes()) }
}

fn columns<'k>(keys: impl Iterator<Item = &'k Key>) -> (Vec<i64>, Vec<pgrx::Uuid>) {
    keys.map(|key| (key.token, sql_id(key.id))).unzip()
}
