//! Real PostgreSQL servers for tests, and the faults that befall them.
//!
//! A test reads like its history:
//!
//! ```text
//! let cluster = Cluster::start(3);
//! cluster.isolate("c");
//! // a write through cluster.client("a")
//! cluster.heal();
//! eventually("c holds the write", || /* a query on cluster.client("c") */);
//! ```
//!
//! The servers come from the private installation that `make test` and `make bench` stage.
//! Whatever goes wrong in the harness panics, and a panic prints the servers' logs.

mod assertions;
mod builder;
mod clock;
mod cluster;
mod data;
mod installation;
mod network;
mod port;
mod process;
mod proxy;
mod server;
mod wait;

pub use assertions::{assert_sqlstate, sqlstate};
pub use builder::ClusterBuilder;
pub use clock::Clock;
pub use cluster::Cluster;
pub use data::test_data;
pub use server::{Server, ServerOptions};
pub use wait::{eventually, eventually_eq, eventually_within};
