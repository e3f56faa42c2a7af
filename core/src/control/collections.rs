//! Creates, truncates and drops collections in the cluster state.
//!
//! A collection's hidden collections are emptied and dropped with it, and a parent is neither
//! emptied nor dropped while a collection that stays refers to it. `declarations` applies these
//! edits, and `indexes` and `migrations` change a collection through `alter`.

use super::agree::change_state;
use super::declarations::{self, Alteration, Declaration, Origins};
use crate::cluster::error::Error;
use crate::cluster::migration::Status;
use crate::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, HiddenKind, State,
};
use crate::ports::host::Host;

/// Creates a collection at once, like a transaction that does nothing else.
pub async fn create(
    host: &impl Host,
    name: &CollectionName,
    owner: &str,
    definition: &Definition,
) -> Result<(), Error> {
    let (name, owner, definition) = (name.clone(), owner.into(), definition.clone());
    let create =
        Declaration::Create { seed: host.random(), name, owner, definition, must_own: false };
    declarations::commit(host, &[create], &mut Origins::default()).await
}

/// Adds a collection and its hidden collection of votes, and returns the collection. If one with
/// the same name and definition is already declared, returns that instead.
pub(super) fn add(state: &mut State, new: Collection) -> Result<&Collection, Error> {
    let name = new.name.clone();
    match state.collection_named(&name) {
        None => {
            state.check_copies(&new.definition.copies)?;
            state.check_room_for_collection()?;
            let votes = hidden(new.id.0, HiddenKind::Votes, &new);
            state.collections.extend([new, votes]);
        }
        Some(existing) if [&existing.declared, &existing.definition].contains(&&new.definition) => {
        }
        Some(_) => return Err(Error::DefinedDifferently(name)),
    }
    state.collection_named(&name).ok_or(Error::CollectionDropped)
}

/// Makes a hidden collection for `of`, with an id derived from the random `seed`.
pub(super) fn hidden(seed: u64, kind: HiddenKind, of: &Collection) -> Collection {
    let what = match kind {
        HiddenKind::Notes => "sweep notes",
        HiddenKind::Log => "sweep log",
        HiddenKind::Votes => "put_if votes",
    };
    let table = format!("{} ({what})", of.name.table);
    let name = CollectionName { schema: of.name.schema.clone(), table };
    let definition = Definition { copies: of.definition.copies.clone(), ..Definition::plain(1) };
    let id = CollectionId(seed.wrapping_add(1 + kind as u64));
    Collection {
        hidden: Some((kind, of.origin)),
        ..Collection::new(id, name, &of.owner, definition)
    }
}

/// Drops a collection at once, like a transaction that does nothing else. `check` sees the
/// collection first, and can refuse.
pub async fn drop(
    host: &impl Host,
    name: &CollectionName,
    check: impl Fn(&Collection) -> Result<(), Error>,
) -> Result<(), Error> {
    declarations::learn_latest(host).await?;
    let cluster = host.cluster();
    let collection =
        cluster.collection_named(name).ok_or_else(|| Error::NoCollection(name.clone()))?;
    check(collection)?;
    declarations::alter_now(host, collection.origin, Alteration::Drop).await
}

pub(super) fn remove(state: &mut State, origin: CollectionId) -> Result<(), Error> {
    check_unreferenced(state, &[origin])?;
    state.collections.retain(|collection| collection.subject() != origin);
    Ok(())
}

/// Truncates collections and their hidden collections by giving them new ids, under which there are
/// no documents. Skips those whose present id fails `is_due`. `seed` is random.
pub(super) fn empty(
    state: &mut State,
    origins: &[CollectionId],
    seed: u64,
    is_due: impl Fn(CollectionId) -> bool,
) -> Result<(), Error> {
    origins.iter().try_for_each(|&origin| state.with_origin(origin).map(|_| ()))?;
    let is_emptied = |it: &Collection| origins.contains(&it.subject()) && is_due(it.id);
    if state.collections.iter().any(is_emptied) {
        check_unreferenced(state, origins)?;
    }
    for collection in state.collections.iter_mut().filter(|it| is_emptied(it)) {
        collection.id = CollectionId(collection.origin.0 ^ seed);
        collection.migrations.iter_mut().for_each(|migration| migration.end(Status::Cancelled));
    }
    Ok(())
}

/// Fails if a collection outside `origins` refers to one of them. Dropping or truncating a parent
/// leaves no tombstones, so the sweeper would never find the orphaned children.
fn check_unreferenced(state: &State, origins: &[CollectionId]) -> Result<(), Error> {
    for child in state.collections.iter().filter(|child| !origins.contains(&child.origin)) {
        if let Some(reference) = child.references.iter().find(|r| origins.contains(&r.parent)) {
            return Err(Error::Referenced {
                parent: state.with_origin(reference.parent)?.name.clone(),
                child: child.name.clone(),
                path: reference.link.json_path.to_string(),
            });
        }
    }
    Ok(())
}

/// Has an edit of one collection agreed on. `change` gets the collection and the epoch of the
/// proposed state, and is called again on each retry.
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
