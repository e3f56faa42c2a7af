//! Writes to paths merge as a join that agrees with one server taking them in order, and filters miss
//! no document, whatever writes each replica has.

#[path = "../documents/mod.rs"]
#[expect(dead_code, reason = "flat documents need more of it")]
mod documents;
#[path = "../properties/mod.rs"]
mod properties;
#[path = "../seed/mod.rs"]
mod seed;

mod edits;
mod filters;
mod history;
mod maintenance;
mod merging;
