//! Each process's cache of this node's identity, the installed cluster state and the collections'
//! tables. Nearly every statement and request starts from [`current`].
//!
//! Whoever changes these must call [`announce_change`], or other processes keep the stale values.
//! The table `node` carries that signal, as a relcache invalidation, and is also the lock on the
//! placement.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Cluster, Collection, CollectionId, State};
use ring_core::document::identity::Identity;
use ring_core::document::key::Key;
use ring_core::document::version::NodeId;
use ring_core::stored::Stored;

use super::incarnation::displacement;
use crate::pg::lock::Mode;
use crate::pg::{self, spi};
use crate::runtime::error::{self, OrRaise};

pub struct Catalog {
    pub cluster: Rc<Cluster>,
    /// Each collection, in the order of their ids, with its table once that exists. Dropped
    /// ones stay until their tables are gone.
    pub tables: Vec<(CollectionId, Option<Oid>)>,
    /// A cache of [`Self::collection_of`], keyed by the table's OID.
    owners: RefCell<BTreeMap<u32, Option<CollectionId>>>,
    /// Equal on two nodes only if their databases order text alike.
    pub collation: String,
    pub(super) node_table: Oid,
}

impl Catalog {
    pub fn collection_of(&self, table: Oid) -> Option<CollectionId> {
        let find = || Some(self.tables.iter().find(|(_, it)| *it == Some(table))?.0);
        *self.owners.borrow_mut().entry(table.to_u32()).or_insert_with(find)
    }

    pub fn table_of(&self, collection: CollectionId) -> Option<Oid> {
        self.tables[self.position_of(collection)?].1
    }

    pub(super) fn position_of(&self, collection: CollectionId) -> Option<usize> {
        self.tables.binary_search_by_key(&collection, |(id, _)| *id).ok()
    }

    /// The collection's table. It is an error to have none yet, because privileges cannot
    /// be checked without it.
    pub fn require_table(&self, collection: &Collection) -> Oid {
        self.table_of(collection.id).unwrap_or_else(|| {
            let message =
                format!("collection \"{}\" has no table on this node yet", collection.name);
            error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message).raise()
        })
    }

    /// Whether this node is rejoining: it still has its old tables, but no state that says whether
    /// their collections exist.
    pub fn is_rejoining(&self) -> bool {
        self.cluster.is_blank() && !self.tables.is_empty()
    }

    pub fn refuse_unless_serving(&self) {
        if self.is_rejoining() {
            error::new(
                ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                "this node is rejoining its cluster",
            )
            .hint("Use another node meanwhile. If ring.join has failed here, call it again.")
            .raise();
        }
        displacement::refuse_if_displaced(&self.cluster);
    }
}

/// The last state that this process decoded. Making or dropping one collection's table has every
/// process reload the catalog, and a joining node makes thousands. The state is unchanged then, so
/// this saves fetching and decoding it again.
struct LoadedState {
    /// Identifies the version of the `node` row, by its table, `ctid` and `xmin`.
    row: String,
    stored: Vec<u8>,
    cluster: Rc<Cluster>,
}

thread_local! {
    /// The transaction that last called [`shut_out_maintenance_worker`].
    static SHUT_OUT_IN: Cell<Option<u64>> = const { Cell::new(None) };
    static CACHE: RefCell<Option<Rc<Catalog>>> = const { RefCell::new(None) };
    static LAST_STATE: RefCell<Option<LoadedState>> = const { RefCell::new(None) };
}

/// None if the extension is not installed in this database.
pub fn node_table() -> Option<Oid> {
    pg::catalog::relation("ring_store", "node")
}

/// The latest committed catalog. Where no SQL can run, the last one that this process saw.
pub fn current() -> Rc<Catalog> {
    let can_query = pg::xact::can_query();
    if can_query {
        pg::catalog::take_in_changes();
    }
    if let Some(cached) = CACHE.with_borrow(Clone::clone)
        && !(can_query && pg::catalog::watched_table_changed())
    {
        return cached;
    }
    CACHE.set(None);
    let catalog = Rc::new(pg::lock::briefly(load));
    CACHE.set(Some(catalog.clone()));
    catalog
}

/// A collection as it was when it was looked up.
#[derive(Clone)]
pub enum Found {
    /// A cluster state, and the collection's position in it.
    Installed(Rc<Cluster>, usize),
    /// A collection as this transaction's uncommitted declarations have left it.
    Drafted(Rc<Collection>),
}

impl Deref for Found {
    type Target = Collection;

    fn deref(&self) -> &Collection {
        match self {
            Found::Installed(cluster, at) => &cluster.collections[*at],
            Found::Drafted(collection) => collection,
        }
    }
}

impl Found {
    pub fn identity(&self) -> &Identity {
        &self.definition.identity
    }

    pub fn key_of(&self, id: pgrx::Uuid) -> Key {
        self.identity().key_of(uuid::Uuid::from_bytes(*id.as_bytes()))
    }
}

