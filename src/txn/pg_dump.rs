//! Fails a `pg_dump` whose options would lose documents, or include documents that the user has
//! excluded. A hook shows every query to [`on_query`], and `api::dump` checks again.
//!
//! All collections travel as the data of `ring.dump`, so options that choose tables cannot choose
//! among them. `pg_dump` does not tell the server its options, but its queries show their effect.
//! In this order, and before it writes anything, its first session:
//!
//! 1. looks up each pattern, in the same words for one that includes and one that excludes,
//! 2. asks for the columns of the tables that it dumps, and of `ring.dump` if it takes its data,
//! 3. asks how materialized views depend on each other, unless it dumps no data.
//!
//! It then reads each collection's table as it would any other. That gives it no rows, or it would
//! have the documents twice. The sessions of `--jobs` are known by how they begin: each imports a
//! snapshot, and locks a table without waiting before it reads it.

use std::cell::RefCell;
use std::collections::HashSet;

use pgrx::pg_sys::Oid;
use pgrx::{PgXactCallbackEvent, register_xact_callback};

use crate::pg::{self, spi};
use crate::runtime::error::unsupported;
use crate::storage::catalog;

/// How the queries of those three steps begin, in PostgreSQL 15 to 18.
const SCHEMA_PATTERN: &str = "SELECT oid FROM pg_catalog.pg_namespace n\n";
const TABLE_PATTERN: &str = "SELECT c.oid\nFROM pg_catalog.pg_class c\n     LEFT JOIN pg_catalog.";
const TABLE_AND_CHILDREN_PATTERN: &str =
    "WITH RECURSIVE partition_tree (relid) AS (\nSELECT c.oid\n";
const SERVER_PATTERN: &str = "SELECT oid FROM pg_catalog.pg_foreign_server s\n";
const COLUMNS: &str = "SELECT\na.attrelid,\na.attnum,\na.attname,\n";
const VIEW_DEPENDENCIES: &str = "WITH RECURSIVE w AS ( SELECT d1.objid, d2.refobjid, c2.relkind AS";

const IMPORT: &str = "SET TRANSACTION SNAPSHOT '";
const LOCK: [&str; 2] = ["LOCK TABLE ", " IN ACCESS SHARE MODE NOWAIT"];

const WAYS_OUT: &str = "Dump the whole database. Or add --exclude-table-data=ring.dump, for no \
    documents, and with that --include-foreign-data=pg_ring, for those of the chosen collections \
    as plain rows.";

/// What `pg_dump`'s queries have revealed of its options so far.
#[derive(Clone, Default)]
struct Selection {
    has_schema_pattern: bool,
    /// What each table pattern matched.
    matches: Vec<HashSet<Oid>>,
    includes_foreign_data: bool,
    /// The tables that are dumped, which are known from step 2 on.
    tables: Option<HashSet<Oid>>,
    has_imported_snapshot: bool,
    is_parallel_worker: bool,
}

thread_local! {
    /// What the current transaction has revealed, if it has run any of those queries.
    static SELECTION: RefCell<Option<Selection>> = const { RefCell::new(None) };
}

/// Whether this is `pg_dump`'s transaction. Its parallel workers are not recognised.
pub fn is_running() -> bool {
    SELECTION.with_borrow(|selection| selection.as_ref().is_some_and(|it| it.tables.is_some()))
}

/// Whether this is a transaction of `pg_dump` to which a collection's table must show no rows.
pub fn skips_rows() -> bool {
    SELECTION.with_borrow(|selection| {
        selection.as_ref().is_some_and(|it| {
            it.is_parallel_worker || (it.tables.is_some() && !it.includes_foreign_data)
        })
    })
}

/// For each `SET` and `LOCK` under REPEATABLE READ or SERIALIZABLE.
pub fn on_command(text: &str) {
    if text.starts_with(IMPORT) {
        note(|it| it.has_imported_snapshot = true);
    } else if text.starts_with(LOCK[0])
        && text.ends_with(LOCK[1])
        && pg::guc::show("synchronize_seqscans") == "off"
    {
        note(|it| it.is_parallel_worker = it.has_imported_snapshot);
    }
}

