//! Tells whether the server runs on a copy of the data directory in which this node last served.
//!
//! The directory is described by three things, one of which differs in a copy: the timeline, which a promotion
//! or a recovery to a point in time raises; the label of the last base backup that was started; and when the
//! file system made one of its files. The description is kept in a table, so that standbys have it too.
//! The maintenance worker asks after each start: see `ring_core::maintenance::catch_up`.

use std::fs;
use std::time::UNIX_EPOCH;

use ring_core::ports::store::Store;

use crate::pg::{spi, xact};
use crate::storage::Tables;

/// `pg_upgrade` makes a new directory with another system identifier, but only from a clean shutdown.
/// A node that is alone has no peer to catch up with.
pub fn is_copy(tables: &Tables) -> bool {
    let sql = "SELECT EXISTS (SELECT FROM ring_store.data_directory JOIN pg_control_system()
                              USING (system_identifier) WHERE description <> $1)";
    !tables.cluster().is_alone()
        && spi::query(sql, (description().as_str(),), |rows| rows[0].get::<bool>(1))
}

pub fn adopt(_: &Tables) {
    xact::commit_durably();
    spi::execute("DELETE FROM ring_store.data_directory", ());
    spi::execute(
        "INSERT INTO ring_store.data_directory SELECT system_identifier, $1 FROM pg_control_system()",
        (description().as_str(),),
    );
}

/// Every process works in the data directory. Not every file system keeps when a file was made.
fn description() -> String {
    let sql = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)";
    let timeline: String = spi::query(sql, (), |rows| rows[0].get(1));
    let label = fs::read("backup_label.old").unwrap_or_default();
    let start_of_backup = label.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let made = fs::metadata("PG_VERSION").and_then(|file| file.created()).ok();
    let made = made.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    format!("timeline {timeline}, made {}, {}", made.as_nanos(), start_of_backup.escape_ascii())
}
