//! This node's indexes on its copies. The job worker builds them, and scans and merges use them.
//!
//! A merge must never fail, but an index's expression can throw. So each index covers only rows
//! whose `indexed` flag is on, a row on which one throws is stored with the flag off, and every
//! indexed scan must also read all such rows.

use std::collections::BTreeMap;

use ring_core::cluster::state::{Cluster, CollectionId, Index, IndexDefinition};
use ring_core::document::key::{Key, Span};
use ring_core::ports::store::Store;
use ring_core::ports::tables::IndexWork;
use ring_core::protocol::jobs::IndexProgress;

use super::copies::key_of;
use super::tables::copies_name;
use super::{Tables, catalog, heaps, own_indexes};
use crate::pg::keyed::{ID_INDEX_SUFFIX, KeyedTable};
use crate::pg::{self, spi, sql_id, xact};
use crate::runtime::error;

/// How many indexes every heap has, apart from the one on ids: the primary key, one on rows that are not
/// indexed, one on rows that are deleted or expire, and two on rows with operations.
const OWN_INDEXES: usize = 5;
/// The job that gives a heap of release 0.1.0 the index on ids. No declared index has it.
pub(super) const ID_INDEX: u64 = 0;
/// Each row takes a subtransaction, and past 64 of those every snapshot gets slower.
const ROWS_PER_READMISSION: i64 = 60;
const ROWS_PER_TRIAL: i64 = 1000;

pub fn name(collection: CollectionId, job: u64) -> String {
    match job {
        ID_INDEX => format!("{}{ID_INDEX_SUFFIX}", copies_name(collection)),
        _ => format!("index_{:016x}_{job}", collection.0),
    }
}

/// The builds for the heaps that were made without an index on ids.
pub fn missing_on_ids(cluster: &Cluster) -> impl Iterator<Item = IndexWork> {
    let all = cluster.collections.iter().map(|collection| collection.id);
    all.filter(|&id| heaps::exists(id) && !is_ready(id, ID_INDEX)).map(|id| {
        let definition = IndexDefinition { columns: String::new(), predicate: None };
        let index = Index { job: ID_INDEX, name: String::new(), definition };
        IndexWork { name: name(id, ID_INDEX), build: Some((id, index)) }
    })
}

/// Whether the table has any index beyond those that every heap has. The answer holds while the
/// table is open, because a concurrent build waits for existing writers before its index needs
/// entries.
pub(super) fn exist_on(table: &KeyedTable) -> bool {
    table.index_count > OWN_INDEXES + usize::from(table.id_index().is_some())
}

/// Calls `write` with the `indexed` flag on. Returns None, with nothing written, if an index threw.
pub(super) fn try_indexed<T>(table: &KeyedTable, write: impl FnOnce(bool) -> T) -> Option<T> {
    if exist_on(table) { xact::unless_data_error(|| write(true)) } else { Some(write(true)) }
}

/// The name of each index that a job has built or begun, and whether it is valid.
pub fn existing(_: &Tables) -> BTreeMap<String, bool> {
    let sql = "SELECT relname::text, indisvalid FROM pg_class JOIN pg_index ON indexrelid = oid
               WHERE relnamespace = 'ring_store'::regnamespace AND relname LIKE 'index\\_%'";
    spi::rows(sql, (), |row| (row.get(1), row.get(2))).into_iter().collect()
}

pub(super) fn is_ready(collection: CollectionId, job: u64) -> bool {
    pg::catalog::relation("ring_store", &name(collection, job)).is_some_and(pg::ddl::is_valid_index)
}

/// The predicate of this job's index, which a query must repeat to use it. It is true of every
/// indexed row, but differs for each index. Otherwise the planner, which keeps no statistics for
/// partial indexes, might scan the whole of another index instead.
pub(super) fn admission(job: u64) -> String {
    format!("indexed AND token % 1 <> {job}")
}

pub(super) fn progress(cluster: &Cluster) -> Vec<IndexProgress> {
    let sql = "SELECT index, message FROM ring_store.job_failures";
    let mut failures: BTreeMap<String, String> =
        spi::rows(sql, (), |row| (row.get(1), row.get(2))).into_iter().collect();
    let mut all = Vec::new();
    for collection in cluster.collections.iter().filter(|collection| !collection.indexes.is_empty())
    {
        let unindexed_rows = count_unindexed(collection.id);
        all.extend(collection.indexes.iter().map(|&Index { job, .. }| IndexProgress {
            job,
            is_ready: is_ready(collection.id, job),
            unindexed_rows,
            failure: failures.remove(&name(collection.id, job)),
        }));
    }
    all
}

fn count_unindexed(collection: CollectionId) -> u64 {
    if heaps::has_none(heaps::UNINDEXED_ROWS, collection) {
        return 0;
    }
    let sql =
        format!("SELECT count(*) FROM ring_store.{} WHERE NOT indexed", copies_name(collection));
    spi::query(&sql, (), |rows| rows[0].get::<i64>(1)) as u64
}

