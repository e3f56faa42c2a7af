//! Checks what must be on the disks at certain moments. They inspect the disks directly, because a
//! read through the core could repair the fault that they look for.

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::layout::Site;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::Cluster;
use ring_core::document::version::NodeId;

use crate::extension::disk::Disk;
use crate::history::fields::{all_fields, version_of};
use crate::history::{DocumentId, Fate, Promise, Stored, Tick, Write, describe};
use crate::world::{Node, World};

/// When a write is acknowledged, it must be flushed on as many replicas as each of its statements
/// asked for, among both the old and the new replicas while documents move. A patch counts only
/// together with its document. A staged write counts once its replica has voted for it, except at
/// `all` of several, where a read at `one` must see it and waits for nothing.
///
/// A staged commit keeps the placement that it began with. So like a write from before a move, it
/// need not be on the new replicas of one that began after `staged_from`: that move must copy it.
pub fn acknowledged(
    world: &World,
    cluster: &Cluster,
    id: DocumentId,
    write: &Write,
    staged_from: Option<u64>,
) {
    let has_base = |node| {
        let disk = world.disk_of(node)?;
        let copies = disk.copies.get(&id).into_iter().chain(disk.ledger.vouched_writes(id));
        let merged = world.node_of(node)?.disk.borrow();
        let base =
            copies.chain(merged.copies.get(&id)).map(|it| it.versions.base_version()).max()?;
        Some(base >= write.intent.base)
    };
    let is_holder = |node, must_be_merged: bool| {
        let holds = |how| holds(world, node, id, write, write.commit_began, how);
        holds(Holding::Flushed)
            && (!must_be_merged || holds(Holding::Merged))
            && has_base(node) != Some(false)
    };
    let own_dc = &cluster.member(cluster.me).expect("only a member commits").site.dc;
    let precedes_move =
        cluster.change.as_ref().zip(staged_from).is_some_and(|(it, from)| it.job > from);
    for set in replica_sets(cluster, id).into_iter().take(if precedes_move { 1 } else { 2 }) {
        for &(level, _) in &write.intent.statements {
            let in_dc =
                |dc: &String| set.iter().filter(|(_, site)| site.dc == *dc).copied().collect();
            let groups: Vec<Vec<_>> = match level {
                Level::LocalOne | Level::LocalQuorum => vec![in_dc(own_dc)],
                Level::EachQuorum => set.iter().map(|(_, site)| in_dc(&site.dc)).collect(),
                _ => vec![set.clone()],
            };
            for group in groups {
                let members = group
                    .iter()
                    .map(|(node, _)| *node)
                    .filter(|&node| cluster.member(node).is_some());
                let removed = group.len() - members.clone().count();
                let must_be_merged = level == Level::All && group.len() - removed > 1;
                let holders = members.filter(|&node| is_holder(node, must_be_merged)).count();
                let is_on_all_that_are_left = removed > 0 && holders + removed == group.len();
                if holders < level.needed(group.len()) && !is_on_all_that_are_left {
                    let what = format!("{write:?} is on {holders} of {} replicas", group.len());
                    world.broke(Promise::Durability, Some(id), what);
                }
            }
        }
    }
}

/// Where a document is, and where it is moving to. None for a collection that was dropped.
fn replica_sets(cluster: &Cluster, (collection, key): DocumentId) -> Vec<Vec<&(NodeId, Site)>> {
    let Ok(collection) = cluster.collection(collection) else { return Vec::new() };
    let old = &collection.definition.copies;
    let new = match cluster.change.as_ref().map(|change| &change.kind) {
        Some(ChangeKind::Copies(origin, new)) if *origin == collection.origin => new,
        _ => old,
    };
    let stages = [(&cluster.layout, old)].into_iter().chain(cluster.target().map(|it| (it, new)));
    stages
        .map(|(layout, copies)| {
            let indexes = layout.replicas_of(key.slot(), copies).into_iter();
            indexes.map(|index| &layout.nodes[usize::from(index)]).collect()
        })
        .collect()
}

/// Once `await_sync` says yes, every replica has what was acknowledged before it began.
pub fn synced(world: &World, cluster: &Cluster, began: Tick) {
    if let Some((id, what)) = missing_write(world, cluster, began) {
        world.broke(Promise::SyncMeansDelivered, Some(id), what);
    }
}

/// In the end, every replica has every acknowledged write, or one that replaces it.
pub fn survived(world: &World) {
    let Some(member) = world.members().next() else { return };
    if let Some((id, what)) = missing_write(world, &member.cluster(), Tick::MAX) {
        world.broke(Promise::Durability, Some(id), what);
    }
    // A patch is lost too if it is left with no document to apply to.
    for node in world.members() {
        let disk = node.disk.borrow();
        if let Some((&id, copy)) = disk.copies.iter().find(|(_, copy)| copy.versions.base.is_none())
        {
            world.broke(Promise::UsersWin, Some(id), format!("{copy:?} has lost its base"));
        }
    }
}

/// A purge is not repeated, so no crash may undo one. `lost` is what the node had before it
/// crashed.
pub fn recovered(world: &World, node: &Node, lost: &Disk) {
    for (&id, copy) in &node.disk.borrow().copies {
        let is_this = |purge: &Stored| purge.node == lost.cluster.me && purge.copy == *copy;
        if !lost.copies.contains_key(&id) && world.history().of(id).purged.iter().any(is_this) {
            world.broke(Promise::DeletesStay, Some(id), format!("a crash brings back {copy:?}"));
        }
    }
}

