//! Keeps a node's tables in step with the installed cluster state: creates and drops them, and
//! applies grants. The maintenance worker calls it between requests.
//!
//! Only a collection that the state has dropped loses its tables, and nothing is kept here that a
//! restart could not work out again. The work follows what has changed, one collection at a time,
//! so neither the idle cost nor any transaction grows with the number of collections.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use crate::cluster::state::{Cluster, Collection, CollectionId};
use crate::ports::host::TimerKind;
use crate::ports::tables::{CollectionTables, TableChange};

/// Each tick revisits this many collections that failed, and this many that have grants.
const REVISITS_PER_TICK: usize = 4;
/// With `LONGEST_AT_ONCE`, bounds the work done before a declaration is answered. Its tables are
/// then normally in place, and the answer still comes well before its author stops waiting.
const TABLES_AT_ONCE: usize = 16;
const LONGEST_AT_ONCE: Duration = Duration::from_secs(1);
const BETWEEN_REQUESTS: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct TableReconciler {
    /// The state for which `due` was worked out.
    followed: Option<Rc<Cluster>>,
    /// The collections to reconcile, latest change first, since a session may be waiting for it.
    due: VecDeque<CollectionId>,
    failed: VecDeque<CollectionId>,
    /// Why each collection last failed, so that the same reason is logged only once.
    obstacles: BTreeMap<CollectionId, String>,
    /// The collections with grants. They are revisited because a grant may be waiting for a role to
    /// be created, or for the table's owner to get a privilege.
    with_grants: Vec<CollectionId>,
    next_with_grants: usize,
    shows_backlog: bool,
    /// The id of the blank cluster that this node has become in order to rejoin, and the
    /// collections whose old copies are yet to be set aside.
    setting_aside: Option<(uuid::Uuid, VecDeque<CollectionId>)>,
}

impl TableReconciler {
    pub fn has_work(&self) -> bool {
        !self.due.is_empty()
    }

    /// Does a bounded amount of work, and may leave some. Call it after a state is installed, and
    /// after each [`Self::tick`].
    pub fn catch_up(&mut self, tables: &impl CollectionTables) {
        self.work(tables, TABLES_AT_ONCE, tables.scaled(TimerKind::Patience, LONGEST_AT_ONCE));
    }

    /// Continues a large change, for a time so short that no request waits long.
    pub fn work_between_requests(&mut self, tables: &impl CollectionTables) {
        self.work(tables, usize::MAX, BETWEEN_REQUESTS);
    }

    /// Queues again some collections that failed or have grants, in case their obstacle has gone.
    pub fn tick(&mut self, tables: &impl CollectionTables) {
        let mut again =
            Vec::from_iter(self.failed.drain(..self.failed.len().min(REVISITS_PER_TICK)));
        if tables.roles_or_schemas_changed() {
            again.extend(&self.with_grants);
        }
        for _ in 0..self.with_grants.len().min(REVISITS_PER_TICK) {
            self.next_with_grants = (self.next_with_grants + 1) % self.with_grants.len();
            again.push(self.with_grants[self.next_with_grants]);
        }
        self.enqueue(again.into_iter());
    }

    /// Sets aside the remaining old copies of a node that is rejoining, and returns whether all are
    /// done. The node sets only its first few collections aside as it takes its new identity. No
    /// request may be served until this returns true, or installing a state could bring old copies
    /// back.
    #[must_use]
    pub fn finish_setting_aside(&mut self, tables: &impl CollectionTables) -> bool {
        let cluster = tables.installed();
        if !cluster.is_blank() {
            return true;
        }
        let earlier = self.setting_aside.take().filter(|(of, _)| *of == cluster.id);
        let mut left = earlier.map_or_else(|| tables.registered().into(), |(_, left)| left);
        while let Some(&id) = left.front()
            && self.attempt(tables, id, "set old copies aside", TableChange::SetAside).is_some()
        {
            left.pop_front();
        }
        self.setting_aside.insert((cluster.id, left)).1.is_empty()
    }

