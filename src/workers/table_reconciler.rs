//! The maintenance worker's work on the collections' tables: makes and drops them, and applies their grants.
//!
//! It goes by what has changed, one collection at a time, so that neither its idle cost nor any of its
//! transactions grows with their number, and the maintenance worker serves requests in between.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, Collection, CollectionId};

use super::maintenance_worker::{complain, transaction};
use crate::pg::lock::Sole;
use crate::pg::{self, os};
use crate::storage::{self, catalog, heaps, tables};

/// Of the collections that failed, and of those with grants, this many are looked at again each tick.
const REVISITS_PER_TICK: usize = 4;
const RETRY_AFTER: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct TableReconciler {
    /// The state for which `due` was worked out.
    followed: Option<Rc<Cluster>>,
    /// The latest changes come first, since somebody may be waiting for them.
    due: VecDeque<CollectionId>,
    failed: VecDeque<CollectionId>,
    /// Why each failed, so that a reason is logged once.
    obstacles: BTreeMap<CollectionId, String>,
    /// A grant may wait for a role, or for a right of the table's owner.
    with_grants: Vec<CollectionId>,
    next_with_grants: usize,
    shows_backlog: bool,
    /// The identity under which all old copies have been set aside.
    cleared_for: Option<uuid::Uuid>,
}

impl TableReconciler {
    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    /// Takes note of what differs in the installed state.
    pub fn follow(&mut self) {
        let catalog = catalog::current();
        let cluster = &catalog.cluster;
        let before = self.followed.replace(cluster.clone());
        if before.as_ref().is_some_and(|before| Rc::ptr_eq(before, cluster)) {
            return;
        }
        let before = before.filter(|before| (before.id, before.me) == (cluster.id, cluster.me));
        let has_changed = |now: &&Collection| {
            before.as_ref().is_none_or(|before| before.collection(now.id).ok() != Some(*now))
        };
        let (users, hidden_collections): (Vec<_>, Vec<_>) =
            cluster.collections.iter().rev().filter(has_changed).partition(|c| c.hidden.is_none());
        // A node that is rejoining does not yet know which collections still exist, and users' views
        // depend on their foreign tables.
        let is_gone = |id: &CollectionId| !cluster.is_blank() && cluster.collection(*id).is_err();
        let gone = catalog.tables.iter().map(|(id, _)| *id).filter(is_gone);
        // Drops come first, since a new collection may need the name.
        let earlier = std::mem::take(&mut self.due);
        self.enqueue(
            gone.chain(users.iter().chain(&hidden_collections).map(|c| c.id)).chain(earlier),
        );
        let granting = cluster.collections.iter().filter(|c| !c.grants.is_empty());
        self.with_grants = granting.map(|c| c.id).collect();
    }

    /// Takes up again what may have become possible.
    pub fn tick(&mut self) {
        let mut again =
            Vec::from_iter(self.failed.drain(..self.failed.len().min(REVISITS_PER_TICK)));
        if pg::catalog::roles_or_schemas_changed() {
            again.extend(&self.with_grants);
        }
        for _ in 0..self.with_grants.len().min(REVISITS_PER_TICK) {
            self.next_with_grants = (self.next_with_grants + 1) % self.with_grants.len();
            again.push(self.with_grants[self.next_with_grants]);
        }
        self.enqueue(again.into_iter());
    }

    fn enqueue(&mut self, collections: impl Iterator<Item = CollectionId>) {
        let mut queued = BTreeSet::from_iter(self.due.iter().copied());
        self.due.extend(collections.filter(|&id| queued.insert(id)));
    }

    /// Deals with up to `most` collections, and begins none after `patience`.
    pub fn work(&mut self, most: usize, patience: Duration) {
        let deadline = os::now() + patience;
        for _ in 0..most {
            self.follow();
            let Some(id) = self.due.pop_front() else { break };
            if self.settle(id).is_some() {
                self.obstacles.remove(&id);
            } else if !self.failed.contains(&id) {
                self.failed.push_back(id);
            }
            if os::now() >= deadline {
                break;
            }
        }
        if self.shows_backlog != self.has_work() {
            self.shows_backlog = self.has_work();
            pg::lock::set_sole(Sole::MakingTables, self.shows_backlog);
        }
    }

    /// Brings one collection's tables into step with the state. None if that failed.
    fn settle(&mut self, id: CollectionId) -> Option<()> {
        let cluster = catalog::current().cluster.clone();
        let Ok(collection) = cluster.collection(id) else {
            return self.attempt(id, "drop the tables of a collection", || tables::drop_both(id));
        };
        let purpose = format!("create the table of collection {:?}", collection.name.to_string());
        let heap = self.attempt(id, &purpose, || {
            if !heaps::exists(id) {
                tables::open_default_tablespace();
                storage::open(|tables| heaps::make(tables, id));
            }
        });
        if collection.hidden.is_none() && catalog::current().foreign_table(id).is_none() {
            heap?;
            self.attempt(id, &purpose, || tables::create_foreign_table(collection))?;
        }
        if let Some(table) = catalog::current().foreign_table(id)
            && !collection.grants.is_empty()
        {
            let applied =
                self.attempt(id, "change privileges", || storage::rights::apply(table, collection));
            if applied.is_none() && collection.owner_epoch().is_some() {
                // The obstacle is on record, and the whole is tried again.
                let _ = transaction(|| storage::rights::apply_short_of_owner(table, collection));
            }
            applied?;
        }
        heap
    }

    /// A node that rejoins sets its first few collections aside as it takes its new identity. The maintenance worker
    /// serves nothing before this has done the rest, so no state can bring one back into use.
    pub fn finish_setting_aside(&mut self) {
        let catalog = catalog::current();
        if !catalog.is_rejoining() || self.cleared_for == Some(catalog.cluster.id) {
            return;
        }
        for &(id, _) in &catalog.tables {
            let set_aside = || storage::open(|tables| tables::set_aside_one(tables, id));
            while self.attempt(id, "set old copies aside", set_aside).is_none() {
                pg::wait::for_latch(os::now() + RETRY_AFTER);
            }
        }
        self.cleared_for = Some(catalog.cluster.id);
    }

    fn attempt(&mut self, id: CollectionId, purpose: &str, change: impl FnOnce()) -> Option<()> {
        let Err(aborted) = transaction(change) else { return Some(()) };
        if self.obstacles.get(&id) != Some(&aborted.message) {
            complain(&aborted, purpose);
            self.obstacles.insert(id, aborted.message);
        }
        None
    }
}
