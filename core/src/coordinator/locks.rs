//! A session's row locks: it takes them for statements, gives them up with savepoints, and hands
//! them to the commit.
//!
//! A lock is only a promise by a manager, for one term. What makes it safe is the commit, which
//! replicas refuse once that term is over. So a lock that is lost fails its transaction, at the
//! latest then. A strong read that begins after a lock was granted sees every earlier holder's write.

mod deadlock;
mod manager;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

pub use self::manager::open_among;
pub use self::witnesses::open_by_any_account;
use super::following;
use super::gather::{Fanout, Gather, SLOW_AFTER, done};
use crate::cluster::error::Error;
use crate::cluster::lock::{Lock, LockMode, LockScope};
use crate::cluster::quorum::Level;
use crate::cluster::replica_set::{ReplicaSet, Term};
use crate::cluster::state::{Cluster, CollectionId};
use crate::cluster::transaction::TxnId;
use crate::document::key::Key;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host, Instant};
use crate::ports::ledger::Session;
use crate::ports::stats::count_failed_write;
use crate::protocol::locking::{ALL_NUMBERS, LockNumber, LockRequest};
use crate::protocol::message::{Envelope, Request};

/// Past [`Host::locks_before_escalation`], a transaction takes a whole slot in place of this many rows
/// in it, if nobody else has a lock there.
const ROWS_FOR_A_SLOT: usize = 8;
/// Beside another large transaction few slots are free. So it fails at this multiple of that many
/// locks, which bounds their memory here and on the managers.
pub const LIMIT_OVER_ESCALATION: usize = 40;
/// Keeps a request short, since it shares a connection with reads by key.
const LOCKS_PER_REQUEST: usize = 1000;

/// What to do about a row that another transaction has locked.
#[derive(Clone, Copy, Debug)]
pub enum WaitPolicy {
    Wait {
        lock_timeout: Option<Duration>,
        deadlock_timeout: Duration,
    },
    /// Go without it, as for `NOWAIT` and `SKIP LOCKED`, unless its holder has already ended.
    Skip,
    /// Go without it in any case. This saves a request, for a caller that would wait afterwards.
    Try,
}

/// A transaction's locks and its way of waiting, for code that locks rows as it goes.
pub struct Locker<'a> {
    /// None if no other transaction can write the collection.
    pub locks: Option<&'a mut Locks>,
    pub policy: WaitPolicy,
}

impl Locker<'_> {
    /// See [`Locks::acquire`].
    pub async fn acquire(
        &mut self,
        host: &impl Host,
        collection: CollectionId,
        keys: &[Key],
        mode: LockMode,
        level: Level,
    ) -> Result<Vec<Key>, Error> {
        let Some(locks) = &mut self.locks else { return Ok(Vec::new()) };
        let refused = locks.acquire(host, collection, keys, mode, level, self.policy).await;
        refused.inspect_err(|error| count_failed_write(host, error))
    }
}

type Numbered = (LockNumber, Lock);

/// A position among a transaction's locks, for a savepoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct LockMark(LockNumber);

/// Lasts as long as its session, and serves one transaction after another.
pub struct Locks {
    session: Box<dyn Session>,
    /// The term that each set was last seen in, and when.
    known_terms: BTreeMap<ReplicaSet, (Term, Instant)>,
    open: OpenTransaction,
}

#[derive(Default)]
struct OpenTransaction {
    id: Option<TxnId>,
    last_number: LockNumber,
    /// In ascending order of number.
    log: Vec<Numbered>,
    held: BTreeSet<Lock>,
    rows_in_slot: BTreeMap<(CollectionId, usize), usize>,
    /// For each set in which a lock was granted: the term, and the lowest number.
    terms: BTreeMap<ReplicaSet, (Term, LockNumber)>,
    /// Every node that was asked for a lock, whatever came of it.
    managers: BTreeSet<NodeId>,
    /// The latest state by whose placement all the locks are held.
    basis: Option<Rc<Cluster>>,
    /// The collections that the transaction itself drops or truncates.
    done_without: BTreeSet<CollectionId>,
    /// When a manager was last asked for a lock.
    asked_at: Instant,
    /// Whether a replica may have voted, so that only a decision may free the locks.
    is_sealed: bool,
}

