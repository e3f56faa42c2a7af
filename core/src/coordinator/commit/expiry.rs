//! Keeps a patch from outliving the document that it saw.
//!
//! An expired document counts as deleted. But its expiry merges like any field, so a patch that
//! writes a later expiry would bring it back, and any patch would land on a new document put in its
//! place. `commit` and `documents` call this to refuse both.

use std::collections::BTreeMap;

use super::patches::Patches;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::{Cursor, depends_on_clock};
use crate::coordinator::write_set::{PendingChange, Spill, WriteSet};
use crate::document::key::Key;
use crate::document::merge::{Base, Versions};
use crate::document::version::{Micros, NEVER};
use crate::ports::host::Host;

/// The time at which a document expires unless the transaction's later expiry reaches it first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline {
    pub(super) at: Micros,
    collection: CollectionId,
    key: Key,
}

impl Deadline {
    /// Fails if the deadline has passed.
    pub fn check(self, host: &impl Host) -> Result<(), Error> {
        if host.wall_clock() < self.at {
            return Ok(());
        }
        let collection = host.cluster().collection(self.collection)?.name.clone();
        Err(Error::Expired { collection, id: self.key.id })
    }
}

/// Whether any change writes an expiry, or patches a document that has one. This decodes them all.
pub fn is_involved(set: &WriteSet<impl Spill>) -> bool {
    set.records().any(|record| match set.change(&record) {
        PendingChange::Put(body) => body.expires_at.is_some_and(|at| at != NEVER),
        PendingChange::Delete => false,
        PendingChange::Patch { edit, seen } => {
            edit.expires_at.flatten().is_some_and(|at| at != NEVER)
                || depends_on_clock(&seen.document.versions)
        }
    })
}

/// Whether `base` was put after the document that was `seen` had expired.
pub fn succeeds_expired(base: Option<Base>, seen: &Versions) -> bool {
    matches!(base, Some(Base::Put(put))
        if Some(put) > seen.base_version() && put.user.time >= seen.expires_at().unwrap_or(NEVER))
}

/// The earliest deadline among the patched documents. Fails if that has passed, or if one of them
/// has expired and been replaced. Expiries are read again, since other transactions may have
/// changed them.
pub async fn deadline(
    host: &impl Host,
    set: &WriteSet<impl Spill>,
) -> Result<Option<Deadline>, Error> {
    let now = host.wall_clock();
    let mut earliest = None;
    let mut patches = Patches::default();
    while let Some((collection, used, keys)) = patches.next(set, |it| it.check_expiry_from <= now) {
        let level = used.max(Level::One);
        let mut cursor = Cursor::of_keys(collection, level, Sources::Nobody, keys.clone());
        let mut found = BTreeMap::new();
        while let Some((key, current)) = cursor.next(host).await? {
            found.insert(key, (current.versions.base, current.versions.expiry));
        }
        for key in keys {
            let Some(PendingChange::Patch { edit, seen }) =
                set.pending(collection, key, set.mark())
            else {
                continue;
            };
            let seen = seen.document.versions;
            let (base, expiry) = found.remove(&key).unwrap_or_default();
            if succeeds_expired(base, &seen) {
                return Deadline { at: 0, collection, key }.check(host).map(|()| None);
            }
            let expiry = match base.filter(|base| Some(base.version()) > seen.base_version()) {
                Some(Base::Delete(_)) => continue,
                Some(Base::Put(_)) => expiry,
                None => seen.expiry.max(expiry.filter(|it| Some(it.version) > seen.base_version())),
            };
            let written = edit.expires_at.map(|at| at.unwrap_or(NEVER));
            let at = expiry.and_then(|it| it.at).filter(|&at| written > Some(at.max(now)));
            let own = at.map(|at| Deadline { at, collection, key });
            earliest = earliest.into_iter().chain(own).min();
        }
    }
    earliest.map(|it| it.check(host)).transpose()?;
    Ok(earliest)
}
