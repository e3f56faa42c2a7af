//! The commit of a transaction that holds locks, or must be atomic across rows.
//!
//! It stages its writes on their replicas, and seals them with the terms of its locks. It has
//! committed once a quorum of each replica set has voted yes, which also proves that no lock was
//! lost. Once a seal may have arrived, only a recovery can abort it. Only `commit` calls this.
//!
//! Usually this node votes last, in the caller's transaction, where it also records the decision and
//! merges its own copies. That is one round, and nothing is staged here. A commit of several
//! batches, or at a level that asks for more than a majority, is decided first and merged afterwards.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use super::{AfterCommit, Commit, Form, WriteBatch};
use crate::cluster::error::Error;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::{Cluster, CollectionId, State};
use crate::cluster::transaction::{Decision, Seal, TxnId};
use crate::coordinator::gather::{Fanout, Gather, Reliance, Unmet};
use crate::coordinator::ledger::merge_parts;
use crate::coordinator::locks::Locks;
use crate::coordinator::own_node::{await_right_to_write, install_here};
use crate::coordinator::write_set::{Spill, WriteRecord};
use crate::coordinator::{following, recovery, terms};
use crate::document::token::SLOTS;
use crate::document::version::{NodeId, Stamp};
use crate::ports::host::Host;
use crate::ports::store::Store;
use crate::protocol::message::{Reply, Request};
use crate::protocol::staging::{Decided, Learn, LedgerReply, Part, Stage};
use crate::replica::staging::{cast_last_vote, may_cast_last_vote};

/// A batch's parts are numbered from this multiple of its own number on.
const MOST_PARTS_PER_BATCH: u32 = 1 << 10;
/// How often a transaction with no locks is staged, if failovers keep aborting it.
const MOST_TRIES: usize = 3;

/// How a staged commit ended.
pub(super) enum Staged {
    Done(AfterCommit),
    /// It is decided, but its levels are yet to be met by merging the writes.
    Committed,
    Aborted,
}

/// Whose answers are awaited, of a transaction whose coordinator does not vote last.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    All,
    OtherNodes,
    ThisNode,
}

struct Plan {
    txn: TxnId,
    seals: BTreeMap<ReplicaSet, Seal>,
    votes_last: bool,
    needs_merges: bool,
    asked: Cell<Asked>,
    /// Whether any replica has refused its vote.
    was_refused: Cell<bool>,
    /// The replicas that were sent the seals, and lacked parts.
    incomplete: RefCell<BTreeSet<NodeId>>,
}

