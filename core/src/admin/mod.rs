//! What operators ask for: health and readiness, locks, the largest partitions, and dumps. This is
//! the core's top layer: it may use all the others, and only the extension calls it.

pub mod dump;
pub mod health;
pub mod locks;
pub mod partitions;
