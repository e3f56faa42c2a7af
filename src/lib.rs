//! pg_ring's PostgreSQL side. The protocols are in `ring_core`. This crate gives them tables,
//! sockets and processes, and gives users SQL. Postgres enters it through `_PG_init`, the hooks and
//! workers registered there, and the SQL functions.
//!
//! The modules below are layers, lowest first. Each uses only those before it, and `make lint`
//! checks that against this list. The blank lines keep rustfmt from sorting it.

// FFI, shared memory, and the differences between PostgreSQL versions.
#[allow(unsafe_code)]
mod pg;

// Settings, errors and the checks on logins.
mod runtime;

// All SQL on pg_ring's own tables.
mod storage;

// What ties writes, declarations and requests to a transaction.
mod txn;

// A collection as a table: the access method, and the guard on DDL.
#[allow(unsafe_code)]
mod table;

// Plans and runs the scans of such tables.
#[allow(unsafe_code)]
mod scan;

// The link, the maintenance worker and the jobs.
mod workers;

// The SQL functions.
mod api;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_guard;

use self::runtime::{error, settings};

pgrx::pg_module_magic!();

/// Defines the settings, and registers the hooks and the link process. It fails unless the library
/// is preloaded. Postgres then does not count the library as loaded, so every later use fails too.
#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    if !pg::worker::is_preloading() {
        error::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "pg_ring is not preloaded")
            .hint("Add pg_ring to shared_preload_libraries and restart the server.")
            .raise();
    }
    pg::os::backtrace::turn_off();
    settings::define();
    #[cfg(feature = "testing")]
    runtime::testing::define_settings();
    pg::shmem::request();
    pg::xact::listen(|event| {
        table::on_event(event);
        txn::transaction::on_event(event);
    });
    table::install();
    scan::install();
    runtime::login::install();
    pg::analysis::listen(txn::pg_dump::on_query);
    pg::permissions::listen(|table, role, privilege| {
        // Such a dump reads no document, and so must work where the cluster state cannot be loaded.
        let is_dump = pg::xact::promises_isolation() && txn::pg_dump::skips_rows();
        if !(is_dump && matches!(privilege, pg::role::Privilege::Select)) {
            storage::guard::on_use(table, role, privilege);
        }
    });
    workers::link::register();
}