pub fn on_query(text: &str) {
    let begins = |opening| text.starts_with(opening) && catalog::node_table().is_some();
    if begins(SCHEMA_PATTERN) {
        note(|it| it.has_schema_pattern = true);
    } else if begins(TABLE_PATTERN) || begins(TABLE_AND_CHILDREN_PATTERN) {
        let sql = format!("SELECT ARRAY({text})");
        let matched: Vec<Oid> = spi::users_query(&sql, (), |rows| rows[0].get(1));
        note(|it| it.matches.push(matched.into_iter().collect()));
    } else if begins(SERVER_PATTERN) {
        let sql = format!(
            "SELECT 'pg_ring' IN (SELECT srvname FROM pg_catalog.pg_foreign_server WHERE oid IN ({text}))"
        );
        let is_ours: bool = spi::users_query(&sql, (), |rows| rows[0].get(1));
        note(|it| it.includes_foreign_data |= is_ours);
    } else if begins(COLUMNS) {
        note(|it| it.tables = listed_tables(text));
    } else if begins(VIEW_DEPENDENCIES) {
        check();
    }
}

fn note(change: impl FnOnce(&mut Selection)) {
    if SELECTION.with_borrow(Option::is_none) {
        for end in [PgXactCallbackEvent::Commit, PgXactCallbackEvent::Abort] {
            register_xact_callback(end, || SELECTION.set(None));
        }
    }
    SELECTION.with_borrow_mut(|selection| change(selection.get_or_insert_default()));
}

fn listed_tables(query: &str) -> Option<HashSet<Oid>> {
    let (list, _) = query.split_once("FROM unnest('{")?.1.split_once('}')?;
    list.split_terminator(',').map(|id| id.parse::<u32>().ok().map(Oid::from)).collect()
}

/// Raises an error if the chosen tables do not fit the data that is dumped. Does nothing unless
/// [`is_running`].
pub fn check() {
    let selection = SELECTION.with_borrow(Clone::clone).unwrap_or_default();
    match (&selection.tables, pg::catalog::relation("ring", "dump")) {
        (Some(tables), Some(dump)) if tables.contains(&dump) => {
            selection.check_wants_all(dump, tables)
        }
        (Some(tables), Some(dump)) => selection.check_wants_none(dump, tables),
        _ => {}
    }
}

impl Selection {
    /// Checks a dump that leaves out the data of `ring.dump`. It reads no cluster state, so that
    /// ordinary tables can still be dumped on a node that refuses to load the state.
    fn check_wants_none(&self, dump: Oid, tables: &HashSet<Oid>) {
        let is_deliberate = self.matches.contains(&HashSet::from([dump]));
        if !is_deliberate
            && !self.includes_foreign_data
            && let Some(name) = first_collection(tables)
        {
            refuse(format!("this dump would have collection \"{name}\" without its documents"));
        }
    }

    /// Checks a dump that takes the data of `ring.dump`, and so every collection's documents.
    fn check_wants_all(&self, dump: Oid, tables: &HashSet<Oid>) {
        let first = first_collection(tables);
        if let Some(name) = first.as_ref().filter(|_| self.includes_foreign_data) {
            refuse(format!("this dump would have the documents of collection \"{name}\" twice"));
        }
        if !self.has_schema_pattern && self.matches.is_empty() {
            return;
        }
        let times_matched = |table| self.matches.iter().filter(|it| it.contains(&table)).count();
        // A pattern that matched ring.dump must be a --table, or that table's data would not be
        // dumped. Every dumped table has then matched a --table once, and any further match may be
        // an option that excludes its data.
        let has_table_option = times_matched(dump) > 0;
        let is_for_all_by_name = has_table_option && first.is_none() && !self.has_schema_pattern;
        let catalog = catalog::current();
        for collection in catalog.cluster.users_collections() {
            let is_wanted = match catalog.table_of(collection.id) {
                Some(table) if tables.contains(&table) => {
                    times_matched(table) == usize::from(has_table_option)
                }
                table => is_for_all_by_name && table.map_or(0, times_matched) == 0,
            };
            if !is_wanted {
                refuse(format!(
                    "this dump would have the documents of collection \"{}\", which its options may leave out",
                    collection.name
                ));
            }
        }
    }
}

fn first_collection(tables: &HashSet<Oid>) -> Option<String> {
    let collections = tables.iter().filter(|&&table| pg::catalog::is_ring_table(table));
    collections.filter_map(|&table| Some(pg::catalog::relation_name(table)?.to_string())).min()
}

fn refuse(message: String) -> ! {
    unsupported(message)
        .detail("All collections are dumped together, as the data of the table ring.dump.")
        .hint(WAYS_OUT)
        .raise()
}
