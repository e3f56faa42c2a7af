//! The collections that this transaction has created, truncated, altered or dropped, as it sees
//! them before it commits. `txn::declarations` and the SQL functions record them, and [`catalog`]
//! consults them. Drafts are private to the process, and must be forgotten when their
//! subtransaction aborts.
//!
//! A created or truncated collection has an id that no node knows, and no documents but those in
//! the write set. A new collection's table is made in the transaction, so Postgres rolls it
//! back.

use std::cell::RefCell;
use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_UNDEFINED_TABLE;
use pgrx::pg_sys::Oid;
use ring_core::cluster::state::{Cluster, Collection, CollectionId, CollectionName};
use ring_core::document::version::Micros;
use ring_core::protocol::copies::Page;
use ring_core::protocol::message::{Reply, Request};
use ring_core::protocol::properties::{Access, Reading};
use ring_core::query::Question;

use super::tables::copies_name;
use super::{catalog, rights};
use crate::pg::{self, os, role, spi, xact};
use crate::runtime::error;

/// What a table stands for, from some point in the transaction on.
#[derive(Clone)]
pub struct CollectionDraft {
    pub table: Oid,
    pub collection: Rc<Collection>,
    pub cause: Cause,
    /// Whether the collection has an id that no node knows, and so no stored documents.
    pub is_empty: bool,
    subtransaction: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Created,
    Truncated,
    Altered,
    Dropped,
}

thread_local! {
    static DRAFTS: RefCell<Vec<CollectionDraft>> = const { RefCell::new(Vec::new()) };
    /// A cache for [`cluster`]: an installed cluster, and the same with the drafts added.
    static CLUSTER: RefCell<Option<[Rc<Cluster>; 2]>> = const { RefCell::new(None) };
}

fn latest(is_wanted: impl Fn(&CollectionDraft) -> bool) -> Option<CollectionDraft> {
    DRAFTS.with_borrow(|drafts| drafts.iter().rfind(|draft| is_wanted(draft)).cloned())
}

pub fn behind(table: Oid) -> Option<CollectionDraft> {
    latest(|draft| draft.table == table)
}

pub fn with_origin(origin: CollectionId) -> Option<CollectionDraft> {
    latest(|draft| draft.collection.origin == origin)
}

/// Each id for which [`is_empty`] holds.
pub(super) fn empty_ids() -> Vec<CollectionId> {
    let id = |draft: &CollectionDraft| draft.is_empty.then_some(draft.collection.id);
    DRAFTS.with_borrow(|drafts| drafts.iter().filter_map(id).collect())
}

pub fn is_empty(id: CollectionId) -> bool {
    latest(|draft| draft.is_empty && draft.collection.id == id).is_some()
}

/// The drafted collection behind a table. Raises an error if this transaction has dropped
/// it.
pub(super) fn collection_behind(table: Oid) -> Option<Rc<Collection>> {
    let CollectionDraft { collection, cause, .. } = behind(table)?;
    if cause == Cause::Dropped {
        let message = format!("this transaction has dropped collection \"{}\"", collection.name);
        error::new(ERRCODE_UNDEFINED_TABLE, message)
            .hint("If it has also created another of that name, commit before you use that.")
            .raise();
    }
    Some(collection)
}

/// The installed cluster, extended with the placement of the drafted collections.
pub fn cluster() -> Rc<Cluster> {
    let installed = catalog::current().cluster.clone();
    if DRAFTS.with_borrow(Vec::is_empty) {
        return installed;
    }
    let kept = CLUSTER.take().filter(|[base, _]| Rc::ptr_eq(base, &installed));
    let both = kept.unwrap_or_else(|| {
        let empty = |draft: &CollectionDraft| draft.is_empty.then(|| draft.collection.clone());
        let drafts = DRAFTS.with_borrow(|drafts| drafts.iter().filter_map(empty).collect());
        [installed.clone(), Cluster::with_drafts(installed.me, installed.state.clone(), drafts)]
    });
    CLUSTER.set(Some(both.clone()));
    let [_, with_drafts] = both;
    with_drafts
}