impl<H: Host, S: Spill> Commit<'_, H, S> {
    /// Whether the writes must be staged. A lone write with no lock is atomic as it is, and so is a
    /// commit that needs no other node.
    pub(super) fn needs_staging(&self, cluster: &Cluster, locks: &Locks) -> Result<bool, Error> {
        if !locks.is_empty() || self.set.records().nth(1).is_none() {
            return Ok(!locks.is_empty());
        }
        let (mut is_strong, mut is_shared) = (false, false);
        for record in self.set.records() {
            let placement = cluster.placement(record.collection)?;
            let list = placement.list_of(&record.key);
            is_strong |= record.levels.each().any(|it| cluster.is_strong(&placement, list, it));
            is_shared |= placement.lists()[list] != [cluster.me];
            if is_strong && is_shared {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns None if the transaction has committed, and its writes are yet to be sent as usual.
    pub(super) async fn run_staged(
        &self,
        store: &impl Store,
        locks: &mut Locks,
        write_batches: &mut [WriteBatch],
    ) -> Result<Option<AfterCommit>, Error> {
        for _ in 0..MOST_TRIES {
            match self.try_staged(store, locks, write_batches).await? {
                Staged::Done(after) => return Ok(Some(after)),
                Staged::Committed => return Ok(None),
                Staged::Aborted => self.set_sealed(locks, false),
            }
            self.check_deadline()?;
            if locks.has_asked() {
                break;
            }
            locks.forget_txn();
        }
        Err(Error::LocksLost)
    }

    fn set_sealed(&self, locks: &mut Locks, is_sealed: bool) {
        locks.set_sealed(is_sealed);
        let has_writes = self.set.records().next().is_some();
        self.exposed.set(self.began_exposed || (is_sealed && has_writes));
    }

    async fn try_staged(
        &self,
        store: &impl Store,
        locks: &mut Locks,
        write_batches: &mut [WriteBatch],
    ) -> Result<Staged, Error> {
        let mut cluster = self.host.cluster();
        let plan = following(&mut cluster, async |cluster| {
            self.prepare(cluster, write_batches).await?;
            locks.follow(self.host, cluster).await?;
            self.plan(cluster, locks, write_batches).await
        })
        .await?;
        if cluster.epoch > store.cluster().epoch {
            install_here(self.host, &cluster).await?;
        }
        let own = plan.seals.iter().filter(|(set, _)| set.contains(cluster.me));
        let own: Vec<(ReplicaSet, Term)> =
            own.map(|(set, seal)| (set.clone(), seal.term)).collect();
        let is_shared = plan.needs(&cluster, plan.seals.keys()).iter().any(|need| need.count > 0);

        if is_shared {
            if let Some(end) = self.collect_votes(&cluster, &plan, locks, write_batches).await? {
                return Ok(end);
            }
            self.host.failpoint("commit-staged").await;
        }
        let round = Some(self.watermark.round);
        let decided = Decided { txn: plan.txn, decision: Decision::Commit, round };
        if !plan.votes_last {
            self.have_merged(&cluster, &plan, decided, write_batches).await;
        } else if !may_cast_last_vote(store, plan.txn, &own) {
            return if is_shared { self.recover(&plan).await } else { Ok(Staged::Aborted) };
        }
        if plan.needs_merges {
            return Ok(Staged::Committed);
        }

        await_right_to_write(self.host).await?;
        // The placement may have changed. The move then waits for this commit, and copies its writes.
        let held = store.hold_cluster();
        held.check_member()?;
        if (held.id, held.me) != (cluster.id, cluster.me) {
            return Err(Error::Removed);
        }
        let is_voter = plan.votes_last && !own.is_empty();
        if is_voter && !cast_last_vote(store, &held, decided, &own, is_shared) {
            return Err(Error::LocksLost);
        }
        let mut after = self.write_here(store, &held, write_batches, is_shared, true)?;
        self.check_deadline()?;
        if plan.votes_last {
            let known_by = Vec::from_iter(is_voter.then_some(cluster.me));
            let learn = Request::Learn(Box::new(Learn { known_by, ..Learn::of(decided) }));
            let nodes = plan.needs(&cluster, plan.seals.keys()).into_iter().flat_map(|it| it.nodes);
            for node in BTreeSet::from_iter(nodes) {
                let has_voted = write_batches.iter().any(|it| it.acknowledged.contains(&node));
                if has_voted || !self.host.suspects(node) {
                    after.add(&held, node, learn.clone(), None);
                }
            }
        }
        Ok(Staged::Done(after))
    }

    async fn plan(
        &self,
        cluster: &Cluster,
        locks: &mut Locks,
        write_batches: &[WriteBatch],
    ) -> Result<Plan, Error> {
        let mut seals = BTreeMap::<ReplicaSet, Seal>::new();
        let blank = || Seal { term: Term::FIRST, parts: 0, locks: Vec::new() };
        for (set, held) in locks.by_set(cluster) {
            // Replicas decode a seal for every read that meets its writes, so it must stay small.
            let is_large = held.len() > SLOTS;
            let named = held.into_iter().map(|(_, it)| if is_large { it.escalated() } else { it });
            let locks = BTreeSet::from_iter(named).into_iter().collect();
            seals.insert(set, Seal { locks, ..blank() });
        }
        let mut needs_merges = false;
        for write_batch in write_batches {
            let records = self.stamped_records_of(write_batch);
            for (_, set) in part_members(cluster, &records)?.into_keys() {
                seals.entry(set).or_insert_with(blank).parts += 1;
            }
            for (record, _) in &records {
                let placement = cluster.placement(record.collection)?;
                let list = placement.list_of(&record.key);
                needs_merges |=
                    !record.levels.each().all(|it| placement.is_met_by_staging(list, it));
            }
        }
        let unlocked =
            Vec::from_iter(seals.keys().filter(|it| locks.term_in(it).is_none()).cloned());
        let purpose = &|| self.purpose(cluster);
        let mut latest = terms::latest(self.host, cluster, &unlocked, purpose).await?;
        // The first lock in a set would end its first term, and with locks there is no second try.
        for (set, term) in latest.iter_mut().filter(|it| *it.1 == Term::FIRST && locks.has_asked())
        {
            *term = terms::replace(self.host, cluster, set, *term, false, purpose).await?;
        }
        for (set, seal) in &mut seals {
            seal.term = locks.term_in(set).unwrap_or_else(|| latest[set]);
        }
        let is_own = |set: &ReplicaSet| set.quorum(cluster).is_met_by(|node| node == cluster.me);
        let is_local = seals.keys().all(is_own);
        Ok(Plan {
            txn: locks.txn(self.host, cluster),
            votes_last: is_local || (write_batches.len() == 1 && !needs_merges),
            needs_merges: needs_merges && !is_local,
            seals,
            asked: Asked::All.into(),
            was_refused: false.into(),
            incomplete: RefCell::default(),
        })
    }

    /// Stages all batches. Returns how the transaction ended, unless it got the votes that it needs.
    async fn collect_votes(
        &self,
        cluster: &Cluster,
        plan: &Plan,
        locks: &mut Locks,
        write_batches: &mut [WriteBatch],
    ) -> Result<Option<Staged>, Error> {
        let (last, earlier) = write_batches.split_last_mut().expect("there is always a batch");
        let stage_earlier = async |write_batch: &mut WriteBatch| {
            Ok(self.stage(cluster, plan, write_batch, false).await?)
        };
        match self.for_each_batch(earlier, &stage_earlier).await {
            // Nothing is sealed, so nothing can commit.
            Err(Error::Stale(later)) => return self.start_over(cluster, *later).await.map(Some),
            Err(_) if plan.was_refused.get() => return Ok(Some(Staged::Aborted)),
            staged => staged?,
        }
        self.host.failpoint("commit-sealing").await;
        self.set_sealed(locks, true);
        let began = self.host.now();
        let Err(Unmet { mut error, reached_any }) = self.seal(cluster, plan, last).await else {
            return Ok(None);
        };
        if !reached_any && last.acknowledged.is_empty() {
            self.set_sealed(locks, false);
            return match error {
                Error::Stale(later) => self.start_over(cluster, *later).await.map(Some),
                error => Err(error),
            };
        }
        // Each batch is on a quorum, but not all on the same one.
        if !plan.incomplete.borrow().is_empty() && !plan.was_refused.get() {
            let again = async {
                self.for_each_batch(earlier, &stage_earlier).await?;
                plan.incomplete.take();
                Ok(self.seal(cluster, plan, last).await?)
            };
            let Err(second) = again.await else { return Ok(None) };
            error = second;
        }
        // After a wait that ran out, a recovery would only wait as long again.
        if !plan.was_refused.get() && self.host.now() >= began + self.host.timeout() {
            return Err(error);
        }
        self.recover(plan).await.map(Some).map_err(|_| error)
    }

    /// Installs a state that a replica has shown, so that another try goes by it.
    async fn start_over(&self, cluster: &Cluster, later: State) -> Result<Staged, Error> {
        let later = Cluster::new(cluster.me, later);
        install_here(self.host, &later).await?;
        later.check_member()?;
        self.set.records().try_for_each(|record| later.collection(record.collection).map(drop))?;
        Ok(Staged::Aborted)
    }

    async fn recover(&self, plan: &Plan) -> Result<Staged, Error> {
        let mut cluster = self.host.cluster();
        let (sets, round) = (BTreeSet::from_iter(plan.seals.keys().cloned()), self.watermark.round);
        let recovered = following(&mut cluster, async |cluster| {
            recovery::decide(self.host, cluster, plan.txn, sets.clone(), Some(round)).await
        });
        Ok(match recovered.await?.decision {
            Decision::Commit => Staged::Committed,
            Decision::Abort => Staged::Aborted,
        })
    }

    /// Stages the last batch, on this node after the others. If none of those could take it, there is
    /// then no yes anywhere, and the commit fails with no doubt.
    async fn seal(
        &self,
        cluster: &Cluster,
        plan: &Plan,
        last: &mut WriteBatch,
    ) -> Result<(), Unmet> {
        plan.asked.set(Asked::OtherNodes);
        let mut sealed = self.stage(cluster, plan, last, true).await;
        if sealed.is_ok() && !plan.votes_last {
            plan.asked.set(Asked::ThisNode);
            sealed = self.stage(cluster, plan, last, true).await;
        }
        plan.asked.set(Asked::All);
        sealed
    }

    /// Sends one batch, as [`Self::send`] does. The last one carries the seals.
    async fn stage(
        &self,
        cluster: &Cluster,
        plan: &Plan,
        write_batch: &mut WriteBatch,
        is_last: bool,
    ) -> Result<(), Unmet> {
        let records = self.stamped_records_of(write_batch);
        let unsent = |error| Unmet { error, reached_any: false };
        let (members, mut reached_any) = (part_members(cluster, &records).map_err(unsent)?, false);
        for form in [Form::FieldsOnly, Form::WholeDocument] {
            let write = |&at: &usize| self.write(&records[at].0, records[at].1, form);
            let parts: Vec<Part> = (write_batch.number * MOST_PARTS_PER_BATCH..)
                .zip(&members)
                .map(|(number, ((_, set), members))| Part {
                    number,
                    set: set.clone(),
                    writes: members.iter().map(write).collect(),
                })
                .collect();
            let needs = match is_last {
                true => plan.needs(cluster, plan.seals.keys()),
                false => plan.needs(cluster, parts.iter().map(|part| &part.set)),
            };
            let has_it = |node| write_batch.acknowledged.contains(&node);
            let needs: Vec<Need> = needs.into_iter().map(|need| need.crediting(has_it)).collect();
            let request = |node| {
                let seals = plan.seals.iter().filter(|(set, _)| is_last && set.contains(node));
                Request::Stage(Box::new(Stage {
                    txn: plan.txn,
                    round: self.watermark.round,
                    parts: parts.iter().filter(|part| part.set.contains(node)).cloned().collect(),
                    seals: seals.map(|(set, seal)| (set.clone(), seal.clone())).collect(),
                    manifest: plan.seals.keys().filter(|_| is_last).cloned().collect(),
                    deadline: self.deadline.map(|deadline| deadline.at),
                    is_copied: false,
                }))
            };
            let had_bases = |node, reply| {
                match reply {
                    Reply::Done => return Some(true),
                    Reply::LacksBase => return Some(false),
                    Reply::Ledger(LedgerReply::Incomplete) => {
                        plan.incomplete.borrow_mut().insert(node);
                    }
                    _ => plan.was_refused.set(true),
                }
                None
            };
            let (purpose, fanout) =
                (&|| self.purpose(cluster), Fanout::Everyone(Some(write_batch.entry)));
            let gather = Gather { cluster, needs: &needs, purpose, fanout };
            let staged = gather
                .run_heeding(self.host, Some(&self.holders), Reliance::Nothing, request, had_bases)
                .await;
            let staged =
                staged.map_err(|it| Unmet { reached_any: reached_any || it.reached_any, ..it })?;
            write_batch.acknowledged.extend(staged.iter().filter(|it| *it.1).map(|it| *it.0));
            if staged.values().all(|&had_bases| had_bases) {
                break;
            }
            reached_any = true;
        }
        Ok(())
    }

    /// Announces the commit, and has the parts merged one after another. If that fails, the replicas
    /// finish by themselves, and step 3 merges this node's copies.
    async fn have_merged(
        &self,
        cluster: &Cluster,
        plan: &Plan,
        decided: Decided,
        write_batches: &mut [WriteBatch],
    ) {
        let needs = plan.needs(cluster, plan.seals.keys());
        let parts = plan.seals.values().map(|seal| seal.parts).sum();
        if merge_parts(self.host, cluster, &needs, "", Learn::of(decided), parts).await.is_ok() {
            return;
        }
        for write_batch in write_batches {
            write_batch.acknowledged.remove(&cluster.me);
        }
    }
}

impl Plan {
    /// A quorum of each set. This node is counted in advance if it votes last, and is otherwise
    /// among those that must answer, as are replicas that are being sent the parts that they lack.
    fn needs<'s>(
        &self,
        cluster: &Cluster,
        sets: impl Iterator<Item = &'s ReplicaSet>,
    ) -> Vec<Need> {
        let (mut needs, me) = (BTreeSet::new(), cluster.me);
        let counts_me = self.votes_last || self.asked.get() == Asked::OtherNodes;
        for set in sets {
            let mut required = self.incomplete.borrow().clone();
            required.retain(|&node| node != me);
            if self.asked.get() == Asked::ThisNode {
                required.clear();
            } else {
                needs.insert(set.quorum(cluster).crediting(|node| counts_me && node == me));
            }
            required.extend((!counts_me).then_some(me));
            let required = required.into_iter().filter(|&node| set.contains(node));
            needs.extend(required.map(|node| Level::One.of(&[node])));
        }
        needs.into_iter().collect()
    }
}

/// For each part of a batch, the positions of its writes.
fn part_members(
    cluster: &Cluster,
    records: &[(WriteRecord, Stamp)],
) -> Result<BTreeMap<(CollectionId, ReplicaSet), Vec<usize>>, Error> {
    let mut members = BTreeMap::<_, Vec<usize>>::new();
    for (at, (record, _)) in records.iter().enumerate() {
        let placement = cluster.placement(record.collection)?;
        for set in placement.replica_sets(placement.list_of(&record.key)) {
            members.entry((record.collection, set.clone())).or_default().push(at);
        }
    }
    Ok(members)
}