/// The collection that a table stands for. Raises an error if there is none.
pub fn collection_behind(table: Oid) -> Found {
    if let Some(draft) = super::drafts::collection_behind(table) {
        return Found::Drafted(draft);
    }
    let catalog = current();
    let id = catalog.collection_of(table).unwrap_or_else(|| {
        let name = pg::catalog::relation_name(table)
            .map_or(table.to_u32().to_string(), |name| name.to_string());
        let hint = if pg::catalog::is_ring_table(table) {
            "If it comes from a dump, the data of ring.dump is yet to be restored. Otherwise drop it: \
             only ring.create_collection makes a collection."
        } else {
            "ring.collections lists them."
        };
        error::bad_argument(format!("\"{name}\" is not a collection")).hint(hint).raise()
    });
    catalog.refuse_unless_serving();
    Found::Installed(catalog.cluster.clone(), catalog.cluster.position_of(id).or_raise())
}

/// Whether [`current`] has nothing to return, or only what is known to be stale.
pub fn needs_loading() -> bool {
    CACHE.with_borrow(Option::is_none) || pg::catalog::watched_table_changed()
}

fn load() -> Catalog {
    super::refusals::refuse_in_recovery();
    let node_table = node_table().unwrap_or_else(|| {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring is not installed in this database",
        )
        .raise()
    });
    pg::catalog::watch(node_table);
    super::open(|_| {
        super::refusals::refuse_if_of_another_release();
        let (cluster, tables) = (load_state(), load_tables());
        let collation = spi::query("SELECT ring_store.collation()", (), |rows| rows[0].get(1));
        Catalog { cluster, tables, owners: RefCell::default(), collation, node_table }
    })
}

fn load_state() -> Rc<Cluster> {
    let sql = "SELECT id, database, row_version, CASE WHEN row_version <> $1 THEN state END
               FROM ring_store.node, concat(node.tableoid, node.ctid, node.xmin) AS row_version";
    let last = LAST_STATE.take();
    let last_row = last.as_ref().map_or("", |last| &last.row).to_owned();
    let (me, database, row, stored) = spi::query(sql, (last_row,), |rows| {
        let me = NodeId(rows[0].get::<i64>(1) as u64);
        (me, rows[0].get::<Oid>(2), rows[0].get(3), rows[0].optional::<Vec<u8>>(4))
    });
    // A Paxos vote also updates the row, but leaves the state unchanged.
    let is_same = |last: &LoadedState| {
        last.cluster.me == me && stored.as_ref().is_none_or(|stored| *stored == last.stored)
    };
    let loaded = match last {
        Some(last) if is_same(&last) => LoadedState { row, ..last },
        last => {
            let stored = stored.expect("a row that has changed comes with its state");
            let state = State::from_stored(&stored).or_raise();
            let cluster = match last {
                Some(last) => last.cluster.succeeded_by(me, state),
                None => Cluster::new(me, state),
            };
            LoadedState { row, stored, cluster }
        }
    };
    let cluster = loaded.cluster.clone();
    LAST_STATE.set(Some(loaded));
    if database != pg::catalog::database() && !cluster.is_alone() {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "this database is a copy of a member of a pg_ring cluster",
        )
        .detail("It would act in that member's name, on the same documents.")
        .hint("DROP EXTENSION pg_ring CASCADE here, and create it again.")
        .raise();
    }
    cluster
}

/// The state that was installed when the transaction took its snapshot, if that was of the same cluster.
pub fn state_in_snapshot(_: &super::Tables) -> Option<State> {
    let sql = "SELECT state FROM ring_store.node";
    let stored =
        spi::query_in_callers_snapshot(sql, (), |rows| Some(rows.first()?.get::<Vec<u8>>(1)))?;
    Some(State::from_stored(&stored).or_raise()).filter(|then| then.id == current().cluster.id)
}

/// Fetches the collections as two arrays and sorts them here, which costs a fraction of fetching a
/// sorted row for each.
fn load_tables() -> Vec<(CollectionId, Option<Oid>)> {
    let sql = "SELECT array_agg(id), array_agg(relation::oid) FROM ring_store.collections";
    let (ids, relations): (Vec<i64>, Vec<Option<Oid>>) = spi::query(sql, (), |rows| {
        (rows[0].optional(1).unwrap_or_default(), rows[0].optional(2).unwrap_or_default())
    });
    let mut tables: Vec<_> =
        ids.into_iter().map(|id| CollectionId(id as u64)).zip(relations).collect();
    tables.sort_unstable_by_key(|(id, _)| *id);
    for id in super::drafts::empty_ids() {
        if let Ok(at) = tables.binary_search_by_key(&id, |(id, _)| *id) {
            tables.remove(at);
        }
    }
    tables
}

/// Makes every process reload its catalog: this one now, and the others after the commit.
pub fn announce_change() {
    pg::catalog::announce_change(current().node_table);
}

/// Blocks the maintenance worker until this transaction ends, so that a session can install a
/// state, which otherwise only that worker does. Each of the worker's transactions begins by
/// locking the same table.
pub fn shut_out_maintenance_worker() {
    pg::lock::table(current().node_table, Mode::AccessExclusive);
    SHUT_OUT_IN.set(Some(pg::xact::number()));
}

/// Whether this transaction has shut the worker out, and still has the state that it installed
/// then.
pub fn is_maintenance_worker_shut_out() -> bool {
    SHUT_OUT_IN.get() == Some(pg::xact::number_if_any())
        && !current().cluster.collections.is_empty()
}

pub(super) fn hold_placement() {
    pg::lock::table(current().node_table, Mode::RowShare);
}

pub(super) fn release_placement() {
    pg::lock::release_table(current().node_table, Mode::RowShare);
}