impl Locks {
    pub fn new(session: impl Session + 'static) -> Locks {
        let (known_terms, open) = Default::default();
        Locks { session: Box::new(session), known_terms, open }
    }

    pub fn is_empty(&self) -> bool {
        self.open.log.is_empty()
    }

    /// Whether any manager has heard of this transaction.
    pub fn has_asked(&self) -> bool {
        !self.open.managers.is_empty()
    }

    /// Whether the transaction holds this lock, or one that covers it.
    pub fn holds(&self, collection: CollectionId, key: Key, mode: LockMode) -> bool {
        let covering = LockMode::EACH.into_iter().filter(|held| held.covers(mode));
        let mut rows = covering.map(|mode| Lock { collection, scope: LockScope::Row(key), mode });
        rows.any(|row| self.open.held.contains(&row) || self.open.held.contains(&row.escalated()))
    }

    /// Locks those of the rows for which `level` is strong, in the order given, and returns the ones
    /// that `policy` went without. A row need not exist. A wait for a live transaction has no limit
    /// but the policy's.
    pub async fn acquire(
        &mut self,
        host: &impl Host,
        collection: CollectionId,
        keys: &[Key],
        mode: LockMode,
        level: Level,
        policy: WaitPolicy,
    ) -> Result<Vec<Key>, Error> {
        following(&mut host.cluster(), async |cluster| {
            let placement = cluster.placement(collection)?;
            let mut wanted = keys.to_vec();
            wanted.retain(|key| {
                cluster.is_strong(&placement, placement.list_of(key), level)
                    && !self.holds(collection, *key, mode)
            });
            if wanted.is_empty() {
                return Ok(Vec::new());
            }
            cluster.check_member()?;
            self.follow(host, cluster).await?;
            let row = |key: &Key| Lock { collection, scope: LockScope::Row(*key), mode };
            let mut refused = Vec::new();
            let sets_of = |key: &Key| placement.replica_sets(placement.list_of(key));
            let runs = wanted.chunk_by(|one, next| sets_of(one) == sets_of(next));
            for run in runs.flat_map(|run| run.chunks(LOCKS_PER_REQUEST)) {
                let sets = sets_of(&run[0]);
                let limit = LIMIT_OVER_ESCALATION * host.locks_before_escalation();
                if self.open.log.len() >= limit {
                    return Err(Error::TooManyLocks(limit));
                }
                let slots = self.slots_to_take(host, run.iter().map(row));
                self.take(host, cluster, sets, slots, WaitPolicy::Try).await?;
                let rows = run.iter().filter(|&&key| !self.holds(collection, key, mode)).map(row);
                let rows = rows.collect();
                for lock in self.take(host, cluster, sets, rows, policy).await? {
                    if let LockScope::Row(key) = lock.scope {
                        refused.push(key);
                    }
                }
            }
            Ok(refused)
        })
        .await
    }

    fn slots_to_take(&self, host: &impl Host, rows: impl Iterator<Item = Lock>) -> Vec<Lock> {
        let mut counts = BTreeMap::<Lock, usize>::new();
        if self.open.log.len() >= host.locks_before_escalation() {
            rows.for_each(|row| *counts.entry(row.escalated()).or_default() += 1);
        }
        let held =
            |slot: &Lock| self.open.rows_in_slot.get(&(slot.collection, slot.slot())).copied();
        counts.retain(|slot, count| *count + held(slot).unwrap_or(0) >= ROWS_FOR_A_SLOT);
        counts.into_keys().filter(|slot| !self.open.held.contains(slot)).collect()
    }

