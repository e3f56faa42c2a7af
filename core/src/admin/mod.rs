//! What operators ask for: health, the largest partitions, and dumps.

pub mod dump;
pub mod health;
pub mod partitions;
