//! This node's identity, the installed state and the acceptor, and each process's cache of them.
//!
//! The table `node` doubles as the lock on the placement and as the signal that the cache is stale.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Oid;
use ring_core::codec::STORED;
use ring_core::error::Error;
use ring_core::identity::Identity;
use ring_core::paxos::Acceptor;
use ring_core::placement::Key;
use ring_core::state::{Cluster, Collection, CollectionId, State};
use ring_core::version::NodeId;

use super::Tables;
use crate::error::{self, OrRaise};
use crate::pg::lock::Mode;
use crate::pg::{self, spi};

pub struct Catalog {
    pub cluster: Rc<Cluster>,
    /// The collections whose copies have a table here, each with its foreign table once that exists.
    /// Dropped collections stay until their tables are gone.
    pub tables: Vec<(CollectionId, Option<Oid>)>,
    /// Equal on two nodes only if their databases order text alike.
    pub collation: String,
    node_table: Oid,
}

impl Catalog {
    pub fn collection_of(&self, foreign_table: Oid) -> Option<CollectionId> {
        self.tables.iter().find(|(_, table)| *table == Some(foreign_table)).map(|(id, _)| *id)
    }

    pub fn foreign_table(&self, collection: CollectionId) -> Option<Oid> {
        self.tables.iter().find(|(id, _)| *id == collection)?.1
    }

    /// Without its table, nobody's privileges on a collection can be checked.
    pub fn require_table(&self, collection: &Collection) -> Oid {
        self.foreign_table(collection.id).unwrap_or_else(|| {
            let message =
                format!("collection \"{}\" has no table on this node yet", collection.name);
            error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message).raise()
        })
    }
}

thread_local! {
    static CACHE: RefCell<Option<Rc<Catalog>>> = const { RefCell::new(None) };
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
    let catalog = Rc::new(load());
    CACHE.set(Some(catalog.clone()));
    catalog
}

/// A collection as it was when it was looked up.
#[derive(Clone)]
pub struct Found {
    cluster: Rc<Cluster>,
    index: usize,
}

impl Deref for Found {
    type Target = Collection;

    fn deref(&self) -> &Collection {
        &self.cluster.collections[self.index]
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

/// The collection that a foreign table stands for. Raises an error if there is none.
pub fn collection_behind(table: Oid) -> Found {
    let catalog = current();
    let id = catalog.collection_of(table).unwrap_or_else(|| {
        let name = pg::catalog::relation_name(table)
            .map_or(table.to_u32().to_string(), |name| name.to_string());
        error::bad_argument(format!("\"{name}\" is not a collection"))
            .hint("ring.collections lists them.")
            .raise()
    });
    let index = catalog.cluster.collections.iter().position(|collection| collection.id == id);
    Found {
        cluster: catalog.cluster.clone(),
        index: index.ok_or(Error::CollectionDropped).or_raise(),
    }
}

/// Whether [`current`] has nothing to return, or only what is known to be stale.
pub fn needs_loading() -> bool {
    CACHE.with_borrow(Option::is_none) || pg::catalog::watched_table_changed()
}

fn load() -> Catalog {
    if pg::xact::is_in_recovery() {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring cannot be used during recovery",
        )
        .hint("Connect to a node that is not a standby.")
        .raise();
    }
    let node_table = node_table().unwrap_or_else(|| {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring is not installed in this database",
        )
        .raise()
    });
    pg::catalog::watch(node_table);
    super::open(|_| {
        let cluster = spi::query("SELECT id, state, database FROM ring_store.node", (), |rows| {
            let state: State = STORED.decode(&rows[0].get::<Vec<u8>>(2)).or_raise();
            if rows[0].get::<Oid>(3) != pg::catalog::database() && !state.is_alone() {
                error::new(
                    ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "this database is a copy of a member of a pg_ring cluster",
                )
                .detail("It would act in that member's name, on the same documents.")
                .hint("DROP EXTENSION pg_ring CASCADE here, and create it again.")
                .raise();
            }
            Cluster::new(NodeId(rows[0].get::<i64>(1) as u64), state)
        });
        let tables = spi::rows("SELECT id, relation::oid FROM ring_store.collections", (), |row| {
            (CollectionId(row.get::<i64>(1) as u64), row.optional(2))
        });
        let collation = spi::query("SELECT ring_store.collation()", (), |rows| rows[0].get(1));
        Catalog { cluster, tables, collation, node_table }
    })
}

pub fn announce_change() {
    pg::catalog::announce_change(current().node_table);
}

pub(super) fn hold_placement() {
    pg::lock::table(current().node_table, Mode::RowShare);
}

pub(super) fn release_placement() {
    pg::lock::release_table(current().node_table, Mode::RowShare);
}

/// Writes the first state, as `CREATE EXTENSION`'s last step.
pub fn found(_: &Tables, me: NodeId, state: &State) {
    let (state, acceptor) = (STORED.encode(state), STORED.encode(&Acceptor::<State>::default()));
    spi::execute(
        "INSERT INTO ring_store.node VALUES ($1, $2, $3, $4)",
        (me.0 as i64, &state[..], &acceptor[..], pg::catalog::database()),
    );
}

pub(super) fn install(tables: &Tables, me: NodeId, state: &State) {
    let before = current();
    if (me, state.id, state.placement_epoch)
        != (before.cluster.me, before.cluster.id, before.cluster.placement_epoch)
    {
        pg::lock::table(before.node_table, Mode::Exclusive);
    }
    if state.member(me.fenced()).is_some() && me != before.cluster.me {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring fences this node, which was started from a backup or as a clone",
        )
        .hint("To make it a member again, call ring.join on it, with replace => its name.")
        .warn();
    }
    spi::execute(
        "UPDATE ring_store.node SET id = $1, state = $2, database = $3",
        (me.0 as i64, &STORED.encode(state)[..], pg::catalog::database()),
    );
    save_acceptor(tables, &Acceptor::default());
    for collection in &state.collections {
        if before.tables.iter().all(|(id, _)| *id != collection.id) {
            super::tables::create_copies(tables, collection);
        }
    }
    announce_change();
}

pub(super) fn acceptor(_: &Tables) -> Acceptor<State> {
    spi::query("SELECT acceptor FROM ring_store.node", (), |rows| {
        STORED.decode(&rows[0].get::<Vec<u8>>(1)).or_raise()
    })
}

pub(super) fn save_acceptor(_: &Tables, acceptor: &Acceptor<State>) {
    super::lineage::commit_durably();
    spi::execute("UPDATE ring_store.node SET acceptor = $1", (&STORED.encode(acceptor)[..],));
}
