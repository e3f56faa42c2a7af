//! What clients do.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clap::ValueEnum;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use uuid::Uuid;

use super::records::{Records, Summary};
use super::store::Session;
use crate::load::{self, FIELDS};

/// In the order in which they run: reads come before the writes that would leave work behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Workload {
    /// All records, through one client. The others need it, so it always runs.
    Load,
    /// A count and a maximum over all records, through one client.
    Aggregate,
    /// One record by an indexed field.
    Query,
    /// Reads.
    C,
    /// Reads of one replica, which only pg_ring runs.
    COne,
    /// 95% reads, 5% updates of one field.
    B,
    /// Half reads, half updates.
    A,
    /// Half reads, half reads followed by an update.
    F,
    /// 95% reads of recent records, 5% new ones.
    D,
    /// New documents, under ids that the client gives.
    Put,
    /// New documents, under generated ids.
    Insert,
    /// One row, to which all clients add 1 by a plain UPDATE. Only pg_ring and the standbys run it.
    Hot,
}

impl Workload {
    /// The first of those that leave the data as this one does: as loaded, updated, or grown.
    pub fn stage(self) -> Workload {
        match self {
            Self::C | Self::COne => Self::C,
            Self::B | Self::A | Self::F => Self::B,
            Self::D | Self::Put | Self::Insert => Self::D,
            Self::Load | Self::Aggregate | Self::Query | Self::Hot => self,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Load => "bulk load",
            Self::Aggregate => "aggregate",
            Self::Query => "query",
            Self::C => "C",
            Self::COne => "C at one",
            Self::B => "B",
            Self::A => "A",
            Self::F => "F",
            Self::D => "D",
            Self::Put => "put",
            Self::Insert => "insert",
            Self::Hot => "hot row",
        })
    }
}

/// What the clients of one store share.
pub struct Work {
    pub records: Records,
    summary: Summary,
    /// How many the store must hold.
    pub documents: AtomicU64,
    /// How many updates of the hot row were acknowledged, and the highest count that one returned.
    hits: AtomicU64,
    highest_count: AtomicU64,
}

impl Work {
    pub fn new(records: u64) -> Self {
        let records = Records::new(records);
        let (summary, documents) = (records.summary(), records.count.into());
        Self { records, summary, documents, hits: 0.into(), highest_count: 0.into() }
    }

    pub fn check_hits(&self) {
        let [hits, counted] = [&self.hits, &self.highest_count].map(|it| it.load(Relaxed));
        assert_eq!(counted, hits, "the hot row's count");
    }

    /// Makes one operation at each call.
    pub fn client(&self, workload: Workload, session: &mut dyn Session) -> impl FnMut(&Value) {
        session.read_one_replica(workload == Workload::COne);
        let mut random = SmallRng::from_os_rng();
        move |document| self.operate(workload, session, &mut random, document)
    }

    fn operate(
        &self,
        workload: Workload,
        session: &mut dyn Session,
        random: &mut SmallRng,
        document: &Value,
    ) {
        let (number, per_cent) = (self.records.popular(random), random.random_range(0..100));
        let id = Records::id(number);
        let mut one_field = || {
            let name = load::field_name(random.random_range(0..FIELDS));
            json!({ &name: document[&name] })
        };
        match (workload, per_cent) {
            (Workload::Load, _) => unreachable!("the store loads itself"),
            (Workload::Aggregate, _) => assert_eq!(session.aggregate(), self.summary),
            (Workload::Query, _) => session.query(&Records::label(number)),
            (Workload::A, ..50) | (Workload::B, ..5) => session.update(id, &one_field()),
            (Workload::F, ..50) => {
                session.read(id);
                session.update(id, &one_field());
            }
            (Workload::D, ..5) => self.records.note_added(self.put(session, random, document)),
            (Workload::D, _) => session.read(self.records.recent(random)),
            (Workload::Put, _) => drop(self.put(session, random, document)),
            (Workload::Insert, _) => {
                session.insert(document);
                self.documents.fetch_add(1, Relaxed);
            }
            (Workload::Hot, _) => {
                self.highest_count.fetch_max(session.count_up(Records::id(0)), Relaxed);
                self.hits.fetch_add(1, Relaxed);
            }
            (Workload::A | Workload::B | Workload::C | Workload::COne | Workload::F, _) => {
                session.read(id)
            }
        }
    }

    fn put(&self, session: &mut dyn Session, random: &mut SmallRng, document: &Value) -> Uuid {
        let id = Uuid::from_u128(random.random());
        session.put(id, document);
        self.documents.fetch_add(1, Relaxed);
        id
    }
}
