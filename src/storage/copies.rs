//! Reads and writes this node's copies of a collection's documents, for `Store` and for `ring.get`.
//!
//! The time columns and `operated` are derived from `versions`, and must always be written with it,
//! because searches trust them. A write must not fail because an index's expression throws: see
//! [`indexes`].

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use pgrx::datum::TimestampWithTimeZone;
use pgrx::pg_extern;
use ring_core::cluster::state::CollectionId;
use ring_core::document::key::Key;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::token::SLOTS;
use ring_core::document::version::{Micros, NEVER};
use ring_core::ports::store::Visitor;
use ring_core::protocol::copies::Select;
use ring_core::stored::Stored;
use uuid::Uuid;

use super::indexes::{self, try_indexed};
use super::tables::copies_name;
use super::{Tables, archive, heaps, spans};
use crate::pg::jsonb::{Jsonb, StoredJsonb};
use crate::pg::keyed::{KeyedTable, RowKey};
use crate::pg::lock::Mode;
use crate::pg::spi::{self, Arguments, Row};
use crate::pg::{self, sql_id, types};
use crate::runtime::error::OrRaise;
use ring_core::cluster::error::Error;

pub(super) const COLUMNS: &str = "token, id, versions, doc";
/// The columns' numbers in the table.
pub const ID_COLUMN: i32 = 2;
pub const VISIBLE_UNTIL_COLUMN: i32 = 3;
pub const VERSIONS_COLUMN: i32 = 8;
pub const DOC_COLUMN: i32 = 9;
/// Stored versions begin with the number of their format.
pub const FIRST_UNKNOWN_FORMAT: u8 = 3;
/// The times that are derived from `versions`, in the order of their columns.
const TIMES: [fn(&Versions) -> Micros; 4] =
    [Versions::visible_until, Versions::dead_at, Versions::written_at, operated_at];
/// A SQL expression for a row's [`Versions::canonical`]. Stored formats 1 and 2 are already those
/// bytes, and need no decoding. Comparing with a constant costs less than `get_byte`.
pub(super) const CANONICAL_VERSIONS: &str = "CASE WHEN versions < decode('03', 'hex') THEN versions
    ELSE ring_store.canonical_versions(versions) END";

#[pg_extern]
fn canonical_versions(stored: &[u8]) -> Vec<u8> {
    Versions::from_stored(stored).or_raise().canonical().into()
}

/// A visible copy's `expires_at`, as a collection with or without a TTL shows it.
#[pg_extern]
fn copy_expiry(visible_until: i64, has_ttl: bool) -> Option<TimestampWithTimeZone> {
    Some(visible_until as Micros).filter(|&at| at < NEVER || has_ttl).map(pg::time::to_sql)
}

#[pg_extern]
fn check_copy(versions: &[u8]) -> bool {
    Versions::from_stored(versions).map(|_| true).or_raise()
}

/// A SQL expression for a copy's hash. Equal copies have equal hashes on all nodes, whichever
/// format each has stored.
pub(super) fn copy_hash() -> String {
    format!("ring_store.hash_bytes({CANONICAL_VERSIONS}, uuid_hash_extended(id, 0))")
}

pub(super) fn slot_of_copy() -> String {
    format!("((token >> {}) + {})::int", 64 - SLOTS.ilog2(), SLOTS / 2)
}

/// The condition for the copies that a reader sees, by this node's clock.
pub(super) fn is_visible() -> String {
    format!("visible_until > {}", pg::os::wall_clock())
}

pub(super) fn visit(
    collection: CollectionId,
    select: &Select,
    visitor: &mut Visitor,
) -> Option<Key> {
    match select {
        Select::Keys(keys) => {
            visit_keys(collection, keys, visitor);
            None
        }
        Select::Spans { .. } if heaps::is_unmade(collection) => None,
        Select::Spans { spans, limit, scan_filter } => {
            spans::visit(collection, spans, *limit, scan_filter.as_ref(), visitor)
        }
    }
}

pub(super) fn visit_keys(collection: CollectionId, keys: &[Key], visitor: &mut Visitor) {
    read_table(collection, |table| {
        table.read(keys.iter().map(row_key), |row| visit_row(row, VERSIONS_COLUMN, visitor));
    });
}

/// A copy's content in stored form, and its expiry. None if there is no copy, or it is deleted or has expired by
/// this node's clock.
pub fn visible_content(
    _: &Tables,
    collection: CollectionId,
    key: Key,
) -> Option<(StoredJsonb, Option<Micros>)> {
    let mut content = None;
    read_table(collection, |table| {
        table.read([row_key(&key)], |row| {
            let versions = versions_in(row, VERSIONS_COLUMN);
            let is_visible = versions.is_visible(pg::os::wall_clock());
            content = is_visible.then(|| (row.stored_document(DOC_COLUMN), versions.expires_at()));
            ControlFlow::Break(())
        });
    });
    content
}

/// Visits rows whose first columns are [`COLUMNS`].
pub(super) fn visit_rows(rows: &[Row], visitor: &mut Visitor) {
    let _ = rows.iter().try_for_each(|row| visit_row(row, 3, visitor));
}

/// The document is in the column after `versions_column`.
fn visit_row(row: &Row, versions_column: i32, visitor: &mut Visitor) -> ControlFlow<()> {
    visitor(key_of(row), versions_in(row, versions_column), &|| row.document(versions_column + 1))
}

