//! Adds a statement's edit of one document to the write set.
//!
//! An edit that the document's [`Skeleton`] admits is logged by itself. Any other is checked
//! against the whole document, whose change is then recorded again. Both ways must give the same
//! result. The extension's `UPDATE` and its functions that patch a document call this.

use std::cell::RefCell;

use super::{DocumentTarget, is_full_of_operations, names, room_for_fields};
use crate::cluster::error::Error;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::coordinator::write_set::skeleton::{Shape, Skeleton};
use crate::coordinator::write_set::{Body, Edit, PendingChange, Seen, Spill, WriteSet};
use crate::document::json::{Lookup, MAX_DOCUMENT_BYTES, kind_of};
use crate::document::key::Key;
use crate::document::path;
use crate::ports::host::Host;

pub struct Editor<'a, H, S> {
    pub host: &'a H,
    pub own: &'a RefCell<WriteSet<S>>,
    pub collection: CollectionId,
    pub key: Key,
    pub level: Level,
}

impl<'a, H: Host, S: Spill> Editor<'a, H, S> {
    /// Adds an edit whose field names are arguments of a SQL function, and so may be dotted paths.
    pub async fn call(&self, edit: Edit) -> Result<(), Error> {
        let committed = self.committed().await?;
        if !names::may_be_paths(&edit) {
            return self.update(committed, edit);
        }
        let level = self.host.cluster().level;
        let resolved = self.own.borrow().skeleton(self.collection, self.key).and_then(|skeleton| {
            skeleton.consult(|shape_at| names::resolve(&edit, shape_at))?.ok()
        });
        let is_allowed =
            |it: &Edit| level >= FeatureLevel::V2 || !it.written().any(|it| path::is_nested(it));
        if resolved.filter(is_allowed).is_some_and(|it| self.amend(committed.as_ref(), &it)) {
            return Ok(());
        }
        let target = self.target();
        let edit = match target.body(committed.as_ref()) {
            Some(Body { content, .. }) => {
                let fields = Lookup::new(&content);
                let resolved = names::resolve(&edit, &|path| fields.get(path).map(Shape::of))?;
                check_parents(&resolved, &fields)?;
                names::at_level(resolved, level, &content)?
            }
            None => edit,
        };
        self.replace(target, committed, edit)
    }

    /// Adds an edit of paths, which the feature level must allow. `committed` is what
    /// [`Self::committed`] returns.
    pub fn update(&self, committed: Option<Seen>, edit: Edit) -> Result<(), Error> {
        let committed = committed.filter(|_| self.shows_committed());
        if self.amend(committed.as_ref(), &edit) {
            return Ok(());
        }
        self.replace(self.target(), committed, edit)
    }

    /// The visible committed document, unless the transaction's own put or delete hides it.
    pub async fn committed(&self) -> Result<Option<Seen>, Error> {
        if !self.shows_committed() {
            return Ok(None);
        }
        let Editor { host, collection, key, level, .. } = *self;
        DocumentTarget { host, collection, key, level, pending: None }.read().await
    }

    fn shows_committed(&self) -> bool {
        self.own.borrow().last_record(self.collection, self.key).is_none_or(|it| it.is_patch)
    }

    fn target(&self) -> DocumentTarget<'a, H> {
        let (Editor { host, collection, key, level, .. }, own) = (self, self.own.borrow());
        let pending = own.pending(*collection, *key, own.mark());
        DocumentTarget { host, collection: *collection, key: *key, level: *level, pending }
    }

    /// Logs the edit by itself, if the document has a skeleton that admits it. Otherwise does
    /// nothing, and returns false.
    fn amend(&self, committed: Option<&Seen>, edit: &Edit) -> bool {
        let (mut own, versions) =
            (self.own.borrow_mut(), committed.map(|it| &it.document.versions));
        let is_allowed = own
            .skeleton(self.collection, self.key)
            .is_some_and(|skeleton| skeleton.admits(edit, versions, self.host.wall_clock()));
        if is_allowed && !edit.is_empty() {
            own.amend(self.collection, self.key, edit, self.level);
        }
        is_allowed
    }

    /// Checks the edit against the whole document, and records the whole change again. Also makes a
    /// skeleton, if the change is worth one.
    fn replace(
        &self,
        target: DocumentTarget<'_, H>,
        committed: Option<Seen>,
        edit: Edit,
    ) -> Result<(), Error> {
        let Editor { collection, key, level, .. } = *self;
        let (is_empty, wants_skeleton) =
            (edit.is_empty(), self.own.borrow().is_worth_a_skeleton(collection, key));
        let under = committed.as_ref().filter(|_| wants_skeleton).map(|it| it.document.clone());
        let (change, floor) = target.edit_over(committed, edit)?;
        if is_empty {
            return Ok(());
        }
        self.own.borrow_mut().record(collection, key, &change, level, floor);
        if !wants_skeleton {
            return Ok(());
        }
        let room = match &change {
            PendingChange::Patch { edit, seen } => {
                let versions = &seen.document.versions;
                let bytes = seen.document.content.bytes() + edit.values.bytes();
                let room =
                    room_for_fields(edit, versions).filter(|_| !is_full_of_operations(versions));
                room.unwrap_or(0).min(MAX_DOCUMENT_BYTES.saturating_sub(bytes))
            }
            _ => MAX_DOCUMENT_BYTES,
        };
        if let Some(body) = change.over(under.as_ref().map(Body::of).as_ref(), 0) {
            let cluster = self.host.cluster();
            let identity = &cluster.collection(collection)?.definition.identity;
            let room = room.min(MAX_DOCUMENT_BYTES.saturating_sub(body.content.bytes()));
            let skeleton = Skeleton::new(&body, identity, under.map(|it| it.versions), room);
            self.own.borrow_mut().keep_skeleton(collection, key, skeleton);
        }
        Ok(())
    }
}

/// Refuses to put a field into anything but an object. Merging would replace that value, which is
/// right only between writes that did not know of each other.
fn check_parents(edit: &Edit, document: &Lookup) -> Result<(), Error> {
    let Some((parent, value)) = edit.written().find_map(|path| document.obstacle(path)) else {
        return Ok(());
    };
    Err(Error::WrongType {
        field: path::dotted(parent),
        found: kind_of(value),
        needed: "an object",
    })
}
