//! Puts back what the sweep log says was removed, as writes of the user's own transaction. The SQL
//! functions on the log call it.
//!
//! It must not overwrite what a user has written since the sweep, nor bring back a document that a
//! user has deleted.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeSet;

use uuid::Uuid;

use super::log::erase::is_erased;
use super::log::{self, LogEntry};
use crate::cluster::error::Error;
use crate::cluster::lock::LockMode;
use crate::cluster::quorum::Level;
use crate::cluster::reference::Action;
use crate::cluster::reference::json_path::JsonPath;
use crate::cluster::state::{Collection, CollectionId, HiddenKind};
use crate::coordinator::documents::DocumentTarget;
use crate::coordinator::documents::update::written_paths;
use crate::coordinator::locks::Locker;
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::write_batches;
use crate::coordinator::scan::Cursor;
use crate::coordinator::write_set::{Body, Edit, Floor, PendingChange, Seen, Spill, WriteSet};
use crate::document::json::{Json, Scalar};
use crate::document::key::{Key, Span};
use crate::document::version::Micros;
use crate::ports::host::Host;

pub struct Undo<'a, H, S> {
    pub host: &'a H,
    pub collection: &'a Collection,
    pub level: Level,
    pub locker: Locker<'a>,
    /// The transaction's writes so far. `record` adds a write to them.
    pub own: &'a RefCell<WriteSet<S>>,
    pub record: &'a dyn Fn(CollectionId, Key, &PendingChange, Floor),
}

