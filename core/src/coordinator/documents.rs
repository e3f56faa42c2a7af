//! Reads and patches one document for a statement, given the transaction's pending change to it.
//!
//! A transaction sees its own change on top of the committed document. An edit is checked here, so
//! that the statement fails rather than the commit, and nothing is sent until the commit. The
//! extension's document functions and the sweeper call this.

pub mod batch;
pub mod edit;
mod names;
pub mod put_if;
pub mod update;

use std::collections::{BTreeMap, BTreeSet};

use super::commit::expiry::succeeds_expired;
use super::gather::{Fanout, Gather, SLOW_AFTER};
use super::own_copies::OwnRead;
use super::own_node::check_clock;
use super::read::{Reader, Sources};
use super::scan::Cursor;
use super::scan::depends_on_clock;
use super::under_latest_state;
use super::write_set::skeleton::Shape;
use super::write_set::{Body, Edit, Floor, PendingChange, Seen};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::document::json::{Json, Lookup, MAX_DOCUMENT_BYTES};
use crate::document::key::{Key, Span};
use crate::document::merge::{Document, MAX_VERSIONS_BYTES, Versions};
use crate::document::operations::{Journal, MAX_INCREMENTS, Operation};
use crate::document::path;
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::ports::stats::{StatsKind, Timer};
use crate::ports::store::Store;
use crate::protocol::copies::{Depth, Read, Select};
use crate::protocol::message::{Reply, Request};
use crate::query::Content;

/// One document that a statement works on, with the transaction's pending change to it, if any.
pub struct DocumentTarget<'a, H> {
    pub host: &'a H,
    pub collection: CollectionId,
    pub key: Key,
    pub level: Level,
    pub pending: Option<PendingChange>,
}

/// What one replica holds, or why it could not say.
pub struct Holding {
    pub node: String,
    pub copy: Result<Option<Document>, String>,
}

