//! pg_ring's PostgreSQL side. The protocols are in `ring_core`: this crate gives them tables,
//! sockets and processes, and gives users SQL. Each folder is a layer, and uses only the
//! layers below it: docs/architecture.md has the order.

mod api;
#[allow(unsafe_code)]
mod fdw;
#[allow(unsafe_code)]
mod pg;
mod runtime;
mod storage;
mod txn;
mod workers;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_guard;

use self::runtime::{error, settings};

pgrx::pg_module_magic!();

/// Failing here fails every later use, since Postgres then does not count the library as loaded.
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
    pg::xact::listen(txn::transaction::on_event);
    fdw::guard::install();
    runtime::login::install();
    pg::analysis::listen(txn::pg_dump::on_query);
    workers::link::register();
}
