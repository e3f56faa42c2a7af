//! Carries out a change of placement: copies the slots that move, switches to the target, and drops
//! the old copies. It runs as one of the maintenance worker's tasks.
//!
//! Progress is kept only in the cluster state. After a crash the current step starts again, and
//! matching digests skip what was already copied.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::schedule::noted;
use crate::cluster::error::Error;
use crate::cluster::state::{Cluster, CollectionId, State};
use crate::cluster::transaction::TxnId;
use crate::control::agree::change_state;
use crate::coordinator::gather::{ask_each, ask_one};
use crate::coordinator::terms;
use crate::document::token::SLOTS;
use crate::document::version::NodeId;
use crate::maintenance::Pace;
use crate::maintenance::repair::Comparison;
use crate::maintenance::watermark::{self, Clocks};
use crate::ports::host::Host;
use crate::ports::task_store::TaskStore;
use crate::protocol::locking::{LockReply, LockRequest};
use crate::protocol::message::{Reply, Request};
use crate::protocol::report::{MoveProgress, TaskKind};

const POLL: Duration = Duration::from_millis(50);
const LOCK_HOLDERS_TIME: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// The pace of dropping old copies. Copying needs none, since streaming has a rate limit of its
/// own.
const TIDYING: Pace = Pace(1.0);

/// Drives each change of placement. A change needs every member anyway, so the first member runs
/// it.
pub async fn run(host: &impl Host, task_store: &impl TaskStore) {
    loop {
        let cluster = host.cluster();
        if cluster.change.is_some() && cluster.first_member().id == cluster.me {
            let step = MoveStep { host, task_store, cluster: &cluster };
            if cluster.target().is_some() {
                step.stream().await
            } else {
                step.drop_unowned().await
            };
            task_store.note(TaskKind::Move, None);
        }
        host.sleep(POLL).await;
    }
}

/// One step of a change. Its methods return `None` as soon as the placement has changed under it,
/// as after a cancellation.
struct MoveStep<'a, H, C> {
    host: &'a H,
    task_store: &'a C,
    /// The cluster state as it was when the step began.
    cluster: &'a Cluster,
}

