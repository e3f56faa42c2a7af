//! The server's read leases, which are in shared memory and need no transaction.

use ring_core::cluster::lease::{LeaseTable, LeaseTime};
use ring_core::ports::leases::LeaseMemory;

use super::Tables;
use crate::pg::os;
use crate::pg::shmem::shared;

pub fn read<T>(read: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T {
    shared().leases.read(|table| read(table, os::since_boot()))
}

pub fn change<T>(change: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T {
    shared().leases.change(|table| change(table, os::since_boot()))
}

impl LeaseMemory for Tables {
    fn leases<T>(&self, work: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T {
        read(work)
    }

    fn change_leases<T>(&self, work: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T {
        change(work)
    }
}
