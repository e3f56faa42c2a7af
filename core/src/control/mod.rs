//! Changes the cluster state: agreement, membership, fencing and declarations.
//!
//! Members must never hold different states for one epoch, so their changes go through [`agree`].
//! Only [`forcing`] goes without a majority, and it makes a new cluster. The SQL functions and
//! `maintenance` call this layer. It may use `coordinator` and the layers below that.

pub mod agree;
pub mod changes;
pub mod collections;
pub mod declarations;
pub mod feature_level;
pub mod forcing;
pub mod incarnation;
pub mod indexes;
pub mod membership;
pub mod migrations;
pub mod references;
pub mod sync;
