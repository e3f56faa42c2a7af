//! The value that `put_if` agrees on for one document. `coordinator::conditional` decides it.
//!
//! It is stored as the JSON content of a vote, so the names of its fields are its format. A new field needs
//! a default, for the votes that lack it.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::document::version::{Micros, Stamp};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Register {
    /// Stamps, which ascend: the last winner's, and before it those whose callers may not know.
    pub winners: Vec<Stamp>,
    /// The latest that was dropped from those, though its caller may not know.
    pub forgotten: Option<Stamp>,
    /// Whether another caller has set out to write the last winner.
    pub is_helped: bool,
    /// What the last winner puts. None if it deletes.
    pub doc: Option<Box<RawValue>>,
    pub expires_at: Option<Micros>,
}