pub fn create_statement(collection: CollectionId, index: &Index) -> String {
    let table = copies_name(collection);
    format!(
        "CREATE INDEX CONCURRENTLY {} ON ring_store.{table} {}",
        name(collection, index.job),
        clauses(index)
    )
}

/// The columns and the predicate of `CREATE INDEX`. The definition was checked where it was
/// declared, but has passed through other nodes since, so it is checked again. The clauses are
/// checked together, because a comment in one could hide the start of a string in the next.
fn clauses(index: &Index) -> String {
    let IndexDefinition { columns, predicate } = &index.definition;
    if index.job == ID_INDEX {
        return "(id) INCLUDE (visible_until)".into();
    }
    let (admission, predicate) = (admission(index.job), predicate.as_deref().unwrap_or("true"));
    let clauses = format!("{columns}\nWHERE {admission} AND ({predicate})");
    let is_ours = own_indexes::of(&catalog::current().cluster).iter().any(|it| it.1 == *index);
    if !is_ours && pg::ddl::ends_statement_or_names_schema(&clauses) {
        error::bad_argument("its definition has a semicolon, or names a schema").raise();
    }
    clauses
}

pub fn set_failure(_: &Tables, name: &str, message: Option<&str>) {
    spi::execute("DELETE FROM ring_store.job_failures WHERE index = $1", (name,));
    if let Some(message) = message {
        spi::execute("INSERT INTO ring_store.job_failures VALUES ($1, $2)", (name, message));
    }
}

pub fn keep_failures_of(_: &Tables, names: &[String]) {
    let names = Vec::from_iter(names.iter().map(String::as_str));
    spi::execute("DELETE FROM ring_store.job_failures WHERE index <> ALL ($1)", (names,));
}

/// Makes an empty table with the index, for [`try_rows`].
pub fn begin_trial(tables: &Tables, index: &Index) {
    end_trial(tables);
    spi::execute(
        "CREATE UNLOGGED TABLE ring_store.trial (token bigint, id uuid, doc jsonb, indexed boolean)
         USING heap",
        (),
    );
    spi::execute("SELECT ring_store.set_member('ring_store.trial'::text::regclass, true)", ());
    spi::query_once(
        &format!("CREATE INDEX ON ring_store.trial {}", clauses(index)),
        (),
        &[],
        |_| (),
    );
}

pub fn end_trial(_: &Tables) {
    spi::execute("SELECT ring_store.drop_heap('trial')", ());
}

/// Tries the next batch of rows on the trial table's index, and turns `indexed` off for those on
/// which it throws. Returns the span that is left to try.
pub fn try_rows(_: &Tables, collection: CollectionId, from: Span) -> Option<Span> {
    let table = copies_name(collection);
    let keys = next_keys(&table, "true", from, ROWS_PER_TRIAL);
    let insert = format!(
        "INSERT INTO ring_store.trial SELECT token, id, doc, indexed FROM ring_store.{table}
         WHERE (token, id) >= ($1, $2) AND (token, id) <= ($3, $4)"
    );
    let fits = |first: &Key, last: &Key| {
        xact::unless_data_error(|| {
            spi::execute(&insert, (first.token, sql_id(first.id), last.token, sql_id(last.id)))
        })
        .is_some()
    };
    let (first, last) = (keys.first()?, keys.last()?);
    if !fits(first, last) {
        heaps::note_write(collection);
        let exempt =
            format!("UPDATE ring_store.{table} SET indexed = false WHERE token = $1 AND id = $2");
        let refused: Vec<&Key> = keys.iter().filter(|key| !fits(key, key)).collect();
        refused.into_iter().for_each(|key| spi::execute(&exempt, (key.token, sql_id(key.id))));
    }
    spi::execute("TRUNCATE ring_store.trial", ());
    from.after(*last)
}

/// The collection that an index of this name is or was on, if that still exists.
pub fn collection_of(tables: &Tables, index_name: &str) -> Option<CollectionId> {
    let job = index_name.rsplit('_').next()?.parse().ok()?;
    tables
        .cluster()
        .collections
        .iter()
        .map(|collection| collection.id)
        .find(|&id| name(id, job) == index_name)
}

/// Turns `indexed` back on for those of the next batch of unindexed rows on which no index throws.
/// Returns the span that is left to try.
pub fn readmit(_: &Tables, collection: CollectionId, from: Span) -> Option<Span> {
    let table = copies_name(collection);
    let keys = next_keys(&table, "NOT indexed", from, ROWS_PER_READMISSION);
    let admit =
        format!("UPDATE ring_store.{table} SET indexed = true WHERE token = $1 AND id = $2");
    for key in &keys {
        heaps::note_write(collection);
        xact::unless_data_error(|| spi::execute(&admit, (key.token, sql_id(key.id))));
    }
    from.after(*keys.last()?)
}

fn next_keys(table: &str, condition: &str, from: Span, limit: i64) -> Vec<Key> {
    let sql = format!(
        "SELECT token, id FROM ring_store.{table} WHERE {condition} AND (token, id) >= ($1, $2)
         ORDER BY token, id LIMIT $3"
    );
    spi::rows(&sql, (from.first.token, sql_id(from.first.id), limit), key_of)
}