impl<H: Host, S: Spill> Undo<'_, H, S> {
    /// Undoes the sweeps from `since` on, of all documents or `only` one. Returns how many
    /// documents it changed.
    pub async fn since(&mut self, since: Micros, only: Option<Uuid>) -> Result<u64, Error> {
        let Some(log) = self.host.cluster().hidden(HiddenKind::Log, self.collection.origin) else {
            return Ok(0);
        };
        let mut wanted = Vec::new();
        let mut cursor = Cursor::new(log, self.replica_level(), Sources::Nearest, vec![Span::ALL]);
        while let Some((key, stored)) = cursor.next(self.host).await? {
            // Filter by id before parsing the whole entry, so that damage to another document's
            // entry does not keep the wanted document from being put back.
            let child =
                |_| Scalar::at(stored.content.as_str(), &["id".into()])?.text().parse().ok();
            if only.and_then(child).is_none_or(|child| Some(child) == only)
                && let Some(entry) = LogEntry::read(key, &stored.content)?
                && entry.swept_at >= since
                && entry.undone_at.is_none()
                && !is_erased(&self.own.borrow(), log, key)
            {
                wanted.push((entry.id, Reverse(entry.swept_at), key, stored.bytes()));
            }
        }
        // A document's changes are undone from the last to the first.
        wanted.sort();
        let mut restored = BTreeSet::new();
        for write_batch in write_batches(&wanted, |&(.., bytes)| bytes) {
            let places: Vec<_> =
                write_batch.iter().map(|&(id, _, key, _)| (self.key_of(id), key)).collect();
            self.undo_each(log, &places, &mut restored).await?;
        }
        Ok(restored.len() as u64)
    }

    /// Undoes a batch of entries. `places` pairs each document's key with the key of its log entry.
    async fn undo_each(
        &mut self,
        log: CollectionId,
        places: &[(Key, Key)],
        restored: &mut BTreeSet<Uuid>,
    ) -> Result<(), Error> {
        let (host, cluster) = (self.host, self.host.cluster());
        let (keys, mut entry_keys): (BTreeSet<Key>, BTreeSet<Key>) = places.iter().copied().unzip();
        let rows = Vec::from_iter(keys.iter().copied());
        self.locker
            .acquire(host, self.collection.id, &rows, LockMode::Exclusive, self.level)
            .await?;
        entry_keys.extend(keys.iter().map(|key| log::restorable_key(key.id)));
        let read = |collection, keys| {
            Cursor::of_keys(collection, self.replica_level(), Sources::Nearest, keys)
        };
        // Read the documents first. A purge removes the restorable mark before the tombstone, so
        // the other order could see a stale mark and no tombstone, and revive a deleted document.
        let documents = read(self.collection.id, keys).collect(host).await?;
        let entries = read(log, entry_keys).collect(host).await?;

        let mut marks = Vec::new();
        for (key, entry_key) in places {
            let Some(stored) = entries.get(entry_key) else { continue };
            let Some(entry) = LogEntry::read(*entry_key, &stored.content)? else { continue };
            let document = documents.get(key).cloned().unwrap_or_default();
            let mark = entries.get(&log::restorable_key(key.id));
            if document.versions.base.is_none()
                && mark.is_none_or(|mark| mark.versions.visible_until() == 0)
            {
                continue;
            }
            let seen = Seen { document, round: cluster.watermark.round };
            let Some((change, floor)) = self.reversal(*key, &entry, seen)? else { continue };
            (self.record)(self.collection.id, *key, &change, floor);
            restored.insert(key.id);

            for target in &entry.targets {
                let [lasting, brief] = log::spared_keys(&entry.path, entry.id, target.parent);
                (self.record)(log, lasting, &PendingChange::Put(Body::default()), None);
                marks.push(brief);
            }
            let content =
                Json::of_record(&LogEntry { undone_at: Some(host.wall_clock()), ..entry });
            let undone = PendingChange::Put(Body { content, ..Body::of(stored) });
            (self.record)(log, *entry_key, &undone, None);
        }
        log::spare_for_now(host, log, self.replica_level(), &marks).await
    }

    /// The change that undoes `entry`. `None` if nothing is to be put back, as when a user has
    /// since written something else in its place.
    fn reversal(
        &self,
        key: Key,
        entry: &LogEntry,
        seen: Seen,
    ) -> Result<Option<(PendingChange, Floor)>, Error> {
        let (host, collection, now) = (self.host, self.collection.id, self.host.wall_clock());
        let pending = self.own.borrow().pending(collection, key, self.own.borrow().mark());
        let (Some(before), Ok(json_path)) = (entry.doc(), JsonPath::parse(&entry.path)) else {
            return Ok(None);
        };
        let versions = &seen.document.versions;
        if entry.action == Action::Delete {
            let body = match versions.base {
                None => Body { content: before, expires_at: entry.expires_at },
                Some(_) if versions.removed_at().is_some() => Body::of(&seen.document),
                Some(_) => return Ok(None),
            };
            let is_wanted = pending.is_none() && body.expires_at.is_none_or(|at| now < at);
            return Ok(is_wanted.then_some((PendingChange::Put(body), None)));
        }

        let committed = versions.is_visible(now).then_some(seen);
        let target = DocumentTarget { host, collection, key, level: self.level, pending };
        let Some(current) = target.body(committed.as_ref()) else { return Ok(None) };
        let doomed: BTreeSet<&str> = entry.targets.iter().map(|each| each.value.as_str()).collect();
        let was_cut = |value: &str| doomed.contains(value);
        let values = json_path.put_back(&current.content, &before, entry.action, &was_cut);
        if json_path.values(&values).len() == json_path.values(&current.content).len() {
            return Ok(None);
        }
        let restored = current.content.graft(&values, [&json_path.field().into()]);
        let names = written_paths(&current.content, &restored, &[], host.cluster().level);
        let values = Json::default().graft(&restored, &names);
        target.patch_over(committed, Edit { names, values, ..Edit::default() }).map(Some)
    }

    /// The user's level, but at least `one`. Level `any` would ask no replica, which works neither
    /// for reads nor for the brief marks, which no outbox holds.
    fn replica_level(&self) -> Level {
        self.level.max(Level::One)
    }

    fn key_of(&self, id: Uuid) -> Key {
        self.collection.definition.identity.key_of(id)
    }
}
