//! The harness of the suites in `pgrx-tests/tests` and of the benchmark: real PostgreSQL servers,
//! and the faults that can be inflicted on them.
//!
//! A test reads like its history:
//!
//! ```text
//! let cluster = Cluster::start(3);
//! cluster.create_collection("docs", 3);
//! cluster.isolate("c");
//! cluster.session("a").put(1, json!({"n": 1})).unwrap();
//! cluster.heal();
//! eventually("c holds the write", || cluster.session("c").local().contains_key(&1));
//! ```
//!
//! The servers come from the private installation that `make test` and `make bench` stage.
//! Whatever goes wrong in the harness panics, and a panic prints the servers' logs.

mod assertions;
mod builder;
mod clock;
mod cluster;
mod crowd;
mod data;
mod delay;
mod failpoint;
mod fault;
mod files;
mod formed;
mod installation;
pub mod memory;
mod network;
pub mod oversize;
mod password;
mod port;
mod process;
pub mod processes;
mod proxy;
mod random;
mod server;
mod session;
mod sql;
pub mod tending;
mod timers;
mod tools;
mod wait;

pub use assertions::{assert_sqlstate, has_lost_locks, sqlstate};
pub use builder::ClusterBuilder;
pub use clock::{Clock, FAKE_CLOCK};
pub use cluster::Cluster;
pub use crowd::StopOnDrop;
pub use data::test_data;
pub use failpoint::Failpoint;
pub use fault::Fault;
pub use port::Port;
pub use proxy::Proxy;
pub use random::random;
pub use server::{Server, ServerOptions};
pub use session::{Documents, Id, Running, Session, sql_id};
pub use sql::Sql;
pub use timers::Timer;
pub use tools::{newer_programs, outcome, staged_programs};
pub use wait::{eventually, eventually_eq, eventually_within, poll};
