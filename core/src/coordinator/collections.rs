//! Creates, alters, truncates and drops collections.

use super::agree::change_state;
use crate::error::Error;
use crate::host::Host;
use crate::state::{Collection, CollectionId, CollectionName, Definition, Grant, Ledger, State};
use crate::upkeep::migrate::Status;
use crate::version::Micros;

/// Does nothing if the same collection is already declared.
pub async fn create(
    host: &impl Host,
    name: &CollectionName,
    owner: &str,
    definition: &Definition,
) -> Result<(), Error> {
    // A new id for each proposal: an earlier one may have been chosen, and dropped again since.
    let new =
        || Collection::new(CollectionId(host.random()), name.clone(), owner, definition.clone());
    let mut first_proposed = None;
    change_state(host, |state| match state.collection_named(name) {
        None => {
            state.check_copies(&definition.copies)?;
            state.check_room_for_collection()?;
            first_proposed.get_or_insert(state.epoch + 1);
            let collection = new();
            let votes = ledger(host, Ledger::Votes, &collection);
            Ok(Some(state.next(|next| next.collections.extend([collection, votes]))))
        }
        Some(existing) if [&existing.declared, &existing.definition].contains(&definition) => {
            Ok(None)
        }
        Some(_) => {
            let error = Error::DefinedDifferently(name.clone());
            // Two epochs are enough for ours to have been dropped and this one made in its place.
            let may_have_existed = first_proposed.is_some_and(|epoch| state.epoch >= epoch + 2);
            Err(if may_have_existed { error.in_doubt() } else { error })
        }
    })
    .await
}

pub(super) fn ledger(host: &impl Host, kind: Ledger, of: &Collection) -> Collection {
    let what = match kind {
        Ledger::Notes => "sweep notes",
        Ledger::Log => "sweep log",
        Ledger::Votes => "put_if votes",
    };
    let table = format!("{} ({what})", of.name.table);
    let name = CollectionName { schema: of.name.schema.clone(), table };
    let definition = Definition { copies: of.definition.copies.clone(), ..Definition::plain(1) };
    let collection = Collection::new(CollectionId(host.random()), name, &of.owner, definition);
    Collection { ledger: Some((kind, of.origin)), ..collection }
}

/// `check` sees the collection that is about to go, which this node may not have heard of before.
pub async fn drop(
    host: &impl Host,
    name: &CollectionName,
    check: impl Fn(&Collection) -> Result<(), Error>,
) -> Result<(), Error> {
    // Fixed at first sight, so that a retry never takes a successor of the same name.
    let mut target = None;
    change_state(host, |state| {
        let origin = match target {
            Some(origin) => origin,
            None => {
                let collection = state
                    .collection_named(name)
                    .ok_or_else(|| Error::NoCollection(name.clone()))?;
                check(collection)?;
                *target.insert(collection.origin)
            }
        };
        check_unreferenced(state, &[origin])?;
        let next = state.next(|next| next.collections.retain(|c| c.subject() != origin));
        Ok((next.collections.len() < state.collections.len()).then_some(next))
    })
    .await
}

/// Gives the collections new ids, under which they have no documents. They are named by origin,
/// because this node may not have heard of an earlier truncation.
pub async fn truncate(host: &impl Host, origins: &[CollectionId]) -> Result<(), Error> {
    let mut emptied = Vec::new();
    change_state(host, |state| {
        // Fixed at first sight, so that a retry never discards what was written after the first try.
        if emptied.is_empty() {
            origins.iter().try_for_each(|&origin| state.with_origin(origin).map(|_| ()))?;
            let with_ledgers = state.collections.iter().filter(|c| origins.contains(&c.subject()));
            emptied.extend(with_ledgers.map(|c| c.id));
        }
        if state.collections.iter().any(|c| emptied.contains(&c.id)) {
            check_unreferenced(state, origins)?;
        }
        let next = state.next(|next| {
            for collection in next.collections.iter_mut().filter(|c| emptied.contains(&c.id)) {
                collection.id = CollectionId(host.random());
                collection.migrations.iter_mut().for_each(|m| m.end(Status::Cancelled));
            }
        });
        Ok((next.collections != state.collections).then_some(next))
    })
    .await
}

/// Emptying a parent leaves no tombstones, so its children would stay.
fn check_unreferenced(state: &State, origins: &[CollectionId]) -> Result<(), Error> {
    for child in state.collections.iter().filter(|child| !origins.contains(&child.origin)) {
        if let Some(reference) = child.references.iter().find(|r| origins.contains(&r.parent)) {
            return Err(Error::Referenced {
                parent: state.with_origin(reference.parent)?.name.clone(),
                child: child.name.clone(),
                path: reference.link.trail.to_string(),
            });
        }
    }
    Ok(())
}

/// Documents that are already stored keep their expiry.
pub async fn set_ttl(
    host: &impl Host,
    origin: CollectionId,
    ttl: Option<Micros>,
) -> Result<(), Error> {
    alter(host, origin, |collection, _| {
        collection.definition.ttl = ttl;
        Ok(())
    })
    .await
}

/// `change` gets the collection and the epoch that is to be, and may get both again.
pub(crate) async fn alter(
    host: &impl Host,
    origin: CollectionId,
    mut change: impl FnMut(&mut Collection, u64) -> Result<(), Error>,
) -> Result<(), Error> {
    change_state(host, |state| {
        let mut next = state.next(|_| {});
        let collection = next.collections.iter_mut().find(|collection| collection.origin == origin);
        change(collection.ok_or(Error::CollectionDropped)?, next.epoch)?;
        Ok((next.collections != state.collections).then_some(next))
    })
    .await
}

/// Saying the same again counts, since a node's own `GRANT` or `REVOKE` may have undone it there.
pub async fn set_privileges(
    host: &impl Host,
    origin: CollectionId,
    role: &str,
    privileges: &[&str],
    is_granted: bool,
) -> Result<(), Error> {
    let mut first_epoch = None;
    alter(host, origin, |collection, epoch| {
        let since = *first_epoch.get_or_insert(epoch);
        for &privilege in privileges {
            let is_same = |grant: &Grant| grant.role == role && grant.privilege == privilege;
            // One from since this call began is its own, or one that may as well come after it.
            if !collection.grants.iter().any(|grant| is_same(grant) && grant.epoch >= since) {
                collection.grants.retain(|grant| !is_same(grant));
                collection.grants.push(Grant {
                    role: role.into(),
                    privilege: privilege.into(),
                    is_granted,
                    epoch,
                });
            }
        }
        Ok(())
    })
    .await
}
