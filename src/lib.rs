//! pg_ring's PostgreSQL side. The protocols are in `ring_core`: this crate gives them tables,
//! sockets and processes, and gives users SQL. Each module uses only those below it in this list:
//! `api`, `fdw`, `workers`, `session`, `serve`, `store`, `error`, `settings`, `pg`.

mod api;
mod error;
#[allow(unsafe_code)]
mod fdw;
#[allow(unsafe_code)]
mod pg;
mod serve;
mod session;
mod settings;
mod store;
mod workers;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_guard;

pgrx::pg_module_magic!();

const RELEASE: &str = env!("CARGO_PKG_VERSION");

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
    pg::shmem::request();
    pg::xact::listen(session::transaction::on_event);
    fdw::guard::install();
    session::login::install();
    pg::analysis::listen(session::pg_dump::on_query);
    workers::link::register();
}
