//! A server's memory of read leases. It is part of the [`super::store::Store`] and of the
//! [`super::task_store::TaskStore`], but of no transaction: a change takes effect at once.

use crate::cluster::lease::{LeaseTable, LeaseTime};

pub trait LeaseMemory {
    /// The time is read once the table is locked, so it never goes back from one call to the next. The
    /// closure must not wait, or call this again.
    fn leases<T>(&self, read: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T;
    /// As [`Self::leases`].
    fn change_leases<T>(&self, change: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T;
}