/// The empty reply that every replica would give, if the request reads a collection that none of
/// them knows yet.
pub fn answer(request: &Request) -> Option<Reply> {
    let Access::ReadsCopies(collection, reading) = request.properties().access else { return None };
    if !is_empty(collection) {
        return None;
    }
    match reading {
        Reading::Page => Some(Reply::Page(Page::default())),
        Reading::Query(query) => Some(match query.question {
            Question::TopN(_) => Reply::TopN(Default::default()),
            Question::Excerpt(_) => Reply::Excerpt(Some(Default::default())),
            Question::Summary(..) => Reply::Summary(Some(Default::default())),
        }),
        Reading::Maintenance => None,
    }
}

fn push(table: Oid, collection: Collection, cause: Cause) {
    let is_empty = matches!(cause, Cause::Created | Cause::Truncated) || is_empty(collection.id);
    let (collection, subtransaction) = (Rc::new(collection), xact::subtransaction());
    DRAFTS.with_borrow_mut(|all| {
        all.push(CollectionDraft { table, collection, cause, is_empty, subtransaction })
    });
    CLUSTER.take();
}

/// Locks the name, and keeps the lock only if `is_needed` still holds after the wait. Returns
/// whether it kept it.
pub fn lock_if(name: &CollectionName, is_needed: impl Fn() -> bool) -> bool {
    rights::lock(name);
    pg::catalog::take_in_changes();
    let is_needed = is_needed();
    if !is_needed {
        rights::unlock(name);
    }
    is_needed
}

/// Drafts a new collection, and makes its table as the calling role. The row in
/// `collections` puts the table under the guard in `sql/31-guard.sql`.
pub fn create(collection: Collection) -> Oid {
    let (id, CollectionName { schema, table }) = (collection.id, collection.name.clone());
    let name = pgrx::spi::quote_qualified_identifier(&schema, &table);
    let columns =
        "id pg_catalog.uuid PRIMARY KEY, doc pg_catalog.jsonb, expires_at pg_catalog.timestamptz";
    spi::query_once(&format!("CREATE TABLE {name} ({columns}) USING ring"), (), &[], |_| ());
    let made = pg::catalog::relation(&schema, &table).expect("the table was just made");
    push(made, collection, Cause::Created);
    let sql = "INSERT INTO ring_store.collections (id, origin, schema, name, relation)
               VALUES ($1, $1, $2, $3, $4)";
    super::open(|_| {
        spi::execute(sql, (id.0 as i64, schema, table, made));
        spi::execute("SELECT ring_store.check_unpublished(ARRAY[$1])", (made,));
    });
    made
}

/// Drafts an empty collection under a new id. It lists no indexes, because those are on the table
/// of copies, which a draft does not have.
pub fn truncate(table: Oid) {
    let old = Collection::clone(&catalog::collection_behind(table));
    let emptied = Collection { id: CollectionId(os::random()), indexes: Vec::new(), ..old };
    push(table, emptied, Cause::Truncated);
}

pub fn set_ttl(table: Oid, collection: &Collection, ttl: Option<Micros>) {
    let mut altered = collection.clone();
    altered.definition.ttl = ttl;
    push(table, altered, Cause::Altered);
}

pub fn drop(table: Oid) {
    push(table, Collection::clone(&catalog::collection_behind(table)), Cause::Dropped);
}

/// Attaches a table that [`create`] made to the collection that the cluster has agreed on.
pub fn attach(draft: &CollectionDraft, agreed: CollectionId) {
    super::open(|_| {
        let drafted = draft.collection.id.0 as i64;
        spi::execute("DELETE FROM ring_store.collections WHERE id = $1", (drafted,));
        let sql = "UPDATE ring_store.collections SET relation = $2 WHERE id = $1";
        spi::execute(sql, (agreed.0 as i64, draft.table));
    });
}

/// Drops a table that [`create`] made, for a collection that no longer exists.
pub fn discard(draft: &CollectionDraft) {
    let id = draft.collection.id;
    role::acting_as(role::BOOTSTRAP_SUPERUSER, || {
        spi::execute("SELECT ring_store.drop_tables($1, $2)", (id.0 as i64, copies_name(id)));
    });
}

pub fn all() -> Vec<CollectionDraft> {
    DRAFTS.with_borrow(Clone::clone)
}

/// Forgets the drafts of this subtransaction and of later ones. It runs during an abort, so it must
/// not fail.
pub fn forget_from(subtransaction: u32) {
    DRAFTS.with_borrow_mut(|all| all.retain(|draft| draft.subtransaction < subtransaction));
    CLUSTER.take();
}
