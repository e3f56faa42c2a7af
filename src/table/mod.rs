//! The table access method `ring`, which makes a collection act as a table, and the guard on that
//! table's DDL and privileges. It stores nothing: Postgres's executor runs a statement as it would
//! on a heap, and the callbacks add its changes to the transaction's write set.
//!
//! Whatever reaches a callback by a way that is not prepared for here must fail, and never seem to
//! work on an empty table. This layer may use `txn`, `storage`, `runtime` and `pg`.

pub mod assigned;
mod changed;
pub mod executor;
mod feed;
mod guard;
pub mod images;
mod key_index;
mod method;
mod modify;
pub mod recheck;
pub mod row;
mod rows;
mod running;
mod sequential;
mod utility;

use crate::pg::xact::TransactionEvent;

pub use self::running::is_read_ahead;

pub fn on_event(event: TransactionEvent) {
    running::on_event(event);
    changed::on_event(event);
}

pub fn install() {
    executor::install();
    guard::install();
    utility::install();
}