impl<H: Host> DocumentTarget<'_, H> {
    pub async fn get(self) -> Result<Option<Json>, Error> {
        let committed = self.committed().await?;
        Ok(self.body(committed.as_ref()).map(|body| body.content))
    }

    /// A fast path for [`Self::get`]. If this node's copy alone is the answer, calls `read` to
    /// fetch it, which avoids converting the content to text. `None` means that the caller must use
    /// `get`.
    pub fn read_own_copy<T>(&self, store: &impl Store, read: impl FnOnce() -> T) -> Option<T> {
        if self.pending.is_some() {
            return None;
        }
        let own = OwnRead::begin(self.host, store, self.collection, Span::of(self.key), self.level)
            .filter(|it| !it.meets_staged(store))?;
        let timer = Timer::start(self.host, StatsKind::Read);
        let copy = read();
        let is_enough = own.unsettled(self.host, store).is_some_and(|marks| marks.is_empty());
        match is_enough {
            true => timer.succeed(),
            false => timer.discard(),
        }
        is_enough.then_some(copy)
    }

    /// The content that the transaction sees, and the committed version underneath its own changes.
    pub async fn get_versioned(self) -> Result<(Option<Json>, Option<String>), Error> {
        let committed = self.read().await?;
        let version = committed.as_ref().map(|seen| seen.document.versions.to_string());
        Ok((self.body(committed.as_ref()).map(|body| body.content), version))
    }

    /// What the transaction sees, given the visible committed document.
    pub(crate) fn body(&self, committed: Option<&Seen>) -> Option<Body> {
        let committed = committed.map(|seen| Body::of(&seen.document));
        match self.pending.clone() {
            Some(change) => change.over(committed.as_ref(), self.host.wall_clock()),
            None => committed,
        }
    }

    /// When the document, or one of its fields, was last written. A pending write has no stamp yet,
    /// and counts as made now.
    pub async fn write_time(self, field: Option<&str>) -> Result<Option<Micros>, Error> {
        let committed = self.committed().await?;
        let Some(Body { content, .. }) = self.body(committed.as_ref()) else { return Ok(None) };
        let fields = Lookup::new(&content);
        let shape_at = |path: &str| fields.get(path).map(Shape::of);
        let path = field.map(|name| names::meaning(name, &shape_at)).transpose()?;
        let stamped = committed.and_then(|Seen { document, .. }| match &path {
            Some(path) => document.versions.time_of_field(path),
            None => Some(document.versions.latest_time()),
        });
        let time = match (&self.pending, &path) {
            (None, _) => stamped,
            (Some(PendingChange::Patch { edit, .. }), Some(path)) if !edit.writes(path) => stamped,
            _ => Some(self.host.wall_clock()),
        };
        Ok(time.filter(|_| path.is_none_or(|path| fields.get(&path).is_some())))
    }

    /// The committed document's expiry. Only meaningful if the document has the `expected` version.
    pub async fn expiry_of_version(mut self, expected: &str) -> Result<Option<Micros>, Error> {
        let mut expiry = None;
        // A version covers the expiry, so any one replica with that version will do.
        for level in [Level::One, Level::Quorum] {
            self.level = level;
            if let Some(Seen { document, .. }) = self.read().await? {
                expiry = document.versions.expires_at();
                if document.versions.to_string() == expected {
                    break;
                }
            }
        }
        Ok(expiry)
    }

    /// The transaction's whole change to the document, with `edit` added.
    pub async fn patch(self, edit: Edit) -> Result<(PendingChange, Floor), Error> {
        let committed = self.committed().await?;
        self.patch_over(committed, edit)
    }

    /// The transaction's whole change to the document, with `operation` on `field` added.
    pub async fn operate(
        self,
        field: &str,
        operation: Operation,
    ) -> Result<(PendingChange, Floor), Error> {
        let committed = self.committed().await?;
        let operations = [(field.to_string(), operation)].into();
        self.edit_over(committed, Edit { operations, ..Edit::default() })
    }

    /// Like [`Self::patch_over`], for an edit that may have operations, whose results it checks
    /// too.
    fn edit_over(
        self,
        committed: Option<Seen>,
        edit: Edit,
    ) -> Result<(PendingChange, Floor), Error> {
        if !edit.operations.is_empty()
            && let Some(before) = self.body(committed.as_ref())
        {
            let fields = Lookup::new(&before.content);
            for (field, operation) in &edit.operations {
                if let Some(value) = fields.get(field).filter(|it| !operation.fits(it)) {
                    let (found, needed) = operation.misfit(value);
                    return Err(Error::WrongType { field: path::dotted(field), found, needed });
                }
            }
            let after = edit.over(&before).content;
            let cluster = self.host.cluster();
            let identity = &cluster.collection(self.collection)?.definition.identity;
            identity.check_patch(&before.content, &edit.written().cloned().collect(), &after)?;
            check_size(&after, &before.content)?;
        }
        self.patch_over(committed, edit)
    }

    /// Like [`Self::patch`], for a statement that has just read the committed document at its
    /// level.
    pub fn patch_over(
        self,
        committed: Option<Seen>,
        edit: Edit,
    ) -> Result<(PendingChange, Floor), Error> {
        let cluster = self.host.cluster();
        let collection = cluster.collection(self.collection)?;
        let identity = &collection.definition.identity;
        let absent = || Error::NoDocument { collection: collection.name.clone(), id: self.key.id };
        let has_expired = |at: Option<Micros>| at.is_some_and(|at| at <= self.host.wall_clock());
        let (earlier, seen) = match self.pending {
            Some(PendingChange::Put(body)) if !has_expired(body.expires_at) => {
                identity.check_patch(&body.content, &edit.names, &edit.values)?;
                let patched = edit.over(&body);
                check_size(&patched.content, &body.content)?;
                return Ok((PendingChange::Put(patched), None));
            }
            Some(PendingChange::Patch { edit, seen })
                if !has_expired(edit.expires_at.flatten()) =>
            {
                let committed = committed.ok_or_else(absent)?.document;
                if succeeds_expired(committed.versions.base, &seen.document.versions) {
                    return Err(Error::Expired {
                        collection: collection.name.clone(),
                        id: self.key.id,
                    });
                }
                // Keep what the earlier patch saw too. This read may be at a weaker level, and miss
                // a version that the earlier patch has to beat.
                let document = committed.merge(seen.document);
                (edit, Seen { document, round: seen.round })
            }
            Some(_) => return Err(absent()),
            None => (Edit::default(), committed.ok_or_else(absent)?),
        };
        let Document { versions, content } = &seen.document;
        identity.check_patch(content, &edit.names, &edit.values)?;
        let edit = earlier.then(edit);
        room_for_fields(&edit, versions).ok_or(Error::TooManyFields)?;
        check_room_for(&edit.operations, versions)?;
        if content.bytes() + edit.values.bytes() > MAX_DOCUMENT_BYTES {
            check_size(&content.graft(&edit.values, &edit.names), content)?;
        }
        let floor = Some(versions.latest_time());
        Ok((PendingChange::Patch { edit, seen }, floor))
    }

    /// What each replica holds of the document, without merging or repairing anything.
    pub async fn holdings(&self) -> Result<Vec<Holding>, Error> {
        under_latest_state(self.host, async |cluster| {
            let select = Select::Keys(vec![self.key]);
            let (collection, content, depth) = (self.collection, Content::All, Depth::NONE);
            let read = Request::Read(Read { collection, select, content, depth });
            let page = |reply| if let Reply::Page(page) = reply { Some(page) } else { None };
            let mut holdings = Vec::new();
            for &node in cluster.placement(self.collection)?.replicas(&self.key) {
                let needs = &[Level::One.of(&[node])];
                let gather = Gather {
                    cluster,
                    needs,
                    purpose: &String::new,
                    fanout: Fanout::Fewest(SLOW_AFTER),
                };
                let copy = match gather
                    .run(self.host, |_| read.clone(), page)
                    .await
                    .map_err(Error::from)
                {
                    Ok(pages) => Ok(pages
                        .into_values()
                        .flat_map(|page| page.copies)
                        .find_map(|c| c.into_document())),
                    Err(Error::Unavailable(shortfall)) => {
                        Err(shortfall.failures.into_iter().map(|f| f.1).collect())
                    }
                    Err(error) => return Err(error),
                };
                holdings.push(Holding { node: cluster.name_of(node).into(), copy });
            }
            Ok(holdings)
        })
        .await
    }

    /// The visible committed document. It is not read if the pending change hides it.
    async fn committed(&self) -> Result<Option<Seen>, Error> {
        if matches!(self.pending, Some(PendingChange::Put(_) | PendingChange::Delete)) {
            return Ok(None);
        }
        self.read().await
    }

    async fn read(&self) -> Result<Option<Seen>, Error> {
        let (host, collection, level) = (self.host, self.collection, self.level.max(Level::One));
        let timer = Timer::start(host, StatsKind::Read);
        let seen = under_latest_state(host, async |cluster| {
            let found = Reader::new(host, cluster, collection, level).one(self.key).await?;
            check_clock(host, found.as_ref().is_some_and(|it| depends_on_clock(&it.versions)))?;
            let found = found.filter(|found| found.versions.is_visible(host.wall_clock()));
            Ok(found.map(|document| Seen { document, round: cluster.watermark.round }))
        });
        timer.stop(seen.await)
    }
}

