//! The log: each document as it was before the sweeper changed it, until that entry expires. Beside
//! the entries stand the marks of what was put back, which do not expire.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::Rule;
use super::examine::Suspect;
use super::notes;
use super::parents::{Reason, as_text};
use crate::error::Error;
use crate::host::Host;
use crate::identity::derived_id;
use crate::json::Json;
use crate::merge::Document;
use crate::placement::Key;
use crate::reference::Action;
use crate::version::{Micros, NEVER};

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// The child's.
    pub id: Uuid,
    pub path: String,
    pub action: Action,
    pub targets: Vec<Target>,
    pub swept_at: Micros,
    pub undone_at: Option<Micros>,
    pub expires_at: Option<Micros>,
    pub(super) doc: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
pub struct Target {
    /// JSON, kept as text so that it is found again exactly.
    pub(super) value: String,
    pub reason: Reason,
    /// The first parent that the value may mean.
    pub(super) parent: Uuid,
}

impl Target {
    pub fn text(&self) -> String {
        as_text(&self.value)
    }
}

impl Entry {
    /// The suspects are this child's.
    pub(super) fn new(
        rule: &Rule,
        child: &Document,
        suspects: &[Suspect],
        swept_at: Micros,
    ) -> Entry {
        let target = |Suspect { mention, gone, .. }: &Suspect| Target {
            value: mention.value.into(),
            reason: gone.reason,
            parent: mention.ids[0],
        };
        let mut targets: Vec<Target> = suspects.iter().map(target).collect();
        targets.sort_by(|one, other| one.value.cmp(&other.value));
        targets.dedup_by(|one, other| one.value == other.value);
        Entry {
            id: suspects[0].child.id,
            path: rule.reference.link.trail.to_string(),
            action: rule.reference.action,
            targets,
            swept_at,
            undone_at: None,
            expires_at: child.versions.expires_at(),
            doc: RawValue::from_string(child.content.as_str().into()).expect("a document is JSON"),
        }
    }

    pub fn doc(&self) -> Option<Json> {
        Json::try_from(std::sync::Arc::from(self.doc.get())).ok()
    }

    /// A sweep that is repeated after a failure files its entry under the same key.
    pub(super) fn stored(
        &self,
        host: &impl Host,
        child: &Document,
        until: Micros,
    ) -> (Key, Document) {
        let parents: Vec<Uuid> = self.targets.iter().map(|target| target.parent).collect();
        let id = derived_id("entry", &(&self.path, self.id, &child.versions, parents));
        let cluster = host.cluster();
        let version = host.stamp(cluster.me, cluster.horizon.time).into();
        let document = Document::put(version, Json::of_record(self));
        (Key::of(id), document.expiring(version, Some(until.min(NEVER))))
    }
}

/// Of the mark that keeps a child from being swept for this parent.
pub(super) fn spared_key(path: &str, child: Uuid, parent: Uuid) -> Key {
    Key::of(derived_id("spared", &(path, child, parent)))
}

pub(super) async fn leave_out_spared(
    host: &impl Host,
    rule: &Rule,
    suspects: &mut Vec<Suspect<'_>>,
) -> Result<(), Error> {
    let path = rule.reference.link.trail.to_string();
    let key = |suspect: &Suspect| spared_key(&path, suspect.child.id, suspect.mention.ids[0]);
    let marks = notes::read(host, rule.log, suspects.iter().map(key).collect()).await?;
    suspects.retain(|suspect| !marks.contains_key(&key(suspect)));
    Ok(())
}
