//! Finds what a healthy cluster with good clocks should have purged, folded or swept by itself.

use ring_core::cluster::state::Cluster;
use ring_core::document::merge::{Base, Document};

use crate::history::fields::{PARENT_FIELD, expiry_of, key_numbered, to_fields};
use crate::history::{DocumentId, Fate, Promise};
use crate::world::World;

/// A copy that is dead, operations that are not folded, or a child that should have been swept.
pub fn find(world: &World) -> Option<(Promise, DocumentId, String)> {
    for node in world.members() {
        let disk = node.disk.borrow();
        let mut archived =
            disk.archive.iter().filter(|(_, its)| its.values().any(|it| !it.is_empty()));
        if let Some((&id, _)) = archived.next() {
            return Some((Promise::FoldsHappen, id, format!("{} keeps an archive", node.name)));
        }
        for (&id, copy) in &disk.copies {
            let versions = &copy.versions;
            if !versions.operations.is_empty() {
                return Some((Promise::FoldsHappen, id, format!("{} keeps {copy:?}", node.name)));
            }
            if !matches!(versions.base, Some(Base::Put(_)))
                || versions.removed_at().is_some()
                || expiry_of(versions).is_some_and(|at| at <= world.true_time())
            {
                return Some((Promise::PurgesHappen, id, format!("{} keeps {copy:?}", node.name)));
            }
            if is_overdue(world, &disk.cluster, id, copy) == Some(true) {
                return Some((Promise::SweepsHappen, id, format!("{copy:?} dangles")));
            }
        }
    }
    None
}

/// A parent that has been purged passes for never seen. That may spare a child only if the child,
/// or the rule, came after the parent's last write.
fn is_overdue(world: &World, cluster: &Cluster, id: DocumentId, child: &Document) -> Option<bool> {
    let reference = cluster.collection(id.0).ok()?.references.first()?;
    // Scripts have references of other shapes, and check those themselves.
    child.content.fields().get(PARENT_FIELD)?;
    let key = key_numbered(*to_fields(&child.content).get(PARENT_FIELD)?);
    let parent = (cluster.with_origin(reference.parent).ok()?.id, key);
    if world.members().any(|node| node.disk.borrow().copies.contains_key(&parent)) {
        return Some(false);
    }
    if reference.missing_grace.is_some() {
        return Some(true);
    }
    let history = world.history.borrow();
    let parent = history.documents.get(&parent)?;
    let last = &parent.purged.last()?.copy.versions;
    let died = parent.stored.iter().find(|stored| stored.copy.versions == *last)?.tick;
    let is_declared = |cluster: &Cluster| {
        cluster.collection(id.0).is_ok_and(|child| child.references.contains(reference))
    };
    let came_first = |fate| match fate {
        Fate::Acknowledged(tick) => tick < died,
        fate => fate == Fate::Refused,
    };
    Some(
        history.installed.iter().any(|(tick, cluster)| *tick < died && is_declared(cluster))
            && history.documents[&id].writes.iter().all(|write| came_first(write.fate)),
    )
}
