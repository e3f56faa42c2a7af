//! The stores that take turns, and what each is asked to do.

use std::path::PathBuf;
use std::{env, fmt};

use clap::ValueEnum;
use pgrx_tests::{Cluster, ClusterBuilder};

use super::store::Store;
use super::table;
use super::workload::Workload;
use crate::ring::Ring;
use crate::system::{self, COPIES};

/// How many clients the floors are for.
pub const CLIENTS: usize = 32;
pub const MANY_CLIENTS: usize = 256;
/// Enough to keep a queue on the hot row.
pub const FEW_CLIENTS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Contender {
    /// pg_ring on three nodes.
    Ring,
    /// The same, of the last release. It is built only if it is named.
    Released,
    /// A primary with two synchronous standbys.
    Standbys,
    /// A replica set of three, if `mongod` is on the PATH.
    Mongo,
    /// One plain table.
    Plain,
    /// pg_ring on one node.
    Single,
    /// pg_ring on three nodes, with ten times the records.
    Larger,
    /// pg_ring on nine nodes.
    Nine,
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ring => "pg_ring",
            Self::Released => "pg_ring, released",
            Self::Standbys => "standbys",
            Self::Mongo => "MongoDB",
            Self::Plain => "plain table",
            Self::Single => "pg_ring, 1 node",
            Self::Larger => "pg_ring, 10x data",
            Self::Nine => "pg_ring, 9 nodes",
        })
    }
}

impl Contender {
    /// Why it cannot take part.
    pub fn obstacle(self) -> Option<&'static str> {
        match self {
            Self::Mongo if !cfg!(feature = "mongodb") => Some("its server is not on the PATH"),
            Self::Released if released_programs().is_none() => Some("--systems does not name it"),
            _ => None,
        }
    }

    pub fn start(self) -> Box<dyn Store> {
        let settings = system::settings(MANY_CLIENTS);
        match self {
            Self::Ring | Self::Larger => Box::new(Ring::start(&settings)),
            Self::Released => {
                let programs = released_programs().expect("it is installed");
                let on_release = |nodes: ClusterBuilder, name| nodes.programs(name, &programs);
                let nodes = ["a", "b", "c"].into_iter().fold(Cluster::builder(COPIES), on_release);
                Box::new(Ring::start_with(nodes, &settings))
            }
            Self::Single => Box::new(Ring::start_with(Cluster::builder(1), &settings)),
            Self::Nine => Box::new(Ring::start_with(Cluster::builder(9), &settings)),
            Self::Standbys => Box::new(table::start(COPIES, &settings)),
            Self::Plain => Box::new(table::start(1, &settings)),
            #[cfg(feature = "mongodb")]
            Self::Mongo => Box::new(super::mongo::ReplicaSet::start(MANY_CLIENTS)),
            #[cfg(not(feature = "mongodb"))]
            Self::Mongo => unreachable!("it is not installed"),
        }
    }

    pub fn records(self, usual: u64) -> u64 {
        if self == Self::Larger { 10 * usual } else { usual }
    }

    /// Those that only show how pg_ring grows leave out what no ratio needs.
    pub fn runs(self, workload: Workload, clients: usize) -> bool {
        use Workload::{Aggregate, COne, Hot, Insert, Load, Put};
        match (self, workload, clients) {
            (Self::Ring | Self::Standbys, Hot, FEW_CLIENTS | CLIENTS) => true,
            (_, Hot, _) => false,
            (Self::Standbys | Self::Mongo | Self::Plain | Self::Single, COne, _) => false,
            (Self::Nine, ..) => matches!(workload, Insert | Put) && clients == CLIENTS,
            (_, Load | Aggregate, _) => clients == 1 && self != Self::Larger,
            (Self::Larger, ..) => clients == CLIENTS,
            (_, _, MANY_CLIENTS) => self == Self::Ring,
            _ => true,
        }
    }
}

/// The folder of the last release's programs, which `scripts/bench.sh` stages.
pub fn released_programs() -> Option<PathBuf> {
    env::var_os("PG_RING_RELEASED_PROGRAMS").map(PathBuf::from)
}
