//! The cluster state as one node sees it: which member it is, and where each collection's copies
//! are.
//!
//! Hosts and stores hand a [`Cluster`] to the layers above. It never changes, so its cached
//! placements and look-ups stay right. Each new state gets a new `Cluster`.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use super::collection::{Collection, CollectionId, HiddenKind};
use super::{Member, State};
use crate::cluster::change::ChangeKind;
use crate::cluster::error::Error;
use crate::cluster::layout::Copies;
use crate::cluster::placement::Placement;
use crate::document::version::NodeId;

/// Indexes into [`State::collections`], for look-ups without a search.
#[derive(Debug)]
struct Positions {
    by_id: BTreeMap<CollectionId, usize>,
    by_origin: BTreeMap<CollectionId, usize>,
    of_hidden: BTreeMap<(HiddenKind, CollectionId), usize>,
}

/// A state as one node sees it, with the placements worked out so far.
#[derive(Debug)]
pub struct Cluster {
    pub me: NodeId,
    pub state: State,
    placements: RefCell<BTreeMap<[Copies; 2], Rc<Placement>>>,
    positions: OnceCell<Positions>,
    /// Collections that a transaction has yet to commit. They are no part of the state, so they are
    /// never sent.
    drafts: Vec<Rc<Collection>>,
}

impl Cluster {
    pub fn new(me: NodeId, state: State) -> Rc<Cluster> {
        Cluster::with_drafts(me, state, Vec::new())
    }

    pub fn with_drafts(me: NodeId, state: State, drafts: Vec<Rc<Collection>>) -> Rc<Cluster> {
        let (placements, positions) = Default::default();
        Rc::new(Cluster { me, state, placements, positions, drafts })
    }

    /// As [`Cluster::new`], but keeps the placements that this one has worked out, if they still
    /// hold. Most changes of the state, such as each round of the GC watermark, move nothing.
    pub fn succeeded_by(&self, me: NodeId, state: State) -> Rc<Cluster> {
        let next = Cluster::new(me, state);
        if (self.me, &self.members, &self.layout, self.target())
            == (next.me, &next.members, &next.layout, next.target())
        {
            next.placements.replace(self.placements.borrow().clone());
        }
        next
    }

    fn positions(&self) -> &Positions {
        self.positions.get_or_init(|| {
            let each = || self.collections.iter().zip(0..);
            Positions {
                by_id: each().map(|(c, at)| (c.id, at)).collect(),
                by_origin: each().map(|(c, at)| (c.origin, at)).collect(),
                of_hidden: each().filter_map(|(c, at)| Some((c.hidden?, at))).collect(),
            }
        })
    }

    /// The collection's index in [`State::collections`].
    pub fn position_of(&self, id: CollectionId) -> Result<usize, Error> {
        self.positions().by_id.get(&id).copied().ok_or(Error::CollectionDropped)
    }

    /// Like [`State::collection`], but without a linear search, as are the next two methods. This
    /// one also finds drafts.
    pub fn collection(&self, id: CollectionId) -> Result<&Collection, Error> {
        let draft = |error| self.drafts.iter().rfind(|it| it.id == id).map(|it| &**it).ok_or(error);
        self.position_of(id).map(|at| &self.collections[at]).or_else(draft)
    }

    pub fn with_origin(&self, origin: CollectionId) -> Result<&Collection, Error> {
        let at = self.positions().by_origin.get(&origin).ok_or(Error::CollectionDropped)?;
        Ok(&self.collections[*at])
    }

    pub fn hidden(&self, kind: HiddenKind, origin: CollectionId) -> Option<CollectionId> {
        Some(self.collections[*self.positions().of_hidden.get(&(kind, origin))?].id)
    }

    /// The user's collection whose votes `hidden` holds. None for any other collection.
    pub fn voted_on(&self, hidden: CollectionId) -> Option<CollectionId> {
        let (kind, origin) = self.collection(hidden).ok()?.hidden?;
        Some(self.with_origin(origin).ok().filter(|_| kind == HiddenKind::Votes)?.id)
    }

    pub fn placement(&self, collection: CollectionId) -> Result<Rc<Placement>, Error> {
        let collection = self.collection(collection)?;
        let copies = &collection.definition.copies;
        Ok(match self.change.as_ref().map(|change| &change.kind) {
            Some(ChangeKind::Copies(origin, new)) if *origin == collection.subject() => {
                self.placement_for(copies, new)
            }
            _ => self.placement_for(copies, copies),
        })
    }

    /// The placement for this number of copies. `in_target` is the number after a move, and matters
    /// only while documents move.
    pub fn placement_for(&self, copies: &Copies, in_target: &Copies) -> Rc<Placement> {
        let compute = || {
            let target = self.target().map(|target| (target, in_target));
            let stages: Vec<_> = [(&self.layout, copies)].into_iter().chain(target).collect();
            let own_dc = self.member(self.me).map_or("", |me| &me.site.dc);
            Rc::new(Placement::new(&stages, &self.member_ids(), own_dc))
        };
        let key = [copies.clone(), in_target.clone()];
        self.placements.borrow_mut().entry(key).or_insert_with(compute).clone()
    }

    /// Whether this node holds the same slots, of the same cluster, in both views.
    pub fn is_placed_like(&self, other: &Cluster) -> bool {
        (self.me, self.id, self.placement_epoch) == (other.me, other.id, other.placement_epoch)
    }

    /// A placement that has each slot on its current owner alone, ignoring any move under way.
    pub fn owners(&self) -> Placement {
        Placement::new(&[(&self.layout, &Copies::Anywhere(1))], &self.member_ids(), "")
    }

    /// Fails on a node that has left, was removed or has fenced itself.
    pub fn check_member(&self) -> Result<(), Error> {
        self.member(self.me).map(drop).ok_or(Error::Removed)
    }

    /// This node's id, or the id that it had before it fenced itself.
    pub fn unfenced_me(&self) -> NodeId {
        self.member(self.me.fenced()).map_or(self.me, |member| member.id)
    }

    /// How far a member is from this node: 0 in its zone, 1 in its data centre, and otherwise 2.
    pub fn distance(&self, node: NodeId) -> u8 {
        match self.member(self.me).zip(self.member(node)) {
            Some((me, other)) if me.site.dc == other.site.dc => {
                u8::from(me.site.zone != other.site.zone)
            }
            _ => 2,
        }
    }

    pub fn peers(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.id != self.me)
    }
}

impl Deref for Cluster {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placements_outlast_a_round_of_the_watermark_but_no_change_of_members() {
        let (me, copies) = (NodeId(1), Copies::Anywhere(3));
        let cluster = Cluster::new(me, State::of_one(uuid::Uuid::nil(), me));
        let placement = cluster.placement_for(&copies, &copies);
        let is_kept_by = |change: fn(&mut State)| {
            let next = cluster.succeeded_by(me, cluster.next(change));
            Rc::ptr_eq(&placement, &next.placement_for(&copies, &copies))
        };
        assert!(is_kept_by(|state| state.watermark.round += 1));
        assert!(!is_kept_by(|state| state.members[0].site.dc = "elsewhere".into()));
    }
}
