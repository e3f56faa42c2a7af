//! What kind of run a seed gives. Faults come in different mixes, since some bugs need one kind
//! of fault to be frequent and the others to stay out of the way.

use std::time::Duration;

use ring_core::cluster::layout::USUAL_WEIGHT;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::reference::Action;

use super::rng::Rng;

/// How long one wait on other nodes lasts, in all but a few runs.
pub const TIMEOUT: Duration = Duration::from_secs(1);
pub const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(3);
const USUAL_BATCH: usize = 500;
/// Past the timeout, yet early enough for the repair that follows a commit in doubt.
const LATE_MILLIS: u64 = 1500;
/// Late enough to land behind that repair.
const VERY_LATE_MILLIS: u64 = 10_000;

/// A defect in the simulated surroundings, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    CrashLosesCopies,
    VotesAreNotSaved,
    NoHintsAndNoRepair,
    QuorumMeansOne,
    RollbackToSavepointDoesNothing,
    DoubtIsReportedAsRefusal,
    RangesEndEarly,
    SerialsRestartAtZero,
    NoPurgeFence,
    StampsIgnoreTheWatermark,
    RemovalsAreFinal,
    GraceIsSkipped,
    LogIsNotSaved,
    MovesCopyNothing,
    OldCopiesAreKept,
    AnyIncarnationIsAccepted,
    DoubtIsRetried,
    NothingIsFolded,
    ChunksAreKept,
    BallotsAreNotSaved,
    BallotsAreKept,
    PurgesUncoverPuts,
    MergesAreNotFlushed,
    PurgesAreNotFlushed,
    TrustIsNotEarned,
    FiltersMissPatches,
    FiltersSpanFields,
    DrainsAreNotAtomic,
    OldNodesPassForNew,
    NewNodesPassForOld,
    TermsAreNotLocked,
    TermsAreNotFlushed,
    StagesAreNotFlushed,
    VotesIgnoreTerms,
    FencesAreNotSaved,
    CommitsPassForConfirmed,
    RecordsGoAtOnce,
    ReadsPassMarks,
    ReadsPrecedeLocks,
    CommitsForgetTheirLocks,
    DoubtFreesLocks,
    VerdictsAreNotSaved,
    OpeningsSpareAll,
    OpeningsSpareNobody,
    SurvivorsLoseTheirLocks,
    ManifestsAreCut,
    VotesNeedNoParts,
    RecoveryCopiesNoParts,
    DeadlinesAreDropped,
    RoundsIgnoreStagedWrites,
    ClocksDriftTooFar,
    GrantsAreForgotten,
    MergesAreNotMarked,
    TearsAreNotCounted,
    CatchUpsCopyNothing,
    CatchUpsAwaitNoWriters,
}

/// The reference that each collection gets, to itself or to another.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub action: Action,
    pub grace: Duration,
    /// No shorter than `grace`.
    pub missing_grace: Option<Duration>,
}

