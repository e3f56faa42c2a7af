//! Declarations: changes to collections and their rules, as values that a transaction collects.
//!
//! The extension's transaction code tries each on a [`StateDraft`] when the statement runs, and
//! calls [`commit`] to have them agreed on together. The ids in a draft are never the final ones,
//! and [`Origins`] maps between the two. A retry may meet its own result, and must not apply it
//! twice.

use std::collections::{BTreeMap, BTreeSet};

use super::agree::change_state;
use super::{collections, indexes, references};
use crate::cluster::error::Error;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::reference::Reference;
use crate::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, Grant, Index, State,
};
use crate::document::version::Micros;
use crate::ports::host::Host;

/// The most collections created in one agreement. It bounds the tables that each node has to make
/// for one new state.
const CREATIONS_AT_A_TIME: usize = 8;

/// One change to the collections. Each `seed` is random, and new ids are derived from it.
/// Collections are named by their origin, which a truncation does not change.
#[derive(Clone, Debug)]
pub enum Declaration {
    /// Does nothing if the same collection is already declared. In a draft, the new collection's
    /// origin is the seed.
    Create {
        seed: u64,
        name: CollectionName,
        owner: String,
        definition: Definition,
        /// Whether the caller has acted as the collection's owner. If so, an existing collection
        /// that belongs to another role is an error.
        must_own: bool,
    },
    Truncate {
        seed: u64,
        origins: Vec<CollectionId>,
    },
    Alter {
        origin: CollectionId,
        /// The owner when the caller's rights were checked. The declaration fails if the collection
        /// has another owner by now.
        owner: Option<String>,
        alteration: Alteration,
    },
}

/// A change to one collection. An index is named by its job and a reference by its id, so that a
/// retry never hits a later one of the same name.
#[derive(Clone, Debug)]
pub enum Alteration {
    Drop,
    /// Sets the default time to live. Documents that are already stored keep their expiry.
    Ttl(Option<Micros>),
    AddIndex(Index),
    DropIndex(u64),
    AddReference {
        seed: u64,
        reference: Reference,
    },
    /// The sweep log stays, so that what the reference removed can still be restored.
    DropReference(u64),
    PauseSweep(bool),
    /// Grants and revocations. Repeating one still counts as a change, since a node may have
    /// privileges that the state never recorded.
    Rights(Vec<Grant>),
    Owner(String),
}

impl Alteration {
    /// The feature in this alteration that a node of an earlier release would get wrong, if any,
    /// and the feature level that rules such nodes out.
    fn needs(&self) -> Option<(&'static str, FeatureLevel)> {
        match self {
            Alteration::Owner(_) => Some(("changing a collection's owner", FeatureLevel::V2)),
            // Release 0.1.0 knows only five privileges, and gives usage of the schema with each
            // grant. A revocation is always allowed, since it ends the same rights there.
            Alteration::Rights(rights) => {
                let is_closed = |role| rights.contains(&Grant::new(role, Grant::USAGE, false));
                let is_new = |it: &Grant| Grant::FURTHER_PRIVILEGES.contains(&&*it.privilege);
                let mut grants = rights.iter().filter(|it| it.is_granted);
                let feature = "giving privileges on a collection other than by ring.grant";
                grants
                    .any(|it| is_new(it) || is_closed(&it.role))
                    .then_some((feature, FeatureLevel::V2))
            }
            Alteration::Drop
            | Alteration::Ttl(_)
            | Alteration::AddIndex(_)
            | Alteration::DropIndex(_)
            | Alteration::AddReference { .. }
            | Alteration::DropReference(_)
            | Alteration::PauseSweep(_) => None,
        }
    }
}

/// Maps the origin that a new collection had in a draft to the origin that was agreed on.
#[derive(Clone, Debug, Default)]
pub struct Origins(BTreeMap<CollectionId, CollectionId>);

