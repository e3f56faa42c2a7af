//! Other releases of pg_ring, and other major versions of PostgreSQL.

mod addresses;
mod encodings;
mod feature_level;
mod fixture;
mod history;
mod majors;
mod messages;
mod one_build;
mod outcome;
mod raw_peer;
mod recording;
mod releases;
mod rolling;
mod schema;
mod two_builds;
mod versions;
