//! This node's copies of a collection's documents.

use ring_core::codec::STORED;
use ring_core::merge::{Document, Versions};
use ring_core::message::Select;
use ring_core::placement::Key;
use ring_core::state::CollectionId;
use ring_core::store::Visitor;
use ring_core::version::{Micros, NEVER};
use uuid::Uuid;

use super::indexes::{self, try_indexed};
use super::tables::copies_name;
use super::{archive, spans};
use crate::error::OrRaise;
use crate::pg::heap::KeyedTable;
use crate::pg::jsonb::Jsonb;
use crate::pg::spi::{self, Arguments, Row};
use crate::pg::{self, sql_id, types};
use ring_core::error::Error;

pub(super) const COLUMNS: &str = "token, id, versions, doc";
/// The times that follow from `versions`, in the table's order.
const TIMES: [fn(&Versions) -> Micros; 4] =
    [Versions::visible_until, Versions::dead_at, Versions::written_at, Versions::operated_at];
/// Equal on two nodes if their copies are.
pub(super) const COPY_HASH: &str =
    "hashtextextended(encode(versions, 'hex'), uuid_hash_extended(id, 0))";

/// The condition for the copies that a reader sees, by this node's clock.
pub(super) fn is_visible() -> String {
    format!("visible_until > {}", pg::os::wall_clock())
}

pub fn visit(collection: CollectionId, select: &Select, visitor: &mut Visitor) -> Option<Key> {
    let mut visit_rows = |rows: &[Row]| {
        let _ = rows.iter().try_for_each(|row| {
            let versions = STORED.decode(&row.get::<Vec<u8>>(3)).or_raise();
            visitor(key_of(row), versions, &|| row.document(4))
        });
    };
    match select {
        Select::Keys(keys) if keys.len() == 1 => {
            let sql = format!(
                "SELECT {COLUMNS} FROM ring_store.{} WHERE token = $1 AND id = $2",
                copies_name(collection)
            );
            spi::query(&sql, (keys[0].token, sql_id(keys[0].id)), visit_rows);
        }
        Select::Keys(keys) => query_keys(collection, keys, &mut visit_rows),
        Select::Spans { spans, limit, sieve } => {
            return spans::query(collection, spans, *limit, sieve.as_ref(), &mut visit_rows);
        }
    }
    None
}

pub(super) fn query_keys(collection: CollectionId, keys: &[Key], read: &mut dyn FnMut(&[Row])) {
    // OFFSET keeps this a look-up for each key, in the order given.
    let sql = format!(
        "SELECT copy.* FROM unnest($1, $2) AS wanted (token, id),
         LATERAL (SELECT {COLUMNS} FROM ring_store.{} WHERE token = wanted.token AND id = wanted.id OFFSET 0) AS copy",
        copies_name(collection)
    );
    spi::query(&sql, columns(keys.iter()), read);
}