    /// Takes each lock in all of `sets`, and returns those that it went without.
    async fn take(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
        sets: &[ReplicaSet],
        locks: Vec<Lock>,
        policy: WaitPolicy,
    ) -> Result<Vec<Lock>, Error> {
        let first = self.open.last_number + 1;
        self.open.last_number += locks.len() as u64;
        let (mut granted, mut refused) = (Vec::from_iter((first..).zip(locks)), Vec::new());
        for (position, set) in sets.iter().enumerate() {
            let conflicts = self.take_in(host, cluster, set, &granted, policy).await?;
            for (number, lock) in granted.extract_if(.., |(number, _)| conflicts.contains(number)) {
                if position > 0 {
                    self.release(host, cluster, number..number + 1);
                }
                refused.push(lock);
            }
        }
        for (number, lock) in granted {
            if self.open.held.insert(lock) {
                self.open.log.push((number, lock));
                *self.open.rows_in_slot.entry((lock.collection, lock.slot())).or_default() += 1;
            }
        }
        Ok(refused)
    }

    /// Makes the locks hold under `cluster`'s placement, or fails if they may not have held all along.
    pub(super) async fn follow(
        &mut self,
        host: &impl Host,
        cluster: &Cluster,
    ) -> Result<(), Error> {
        let basis = self.open.basis.clone().filter(|_| !self.is_empty());
        match basis {
            Some(old) if (old.id, old.me) != (cluster.id, cluster.me) => {
                return Err(Error::LocksLost);
            }
            Some(old) if old.epoch == cluster.epoch => return Ok(()),
            Some(old) if old.epoch > cluster.epoch => {
                return Err(Error::Stale(Box::new(old.state.clone())));
            }
            Some(_) if self.has_lost_a_collection(cluster) => return Err(Error::LocksLost),
            Some(old) if !old.is_placed_like(cluster) => self.extend(host, &old, cluster).await?,
            _ => {}
        }
        let installed = Some(host.cluster()).filter(|it| std::ptr::eq(&**it, cluster));
        self.open.basis =
            Some(installed.unwrap_or_else(|| Cluster::new(cluster.me, cluster.state.clone())));
        Ok(())
    }

    /// A drop or a truncation by another transaction waits for no row lock, and so voids it.
    fn has_lost_a_collection(&self, cluster: &Cluster) -> bool {
        let locked = self.open.rows_in_slot.iter().filter(|(_, count)| **count > 0);
        let mut locked = locked.map(|(&(collection, _), _)| collection);
        locked.any(|it| cluster.collection(it).is_err() && !self.open.done_without.contains(&it))
    }

    /// Says that the commit drops or truncates these collections, and so needs no locks on them.
    pub fn do_without(&mut self, collections: impl Iterator<Item = CollectionId>) {
        self.open.done_without.extend(collections);
    }

    /// Takes the locks in any set that has become theirs. That is sound only if no slot has left its
    /// old set by then, since until it does every rival needs the lock that is already held.
    async fn extend(
        &mut self,
        host: &impl Host,
        old: &Cluster,
        cluster: &Cluster,
    ) -> Result<(), Error> {
        let (had, mut needs) = (self.by_set(old), Vec::new());
        for (set, mut locks) in self.by_set(cluster) {
            let had = had.get(&set).map_or(&[][..], Vec::as_slice);
            locks.retain(|lock| had.binary_search(lock).is_err());
            if !self.take_in(host, cluster, &set, &locks, WaitPolicy::Skip).await?.is_empty() {
                return Err(Error::LocksLost);
            }
            needs.extend((!locks.is_empty()).then(|| set.quorum(cluster)));
        }
        // A new target takes effect only after two rounds, which this node must have installed.
        let is_recent = |state: &Cluster| state.watermark.admits(old.watermark.round);
        match cluster.switches_since(old) {
            _ if is_recent(cluster) && is_recent(&host.cluster()) => Ok(()),
            0 | 1 if needs.is_empty() => Ok(()),
            // A rival that has committed after the switch has left a quorum that refuses this ping.
            0 => {
                let (purpose, fanout) = (&|| "keep row locks".into(), Fanout::Fewest(SLOW_AFTER));
                let gather = Gather { cluster, needs: &needs, purpose, fanout };
                Ok(gather.run(host, |_| Request::Ping, done).await.map(drop)?)
            }
            _ => Err(Error::LocksLost),
        }
    }

