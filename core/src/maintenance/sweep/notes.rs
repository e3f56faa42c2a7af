//! Notes record the sweeper's first check on a parent: since when it has been gone, and in which
//! version. The sweeper keeps them in a hidden collection, so a restart loses no grace period.
//!
//! A note holds for that version only. A parent that returns and goes again gets a new note, and so
//! a whole new grace period.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Rule;
use super::parents::{Gone, Reason};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::Reference;
use crate::cluster::state::CollectionId;
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::write_all;
use crate::coordinator::scan::Cursor;
use crate::document::clock::MAX_SKEW_MICROS;
use crate::document::identity::derived_id;
use crate::document::json::Json;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::version::{Micros, Version};
use crate::maintenance::watermark::Clocks;
use crate::ports::host::{Host, Instant};

/// Notes by the id of their parent.
pub type Notes = BTreeMap<Uuid, Note>;

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub reference: u64,
    pub parent: Uuid,
    version: String,
    noted_at: Micros,
    due_at: Micros,
}

impl Note {
    fn key(&self) -> Key {
        key_of(self.reference, self.parent)
    }

    pub fn is_of(&self, gone: &Gone) -> bool {
        self.version == gone.version
    }

    /// The time left until the note is due. `None` if the clocks have been set back since it was
    /// made, so that it would wait too long.
    pub fn wait(&self, clocks: &Clocks, now: Instant) -> Option<Duration> {
        (self.noted_at <= clocks.at_most(now).saturating_add(MAX_SKEW_MICROS))
            .then(|| Duration::from_micros(self.due_at.saturating_sub(clocks.at_least(now))))
    }
}

/// The grace period for a parent that is gone for `reason`. `None` if the reference only reports
/// such a parent.
pub fn grace(reference: &Reference, reason: Reason) -> Option<Micros> {
    match reason {
        Reason::Deleted | Reason::Expired => Some(reference.grace),
        Reason::Missing => reference.missing_grace,
        Reason::Invalid => None,
    }
}

fn key_of(reference: u64, parent: Uuid) -> Key {
    Key::of(derived_id("note", &(reference, parent)))
}

pub async fn of(
    host: &impl Host,
    rule: &Rule,
    parents: impl Iterator<Item = Uuid>,
) -> Result<Notes, Error> {
    let keys = parents.map(|parent| key_of(rule.reference.id, parent)).collect();
    let stored = read(host, rule.notes, keys).await?;
    let notes = stored.values().filter_map(|stored| stored.content.to_record::<Note>());
    Ok(notes.map(|note| (note.parent, note)).collect())
}

/// Writes a note for each parent that has none, or has one for another version. The grace period
/// starts now, so the caller must have just seen all these parents gone.
pub async fn add(
    host: &impl Host,
    rule: &Rule,
    clocks: &Clocks,
    suspects: impl Iterator<Item = &Gone>,
) -> Result<(), Error> {
    let (cluster, reference) = (host.cluster(), &rule.reference);
    let suspects: BTreeMap<Key, &Gone> =
        suspects.map(|gone| (key_of(reference.id, gone.parent), gone)).collect();
    let stored = read(host, rule.notes, suspects.keys().copied().collect()).await?;
    let noted_at = clocks.at_most(host.now());
    let mut writes = Vec::new();
    for (key, gone) in suspects {
        let stored = stored.get(&key).cloned().unwrap_or_default();
        if let Some(grace) = grace(reference, gone.reason)
            && stored.content.to_record::<Note>().is_none_or(|note| !note.is_of(gone))
        {
            let (version, due_at) = (gone.version.clone(), noted_at.saturating_add(grace));
            let note =
                Note { reference: reference.id, parent: gone.parent, version, noted_at, due_at };
            let floor = stored.versions.latest_time().max(cluster.watermark.time);
            writes.push((
                key,
                Document::put(host.stamp(cluster.me, floor).into(), Json::of_record(&note)),
            ));
        }
    }
    write_all(host, rule.notes, Level::All, cluster.watermark.round, &writes).await
}

/// Removes exactly these notes. A newer note on the same parent is left alone.
pub async fn remove<'n>(
    host: &impl Host,
    hidden: CollectionId,
    notes: impl Iterator<Item = &'n Note>,
) -> Result<(), Error> {
    let cluster = host.cluster();
    let notes: BTreeMap<Key, Micros> = notes.map(|note| (note.key(), note.noted_at)).collect();
    let stored = read(host, hidden, notes.keys().copied().collect()).await?;
    let tombstone = |(key, stored): (Key, Document)| {
        stored.content.to_record::<Note>().filter(|note| note.noted_at == notes[&key])?;
        let background = Some(host.stamp(cluster.me, 0));
        Some((key, Document::tombstone(Version { background, ..stored.versions.base_version()? })))
    };
    let writes: Vec<_> = stored.into_iter().filter_map(tombstone).collect();
    write_all(host, hidden, Level::All, cluster.watermark.round, &writes).await
}

/// Reads keys of a hidden collection from all replicas. The result includes tombstones, which have
/// no content.
pub(super) async fn read(
    host: &impl Host,
    hidden: CollectionId,
    keys: std::collections::BTreeSet<Key>,
) -> Result<BTreeMap<Key, Document>, Error> {
    Cursor::of_keys(hidden, Level::All, Sources::Nearest, keys).collect(host).await
}
