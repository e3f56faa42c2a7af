//! Finds what must be deleted to erase an entry of the sweep log for good. The SQL functions on the
//! log call it, and make the deletes in the user's own transaction.
//!
//! The content of a swept child must go with its entry, or a later patch would reveal it again.

use std::cell::RefCell;

use uuid::Uuid;

use super::LogEntry;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::Action;
use crate::cluster::state::{Collection, CollectionId, HiddenKind};
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::coordinator::write_set::{PendingChange, Spill, WriteSet};
use crate::document::key::Key;
use crate::ports::host::Host;

/// Erasing needs every replica, since none may keep the content once the commit has returned.
pub const LEVEL: Level = Level::All;

/// The documents to delete, so that nothing is left of this entry. Empty if the log does not have
/// it.
pub async fn traces(
    host: &impl Host,
    collection: &Collection,
    entry: Uuid,
    own: &RefCell<WriteSet<impl Spill>>,
) -> Result<Vec<(CollectionId, Key)>, Error> {
    let Some(log) = host.cluster().hidden(HiddenKind::Log, collection.origin) else {
        return Ok(Vec::new());
    };
    let read = async |collection, key| {
        let found = Cursor::of_keys(collection, LEVEL, Sources::Nearest, [key]).collect(host).await;
        found.map(|mut found| found.remove(&key).unwrap_or_default())
    };
    let key = Key::of(entry);
    let Some(entry) = LogEntry::read(key, &read(log, key).await?.content)? else {
        return Ok(Vec::new());
    };
    let mut traces = vec![(log, key)];
    // A swept child keeps its content until it is purged, and a patch would show that again.
    let child = collection.definition.identity.key_of(entry.id);
    if entry.action == Action::Delete
        && entry.undone_at.is_none()
        && own.borrow().pending(collection.id, child, own.borrow().mark()).is_none()
        && read(collection.id, child).await?.versions.removed_at().is_some()
    {
        traces.push((collection.id, child));
    }
    Ok(traces)
}

/// Whether this transaction has erased the entry.
pub fn is_erased(own: &WriteSet<impl Spill>, log: CollectionId, entry: Key) -> bool {
    matches!(own.pending(log, entry, own.mark()), Some(PendingChange::Delete))
}
