//! What users asked and were told, and what nodes committed.
//!
//! Every statement writes a number of its own, so each value that turns up has one origin.

pub mod background;
pub mod coverage_points;
pub mod fields;
pub mod predicate;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::cluster::transaction::{Decision, TxnId};
use ring_core::document::key::Key;
use ring_core::document::merge::{Base, Document, Removal};
use ring_core::document::version::{Micros, NodeId, Version};
use ring_core::ports::host::Instant;
use serde_json::Value;

pub use self::coverage_points::CoveragePoint;
use self::fields::{BASE_FIELD, Fields, all_fields, version_of};
use self::predicate::Predicate;
use crate::checks::outbox::Deliveries;

/// Orders events, those of one instant too.
pub type Tick = u64;
pub type DocumentId = (CollectionId, Key);

#[derive(Clone, Debug)]
pub enum Effect {
    Put(Fields),
    Delete,
    /// A field without a value is unset.
    Patch(BTreeMap<String, Option<u64>>),
}

impl Effect {
    /// What this leaves in a field, if it has a say in it.
    pub fn decides(&self, field: &str) -> Option<Option<u64>> {
        match self {
            Effect::Put(fields) => Some(fields.get(field).copied()),
            Effect::Delete => Some(None),
            Effect::Patch(fields) => fields.get(field).copied(),
        }
    }
}

/// What a transaction's statements, less those rolled back, ask for one document.
#[derive(Clone, Debug)]
pub struct Intent {
    pub effect: Effect,
    /// The level of each, and when it began.
    pub statements: Vec<(Level, Tick)>,
    /// For a patch, the put that it was checked against.
    pub base: Option<Version>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Acknowledged(Tick),
    InDoubt,
    Refused,
}

/// An intent that got as far as a stamp.
#[derive(Clone, Debug)]
pub struct Write {
    pub intent: Intent,
    pub version: Version,
    pub commit_began: Tick,
    pub fate: Fate,
}

/// A get, the check of a patch, or what a finished scan showed of one document.
#[derive(Debug)]
pub struct Read {
    pub level: Level,
    pub began: Tick,
    pub ended: Tick,
    pub found: Option<Fields>,
    /// The fields that the reader's own patch hid.
    pub hidden: BTreeSet<String>,
    /// What the reader's wall clock showed meanwhile.
    pub clock: RangeInclusive<Micros>,
    /// If a filtered scan left the document out, which it may do for failing this.
    pub unless: Option<Predicate>,
}

/// A copy that a node committed, or purged.
#[derive(Clone)]
pub struct Stored {
    pub tick: Tick,
    /// The true time.
    pub time: Micros,
    pub node: NodeId,
    /// If the node took itself for a joiner, and had yet to hear that its join was cancelled then.
    pub join_cancelled_at: Option<Tick>,
    pub placement_epoch: u64,
    pub copy: Document,
}

#[derive(PartialEq)]
pub enum Action {
    Removal(Box<Removal>),
    /// The sweeper cut the reference out, and the field then has this version.
    Cut(Version),
    Migration(Version),
}

/// A write by background work, as it was first sent.
pub struct Work {
    pub action: Action,
    pub tick: Tick,
    pub time: Micros,
    pub round: u64,
    pub copy: Document,
    pub cluster: Rc<Cluster>,
}

#[derive(Default)]
pub struct DocumentHistory {
    pub writes: Vec<Write>,
    /// In the order in which they ended.
    pub reads: Vec<Read>,
    /// Every copy that any node ever committed.
    pub stored: Vec<Stored>,
    pub purged: Vec<Stored>,
    /// Those that went with a slot or with a disk.
    pub dropped: Vec<Stored>,
    pub background: Vec<Work>,
}

impl DocumentHistory {
    /// Whether sweepers had by then removed this put, having seen each of these users' writes.
    pub fn was_swept(&self, tick: Tick, written: impl Fn(&str) -> Option<Version>) -> bool {
        let is_removal =
            |work: &&Work| matches!(work.action, Action::Removal(_)) && work.tick < tick;
        let seen = || self.background.iter().filter(is_removal).map(|work| &work.copy.versions);
        let was_seen = |base, field| {
            let user = |version: Option<Version>| version.map(|version| version.user);
            seen().any(|it| it.base == base && user(version_of(it, field)) >= user(written(field)))
        };
        seen().any(|versions| {
            versions.base_version() >= written(BASE_FIELD)
                && all_fields().all(|field| was_seen(versions.base, field))
        })
    }

