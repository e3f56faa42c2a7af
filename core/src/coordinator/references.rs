//! Declares references. The sweeper acts on them: see [`crate::upkeep::sweep`].

use std::collections::BTreeSet;

use super::agree::change_state;
use super::collections::{alter, ledger};
use crate::error::Error;
use crate::host::Host;
use crate::reference::trail::Trail;
use crate::reference::{Reference, ReferenceError};
use crate::state::{CollectionId, Ledger, State};

/// Does nothing if the same reference is already declared. The id of `reference` is ignored.
pub async fn add(
    host: &impl Host,
    origin: CollectionId,
    reference: &Reference,
) -> Result<(), Error> {
    change_state(host, |state| {
        let child = state.with_origin(origin)?;
        state.with_origin(reference.parent)?;
        let trail = &reference.link.trail;
        if let Some(existing) = child.references.iter().find(|each| each.link.trail == *trail) {
            let is_same = *existing == Reference { id: existing.id, ..reference.clone() };
            let differs = || ReferenceError::DefinedDifferently(trail.clone()).into();
            return if is_same { Ok(None) } else { Err(differs()) };
        }
        reference.check(&child.definition.identity, &child.references)?;
        check_no_copy_cycle(state, origin, reference)?;
        Ok(Some(state.next(|next| {
            let declared = Reference { id: next.epoch, ..reference.clone() };
            let child_now = next.collections.iter_mut().filter(|each| each.origin == origin);
            child_now.for_each(|child| child.references.push(declared.clone()));
            for kind in [Ledger::Notes, Ledger::Log] {
                if state.ledger(kind, origin).is_none() {
                    next.collections.push(ledger(host, kind, child));
                }
            }
        })))
    })
    .await
}

/// Each field is copied from at most one other, so its sources form a chain.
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

/// The log stays, so that what the rule removed can still be put back.
pub async fn drop(host: &impl Host, origin: CollectionId, trail: &Trail) -> Result<(), Error> {
    let mut target = None;
    alter(host, origin, |collection, _| {
        // Fixed at first sight, so that a retry neither fails nor takes a successor.
        let declared = collection.references.iter().find(|each| each.link.trail == *trail);
        target = target.or(declared.map(|reference| reference.id));
        let id = target.ok_or_else(|| ReferenceError::NoReference(trail.clone()))?;
        collection.references.retain(|reference| reference.id != id);
        Ok(())
    })
    .await
}

pub async fn set_paused(
    host: &impl Host,
    origin: CollectionId,
    is_paused: bool,
) -> Result<(), Error> {
    alter(host, origin, |collection, _| {
        collection.is_sweep_paused = is_paused;
        Ok(())
    })
    .await
}