#[derive(Debug)]
pub struct Plan {
    pub nodes: usize,
    /// Machines that are not among the first `nodes`, and may join later.
    pub spares: usize,
    /// Nodes join and leave, and collections change their copies, while there are documents.
    pub changes: bool,
    /// Nodes are removed, replaced and restored, one at a time. Every write is then on two nodes or
    /// more, so none may be lost.
    pub loses_nodes: bool,
    /// Where nodes are lost, some are replaced by a standby that lags.
    pub promotes_standbys: bool,
    pub zones: usize,
    pub dcs: usize,
    pub weights: &'static [u32],
    pub clients: usize,
    /// Clients start as soon as one node knows of this many members, and race with what is left
    /// of the joins.
    pub members_before_clients: usize,
    pub faults_while_forming: bool,
    pub drops_collections: bool,
    pub levels: &'static [Level],
    /// Users and faults leave gaps, in which the GC watermark can move and documents can stay dead.
    pub is_leisurely: bool,
    pub timeout: Duration,
    pub outbox_bytes: usize,
    /// Where this is small, a transaction of a few writes commits as a large one does.
    pub writes_per_batch: usize,
    pub tombstone_min_age: Duration,
    /// The chance that a write says when its document expires.
    pub expiries: f64,
    pub rule: Option<Rule>,
    pub migrates: bool,
    pub partitions: bool,
    pub crashes: bool,
    /// Servers freeze, their links restart, and their processes stall at failpoints.
    pub upsets_processes: bool,
    pub bad_clocks: bool,
    /// The chance that a message is lost, and also that it is late, and that it is repeated.
    pub message_faults: f64,
    pub latest_message_millis: u64,
    /// The chance that a transaction fails at its commit, and also that it stalls there.
    pub commit_faults: f64,
    /// The chance of a crash just before a commit, and also of one just after it.
    pub commit_crashes: f64,
    /// The chance of a partition when a node installs a state.
    pub install_partitions: f64,
    /// Whether servers have enough connections for their peers, so that links keep idle ones open.
    pub has_room_for_peers: bool,
    /// The chance that a node is read often enough to get leases.
    pub leases: f64,
    pub sabotage: Option<Sabotage>,
}

impl Plan {
    pub fn new(rng: &Rng, sabotage: Option<Sabotage>) -> Plan {
        let (changes, loses_nodes) = match sabotage {
            None => rng.pick(&[(false, false), (true, false), (true, true)]),
            Some(Sabotage::AnyIncarnationIsAccepted | Sabotage::TrustIsNotEarned) => (true, true),
            Some(_) => (false, false),
        };
        let nodes = rng.pick(&[1, 2, 3, 3, 3, 4, 5, 5]).max(if loses_nodes { 3 } else { 1 });
        let levels: &[&[Level]] = if loses_nodes {
            &[&[Level::Quorum], &[Level::Quorum, Level::EachQuorum, Level::All]]
        } else {
            &[&[Level::Quorum], &[Level::Quorum, Level::One], &Level::EACH]
        };
        let (zones, dcs) =
            if rng.chance(0.2) { rng.pick(&[(3, 1), (1, 2), (2, 2)]) } else { (1, 1) };
        let (partitions, crashes) = (rng.chance(0.7), rng.chance(0.7));
        let is_leisurely = rng.chance(0.5);
        let grace = Duration::from_millis(rng.pick(&[0, 500, 3000]));
        let rule = Rule {
            action: rng.pick(&[Action::Delete, Action::Delete, Action::Unset, Action::Pull]),
            grace,
            missing_grace: rng.chance(0.4).then_some(2 * grace),
        };
        let plan = Plan {
            nodes,
            spares: usize::from(changes),
            changes,
            loses_nodes,
            promotes_standbys: false,
            zones,
            dcs,
            weights: if rng.chance(0.2) { &[50, USUAL_WEIGHT, 300] } else { &[USUAL_WEIGHT] },
            clients: 2 + rng.below(4),
            members_before_clients: if rng.chance(0.7) { nodes } else { 1 + rng.below(nodes) },
            faults_while_forming: rng.chance(0.5),
            drops_collections: rng.chance(0.3),
            levels: rng.pick(levels),
            is_leisurely,
            outbox_bytes: rng.pick(&[usize::MAX, usize::MAX, 2000, 100]),
            writes_per_batch: rng.pick(&[USUAL_BATCH, USUAL_BATCH, 2, 1]),
            tombstone_min_age: Duration::from_millis(rng.pick(&[0, 0, 1000])),
            expiries: rng.pick(&[0.0, 0.3]),
            rule: rng.chance(if is_leisurely { 0.8 } else { 0.3 }).then_some(rule),
            migrates: rng.chance(0.4),
            partitions,
            crashes,
            upsets_processes: false,
            timeout: TIMEOUT,
            bad_clocks: rng.chance(if is_leisurely { 0.35 } else { 0.6 }),
            message_faults: rng.pick(&[0.0, 0.002, 0.01, 0.04]),
            latest_message_millis: if rng.chance(0.2) { VERY_LATE_MILLIS } else { LATE_MILLIS },
            commit_faults: rng.pick(&[0.0, 0.01, 0.05]),
            commit_crashes: if crashes { rng.pick(&[0.0, 0.002, 0.02]) } else { 0.0 },
            install_partitions: if partitions { rng.pick(&[0.0, 0.1]) } else { 0.0 },
            has_room_for_peers: rng.chance(0.3),
            leases: rng.pick(&[0.0, 0.5, 1.0]),
            sabotage,
        };
        plan.suited_to_sabotage()
    }

