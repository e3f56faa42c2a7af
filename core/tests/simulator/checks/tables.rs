//! Checks that a node's tables and indexes come to match its state, and that no live collection
//! loses any.

use ring_core::cluster::state::{Cluster, CollectionId};

use crate::extension::disk::Disk;
use crate::extension::server::Server;
use crate::extension::tables::declared_indexes;
use crate::history::{CoveragePoint, Promise};

/// Checks a drop of a collection's tables. Even a rejoining node, which knows of no collection,
/// must keep the tables of those that the cluster has.
pub fn dropped(server: &Server, disk: &Disk, collection: CollectionId) {
    server.world.history().count(CoveragePoint::TablesDropped);
    let latest = server.world.latest();
    if latest.iter().chain([&disk.cluster]).any(|state| state.collection(collection).is_ok()) {
        broke(server, format!("drops the tables of {collection:?}, which exists"));
    }
}

pub fn set_aside(server: &Server, disk: &Disk, collection: CollectionId) {
    if disk.cluster.collection(collection).is_ok() {
        broke(server, format!("sets aside {collection:?}, which it serves"));
    } else if disk.tables[&collection].awaits_setting_aside {
        server.world.history().count(CoveragePoint::SetAsideAfterwards);
    }
}

/// Copies from before a node rejoined may hold documents that the others have since purged.
pub fn installed(server: &Server, disk: &Disk, cluster: &Cluster) {
    for (&collection, tables) in &disk.tables {
        if tables.awaits_setting_aside && cluster.collection(collection).is_ok() {
            broke(server, format!("takes its old copies of {collection:?} back into use"));
        }
    }
}

/// Something that the reconcilers have yet to do.
pub fn mismatch(disk: &Disk) -> Option<&'static str> {
    let collections = &disk.cluster.collections;
    let has_tables = collections.iter().all(|collection| {
        let tables = disk.tables[&collection.id];
        tables.has_heap && tables.has_table == collection.hidden.is_none()
    });
    let declared = declared_indexes(&disk.cluster).into_iter().map(|(name, _)| (name, true));
    if !has_tables {
        Some("lacks a collection's table")
    } else if disk.tables.len() > collections.len() {
        Some("has the tables of a dropped collection")
    } else {
        (disk.indexes != declared.collect()).then_some("has other indexes than are declared")
    }
}

fn broke(server: &Server, what: String) {
    server.world.broke(
        Promise::TablesFollowTheState,
        None,
        format!("{} {what}", server.node().name),
    );
}