impl Origins {
    pub fn of(&self, drafted: CollectionId) -> CollectionId {
        self.0.get(&drafted).copied().unwrap_or(drafted)
    }
}

/// The state as the first try of an agreement saw it. A retry may meet its own result with later
/// changes on top, and uses this to tell what has happened since.
struct StateAtFirstTry {
    epoch: u64,
    ids: BTreeSet<CollectionId>,
}

/// A tentative next state, to which declarations are applied.
pub struct StateDraft {
    pub state: State,
    pub origins: Origins,
    /// Mixed into each new id, so that a retry reuses none. An earlier proposal may have been
    /// chosen, and its collection dropped again since.
    salt: u64,
}

impl StateDraft {
    pub fn after(state: &State) -> StateDraft {
        StateDraft { state: state.next(|_| {}), origins: Origins::default(), salt: 0 }
    }

    /// Applies a declaration to the draft. After an error the draft must be discarded.
    pub fn apply(&mut self, declaration: &Declaration) -> Result<(), Error> {
        self.apply_since(None, declaration)
    }

    fn apply_since(
        &mut self,
        first: Option<&StateAtFirstTry>,
        declaration: &Declaration,
    ) -> Result<(), Error> {
        let StateDraft { state, origins, salt } = self;
        match declaration {
            Declaration::Create { seed, name, owner, definition, must_own } => {
                let id = CollectionId(seed ^ *salt);
                let new = Collection::new(id, name.clone(), owner, definition.clone());
                let declared = collections::add(state, new)?;
                if *must_own && declared.owner != *owner {
                    return Err(Error::NotOwner(name.clone()));
                }
                origins.0.insert(CollectionId(*seed), declared.origin);
                Ok(())
            }
            Declaration::Truncate { seed, origins: named } => {
                let named: Vec<_> = named.iter().map(|&origin| origins.of(origin)).collect();
                // A retry must not discard what was written after the first try.
                let is_due = |id| first.is_none_or(|first| first.ids.contains(&id));
                collections::empty(state, &named, seed ^ *salt, is_due)
            }
            Declaration::Alter { origin, owner, alteration } => {
                let origin = origins.of(*origin);
                let Some(at) = state.collections.iter().position(|it| it.origin == origin) else {
                    let is_done = matches!(alteration, Alteration::Drop);
                    return if is_done { Ok(()) } else { Err(Error::CollectionDropped) };
                };
                let collection = &state.collections[at];
                let is_intended =
                    matches!(alteration, Alteration::Owner(new) if *new == collection.owner);
                if owner.as_ref().is_some_and(|owner| *owner != collection.owner) && !is_intended {
                    return Err(Error::NotOwner(collection.name.clone()));
                }
                self.alter(first, at, alteration)
            }
        }
    }

    fn alter(
        &mut self,
        first: Option<&StateAtFirstTry>,
        at: usize,
        alteration: &Alteration,
    ) -> Result<(), Error> {
        if let Some((feature, needed)) = alteration.needs() {
            // A lone node has nobody to ask, so it raises the level at once, and a script need not
            // wait after ALTER EXTENSION UPDATE.
            if self.state.is_alone() {
                self.state.level = self.state.level.max(needed);
            }
            self.state.level.allows(feature, needed)?;
        }
        let epoch = self.state.epoch;
        let collection = &mut self.state.collections[at];
        let origin = collection.origin;
        match alteration {
            Alteration::Drop => collections::remove(&mut self.state, origin)?,
            Alteration::Ttl(ttl) => collection.definition.ttl = *ttl,
            Alteration::AddIndex(index) => indexes::add(collection, index)?,
            Alteration::DropIndex(job) => collection.indexes.retain(|index| index.job != *job),
            Alteration::AddReference { seed, reference } => {
                let parent = self.origins.of(reference.parent);
                let reference = Reference { parent, ..reference.clone() };
                references::add_to(&mut self.state, origin, &reference, seed ^ self.salt)?
            }
            Alteration::DropReference(id) => collection.references.retain(|each| each.id != *id),
            Alteration::PauseSweep(is_paused) => collection.is_sweep_paused = *is_paused,
            Alteration::Rights(rights) => {
                // A right that was set since the first try stays. It is either our own, or a
                // concurrent one that may as well come after ours.
                let meanwhile = first.map_or(epoch, |first| first.epoch + 1)..epoch;
                for right in rights {
                    if collection.right_like(right).is_none_or(|it| !meanwhile.contains(&it.epoch))
                    {
                        collection.set_right(right, epoch);
                    }
                }
            }
            Alteration::Owner(owner) => collection.set_owner(owner, epoch),
        }
        Ok(())
    }
}