    /// Some sabotage shows only where maintenance gets done, which most plans' faults prevent.
    fn suited_to_sabotage(self) -> Plan {
        let quiet = Plan {
            nodes: self.nodes.max(3),
            is_leisurely: true,
            drops_collections: false,
            partitions: false,
            crashes: false,
            bad_clocks: false,
            message_faults: 0.0,
            commit_crashes: 0.0,
            install_partitions: 0.0,
            tombstone_min_age: Duration::ZERO,
            ..self
        };
        let deleting_after = |secs| {
            let grace = Duration::from_secs(secs);
            Some(Rule { action: Action::Delete, grace, missing_grace: Some(grace) })
        };
        match self.sabotage {
            Some(Sabotage::NoPurgeFence) => quiet,
            Some(Sabotage::AnyIncarnationIsAccepted | Sabotage::TrustIsNotEarned) => quiet,
            Some(Sabotage::PurgesAreNotFlushed) => Plan { crashes: true, ..quiet },
            Some(Sabotage::SerialsRestartAtZero) => Plan {
                is_leisurely: false,
                bad_clocks: true,
                crashes: true,
                commit_crashes: 0.05,
                ..quiet
            },
            Some(Sabotage::GraceIsSkipped) => Plan { rule: deleting_after(10), ..quiet },
            Some(Sabotage::RemovalsAreFinal | Sabotage::LogIsNotSaved) => {
                Plan { rule: deleting_after(0), clients: 8, ..quiet }
            }
            _ => self,
        }
    }

    /// For clients with a history of their own, which knows nothing of sweeps, migrations or drops.
    pub fn without_rewrites(rng: &Rng, sabotage: Option<Sabotage>) -> Plan {
        Plan { rule: None, migrates: false, drops_collections: false, ..Plan::new(rng, sabotage) }
    }

    pub fn without_faults(self) -> Plan {
        Plan {
            spares: 0,
            changes: false,
            loses_nodes: false,
            members_before_clients: self.nodes,
            partitions: false,
            crashes: false,
            upsets_processes: false,
            bad_clocks: false,
            message_faults: 0.0,
            commit_faults: 0.0,
            commit_crashes: 0.0,
            install_partitions: 0.0,
            ..self
        }
    }

    /// For a script: no faults but its own.
    pub fn calm(rng: &Rng, nodes: usize) -> Plan {
        Plan {
            nodes,
            spares: 0,
            zones: 1,
            dcs: 1,
            weights: &[USUAL_WEIGHT],
            bad_clocks: false,
            outbox_bytes: usize::MAX,
            writes_per_batch: USUAL_BATCH,
            leases: 0.0,
            ..Plan::new(rng, None)
        }
    }

    pub fn busy_time(&self) -> Duration {
        Duration::from_secs(if self.is_leisurely { 30 } else { 12 })
    }

    /// How long replicas may take to agree once faults have stopped. The periodic repair would
    /// hide a lost hint, so there is time for it only where nothing else can help.
    pub fn time_to_converge(&self) -> Duration {
        // A node that leaves can no longer repair after its commits that ended in doubt.
        MAINTENANCE_INTERVAL
            * if self.latest_message_millis > LATE_MILLIS || self.changes { 400 } else { 20 }
    }
}
