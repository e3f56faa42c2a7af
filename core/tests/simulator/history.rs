//! What users asked and were told, and what nodes committed.
//!
//! Every statement writes a number of its own, so each value that turns up has one origin.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use ring_core::host::Instant;
use ring_core::json::Json;
use ring_core::merge::Document;
use ring_core::placement::Key;
use ring_core::quorum::Level;
use ring_core::state::{Cluster, CollectionId, State};
use ring_core::version::Version;

/// Every put sets this field, and no patch touches it.
pub const BASE_FIELD: &str = "put";
pub const PATCHED_FIELDS: [&str; 3] = ["a", "b", "c"];

/// Orders events, those of one instant too.
pub type Tick = u64;
pub type DocumentId = (CollectionId, Key);
pub type Fields = BTreeMap<String, u64>;

pub fn all_fields() -> impl Iterator<Item = &'static str> {
    [BASE_FIELD].into_iter().chain(PATCHED_FIELDS)
}

pub fn to_json(fields: &Fields) -> Json {
    Json::try_from(Arc::from(serde_json::to_string(fields).unwrap())).unwrap()
}

pub fn to_fields(json: &Json) -> Fields {
    serde_json::from_str(json.as_str()).unwrap()
}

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
#[derive(Debug)]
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
}

#[derive(Default)]
pub struct DocumentHistory {
    pub writes: Vec<Write>,
    /// In the order in which they ended.
    pub reads: Vec<Read>,
    /// Every copy that any node ever committed.
    pub stored: Vec<(Tick, Document)>,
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
    /// P5: only what was committed, or is in doubt, is ever stored or seen.
    Atomicity,
    /// P7: no false "not found", and no partial scan.
    Completeness,
    OwnWritesAreSeen,
    UniqueVersions,
    OneStatePerEpoch,
    CollectionsStayDropped,
    SyncMeansDelivered,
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

/// Something that must happen now and then, or the checks would pass for want of anything to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feat {
    AcknowledgedCommit,
    CommitInDoubt,
    RefusedCommit,
    Rollback,
    RollbackToSavepoint,
    Get,
    Scan,
    ReadRepair,
    RoutineRepair,
    Hint,
    Sync,
    Join,
    Create,
    Drop,
    Crash,
    LockTimeout,
    SharedBatch,
    LostMessage,
    LateMessage,
    RepeatedMessage,
}

impl Feat {
    pub const COUNT: usize = Feat::RepeatedMessage as usize + 1;
}

#[derive(Default)]
pub struct History {
    pub documents: BTreeMap<DocumentId, DocumentHistory>,
    pub installed: Vec<(Tick, Rc<Cluster>)>,
    /// Each `create` has an owner of its own. These were told that theirs was not made.
    pub refused_owners: BTreeSet<String>,
    pub timeline: Vec<Event>,
    pub feats: BTreeMap<Feat, u64>,
    pub violations: Vec<Violation>,
}

impl History {
    pub fn of(&mut self, document: DocumentId) -> &mut DocumentHistory {
        self.documents.entry(document).or_default()
    }

    pub fn count(&mut self, feat: Feat) {
        *self.feats.entry(feat).or_default() += 1;
    }
}

pub fn describe(state: &State) -> String {
    let members: Vec<_> = state.members.iter().map(|member| &member.name[..]).collect();
    let joining = state.joining.iter().map(|member| format!(", {} joining", member.name));
    let collections = state
        .collections
        .iter()
        .map(|c| format!(", {} {:x} x{}", c.name, c.id.0, c.definition.replicas));
    let rest: String = joining.chain(collections).collect();
    format!("epoch {} of {}{rest}", state.epoch, members.join("+"))
}
