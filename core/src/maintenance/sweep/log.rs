//! The sweep log: a hidden collection that keeps each document as it was before the sweeper changed
//! it, until that entry expires. The sweeper writes it, and undo and the SQL functions on the log
//! read it.
//!
//! Beside the entries it holds marks, which are documents without content. A "restorable" mark
//! allows a purged child to be put back, and must go if a user deletes that child. A "spared" mark
//! keeps a child that was put back from being swept again.

pub mod erase;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::examine::Suspect;
use super::parents::{Reason, as_text};
use super::{Rule, notes};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::Action;
use crate::cluster::reference::json_path::JsonPath;
use crate::cluster::state::CollectionId;
use crate::coordinator::replicate::write_all;
use crate::document::identity::derived_id;
use crate::document::json::Json;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::version::{Micros, NEVER, Version};
use crate::maintenance::afresh;
use crate::ports::host::Host;

const BRIEF_MARK_MICROS: Micros = 10_000_000;

#[derive(Serialize, Deserialize)]
pub struct LogEntry {
    /// The id of the child that was swept.
    pub id: Uuid,
    pub path: String,
    pub action: Action,
    pub targets: Vec<LogTarget>,
    pub swept_at: Micros,
    pub undone_at: Option<Micros>,
    pub expires_at: Option<Micros>,
    pub(super) doc: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub struct LogTarget {
    /// The child's value as JSON, kept as text so that undo can match it exactly.
    pub(super) value: String,
    pub reason: Reason,
    /// The first parent that the value may mean.
    pub(super) parent: Uuid,
}

impl LogTarget {
    pub fn text(&self) -> String {
        as_text(&self.value)
    }
}

impl LogEntry {
    /// The entry for sweeping `child`. `suspects` must all belong to that child, and not be empty.
    pub(super) fn new(
        rule: &Rule,
        child: &Document,
        suspects: &[Suspect],
        swept_at: Micros,
    ) -> LogEntry {
        let target = |Suspect { mention, gone, .. }: &Suspect| LogTarget {
            value: mention.value.into(),
            reason: gone.reason,
            parent: mention.ids[0],
        };
        let mut targets: Vec<LogTarget> = suspects.iter().map(target).collect();
        targets.sort_by(|one, other| one.value.cmp(&other.value));
        targets.dedup_by(|one, other| one.value == other.value);
        LogEntry {
            id: suspects[0].child.id,
            path: rule.reference.link.json_path.to_string(),
            action: rule.reference.action,
            targets,
            swept_at,
            undone_at: None,
            expires_at: child.versions.expires_at(),
            doc: RawValue::from_string(child.content.as_str().into()).expect("a document is JSON"),
        }
    }

    /// Parses a document of the log. `None` for a mark or a tombstone, which have no content.
    pub fn read(key: Key, content: &Json) -> Result<Option<LogEntry>, Error> {
        let is_whole = |it: &LogEntry| it.doc().is_some() && JsonPath::parse(&it.path).is_ok();
        match content.to_record().filter(is_whole) {
            None if content.field_names().next().is_some() => {
                Err(Error::Damaged(format!("entry {} of the sweep log", key.id)))
            }
            entry => Ok(entry),
        }
    }

    pub fn doc(&self) -> Option<Json> {
        Json::try_from(std::sync::Arc::from(self.doc.get())).ok()
    }

    /// The documents to write to the log, expiring at `until`: this entry, and for a delete the
    /// restorable mark. The key is derived, so a sweep that is repeated after a failure adds no
    /// second entry.
    pub(super) fn stored(
        &self,
        host: &impl Host,
        child: &Document,
        until: Micros,
    ) -> Vec<(Key, Document)> {
        let parents: Vec<Uuid> = self.targets.iter().map(|target| target.parent).collect();
        let id = derived_id("entry", &(&self.path, self.id, &child.versions, parents));
        let entry = (Key::of(id), record(host, Json::of_record(self), until));
        let mark = (self.action == Action::Delete)
            .then(|| (restorable_key(self.id), record(host, Json::default(), until)));
        [entry].into_iter().chain(mark).collect()
    }
}

fn record(host: &impl Host, content: Json, until: Micros) -> Document {
    let cluster = host.cluster();
    let version = host.stamp(cluster.me, cluster.watermark.time).into();
    Document::put(version, content).expiring(version, Some(until.min(NEVER)))
}

/// The key of the mark which says that an absent child was swept, and that no user has deleted it
/// since.
pub(super) fn restorable_key(child: Uuid) -> Key {
    Key::of(derived_id("restorable", &child))
}

/// Deletes the restorable marks of documents that a user has deleted or let expire. The purge calls
/// this first, because without the tombstones undo could not tell those documents from swept ones.
pub async fn forbid_restoring(
    host: &impl Host,
    log: CollectionId,
    children: impl Iterator<Item = Uuid>,
) -> Result<(), Error> {
    let cluster = host.cluster();
    let marks = notes::read(host, log, children.map(restorable_key).collect()).await?;
    let tombstone = |(key, mark): (Key, Document)| {
        let version = mark.versions.base_version().filter(|_| mark.versions.visible_until() > 0)?;
        Some((
            key,
            Document::tombstone(Version { background: Some(host.stamp(cluster.me, 0)), ..version }),
        ))
    };
    let writes: Vec<_> = marks.into_iter().filter_map(tombstone).collect();
    write_all(host, log, Level::All, cluster.watermark.round, &writes).await
}

/// The keys of the two marks that keep a child from being swept for this parent: the lasting mark,
/// and the brief one.
pub(super) fn spared_keys(path: &str, child: Uuid, parent: Uuid) -> [Key; 2] {
    ["spared", "spared for now"].map(|label| Key::of(derived_id(label, &(path, child, parent))))
}

/// Writes the brief marks at once, outside the transaction. The undoing transaction writes the
/// lasting marks, but its commit may show the child before them, and the sweeper could take the
/// child again.
pub(super) async fn spare_for_now(
    host: &impl Host,
    log: CollectionId,
    level: Level,
    keys: &[Key],
) -> Result<(), Error> {
    afresh(async || {
        let (round, until) =
            (host.cluster().watermark.round, host.wall_clock() + BRIEF_MARK_MICROS);
        let marks: Vec<_> =
            keys.iter().map(|&key| (key, record(host, Json::default(), until))).collect();
        write_all(host, log, level, round, &marks).await
    })
    .await
}

pub(super) async fn leave_out_spared(
    host: &impl Host,
    rule: &Rule,
    suspects: &mut Vec<Suspect<'_>>,
) -> Result<(), Error> {
    let path = rule.reference.link.json_path.to_string();
    let keys = |suspect: &Suspect| spared_keys(&path, suspect.child.id, suspect.mention.ids[0]);
    let marks = notes::read(host, rule.log, suspects.iter().flat_map(keys).collect()).await?;
    let holds =
        |key: &Key| marks.get(key).is_some_and(|mark| mark.versions.is_visible(host.wall_clock()));
    suspects.retain(|suspect| !keys(suspect).iter().any(holds));
    Ok(())
}
