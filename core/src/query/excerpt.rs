//! A whole query on one collection, for a replica that may answer for some slots alone.
//!
//! Its copies are then the documents, so it can apply conditions on any fields, sort and aggregate as on a
//! plain table. `coordinator::excerpts` asks, and the extension's storage layer answers.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::filter::Filter;
use super::{Aggregation, Order, Partial};
use crate::document::json::Json;
use crate::document::key::{Key, SlotSet};
use crate::document::version::Micros;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExcerptQuery {
    pub slots: SlotSet,
    /// The coordinator's time, by which documents have expired.
    pub now: Micros,
    pub wanted: Wanted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Wanted {
    Rows(Selection),
    Groups(Aggregation),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    pub conditions: Vec<Filter>,
    /// Only this many rows are wanted, the first in this order.
    pub limit: Option<(u32, Vec<Order>)>,
    pub needs_content: bool,
}

/// All that was wanted, of the slots that were named.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Excerpt {
    pub rows: Vec<ExcerptRow>,
    pub partials: Vec<Partial>,
    /// The keys that the replica has marked. Their writes must be settled before any of this is shown.
    pub unsettled: Vec<Key>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExcerptRow {
    pub id: Uuid,
    pub content: Option<Json>,
    pub expires_at: Option<Micros>,
}
