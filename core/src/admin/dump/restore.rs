//! Turns a dump's rows into the documents and the state of a cluster of one. The extension's
//! restore trigger calls it.
//!
//! It gives a state only for a new cluster, and only if every listed document has arrived, so a
//! truncated dump is never taken for a whole one.

use super::{Death, DocumentRecord, DumpError, Listing, Manifest};
use crate::cluster::migration::Status;
use crate::cluster::state::{Cluster, Collection, CollectionId, State};
use crate::document::json::Json;
use crate::document::merge::Document;
use crate::document::version::{NEVER, NodeId, Stamp, Version};

/// Fails unless this node is a cluster of one with no collections. Such a node needs nobody's
/// agreement to change its state, and has no data to lose.
pub fn check_is_new(cluster: &Cluster) -> Result<(), DumpError> {
    let is_on_its_own = cluster.all_node_ids() == [cluster.me] && cluster.change.is_none();
    let is_new = is_on_its_own && cluster.check_member().is_ok() && cluster.collections.is_empty();
    is_new.then_some(()).ok_or(DumpError::NotNew)
}

impl DocumentRecord {
    /// The document to store, as if node `me` had written it at the dumped time.
    pub fn document(&self, me: NodeId, content: Option<&str>) -> Result<Document, DumpError> {
        let time = self.time.min(NEVER - 1);
        let version = Version::from(Stamp { time, node: me, serial: 0 });
        if self.death == Some(Death::Deleted) {
            return Ok(Document::tombstone(version));
        }
        let content = content.and_then(|text| Json::parse(text.into()).ok());
        let no_object = || DumpError::Damaged(format!("document {} is no JSON object", self.id));
        let mut document = Document::put(version, content.ok_or_else(no_object)?);
        if let Some(at) = self.expires_at.filter(|&at| at < NEVER) {
            document = document.expiring(version, Some(at));
        }
        document.versions.migrated_by = self.migrated_by.unwrap_or(0);
        Ok(if self.death == Some(Death::Swept) { document.removed(time) } else { document })
    }
}

impl Manifest {
    /// The cluster state that follows `own` and has the dump's collections. `arrived` gives the
    /// number of a collection's restored documents, or `None` if its `begin` row never came.
    pub fn state_after(
        &self,
        own: &Cluster,
        arrived: impl Fn(CollectionId) -> Option<u64>,
    ) -> Result<State, DumpError> {
        check_is_new(own)?;
        for Listing { collection: Collection { id, name, .. }, documents, .. } in &self.collections
        {
            let found = arrived(*id);
            if found != Some(*documents) {
                let found = found.map_or("no row".into(), |count| count.to_string());
                return Err(DumpError::Damaged(format!(
                    "collection \"{name}\" had {documents} documents, and {found} arrived"
                )));
            }
        }
        let state = State {
            epoch: own.epoch.max(self.epoch).saturating_add(1),
            collections: self.collections.iter().map(as_restored).collect(),
            ..own.state.clone()
        };
        let malformed = || DumpError::Damaged("a collection's definition is not valid".into());
        state.is_well_formed().then_some(state).ok_or_else(malformed)
    }
}

/// A collection's definition as it is restored. Migrations stay listed, so that a script which is
/// run again repeats none. A running migration is cancelled, for that script to resume, because its
/// text stayed on the old nodes.
fn as_restored(listing: &Listing) -> Collection {
    let mut collection = listing.collection.clone();
    collection.forget_rights();
    collection.is_sweep_paused |= listing.may_seem_to_dangle;
    collection.migrations.retain(|migration| !migration.dry_run);
    collection.migrations.iter_mut().for_each(|migration| migration.end(Status::Cancelled));
    collection
}
