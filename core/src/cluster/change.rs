//! A change of placement (a join, a leave, a removal or a new number of copies), as edits to the
//! cluster state. `control` begins a change, and `maintenance::tasks::moves` carries it through.
//! Only one runs at a time, in two steps:
//!
//! 1. The change has a target layout. Reads and writes need both the old replicas and the new,
//!    while the documents are copied to the new. So cancelling only has to drop the target.
//! 2. The target has taken effect, or was dropped. Nodes drop the copies that are not theirs, so
//!    that a slot is empty if it ever comes back, and a node that leaves delivers its outbox.
//!
//! Removing a dead node does not wait its turn, since the running change may be waiting for that
//! node. The node stops being a member at once, and its share moves in the next change.

use serde::{Deserialize, Serialize};

use super::layout::{Copies, Layout};
use super::state::{Cluster, Collection, CollectionId, Member, State};
use crate::document::version::NodeId;

/// How many ended changes the state keeps, for `ring.jobs`.
const MOST_REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ChangeKind {
    Join(NodeId),
    Leave(NodeId),
    /// Moves the share of every node that is still in the layout but is no longer a member.
    Removal,
    /// A new number of copies for the collection with this origin, and for its hidden collections.
    Copies(CollectionId, Copies),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlacementChange {
    /// The job's id, which is the epoch that began the change.
    pub job: u64,
    pub kind: ChangeKind,
    /// Text for users. It is stored because a node's name is lost once the node has gone.
    pub description: String,
    /// The layout to which documents are moving. It is set only during the first step.
    pub target: Option<Layout>,
    pub is_cancelled: bool,
}

/// These methods edit a state in place, so call them inside the closure of [`State::next`].
impl State {
    pub fn begin_change(&mut self, kind: ChangeKind, description: String, target: Layout) {
        let (job, target) = (self.epoch, Some(target));
        self.change = Some(PlacementChange { job, kind, description, target, is_cancelled: false });
    }

    /// Adds `joiner` as a member and begins its join. It takes the place of `replaced`, if given.
    pub fn begin_join(&mut self, joiner: &Member, replaced: Option<NodeId>) {
        let Member { id, name, site, .. } = joiner;
        let (description, target) = match replaced {
            Some(old) => (
                format!("node \"{name}\" replaces {}", self.list(&[old])),
                self.layout.replacing(old, *id, site),
            ),
            None => (format!("node \"{name}\" joins"), self.layout.with(*id, site)),
        };
        self.members.retain(|member| Some(member.id) != replaced);
        self.members.push(joiner.clone());
        self.begin_change(ChangeKind::Join(*id), description, target);
    }

    pub fn switch_to_target(&mut self) {
        let Some(change) = &mut self.change else { return };
        let Some(target) = change.target.take() else { return };
        self.layout = target;
        if let ChangeKind::Copies(origin, copies) = &change.kind {
            let affected = self.collections.iter_mut().filter(|each| each.subject() == *origin);
            affected.for_each(|collection| collection.definition.copies = copies.clone());
        }
    }

    /// Drops the target. A joining node has coordinated no writes, so it can stop being a member at
    /// once.
    pub fn cancel_change(&mut self) {
        if let Some(joiner) = self.joiner() {
            self.members.retain(|member| member.id != joiner);
        }
        if let Some(change) = self.change.as_mut().filter(|change| change.target.is_some()) {
            (change.target, change.is_cancelled) = (None, true);
        }
    }

    pub fn end_change(&mut self) {
        let is_due = self.awaits_removal();
        if let Some(leaver) = self.departing() {
            self.members.retain(|member| member.id != leaver);
        }
        self.past_changes.extend(self.change.take());
        self.past_changes.drain(..self.past_changes.len().saturating_sub(MOST_REMEMBERED));
        if is_due {
            self.begin_removal();
        }
    }

    /// Removes the members for which `goes` is true, and cancels a change that can no longer end
    /// well. The caller must first check [`State::outlives`].
    pub fn remove_members(&mut self, goes: impl Fn(NodeId) -> bool) {
        let stays = |node: NodeId| self.member(node).is_some() && !goes(node);
        let target = self.change.as_ref().and_then(|change| change.target.as_ref());
        let is_pointless = self.joiner().is_some_and(&goes)
            || target.is_some_and(|target| !target.nodes.iter().any(|(node, _)| stays(*node)));
        if is_pointless {
            self.cancel_change();
        }
        self.members.retain(|member| !goes(member.id));
        if self.would_drop_last_copies() {
            self.cancel_change();
        }
        if self.change.is_none() && self.awaits_removal() {
            self.begin_removal();
        }
    }

    /// Whether the change would leave documents that a member holds now on removed nodes only.
    fn would_drop_last_copies(&self) -> bool {
        let view = Cluster::new(self.first_member().id, self.clone());
        let mut placements = self.collections.iter().flat_map(|each| view.placement(each.id));
        placements.any(|placement| placement.drops_last_copies())
    }

    fn begin_removal(&mut self) {
        let is_gone = |node| self.member(node).is_none();
        let description = match self.layout.nodes.iter().filter(|(node, _)| is_gone(*node)).count()
        {
            0 => "what a removed node owed is repaired".into(),
            1 => "the share of 1 removed node moves".into(),
            gone => format!("the share of {gone} removed nodes moves"),
        };
        self.begin_change(ChangeKind::Removal, description, self.layout.without(is_gone));
    }
}

impl State {
    pub fn target(&self) -> Option<&Layout> {
        self.change.as_ref()?.target.as_ref()
    }

    /// How many targets have taken effect or been dropped since `earlier`, up to
    /// [`MOST_REMEMBERED`].
    pub fn switches_since(&self, earlier: &State) -> usize {
        let last = earlier.switched_jobs().max();
        self.switched_jobs().filter(|&job| Some(job) > last).count()
    }

    fn switched_jobs(&self) -> impl Iterator<Item = u64> {
        let changes = self.past_changes.iter().chain(&self.change);
        changes.filter(|change| change.target.is_none()).map(|change| change.job)
    }

    /// The node that is joining, if any. Until it has its documents it neither votes nor
    /// coordinates writes, so its join can be cancelled while it is down.
    pub fn joiner(&self) -> Option<NodeId> {
        match self.change {
            Some(PlacementChange { kind: ChangeKind::Join(node), target: Some(_), .. }) => {
                Some(node)
            }
            _ => None,
        }
    }

    /// The leaving node, once it has handed its share over. It coordinates no more writes, so its
    /// outbox can empty.
    pub fn departing(&self) -> Option<NodeId> {
        match self.change {
            Some(PlacementChange {
                kind: ChangeKind::Leave(node),
                target: None,
                is_cancelled: false,
                ..
            }) => Some(node),
            _ => None,
        }
    }

    /// The members that vote on the next state: all but a joining or departing node. A departing
    /// node may be switched off as soon as it sees that it has left. If it had a vote, the other
    /// node of two could then be unable to find out what was chosen.
    pub fn voters(&self) -> Vec<NodeId> {
        let in_transit = [self.joiner(), self.departing()];
        self.member_ids().into_iter().filter(|&node| !in_transit.contains(&Some(node))).collect()
    }

    /// Whether a removed node's share has yet to move, or the writes lost with its outbox have yet
    /// to be repaired.
    pub fn awaits_removal(&self) -> bool {
        let mut nodes = self.layout.nodes.iter().map(|(node, _)| *node).chain(self.departing());
        nodes.any(|node| self.member(node).is_none())
    }

    /// Whether a member with a share of the ring would remain if the nodes in `goes` were removed.
    pub fn outlives(&self, goes: impl Fn(NodeId) -> bool) -> bool {
        self.members.iter().any(|member| !goes(member.id) && self.layout.holds(member.id))
    }

    /// A collection in which the removed `node`, with others whose share has yet to move, is a
    /// majority of some slot's replicas. One copy does not count: its owner chose to depend on each
    /// node.
    pub fn losing_majority_with(&self, node: NodeId) -> Option<&Collection> {
        let view = Cluster::new(self.first_member().id, self.clone());
        self.users_collections()
            .find(|it| view.placement(it.id).is_ok_and(|its| its.has_lost_majority_with(node)))
    }

    /// Whether replicas may lack writes that were in the outbox of a removed node.
    pub fn is_rereplicating(&self) -> bool {
        self.awaits_removal()
            || matches!(
                self.change,
                Some(PlacementChange { kind: ChangeKind::Removal, target: Some(_), .. })
            )
    }

    /// Whether this state's history includes the feature level and the last change that `earlier`
    /// knows of. A node restored from a backup older than a join may be a majority by itself, and
    /// then choose epochs that are no part of the cluster's history.
    pub fn descends_from(&self, earlier: &State) -> bool {
        if self.level < earlier.level {
            return false;
        }
        let Some(last) = earlier.change.as_ref().or(earlier.past_changes.last()) else {
            return true;
        };
        let is_forgotten =
            self.past_changes.len() >= MOST_REMEMBERED && self.past_changes[0].job > last.job;
        is_forgotten || self.change_of(last.job).is_some_and(|own| own.kind == last.kind)
    }

    /// The change that admitted this node, running or ended.
    pub fn join_of(&self, node: NodeId) -> Option<&PlacementChange> {
        self.past_changes
            .iter()
            .chain(&self.change)
            .find(|change| change.kind == ChangeKind::Join(node))
    }

    /// The change with this job, running or ended.
    pub fn change_of(&self, job: u64) -> Option<&PlacementChange> {
        self.past_changes.iter().chain(&self.change).find(|change| change.job == job)
    }
}