    /// What a user had written where background work left this version.
    pub fn users_value(&self, field: &str, version: Version) -> Option<u64> {
        let possible = self.writes.iter().filter(|write| write.fate != Fate::Refused);
        let mut origins = possible.filter(|write| write.version.user == version.user);
        origins.next()?.intent.effect.decides(field)?
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    /// P1: an acknowledged write is on as many replicas as its level says, and stays.
    Durability,
    /// P2: nodes become identical by themselves.
    Convergence,
    /// P3: at quorum, no read is stale or goes back in time.
    FreshReads,
    /// P3: at quorum, a later write wins.
    LaterWriteWins,
    /// P4: what was deleted, expired or purged stays so, and takes no later write with it.
    DeletesStay,
    /// P4: a healthy cluster purges what is dead.
    PurgesHappen,
    /// P6: background work overrides no user's write.
    UsersWin,
    /// P6: only children of a parent that stayed gone are swept, and they are logged.
    SweepsAreSafe,
    /// A healthy cluster sweeps what dangles.
    SweepsHappen,
    /// P5: only what was committed, or is in doubt, is ever stored or seen.
    Atomicity,
    /// A local plan sees all of a strong transaction's writes, or none.
    WholeStatements,
    /// P7: no false "not found", and no partial scan.
    Completeness,
    OwnWritesAreSeen,
    UniqueVersions,
    OneStatePerEpoch,
    CollectionsStayDropped,
    /// An identity that stopped being a member never is one again.
    MembersStayOut,
    SyncMeansDelivered,
    /// A write leaves the outbox only if its replica has it, or as a hint or a dropped hint.
    OwedWritesAreKept,
    /// No live collection loses its tables, and no copies from before a rejoin come back into use.
    TablesFollowTheState,
    /// A backup or a clone fences itself, and no other node does.
    Fencing,
    /// No operation counts more than once.
    CountsOnce,
    /// A healthy cluster folds all operations, and empties its archives.
    FoldsHappen,
    /// Of `put_if` calls and quorum reads on one document.
    Linearizability,
    /// No two nodes record different decisions on a transaction.
    OneDecision,
    /// Every committed change to a row under a lock is part of all later versions of that row.
    NoLostUpdates,
    /// No two transactions that commit hold conflicting locks at once.
    LocksExclude,
    /// A transaction fails only for a fault, and a node's death holds it up only briefly.
    Progress,
    /// A lock does not outlast its transaction for long.
    LocksAreFreed,
    /// A node of the earlier release is sent, and stores, only what that release can read.
    OldNodesUnderstand,
    /// No member is ever unable to run the feature level.
    LevelWaitsForAll,
    LevelNeverFalls,
    /// Once every member is upgraded and up.
    LevelRises,
}

#[derive(Debug)]
pub struct Violation {
    pub promise: Promise,
    pub document: Option<DocumentId>,
    pub tick: Tick,
    pub what: String,
}

#[derive(Debug, PartialEq)]
pub struct Event {
    pub at: Instant,
    pub tick: Tick,
    pub document: Option<DocumentId>,
    pub text: String,
}

#[derive(Default)]
pub struct History {
    /// By name, for each machine that began with the earlier release.
    pub old_until: BTreeMap<String, Tick>,
    pub documents: BTreeMap<DocumentId, DocumentHistory>,
    /// Every copy that any node committed to each of the sweeper's collections, with its content.
    pub hidden_collections: BTreeMap<CollectionId, Vec<(Stored, Value)>>,
    /// The true time at which each round of the GC watermark was first installed.
    pub rounds: BTreeMap<u64, Micros>,
    /// Of the cluster that the nodes form.
    pub latest: Option<Rc<Cluster>>,
    pub installed: Vec<(Tick, Rc<Cluster>)>,
    /// Each `create` has an owner of its own. These were told that theirs was not made.
    pub refused_owners: BTreeSet<String>,
    pub decisions: BTreeMap<TxnId, Decision>,
    pub deliveries: Deliveries,
    pub timeline: Vec<Event>,
    pub coverage_points: BTreeMap<CoveragePoint, u64>,
    pub violations: Vec<Violation>,
}

impl History {
    pub fn of(&mut self, document: DocumentId) -> &mut DocumentHistory {
        self.documents.entry(document).or_default()
    }

