//! The cluster as plain data: its nodes, the ring, placement, quorums and the catalog of
//! collections.
//!
//! Nothing here sends or stores anything: `control` has changes agreed on, and every higher layer
//! reads the result. This layer may use only `document`.

pub mod acceptor;
pub mod change;
pub mod error;
pub mod feature_level;
pub mod layout;
pub mod lease;
pub mod lock;
pub mod migration;
pub mod placement;
pub mod quorum;
pub mod reference;
pub mod replica_set;
pub mod ring;
pub mod state;
pub mod transaction;
pub mod watermark;
