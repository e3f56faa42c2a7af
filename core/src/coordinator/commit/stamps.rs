//! Step 1 of a commit: gives each write a stamp above the versions that it replaces.
//!
//! A stamp is also above the GC watermark, or the write could lose to a tombstone that only some
//! replicas have purged. Nothing is written here, except to decide a `put_if`. Only `commit` calls
//! this.

use std::collections::{BTreeMap, BTreeSet};

use super::Commit;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::Cluster;
use crate::coordinator::conditional::CompareAndSet;
use crate::coordinator::read::Reader;
use crate::coordinator::write_set::{Spill, WriteRecord};
use crate::document::key::Key;
use crate::document::version::{Micros, Stamp};
use crate::ports::host::Host;

impl<H: Host, S: Spill> Commit<'_, H, S> {
    /// One stamp for each record, above every version that a read at the write's own level finds.
    /// That makes later writes win without trusting clocks.
    pub(super) async fn stamps(
        &self,
        cluster: &Cluster,
        records: &[WriteRecord],
    ) -> Result<Vec<Stamp>, Error> {
        let condition = |record: &WriteRecord| {
            self.set
                .condition()
                .filter(|it| (it.collection, it.key) == (record.collection, record.key))
        };
        let mut unknown = BTreeMap::<_, BTreeSet<Key>>::new();
        for record in records.iter().filter(|it| it.floor.is_none() && condition(it).is_none()) {
            let placement = cluster.placement(record.collection)?;
            let is_readable =
                |&level: &Level| level > Level::Any || placement.stays_on(&record.key, cluster.me);
            for level in record.levels.each().filter(is_readable) {
                unknown
                    .entry((record.collection, level.max(Level::One)))
                    .or_default()
                    .insert(record.key);
            }
        }
        let mut floors = BTreeMap::new();
        for ((collection, level), keys) in unknown {
            let times = Reader::new(self.host, cluster, collection, level)
                .latest_times(Vec::from_iter(keys))
                .await;
            let times = times.map_err(|error| error.for_purpose(|| self.purpose(cluster)))?;
            for (key, time) in times {
                let floor: &mut Micros = floors.entry((collection, key)).or_default();
                *floor = time.max(*floor);
            }
        }
        let floor = |r: &WriteRecord| {
            let known = r.floor.or_else(|| floors.get(&(r.collection, r.key)).copied());
            // A tombstone behind the GC watermark may be gone from the replicas that were asked.
            known.unwrap_or(0).max(self.watermark.time)
        };
        let mut stamps = Vec::with_capacity(records.len());
        for record in records {
            stamps.push(match condition(record) {
                Some(condition) => {
                    let Commit { host, watermark, exposed, .. } = *self;
                    let body = self.set.change(record).over(None, 0);
                    let kept_expiry = self.set.kept_expiry();
                    CompareAndSet { host, condition, kept_expiry, watermark, exposed }
                        .decide(body)
                        .await?
                }
                None => self.host.stamp(cluster.me, floor(record)),
            });
        }
        Ok(stamps)
    }
}
