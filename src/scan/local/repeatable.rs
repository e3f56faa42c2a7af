//! Admits the local plans of a `REPEATABLE READ` transaction, which all read under its one snapshot.
//!
//! If its first query reads a collection, that takes the snapshot anew, as under `READ COMMITTED`, and for
//! every collection on which this node has a lease. The snapshot is good for any other collection only if
//! no copy has changed by the time that one is read, or if this node was alone.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use pgrx::PgSqlErrorCode::ERRCODE_T_R_SERIALIZATION_FAILURE;
use pgrx::pg_sys::QueryDesc;
use ring_core::cluster::lease::Mark;
use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::coordinator::own_copies::{self, Footing, settle_for_all};
use ring_core::document::key::Span;
use ring_core::ports::host::Host;

use super::admission::catch_up;
use super::sources::Source;
use crate::pg::{lock, snapshot};
use crate::runtime::error::{self, OrRaise};
use crate::runtime::settings;
use crate::storage::{self, catalog};
use crate::txn::host;

/// A collection as the snapshot has it.
#[derive(Clone)]
struct Seen {
    id: CollectionId,
    /// It decides how a document that never expires is shown.
    has_ttl: bool,
    /// These writes must be settled before they show.
    unsettled: Vec<Mark>,
}

/// By each collection's origin.
type Covered = BTreeMap<CollectionId, Seen>;

thread_local! {
    /// A transaction, and the collections for which its snapshot is good.
    static COVERED: RefCell<(u64, Covered)> = RefCell::default();
}

/// Returns false if the read level allows no snapshot, and raises an error if another try may get one.
///
/// # Safety
/// The statement is about to start, and its sources are current.
pub unsafe fn admit(query: *mut QueryDesc, sources: &[Source]) -> bool {
    let cluster = catalog::current().cluster.clone();
    let origin = |id| cluster.collection(id).or_raise().origin;
    let mut lacking = Vec::from_iter(sources.iter().map(|it| it.collection));
    with_covered(|covered| lacking.retain(|&id| !covered.contains_key(&origin(id))));
    if !cluster.is_alone() && !lacking.iter().all(|&id| needs_lease(&cluster, id)) {
        return false;
    }
    if !lacking.is_empty() {
        // Otherwise the snapshot is about to be taken anew.
        let then = snapshot::is_used().then(|| storage::open(catalog::state_in_snapshot)).flatten();
        // SAFETY: the caller's promise.
        let found =
            unsafe { cover(query, &cluster, &lacking, then.as_ref().is_some_and(State::is_alone)) };
        snapshot::note_statement();
        for (id, unsettled) in found {
            let earlier = then.as_ref().and_then(|then| then.with_origin(origin(id)).ok());
            let collection = earlier.unwrap_or(cluster.collection(id).or_raise());
            let seen =
                Seen { id: collection.id, has_ttl: collection.definition.ttl.is_some(), unsettled };
            with_covered(|covered| _ = covered.entry(origin(id)).or_insert(seen));
        }
    }
    for &Source { collection: id, has_ttl, .. } in sources {
        let seen = with_covered(|covered| covered[&origin(id)].clone());
        if (seen.id, seen.has_ttl) != (id, has_ttl) {
            fail(format!(
                "{} was truncated or altered after the snapshot was taken",
                cluster.describe(id)
            ));
        }
        if !seen.unsettled.is_empty() {
            let settle = |tables: &_| {
                host::run(async |host| settle_for_all(host, tables, id, &seen.unsettled).await)
            };
            storage::open(settle).or_raise();
            with_covered(|covered| {
                covered.insert(origin(id), Seen { unsettled: Vec::new(), ..seen })
            });
        }
    }
    true
}

fn with_covered<T>(work: impl FnOnce(&mut Covered) -> T) -> T {
    COVERED.with_borrow_mut(|(transaction, covered)| {
        if std::mem::replace(transaction, lock::own_number()) != *transaction {
            covered.clear();
        }
        work(covered)
    })
}

fn needs_lease(cluster: &Cluster, collection: CollectionId) -> bool {
    let footing = |it| Footing::of(cluster, it, Span::ALL, settings::read_level());
    let placement = cluster.placement(collection).or_raise();
    settings::read_leases() && footing(&placement) == Some(Footing::Lease)
}

/// Makes the snapshot good for `needed`, and for more if it can.
unsafe fn cover(
    query: *mut QueryDesc,
    cluster: &Cluster,
    needed: &[CollectionId],
    was_alone: bool,
) -> Vec<(CollectionId, Vec<Mark>)> {
    let is_outdated = Cell::new(false);
    let found = storage::open(|tables| {
        host::read(async |host| {
            let try_for = async |collections: &[CollectionId], insists| {
                let take = async || {
                    // SAFETY: callers pass a statement that is about to start.
                    let is_good = unsafe { catch_up(query, collections) };
                    is_outdated.set(!is_good && !was_alone);
                    (!is_outdated.get()).then_some(())
                };
                let level = settings::read_level();
                let taken = own_copies::snapshot(host, tables, collections, level, insists, take);
                let ((), unsettled) = taken.await?;
                Some(Vec::from_iter(collections.iter().copied().zip(unsettled)))
            };
            let is_leased = |id| host.expects_lease(cluster.me, id) && needs_lease(cluster, id);
            if !cluster.is_alone() {
                if !needed.iter().all(|&id| is_leased(id)) {
                    try_for(needed, true).await?;
                }
                // SAFETY: as above. A snapshot that has been used is only looked at.
                let may_be_good =
                    |&id: &_| !snapshot::is_used() || unsafe { catch_up(query, &[id]) };
                let all = cluster.users_collections().map(|it| it.id);
                let leased = Vec::from_iter(all.filter(|&id| is_leased(id)).filter(may_be_good));
                if needed.iter().all(|id| leased.contains(id))
                    && let Some(found) = try_for(&leased, false).await
                {
                    return Some(found);
                }
            }
            try_for(needed, true).await
        })
    });
    let names = || Vec::from_iter(needed.iter().map(|&id| cluster.describe(id))).join(" or ");
    found.unwrap_or_else(|| match is_outdated.get() {
        true => fail(format!("{} has changed since the snapshot was taken", names())),
        false => fail(format!("this node got no snapshot of {} within ring.timeout", names())),
    })
}

fn fail(cause: String) -> ! {
    error::new(ERRCODE_T_R_SERIALIZATION_FAILURE, format!("could not serialize access: {cause}"))
        .hint("Run the transaction again. It can take a new snapshot only if its first query reads a collection.")
        .raise()
}
