//! Checks that only dead documents are purged, that they stay dead, and that no later write is lost
//! with them.

use ring_core::document::merge::{Base, Document, Versions};
use ring_core::document::version::{Micros, micros};

use crate::history::fields::{all_fields, expiry_of, version_of};
use crate::history::{DocumentHistory, Fate, Promise, Stored, Tick};
use crate::world::plan::Plan;

pub fn check(
    plan: &Plan,
    document: &DocumentHistory,
    broke: &mut impl FnMut(Promise, Tick, String),
) {
    for purge in &document.purged {
        let gone = &purge.copy.versions;
        let death = died_at(plan, document, &purge.copy, purge.tick);
        let is_old_enough =
            |at: Micros| plan.bad_clocks || at + micros(plan.tombstone_min_age) <= purge.time;
        if !death.is_some_and(is_old_enough) {
            broke(Promise::Durability, purge.tick, format!("{gone:?} is purged before its time"));
        }
        // A node is not told when its join is cancelled, so a stalled merge may land on it at any
        // time. That is excused, but if its copy got to a member, that would show here.
        let was_awaited = |it: &Stored| it.join_cancelled_at.is_none_or(|tick| tick > purge.tick);
        for later in document.stored.iter().filter(|it| it.tick > purge.tick && was_awaited(it)) {
            if is_from_before(&later.copy.versions, gone) {
                let what = format!("{:?} is back after the purge of {gone:?}", later.copy);
                broke(Promise::DeletesStay, later.tick, what);
            }
        }
        let latest = all_fields().filter_map(|field| version_of(gone, field)).max();
        for write in document.writes.iter().filter(|write| write.fate != Fate::Refused) {
            if write.commit_began > purge.tick && Some(write.version) <= latest {
                let what = format!("{write:?} is not above the purged {gone:?}");
                broke(Promise::DeletesStay, write.commit_began, what);
            }
        }
    }
}

/// Whether `copy` has a put, and lacks some of what had been done to it when it was `gone`.
fn is_from_before(copy: &Versions, gone: &Versions) -> bool {
    let Some(Base::Put(put)) = copy.base else { return false };
    Some(put) <= gone.base_version()
        && (all_fields().any(|field| version_of(copy, field) < version_of(gone, field))
            || (gone.removal.is_some() && copy.removal.is_none()))
}

/// A true time before which the copy cannot have been dead. None if it never dies. Where clocks
/// are bad, anything with an expiry may have expired.
pub fn died_at(
    plan: &Plan,
    document: &DocumentHistory,
    copy: &Document,
    tick: Tick,
) -> Option<Micros> {
    match copy.versions.base {
        None => Some(0),
        Some(Base::Put(_))
            if copy.versions.removal.is_some()
                && document.was_swept(tick, |field| version_of(&copy.versions, field)) =>
        {
            Some(0)
        }
        Some(Base::Put(_)) => {
            expiry_of(&copy.versions).map(|at| if plan.bad_clocks { 0 } else { at })
        }
        Some(Base::Delete(version)) => Some(if plan.bad_clocks { 0 } else { version.user.time }),
    }
}
