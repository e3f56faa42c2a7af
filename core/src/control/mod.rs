//! Changes the cluster's state: agreement, membership, fencing and declarations.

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