    /// Queues the collections that have changed since the installed state was last looked at.
    fn follow(&mut self, tables: &impl CollectionTables) {
        let cluster = tables.installed();
        let before = self.followed.replace(cluster.clone());
        if before.as_ref().is_some_and(|before| Rc::ptr_eq(before, &cluster)) {
            return;
        }
        let before = before.filter(|before| (before.id, before.me) == (cluster.id, cluster.me));
        let has_changed = |now: &&Collection| {
            before.as_ref().is_none_or(|before| before.collection(now.id).ok() != Some(*now))
        };
        let (users, hidden): (Vec<_>, Vec<_>) =
            cluster.collections.iter().rev().filter(has_changed).partition(|c| c.hidden.is_none());
        let gone = tables.registered().into_iter().filter(|&id| is_dropped(&cluster, id));
        // Drops come first, since a new collection may need the name.
        let earlier = std::mem::take(&mut self.due);
        self.enqueue(gone.chain(users.iter().chain(&hidden).map(|c| c.id)).chain(earlier));
        let granting = cluster.collections.iter().filter(|c| !c.grants.is_empty());
        self.with_grants = granting.map(|c| c.id).collect();
    }

    fn enqueue(&mut self, collections: impl Iterator<Item = CollectionId>) {
        let mut queued = BTreeSet::from_iter(self.due.iter().copied());
        self.due.extend(collections.filter(|&id| queued.insert(id)));
    }

    /// Reconciles up to `most` collections, and begins no further one once `patience` has run out.
    fn work(&mut self, tables: &impl CollectionTables, most: usize, patience: Duration) {
        let deadline = tables.now() + patience;
        for _ in 0..most {
            self.follow(tables);
            let Some(id) = self.due.pop_front() else { break };
            if self.settle(tables, id).is_some() {
                self.obstacles.remove(&id);
            } else if !self.failed.contains(&id) {
                self.failed.push_back(id);
            }
            if tables.now() >= deadline {
                break;
            }
        }
        if self.shows_backlog != self.has_work() {
            self.shows_backlog = self.has_work();
            tables.show_backlog(self.shows_backlog);
        }
    }

    /// Brings one collection's tables into step with the state. None if that failed.
    fn settle(&mut self, tables: &impl CollectionTables, id: CollectionId) -> Option<()> {
        let cluster = tables.installed();
        if is_dropped(&cluster, id) {
            return self.attempt(tables, id, "drop the tables of a collection", TableChange::Drop);
        }
        let Ok(collection) = cluster.collection(id) else { return Some(()) };
        let purpose = format!("create the table of collection {:?}", collection.name.to_string());
        let heap = self.attempt(tables, id, &purpose, TableChange::CreateHeap);
        if collection.hidden.is_none() && !tables.has_table(id) {
            heap?;
            self.attempt(tables, id, &purpose, TableChange::CreateTable(collection))?;
        }
        if tables.has_table(id) && !collection.grants.is_empty() {
            let grants = TableChange::ApplyGrants(collection);
            let applied = self.attempt(tables, id, "change privileges", grants);
            if applied.is_none() && collection.owner_epoch().is_some() {
                // The error can be ignored: the first failure is recorded, and all is tried again.
                let _ = tables.change(id, TableChange::ApplyGrantsShortOfOwner(collection));
            }
            applied?;
        }
        heap
    }

    fn attempt(
        &mut self,
        tables: &impl CollectionTables,
        id: CollectionId,
        purpose: &str,
        change: TableChange,
    ) -> Option<()> {
        let Err(obstacle) = tables.change(id, change) else { return Some(()) };
        if self.obstacles.get(&id) != Some(&obstacle.message) {
            if !obstacle.is_lock_wait {
                tables.warn(purpose, &obstacle.message);
            }
            self.obstacles.insert(id, obstacle.message);
        }
        None
    }
}

/// A node that is rejoining has a blank state, so it cannot tell yet which collections still exist.
/// It keeps their tables meanwhile, because users' views depend on them.
fn is_dropped(cluster: &Cluster, id: CollectionId) -> bool {
    !cluster.is_blank() && cluster.collection(id).is_err()
}