    /// The locks that belong in each set, leaving out those on dropped collections.
    pub(super) fn by_set(&self, cluster: &Cluster) -> BTreeMap<ReplicaSet, Vec<Numbered>> {
        let mut by_set = BTreeMap::<_, Vec<_>>::new();
        for &(number, lock) in &self.open.log {
            let Ok(placement) = cluster.placement(lock.collection) else { continue };
            for set in placement.replica_sets(placement.list_of_slot()[lock.slot()]) {
                by_set.entry(set.clone()).or_default().push((number, lock));
            }
        }
        by_set
    }

    /// The term of the locks in this set, if there are any.
    pub(super) fn term_in(&self, set: &ReplicaSet) -> Option<Term> {
        self.open.terms.get(set).map(|(term, _)| *term)
    }

    pub(super) fn txn(&mut self, host: &impl Host, cluster: &Cluster) -> TxnId {
        let session = &self.session;
        *self.open.id.get_or_insert_with(|| {
            let txn = TxnId { node: cluster.me, process: session.process(), nonce: host.random() };
            session.announce(txn);
            txn
        })
    }

    /// After an abort: a transaction with no locks can try again under another id.
    pub(super) fn forget_txn(&mut self) {
        self.open.id = None;
    }

    pub(super) fn set_sealed(&mut self, is_sealed: bool) {
        self.open.is_sealed = is_sealed;
    }

    pub fn mark(&self) -> LockMark {
        LockMark(self.open.last_number)
    }

    /// Frees the locks that were asked for since `mark`. Like [`Self::end`], this cannot fail or
    /// wait. With no host, or if the message is lost, they stay until the transaction ends.
    pub fn roll_back_to(&mut self, host: Option<&impl Host>, LockMark(kept): LockMark) {
        let open = &mut self.open;
        while let Some((_, lock)) = open.log.pop_if(|(number, _)| *number > kept) {
            open.held.remove(&lock);
            open.rows_in_slot.entry((lock.collection, lock.slot())).and_modify(|count| *count -= 1);
        }
        open.terms.retain(|_, (_, first)| *first <= kept);
        if let Some((host, basis)) = host.zip(self.open.basis.as_ref())
            && kept < self.open.last_number
        {
            self.release(host, basis, kept + 1..self.open.last_number + 1);
        }
    }

    /// Ends the transaction. Locks that this does not free, as after a commit in doubt, are freed by
    /// their managers' nodes once they find it gone.
    pub fn end(&mut self, host: Option<&impl Host>, is_committed: bool) {
        if let Some((host, basis)) = host.zip(self.open.basis.as_ref())
            && (is_committed || !self.open.is_sealed)
        {
            self.release(host, basis, ALL_NUMBERS);
        }
        if !is_committed {
            self.known_terms.clear();
        } else if self.open.is_sealed {
            // The votes have shown that these terms were still the latest, which saves a look-up.
            let (terms, at) = (std::mem::take(&mut self.open.terms), self.open.asked_at);
            self.known_terms.extend(terms.into_iter().map(|(set, (term, _))| (set, (term, at))));
        }
        self.open = OpenTransaction::default();
    }

    fn release(&self, host: &impl Host, cluster: &Cluster, numbers: std::ops::Range<LockNumber>) {
        let Some(txn) = self.open.id else { return };
        for &node in self.open.managers.iter().filter(|&&node| cluster.member(node).is_some()) {
            let release =
                Request::Locking(Box::new(LockRequest::Release(txn, None, numbers.clone())));
            let (to, envelope) =
                (Destination::of(cluster, node), Envelope::new(cluster, node, release));
            host.forget(host.send(to, envelope, None, host.timeout()));
        }
    }
}
