//! Locks the rows that a transaction has written to a collection which it created or truncated.
//!
//! Its statements took no locks, since nobody else knew the collection. But that is declared before
//! the writes are sent, so a rival can get there first, and must not be overwritten unseen. The
//! extension calls this between the two.

use std::collections::BTreeSet;

use super::patches::first_run;
use crate::cluster::error::Error;
use crate::cluster::lock::LockMode;
use crate::cluster::state::CollectionId;
use crate::coordinator::documents::predecessors;
use crate::coordinator::locks::Locker;
use crate::coordinator::write_set::{Spill, WriteSet};
use crate::document::key::{Key, Span};
use crate::ports::host::Host;

/// Fails if a row that is written at a strong level exists by now.
pub async fn claim_rows(
    host: &impl Host,
    set: &mut WriteSet<impl Spill>,
    locker: &mut Locker<'_>,
    collection: CollectionId,
) -> Result<(), Error> {
    host.failpoint("commit-declared").await;
    let mut rest = Some(Span::ALL);
    while let Some((_, level, keys)) =
        rest.and_then(|span| first_run(set.records_in(collection, span, set.mark())))
    {
        rest = keys.last().and_then(|&last| Span::ALL.after(last));
        let keys = Vec::from_iter(keys);
        locker.acquire(host, collection, &keys, LockMode::Exclusive, level).await?;
        let is_locked = |key: &Key| {
            locker.locks.as_ref().is_some_and(|it| it.holds(collection, *key, LockMode::Exclusive))
        };
        let locked: BTreeSet<Key> = keys.into_iter().filter(is_locked).collect();
        let found = predecessors(host, collection, level, &locked).await?;
        for key in locked {
            let predecessor = found.get(&key);
            if predecessor.is_some_and(|it| it.is_visible(host.wall_clock())) {
                let collection = host.cluster().collection(collection)?.name.clone();
                return Err(Error::Duplicate { collection, id: key.id });
            }
            set.learn_floor(collection, key, level, predecessor.map_or(0, |it| it.latest_time));
        }
    }
    Ok(())
}