    pub fn install(&mut self, tick: Tick, time: Micros, cluster: &Rc<Cluster>) {
        self.installed.push((tick, cluster.clone()));
        if cluster.members[0].address.is_some()
            && self.latest.as_ref().is_none_or(|it| it.epoch < cluster.epoch)
            && let Some(before) = self.latest.replace(cluster.clone())
            && self.documents.values().any(|document| !document.stored.is_empty())
            && let Some(coverage_point) = coverage_point_of_switch(&before, cluster)
        {
            self.count(coverage_point);
        }
        self.rounds.entry(cluster.watermark.round).or_insert(time);
        for hidden in cluster.collections.iter().filter(|collection| collection.hidden.is_some()) {
            self.hidden_collections.entry(hidden.id).or_default();
        }
    }

    /// When the join that this node is waiting to finish was cancelled, if it was.
    pub fn cancellation_unknown_to(&self, own: &Cluster) -> Option<Tick> {
        let job = own.change.as_ref().filter(|_| own.joiner() == Some(own.me))?.job;
        let has_cancelled = |state: &State| {
            state.id == own.id && state.change_of(job).is_some_and(|change| change.is_cancelled)
        };
        self.installed.iter().find(|(_, state)| has_cancelled(state)).map(|&(tick, _)| tick)
    }

    pub fn store(&mut self, id: DocumentId, stored: Stored, replaced: Option<&Document>) {
        if let Some(hidden) = self.hidden_collections.get_mut(&id.0) {
            let record = serde_json::from_str(stored.copy.content.as_str()).unwrap();
            return hidden.push((stored, record));
        }
        let versions = &stored.copy.versions;
        if replaced.is_some_and(|old| old.versions.removed_at().is_some())
            && versions.removal.is_some()
            && versions.removed_at().is_none()
        {
            self.count(CoveragePoint::SweepUndoneByPatch);
        }
        self.of(id).stored.push(stored);
    }

    pub fn purge(&mut self, id: DocumentId, purged: Stored) {
        if self.hidden_collections.contains_key(&id.0) {
            return self.count(CoveragePoint::RecordPurged);
        }
        let versions = &purged.copy.versions;
        self.count(match versions.base {
            Some(Base::Put(_)) if versions.removed_at().is_some() => CoveragePoint::SweptPurged,
            Some(Base::Put(_)) => CoveragePoint::ExpiredPurged,
            _ => CoveragePoint::TombstonePurged,
        });
        self.of(id).purged.push(purged);
    }

    pub fn forget(&mut self, id: DocumentId, dropped: Stored) {
        if !self.hidden_collections.contains_key(&id.0) {
            self.of(id).dropped.push(dropped);
        }
    }

    pub fn count(&mut self, coverage_point: CoveragePoint) {
        *self.coverage_points.entry(coverage_point).or_default() += 1;
    }
}

/// What it amounts to if a change's target took effect, or was dropped, between these two.
fn coverage_point_of_switch(before: &State, after: &State) -> Option<CoveragePoint> {
    let begun = before.change.as_ref().filter(|change| change.target.is_some())?;
    let ended = after.change_of(begun.job).filter(|change| change.target.is_none())?;
    match &ended.kind {
        _ if ended.is_cancelled => Some(CoveragePoint::ChangeCancelled),
        ChangeKind::Join(_) if after.layout.nodes.len() == before.layout.nodes.len() => {
            Some(CoveragePoint::Replacement)
        }
        ChangeKind::Join(_) => Some(CoveragePoint::JoinWithData),
        ChangeKind::Leave(_) => Some(CoveragePoint::Leave),
        ChangeKind::Removal => None,
        ChangeKind::Copies(origin, copies) => {
            match (before.with_origin(*origin).ok()?.definition.copies.total(), copies.total()) {
                (1, 3..) => Some(CoveragePoint::CopiesFromOne),
                (5, ..=3) => Some(CoveragePoint::CopiesFromFive),
                _ => None,
            }
        }
    }
}

pub fn describe(state: &State) -> String {
    let members: Vec<_> = state.members.iter().map(|member| &member.name[..]).collect();
    let change = state.change.iter().map(|change| {
        let step = if change.target.is_some() {
            "copying"
        } else if change.is_cancelled {
            "cancelled"
        } else {
            "tidying"
        };
        format!(", {} ({step})", change.description)
    });
    let collections = state
        .collections
        .iter()
        .map(|c| format!(", {} {:x} x{}", c.name, c.id.0, c.definition.copies.total()));
    let rest: String = change.chain(collections).collect();
    format!(
        "epoch {}, round {}, of {}{rest}",
        state.epoch,
        state.watermark.round,
        members.join("+")
    )
}