pub fn insert_or_lock(collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key> {
    super::lineage::commit_durably();
    with_table(collection, |table| {
        if indexes::exist_on(table) {
            return insert_around_errors(table, collection, documents);
        }
        // A new document that belongs in no index needs no statement. The others share one for each
        // run of them, since rows are locked in the order given.
        let is_plain = |(_, Document { versions, .. }): &(Key, Document)| {
            versions.dead_at() == NEVER && versions.operations.is_empty()
        };
        let mut inserted = Vec::new();
        for run in documents.chunk_by(|one, next| !is_plain(one) && !is_plain(next)) {
            let (key, document) = &run[0];
            if is_plain(&run[0])
                && table.insert_if_new((key.token, sql_id(key.id)), row(*key, document, true))
            {
                inserted.push(*key);
            } else {
                inserted.extend(insert(collection, run, true));
            }
        }
        inserted
    })
}

fn with_table<T>(collection: CollectionId, work: impl FnOnce(&KeyedTable) -> T) -> T {
    let table = pg::catalog::relation("ring_store", &copies_name(collection));
    KeyedTable::with(table.ok_or(Error::CollectionDropped).or_raise(), work)
}

/// Halves the batch until the documents on which an index throws stand alone.
fn insert_around_errors(
    table: &KeyedTable,
    collection: CollectionId,
    documents: &[(Key, Document)],
) -> Vec<Key> {
    try_indexed(table, |indexed| insert(collection, documents, indexed)).unwrap_or_else(|| {
        match documents {
            [_] => insert(collection, documents, false),
            _ => documents
                .chunks(documents.len().div_ceil(2))
                .flat_map(|half| insert_around_errors(table, collection, half))
                .collect(),
        }
    })
}

fn insert(collection: CollectionId, documents: &[(Key, Document)], indexed: bool) -> Vec<Key> {
    // An update that applies to no row still locks the one in its way.
    let insert = |rows: &str| {
        format!(
            "INSERT INTO ring_store.{} {rows}
             ON CONFLICT (token, id) DO UPDATE SET indexed = false WHERE false
             RETURNING token, id",
            copies_name(collection)
        )
    };
    // Most commits write one document, which is quicker without arrays.
    if let [(key, document)] = documents {
        return spi::rows(
            &insert("VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"),
            row(*key, document, indexed),
            key_of,
        );
    }
    let sql = insert(
        "SELECT token, id, visible_until, dead_at, written_at, operated_at, operated::bigint[],
                versions, doc::jsonb, $10
         FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9)
             AS new (token, id, visible_until, dead_at, written_at, operated_at, operated, versions, doc)",
    );
    let (tokens, ids) = columns(documents.iter().map(|(key, _)| key));
    let documents = || documents.iter().map(|(_, document)| document);
    let [visible_until, dead_at, written_at, operated_at] = TIMES.map(|time| {
        documents().map(|document| time(&document.versions) as i64).collect::<Vec<_>>()
    });
    let versions: Vec<Vec<u8>> =
        documents().map(|document| STORED.encode(&document.versions).into()).collect();
    let array_text = |versions| {
        types::array_text(operated(versions).iter().map(|hash| Some(hash.to_string())).collect())
    };
    let operated: Vec<String> =
        documents().map(|document| array_text(&document.versions)).collect();
    let contents: Vec<&str> = documents().map(|document| document.content.as_str()).collect();
    spi::rows(
        &sql,
        (
            tokens,
            ids,
            visible_until,
            dead_at,
            written_at,
            operated_at,
            operated,
            versions,
            contents,
            indexed,
        ),
        key_of,
    )
}

pub fn replace(collection: CollectionId, key: Key, document: &Document) {
    let sql = format!(
        "UPDATE ring_store.{}
         SET visible_until = $3, dead_at = $4, written_at = $5, operated_at = $6, operated = $7,
             versions = $8, doc = $9, indexed = $10
         WHERE token = $1 AND id = $2",
        copies_name(collection)
    );
    let update = |indexed| spi::execute(&sql, row(key, document, indexed));
    with_table(collection, |table| try_indexed(table, update).unwrap_or_else(|| update(false)));
}

fn row(key: Key, Document { versions, content }: &Document, indexed: bool) -> impl Arguments {
    let [visible_until, dead_at, written_at, operated_at] = TIMES.map(|time| time(versions) as i64);
    (
        key.token,
        sql_id(key.id),
        visible_until,
        dead_at,
        written_at,
        operated_at,
        operated(versions),
        Vec::from(STORED.encode(versions)),
        Jsonb(content.clone()),
        indexed,
    )
}

fn operated(versions: &Versions) -> Vec<i64> {
    versions.operations.keys().map(|name| field_hash(name)).collect()
}

fn field_hash(name: &str) -> i64 {
    archive::field_id(name).as_u64_pair().1 as i64
}

/// The condition for the copies with operations on this field, or on any. Merged with those of other
/// replicas, they may give a value that none has.
pub(super) fn has_operations(field: Option<&str>) -> String {
    let on_field = field.map(|name| format!(" AND operated @> '{{{}}}'", field_hash(name)));
    format!("operated_at < {NEVER}{}", on_field.unwrap_or_default())
}

pub(super) fn key_of(row: &Row) -> Key {
    Key { token: row.get(1), id: Uuid::from_bytes(*row.get::<pgrx::Uuid>(2).as_bytes()) }
}

pub(super) fn columns<'k>(keys: impl Iterator<Item = &'k Key>) -> (Vec<i64>, Vec<pgrx::Uuid>) {
    keys.map(|key| (key.token, sql_id(key.id))).unzip()
}