/// What an insert needs to know of an existing document with its id. The whole versions are not
/// kept, since they can take megabytes.
pub struct Predecessor {
    visible_until: Micros,
    pub latest_time: Micros,
}

impl Predecessor {
    pub fn is_visible(&self, now: Micros) -> bool {
        now < self.visible_until
    }
}

/// The predecessor of each of `keys` that has a committed document, even a deleted or expired one.
pub async fn predecessors(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    keys: &BTreeSet<Key>,
) -> Result<BTreeMap<Key, Predecessor>, Error> {
    let keys = keys.iter().copied();
    let mut cursor = Cursor::of_keys(collection, level.max(Level::One), Sources::Nobody, keys);
    let mut found = BTreeMap::new();
    while let Some((key, Document { versions, .. })) = cursor.next(host).await? {
        let (visible_until, latest_time) = (versions.visible_until(), versions.latest_time());
        found.insert(key, Predecessor { visible_until, latest_time });
    }
    check_clock(host, cursor.has_used_clock)?;
    Ok(found)
}

/// Fails if a patch grows a document past the size limit. Concurrent patches can merge into a
/// document that is over the limit, and a patch that does not grow it further is allowed.
pub(crate) fn check_size(patched: &Json, before: &Json) -> Result<(), Error> {
    if patched.bytes() > MAX_DOCUMENT_BYTES.max(before.bytes()) {
        return Err(Error::TooLarge { bytes: patched.bytes(), limit: MAX_DOCUMENT_BYTES });
    }
    Ok(())
}

/// How many more bytes the versions can take after this edit. `None` if it exceeds their limit.
fn room_for_fields(edit: &Edit, versions: &Versions) -> Option<usize> {
    let added = edit.keys().into_iter().filter(|key| !versions.fields.contains_key(key));
    let added_bytes = added.map(|key| Versions::field_bytes(&key)).sum();
    let replaced = edit.names.iter().flat_map(|name| versions.fields.range(path::beneath(name)));
    let freed_bytes: usize = replaced.map(|(key, _)| Versions::field_bytes(key)).sum();
    (MAX_VERSIONS_BYTES.saturating_sub(versions.assignment_bytes()) + freed_bytes)
        .checked_sub(added_bytes)
}

/// Refuses new operations on a document with too many unfolded ones. Folding waits for the GC
/// watermark, which stands still while a node is down, so they could otherwise pile up without
/// bound.
fn check_room_for(new: &BTreeMap<String, Operation>, versions: &Versions) -> Result<(), Error> {
    if !new.is_empty() && is_full_of_operations(versions) {
        return Err(Error::TooManyOperations);
    }
    Ok(())
}

fn is_full_of_operations(versions: &Versions) -> bool {
    let listed = versions.operations.values().map(Journal::listed_bytes).sum::<usize>();
    // Only stored operations count, so the first always fits, however large its value is.
    versions.unlisted_increments() >= MAX_INCREMENTS || listed >= MAX_DOCUMENT_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::document::version::{NodeId, Stamp};

    #[test]
    fn a_document_with_too_many_unfolded_increments_takes_other_writes_but_no_operation() {
        let one = Operation::Increment("1".to_string().try_into().unwrap());
        let operations = BTreeMap::from([("n".to_string(), one.clone())]);
        let mut versions = Versions::default();
        let mut times = 0..;
        while versions.unlisted_increments() < MAX_INCREMENTS {
            assert!(check_room_for(&operations, &versions).is_ok());
            let stamps = times.by_ref().map(|time| Stamp { time, node: NodeId(1), serial: 0 });
            let journal = versions.operations.entry("n".into()).or_default();
            for stamp in stamps.take(10) {
                *journal = std::mem::take(journal).join(Journal::of(stamp, one.clone()), None);
            }
            journal.shorten();
        }
        assert!(matches!(check_room_for(&operations, &versions), Err(Error::TooManyOperations)));
        assert!(check_room_for(&BTreeMap::new(), &versions).is_ok());
        assert_eq!(versions.operations["n"].value(), Some(times.start.to_string()));
    }
}