impl<H: Host, C: TaskStore> MoveStep<'_, H, C> {
    async fn stream(&self) -> Option<()> {
        // After this wait, a write made under the old placement alone is on all the old replicas,
        // or was never acknowledged. Every later write goes to the new replicas too.
        self.await_earlier_commits().await?;
        self.host.failpoint("move-copying").await;
        // A removed node's outbox may have owed writes in any slot, so then all are compared.
        let is_rereplicating = self.cluster.is_rereplicating();
        // Collections with the same number of copies share a placement.
        let mut known = BTreeMap::<_, Rc<[usize]>>::new();
        let mut moving = |id| {
            let placement = self.cluster.placement(id).ok()?;
            let find =
                || (0..SLOTS).filter(|&at| is_rereplicating || placement.is_moving(at)).collect();
            Some((id, known.entry(Rc::as_ptr(&placement)).or_insert_with(find).clone()))
        };
        let work: Vec<_> =
            self.cluster.collections.iter().filter_map(|each| moving(each.id)).collect();
        let total: usize = work.iter().map(|(_, slots)| slots.len()).sum();
        let (job, mut later) = (self.cluster.change.as_ref()?.job, total);
        for (collection, slots) in work {
            later -= slots.len();
            let mut comparison =
                Comparison::new(collection, slots.iter().copied(), self.task_store.policy());
            while self.retry(async || comparison.step(self.host, &[], Pace::AT_ONCE).await).await? {
                comparison.follow(self.task_store.policy());
                let done = total - later - comparison.slots_left();
                self.task_store.note_move(MoveProgress {
                    job,
                    done: done as u64,
                    total: total as u64,
                });
            }
        }
        self.await_lock_holders().await;
        self.host.failpoint("move-copied").await;
        self.conclude(State::switch_to_target).await
    }

    async fn drop_unowned(&self) -> Option<()> {
        self.host.failpoint("move-switched").await;
        let mut asked = BTreeSet::new();
        for collection in &self.cluster.collections {
            let placement = self.cluster.placement(collection.id).ok()?;
            for node in self.cluster.member_ids() {
                // A node with nothing to drop is still asked once, to confirm that it has this
                // placement.
                let holds_all = placement.lists().iter().all(|list| list.contains(&node));
                if !asked.insert(node) && holds_all {
                    continue;
                }
                let mut from = Some(0);
                while let Some(slot) = from {
                    let step = async || {
                        TIDYING.step(self.host, self.tidy_from(node, collection.id, slot)).await
                    };
                    from = self.retry(step).await?;
                }
            }
        }
        if self.cluster.departing().is_some() {
            self.await_earlier_commits().await?;
        }
        self.conclude(State::end_change).await
    }

    async fn tidy_from(
        &self,
        node: NodeId,
        collection: CollectionId,
        slot: usize,
    ) -> Result<Option<usize>, Error> {
        let next = |reply| if let Reply::Tidied(next) = reply { Some(next) } else { None };
        crate::coordinator::under_latest_state(self.host, async |cluster| {
            cluster.collection(collection)?;
            ask_one(
                self.host,
                cluster,
                node,
                "drop old copies",
                &Request::DropUnowned(collection, slot),
                next,
            )
            .await
        })
        .await
    }

    async fn await_earlier_commits(&self) -> Option<()> {
        self.retry(async || match self.cluster.collections.is_empty() {
            // No collections means no commits. Still ask every member, so that a joiner that has
            // died does not become a voter.
            true => Clocks::read(self.host).await.map(drop),
            // Replicas stage a transaction of an earlier placement for one more round.
            false => watermark::advance(self.host, 1 + u32::from(self.cluster.has_locks()))
                .await
                .map(drop),
        })
        .await
    }

    /// Gives the transactions that hold locks now some time to end. One that took a lock before the
    /// move, and has done nothing since, loses it at the switch.
    async fn await_lock_holders(&self) {
        let MoveStep { host, cluster, .. } = *self;
        let (deadline, mut awaited) = (host.now() + LOCK_HOLDERS_TIME, None::<BTreeSet<TxnId>>);
        let request = Request::Locking(Box::new(LockRequest::Owners(Duration::ZERO)));
        while cluster.has_locks() && host.now() < deadline {
            let mut owners = BTreeSet::new();
            let members = cluster.member_ids();
            for outcome in ask_each(host, cluster, &members, &request, terms::patience(host)).await
            {
                if let Ok(Reply::Locking(LockReply::Owners(its))) = outcome {
                    owners.extend(its.into_iter().map(|(_, txn)| txn));
                }
            }
            if awaited.get_or_insert_with(|| owners.clone()).is_disjoint(&owners) {
                return;
            }
            host.sleep(POLL).await;
        }
    }

    async fn conclude(&self, change: impl Fn(&mut State)) -> Option<()> {
        let next = |state: &State| Ok(self.goes_on_in(state).then(|| state.next(&change)));
        self.retry(async || change_state(self.host, next).await).await
    }

    /// Retries `work` until it succeeds, or the placement changes.
    async fn retry<T: Default>(
        &self,
        mut work: impl AsyncFnMut() -> Result<T, Error>,
    ) -> Option<T> {
        while self.goes_on_in(&self.host.cluster()) {
            if let Some(result) = noted(self.task_store, TaskKind::Move, work().await) {
                return Some(result);
            }
            self.host.sleep(RETRY_AFTER).await;
        }
        None
    }

    /// Whether this step still applies. Every step of a change, and every removal of a node, gives
    /// a new placement epoch.
    fn goes_on_in(&self, state: &State) -> bool {
        (state.id, state.placement_epoch) == (self.cluster.id, self.cluster.placement_epoch)
    }
}