/// Has the declarations agreed on in order, in one step unless they create many collections. A
/// failure after the first step is in doubt.
pub async fn commit(
    host: &impl Host,
    declarations: &[Declaration],
    origins: &mut Origins,
) -> Result<(), Error> {
    let mut creations = 0;
    let ends_step = |declaration: &Declaration| {
        let creates = matches!(declaration, Declaration::Create { .. });
        creations += usize::from(creates);
        creates && creations % CREATIONS_AT_A_TIME == 0
    };
    let steps: Vec<_> = declarations.split_inclusive(ends_step).collect();
    for (done, step) in steps.into_iter().enumerate() {
        let agreed = agree_on(host, step, origins).await;
        *origins = agreed.map_err(|error| if done > 0 { error.in_doubt() } else { error })?;
    }
    Ok(())
}

async fn agree_on(
    host: &impl Host,
    declarations: &[Declaration],
    known: &Origins,
) -> Result<Origins, Error> {
    let (mut first, mut origins) = (None, known.clone());
    let (mut proposed, mut first_proposed) = (None::<State>, None);
    change_state(host, |state| {
        if proposed.as_ref() == Some(state) {
            return Ok(None);
        }
        let first = first.get_or_insert_with(|| StateAtFirstTry {
            epoch: state.epoch,
            ids: state.collections.iter().map(|collection| collection.id).collect(),
        });
        let mut draft =
            StateDraft { origins: known.clone(), salt: host.random(), ..StateDraft::after(state) };
        let applied = declarations.iter().try_for_each(|it| draft.apply_since(Some(first), it));
        // The error is in doubt if our earlier proposal may have been chosen, and then overtaken by
        // the change that now makes it fail. For a single creation that takes two more epochs: one
        // to drop the collection, and one to create another in its place.
        let needed = 1 + u64::from(matches!(declarations, [Declaration::Create { .. }]));
        let may_be_done = first_proposed.is_some_and(|epoch| state.epoch >= epoch + needed);
        applied.map_err(|error| if may_be_done { error.in_doubt() } else { error })?;
        origins = draft.origins;
        proposed = (draft.state.collections != state.collections).then_some(draft.state);
        first_proposed = first_proposed.or(proposed.as_ref().map(|next| next.epoch));
        Ok(proposed.clone())
    })
    .await?;
    Ok(origins)
}

/// Installs the last state that was chosen, even if only a minority has heard of that so far.
pub async fn learn_latest(host: &impl Host) -> Result<(), Error> {
    change_state(host, |_| Ok(None)).await
}

/// Agrees on an epoch that changes nothing, and returns it as a unique id for a job or a reference
/// that is declared later.
pub async fn reserve_id(host: &impl Host) -> Result<u64, Error> {
    let mut id = 0;
    change_state(host, |state| {
        id = state.epoch + 1;
        Ok(Some(state.next(|_| {})))
    })
    .await?;
    Ok(id)
}

/// Runs [`commit`] for one alteration, without checking who owns the collection.
pub(super) async fn alter_now(
    host: &impl Host,
    origin: CollectionId,
    alteration: Alteration,
) -> Result<(), Error> {
    let declaration = Declaration::Alter { origin, owner: None, alteration };
    commit(host, &[declaration], &mut Origins::default()).await
}
