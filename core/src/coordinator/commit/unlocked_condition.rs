//! Finishes a `put_if` that was called at feature level 1, when locks have begun before it commits.
//!
//! Votes order it with others of its kind, but a `put_if` that locks reads no votes. So it takes the
//! row's lock too, and must not have been overtaken while it had none. Only `commit` calls this.

use std::time::Duration;

use super::{Commit, WriteBatch};
use crate::cluster::error::Error;
use crate::cluster::lock::LockMode;
use crate::cluster::quorum::Level;
use crate::cluster::state::Cluster;
use crate::coordinator::locks::{Locks, WaitPolicy};
use crate::coordinator::own_node::install_here;
use crate::coordinator::read::Reader;
use crate::coordinator::write_set::{Condition, Spill};
use crate::ports::host::Host;

impl<H: Host, S: Spill> Commit<'_, H, S> {
    pub(super) async fn lock_for_condition(
        &self,
        cluster: &Cluster,
        locks: &mut Locks,
        write_batches: &[WriteBatch],
    ) -> Result<(), Error> {
        let Some(&Condition { collection, key, ref expected }) = self.set.condition() else {
            return Ok(());
        };
        let host = self.host;
        if !host.cluster().has_locks() {
            install_here(host, cluster).await?;
        }
        let (lock_timeout, deadlock_timeout) = (Some(host.timeout()), Duration::from_secs(1));
        let policy = WaitPolicy::Wait { lock_timeout, deadlock_timeout };
        locks.acquire(host, collection, &[key], LockMode::Exclusive, Level::Quorum, policy).await?;

        // With no stamp yet, the condition is still to be judged, and now under the lock.
        let stamped = write_batches.iter().filter(|it| it.stamps.is_some());
        let mut records = stamped.flat_map(|it| self.stamped_records_of(it));
        let Some((_, stamp)) = records.find(|(it, _)| (it.collection, it.key) == (collection, key))
        else {
            return Ok(());
        };
        let found = Reader::new(host, cluster, collection, Level::Quorum).one(key).await?;
        let versions = found.map(|document| document.versions).unwrap_or_default();
        let version = versions.is_visible(host.wall_clock()).then(|| versions.to_string());
        let is_own = versions.base_version() == Some(stamp.into());
        if is_own || version == *expected { Ok(()) } else { Err(Error::LocksLost) }
    }
}
