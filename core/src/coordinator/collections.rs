//! Creates and drops collections.

use super::agree::change_state;
use crate::error::Error;
use crate::host::Host;
use crate::state::{Collection, CollectionId, CollectionName};

/// Does nothing if the same collection is already declared.
pub async fn create(
    host: &impl Host,
    name: &CollectionName,
    owner: &str,
    replicas: usize,
) -> Result<(), Error> {
    // A new id for each proposal: an earlier one may have been chosen, and dropped again since.
    let new = || Collection {
        id: CollectionId(host.random()),
        name: name.clone(),
        owner: owner.into(),
        replicas,
    };
    let mut first_proposed = None;
    change_state(host, |state| match state.collection_named(name) {
        None => {
            first_proposed.get_or_insert(state.epoch + 1);
            Ok(Some(state.next(|next| next.collections.push(new()))))
        }
        Some(existing) if existing.replicas == replicas => Ok(None),
        Some(existing) => {
            let error =
                Error::DefinedDifferently { name: name.clone(), replicas: existing.replicas };
            // Two epochs are enough for ours to have been dropped and this one made in its place.
            let may_have_existed = first_proposed.is_some_and(|epoch| state.epoch >= epoch + 2);
            Err(if may_have_existed { error.in_doubt() } else { error })
        }
    })
    .await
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
        let id = match target {
            Some(id) => id,
            None => {
                let collection = state
                    .collection_named(name)
                    .ok_or_else(|| Error::NoCollection(name.clone()))?;
                check(collection)?;
                *target.insert(collection.id)
            }
        };
        let without =
            || state.next(|next| next.collections.retain(|collection| collection.id != id));
        Ok(state.collection(id).is_ok().then(without))
    })
    .await
}
