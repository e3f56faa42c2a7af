//! Reads the documents that a statement is about to change, many in one round trip and in bounded
//! memory.

use std::collections::{BTreeMap, BTreeSet};

use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::coordinator::own_node::check_clock;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::coordinator::write_set::Seen;
use crate::document::key::Key;
use crate::ports::host::Host;

const MOST_BYTES: usize = 4 << 20;

/// What is committed under each key, even if it is deleted or expired. If the documents are large,
/// the later keys are left out, but never the first.
pub async fn read(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    keys: &BTreeSet<Key>,
) -> Result<BTreeMap<Key, Option<Seen>>, Error> {
    let mut cursor =
        Cursor::of_keys(collection, level.max(Level::One), Sources::Nearest, keys.iter().copied());
    let mut found: BTreeMap<_, _> = keys.iter().map(|&key| (key, None)).collect();
    let mut bytes = 0;
    while let Some((key, document)) = cursor.next(host).await? {
        bytes += document.bytes();
        found.insert(key, Some(Seen { document, round: cursor.round }));
        if bytes > MOST_BYTES {
            found.retain(|&other, _| other <= key);
            break;
        }
    }
    check_clock(host, cursor.has_used_clock)?;
    Ok(found)
}