/// Whether the node waits for a join that was cancelled, and every machine whose address it knows
/// has forgotten the cluster. Only its operator can tell it then, by calling `join` again. It does
/// no harm meanwhile: a joiner takes no writes, and its reads need the nodes that are gone.
pub fn is_stranded(world: &World, node: &Node) -> bool {
    let own = node.cluster();
    let could_tell = |other: &Node| {
        own.peers().any(|peer| peer.address.as_ref() == Some(&other.address))
            && other.cluster().id == own.id
    };
    world.history.borrow().cancellation_unknown_to(&own).is_some()
        && !world.nodes.iter().any(could_tell)
}

/// Something that still sets the members apart, or that one of them has yet to finish.
pub fn divergence(world: &World) -> Option<(Option<DocumentId>, String)> {
    let Some(cluster) = world.members().next().map(Node::cluster) else {
        return world
            .latest()
            .map(|latest| (None, format!("no node is left of {}", describe(&latest))));
    };
    let unsettled = |what: &str| Some((None, format!("{what}, at {}", describe(&cluster))));
    if world.members().any(|node| node.cluster().state != cluster.state) {
        let view = |node: &Node| format!("{} is at {}", node.name, describe(&node.cluster()));
        let views: Vec<_> = world.members().map(view).collect();
        return Some((None, format!("the members' states differ: {}", views.join("; "))));
    }
    if world.members().count() != cluster.members.len() {
        return unsettled("a member is not any node");
    }
    if cluster.change.is_some() {
        return unsettled("a change never ends");
    }
    for node in world.members() {
        let disk = node.disk.borrow();
        if disk.backlog().is_some() || disk.acceptor.accepted().is_some() {
            return unsettled(&format!("{} has a backlog or an open vote", node.name));
        }
        if let Some(what) = (super::tables::mismatch(&disk).map(String::from))
            .or_else(|| super::ledgers::leftover(&disk.ledger))
        {
            return unsettled(&format!("{} {what}", node.name));
        }
        for (&id, copy) in &disk.copies {
            let replicas = replicas(&cluster, id);
            if !replicas.contains(&disk.cluster.me) {
                return Some((Some(id), format!("{} holds a copy that is not its own", node.name)));
            }
            let versions_on =
                |other| Some(world.node_of(other)?.disk.borrow().copies.get(&id)?.versions.clone());
            let differs = |&other: &NodeId| versions_on(other).as_ref() != Some(&copy.versions);
            if let Some(other) = replicas.into_iter().find(differs) {
                let (name, other) = (&node.name, cluster.name_of(other));
                return Some((Some(id), format!("{name} has {copy:?}, and {other} does not")));
            }
        }
    }
    None
}

/// None for a collection that was dropped.
fn replicas(cluster: &Cluster, (collection, key): DocumentId) -> Vec<NodeId> {
    cluster.placement(collection).map_or(Vec::new(), |placement| placement.replicas(&key).into())
}

fn missing_write(world: &World, cluster: &Cluster, before: Tick) -> Option<(DocumentId, String)> {
    let is_due = |write: &&Write| matches!(write.fate, Fate::Acknowledged(tick) if tick < before);
    for (&id, document) in &world.history.borrow().documents {
        for node in replicas(cluster, id) {
            let mut due = document.writes.iter().filter(is_due);
            let is_held = |write| {
                let holds = |how| holds(world, node, id, write, before, how);
                holds(Holding::Flushed) && holds(Holding::Merged)
            };
            if let Some(write) = due.find(|write| !is_held(write)) {
                return Some((id, format!("{} lacks {write:?}", cluster.name_of(node))));
            }
        }
    }
    None
}

#[derive(PartialEq)]
enum Holding {
    /// Safe from a crash, in the copy or staged.
    Flushed,
    /// In the copy, where any read finds it.
    Merged,
}

/// Whether a node has the write, has later ones in its place, or has since purged those or dropped
/// the collection. What it gave up with a slot or a disk counts only if that was after `since`.
fn holds(
    world: &World,
    node: NodeId,
    id: DocumentId,
    write: &Write,
    since: Tick,
    how: Holding,
) -> bool {
    let disk = match how {
        Holding::Flushed => world.disk_of(node),
        Holding::Merged => world.node_of(node).map(|node| node.disk.borrow()),
    };
    let (ledger, history) =
        (disk.iter().filter(|_| how == Holding::Flushed), world.history.borrow());
    let cluster = disk.as_ref().map(|disk| &disk.cluster).or(history.latest.as_ref()).unwrap();
    let document = history.documents.get(&id).into_iter();
    // A document that was purged does not move with its slot.
    let is_excuse = |purge: &&Stored| {
        (purge.node == node || purge.placement_epoch != cluster.placement_epoch)
            && purge.copy.versions.base.is_some()
            && matches!(write.fate, Fate::Acknowledged(tick) if tick < purge.tick)
    };
    let purges = document.clone().flat_map(|document| &document.purged).filter(is_excuse);
    let drops = document.flat_map(|it| &it.dropped).filter(|it| it.node == node && it.tick > since);
    let copies = purges
        .chain(drops)
        .map(|gone| &gone.copy)
        .chain(disk.as_ref().and_then(|disk| disk.copies.get(&id)))
        .chain(ledger.flat_map(|disk| disk.ledger.vouched_writes(id)));
    let has_field =
        |field| copies.clone().any(|copy| version_of(&copy.versions, field) >= Some(write.version));
    let was_dropped = || {
        let knew = |earlier: &Cluster| {
            earlier.id == cluster.id
                && earlier.epoch < cluster.epoch
                && earlier.collection(id.0).is_ok()
        };
        cluster.collection(id.0).is_err()
            && history.installed.iter().any(|(_, earlier)| knew(earlier))
    };
    all_fields().filter(|field| write.intent.effect.decides(field).is_some()).all(has_field)
        || was_dropped()
}
