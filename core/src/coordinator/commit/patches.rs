//! Goes through a write set's patches, and brings what they saw up to date before they are sent.
//!
//! Only `commit` calls this.

use std::collections::BTreeSet;

use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::{Cursor, PAGE_ROWS};
use crate::coordinator::write_set::{PendingChange, Seen, Spill, WriteRecord, WriteSet};
use crate::document::key::Key;
use crate::ports::host::Host;

/// Rereads the patched documents, and fails if one is gone. A patch brings the document that it saw
/// to replicas that lack it. If that was read in an earlier round of the GC watermark, it may have
/// been deleted and purged since, and must not come back.
pub(super) async fn read_again(
    host: &impl Host,
    set: &mut WriteSet<impl Spill>,
    round: u64,
) -> Result<(), Error> {
    let cluster = host.cluster();
    let mut patches = Patches::default();
    while let Some((collection, used, mut keys)) = patches.next(set, |_| true) {
        let level = used.max(Level::One);
        let mut cursor = Cursor::of_keys(collection, level, Sources::Nearest, keys.clone());
        while let Some((key, current)) = cursor.next(host).await? {
            if current.versions.base.is_some()
                && let Some(PendingChange::Patch { edit, seen }) =
                    set.pending(collection, key, set.mark())
            {
                let seen = Seen { document: current.merge(seen.document), round };
                let floor = Some(seen.document.versions.latest_time());
                set.record(collection, key, &PendingChange::Patch { edit, seen }, used, floor);
                keys.remove(&key);
            }
        }
        if let Some(gone) = keys.first() {
            let collection = cluster.collection(collection)?.name.clone();
            return Err(Error::NoDocument { collection, id: gone.id });
        }
    }
    Ok(())
}

/// Goes through a write set's patches, in runs that are short enough to be in memory.
#[derive(Default)]
pub(super) struct Patches {
    last: Option<(CollectionId, Key)>,
}

impl Patches {
    /// The [`first_run`] of the wanted patches that are left.
    pub fn next(
        &mut self,
        set: &WriteSet<impl Spill>,
        is_wanted: impl Fn(&WriteRecord) -> bool,
    ) -> Option<(CollectionId, Level, BTreeSet<Key>)> {
        let wanted = set.records_after(self.last).filter(|it| it.is_patch && is_wanted(it));
        let (collection, used, keys) = first_run(wanted)?;
        self.last = Some((collection, *keys.last()?));
        Some((collection, used, keys))
    }
}

/// The keys of the first records that share a collection and the highest level used, up to a page.
pub(super) fn first_run(
    records: impl Iterator<Item = WriteRecord>,
) -> Option<(CollectionId, Level, BTreeSet<Key>)> {
    let kind = |it: &WriteRecord| (it.collection, it.levels.each().fold(Level::Any, Level::max));
    let mut records = records.peekable();
    let (collection, used) = kind(records.peek()?);
    let run = records.take_while(|it| kind(it) == (collection, used)).take(PAGE_ROWS as usize);
    Some((collection, used, run.map(|record| record.key).collect()))
}