/// Raises an error for a copy of an unknown format, whose other columns may mean something else
/// too.
fn versions_in(row: &Row, column: i32) -> Versions {
    Versions::from_stored(&row.get::<Vec<u8>>(column)).or_raise()
}

pub(super) fn insert_or_lock(
    tables: &Tables,
    collection: CollectionId,
    documents: &[(Key, Document)],
) -> Vec<Key> {
    super::incarnation::note_write();
    heaps::note_write(collection);
    let write = |table: &KeyedTable| {
        if indexes::exist_on(table) {
            return insert_around_errors(table, collection, documents);
        }
        // Only new documents that are not plain need a SQL statement. Rows must be locked in the
        // order given, so only consecutive ones can share a statement. A patch is not plain, but is
        // seldom new, so it first tries to lock an existing row.
        let mut inserted = Vec::new();
        let is_patch = |(_, it): &(Key, Document)| it.versions.base.is_none();
        let needs_statement = |each: &(Key, Document)| !is_plain(&each.1) && !is_patch(each);
        for run in documents.chunk_by(|one, next| needs_statement(one) && needs_statement(next)) {
            match run {
                [(key, _)] if table.lock(row_key(key)) => {}
                [(key, it)] if is_plain(it) && table.insert_if_new(row(*key, it, true)) => {
                    inserted.push(*key)
                }
                _ => inserted.extend(insert(collection, run, true)),
            }
        }
        inserted
    };
    let name = copies_name(collection);
    KeyedTable::with("ring_store", &name, Mode::RowExclusive, write).unwrap_or_else(|| {
        heaps::make(tables, collection);
        with_table(collection, Mode::RowExclusive, write)
    })
}

/// Whether the document belongs in none of our own indexes but those on keys and ids, so that
/// [`KeyedTable`] can write it.
fn is_plain(Document { versions, .. }: &Document) -> bool {
    versions.dead_at() == NEVER && operated_at(versions) == NEVER
}

/// Lends the table of copies to `read`, or does nothing if it has not been made yet.
fn read_table(collection: CollectionId, read: impl FnOnce(&KeyedTable)) {
    if KeyedTable::with("ring_store", &copies_name(collection), Mode::AccessShare, read).is_none() {
        heaps::refuse_if_dropped(collection);
    }
}

fn with_table<T>(collection: CollectionId, mode: Mode, work: impl FnOnce(&KeyedTable) -> T) -> T {
    let result = KeyedTable::with("ring_store", &copies_name(collection), mode, work);
    result.ok_or(Error::CollectionDropped).or_raise()
}

/// Inserts the documents, halving the batch until each one on which an index throws is alone. Such
/// a document is stored with `indexed` off.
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
    // `DO UPDATE ... WHERE false` changes nothing, but still locks the conflicting row.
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
        documents().map(|document| document.versions.to_stored().into()).collect();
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

pub(super) fn replace(collection: CollectionId, key: Key, document: &Document) {
    with_table(collection, Mode::RowExclusive, |table| {
        if is_plain(document) && !indexes::exist_on(table) {
            return table.update(row_key(&key), row(key, document, true));
        }
        let sql = format!(
            "UPDATE ring_store.{}
             SET visible_until = $3, dead_at = $4, written_at = $5, operated_at = $6, operated = $7,
                 versions = $8, doc = $9, indexed = $10
             WHERE token = $1 AND id = $2",
            copies_name(collection)
        );
        let update = |indexed| spi::execute(&sql, row(key, document, indexed));
        try_indexed(table, update).unwrap_or_else(|| update(false));
    });
}

fn row_key(key: &Key) -> RowKey {
    (key.token, sql_id(key.id))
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
        Vec::from(versions.to_stored()),
        Jsonb(content.clone()),
        indexed,
    )
}

/// The index on `operated` has only the rows with a time here. So a copy with nested writes and
/// nothing to fold gets one that no fold reaches.
fn operated_at(versions: &Versions) -> Micros {
    versions.operated_at().min(if versions.is_nested() { NEVER - 1 } else { NEVER })
}

fn operated(versions: &Versions) -> Vec<i64> {
    versions.unsettled_keys().iter().map(|key| field_hash(key)).collect()
}

fn field_hash(name: &str) -> i64 {
    archive::field_id(name).as_u64_pair().1 as i64
}

/// The condition for the copies that have one of these [`Versions::unsettled_keys`], or with None
/// any. Merged with other replicas' writes, those may give a value that no replica has.
pub(super) fn is_unsettled(keys: Option<&BTreeSet<String>>) -> String {
    let among = keys.map(|keys| {
        let hashes = Vec::from_iter(keys.iter().map(|key| field_hash(key).to_string()));
        format!(" AND operated && '{{{}}}'", hashes.join(","))
    });
    format!("operated_at < {NEVER}{}", among.unwrap_or_default())
}

pub(super) fn key_of(row: &Row) -> Key {
    Key { token: row.get(1), id: Uuid::from_bytes(*row.get::<pgrx::Uuid>(2).as_bytes()) }
}

pub(super) fn columns<'k>(keys: impl Iterator<Item = &'k Key>) -> (Vec<i64>, Vec<pgrx::Uuid>) {
    keys.map(row_key).unzip()
}
