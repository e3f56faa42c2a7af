//! Declares references. The sweeper acts on them: see [`crate::maintenance::sweep`].
//!
//! A collection with a reference always has the sweeper's two hidden collections, and no field is
//! copied in a cycle. `declarations` calls `add_to`. The public functions serve the simulator.

use std::collections::BTreeSet;

use super::collections::hidden;
use super::declarations::{Alteration, alter_now, reserve_id};
use crate::cluster::error::Error;
use crate::cluster::reference::{Reference, ReferenceError};
use crate::cluster::state::{CollectionId, HiddenKind, State};
use crate::ports::host::Host;

/// Declares a reference at once, like a transaction that does nothing else. The id in `reference`
/// is replaced by a new one.
pub async fn add(
    host: &impl Host,
    origin: CollectionId,
    reference: &Reference,
) -> Result<(), Error> {
    let reference = Reference { id: reserve_id(host).await?, ..reference.clone() };
    alter_now(host, origin, Alteration::AddReference { seed: host.random(), reference }).await
}

/// Adds a reference to `state`, along with any hidden collection that the sweeper still lacks. Does
/// nothing if the same reference is already declared, under whatever id.
pub(super) fn add_to(
    state: &mut State,
    origin: CollectionId,
    reference: &Reference,
    seed: u64,
) -> Result<(), Error> {
    let child = state.with_origin(origin)?;
    state.with_origin(reference.parent)?;
    let json_path = &reference.link.json_path;
    if let Some(existing) = child.references.iter().find(|each| each.link.json_path == *json_path) {
        let is_same = *existing == Reference { id: existing.id, ..reference.clone() };
        let differs = || ReferenceError::DefinedDifferently(json_path.clone()).into();
        return if is_same { Ok(()) } else { Err(differs()) };
    }
    reference.check(&child.definition.identity, &child.references)?;
    check_no_copy_cycle(state, origin, reference)?;
    let lacking = [HiddenKind::Notes, HiddenKind::Log].into_iter();
    let lacking = lacking.filter(|&kind| state.hidden(kind, origin).is_none());
    let hidden_collections: Vec<_> = lacking.map(|kind| hidden(seed, kind, child)).collect();
    let child = state.collections.iter_mut().filter(|each| each.origin == origin);
    child.for_each(|child| child.references.push(reference.clone()));
    state.collections.extend(hidden_collections);
    Ok(())
}

/// Fails if `new` would copy a field from itself, however indirectly. Each field is copied from at
/// most one other, so it is enough to follow that chain until it ends or repeats.
fn check_no_copy_cycle(
    state: &State,
    child: CollectionId,
    new: &Reference,
) -> Result<(), ReferenceError> {
    let source_of = |(origin, field): (CollectionId, &str)| {
        let declared = &state.with_origin(origin).ok()?.references;
        let mut rules = declared.iter().chain((origin == child).then_some(new));
        rules.find_map(|rule| Some((rule.parent, rule.copy.get(field)?.0[0].as_str())))
    };
    for field in new.copy.keys() {
        let mut seen = BTreeSet::new();
        let mut chain =
            std::iter::successors(Some((child, field.as_str())), |&link| source_of(link));
        if chain.any(|link| !seen.insert(link)) {
            return Err(ReferenceError::CopyCycle(field.clone()));
        }
    }
    Ok(())
}

/// Pauses or resumes a collection's sweeper at once, like a transaction that does nothing else.
pub async fn set_paused(
    host: &impl Host,
    origin: CollectionId,
    is_paused: bool,
) -> Result<(), Error> {
    alter_now(host, origin, Alteration::PauseSweep(is_paused)).await
}
