//! What stands in for the extension: a server's processes, tables and transactions, as plain data.

pub mod commit;
pub mod disk;
pub mod indexes;
pub mod leases;
pub mod ledger;
pub mod link;
pub mod outbox;
pub mod releases;
pub mod row_locks;
pub mod scan_filter;
pub mod server;
pub mod tables;
pub mod tampering;
pub mod transaction;
