//! Tells whether the server runs on a copy of the data directory in which this node last served.
//! The maintenance worker asks after each start: see `ring_core::maintenance::catch_up`.
//!
//! The directory is described by three things, one of which differs in a copy: the timeline, which
//! a promotion or a point-in-time recovery raises; the label of the last base backup that was
//! started; and the creation time of one of its files. The description is kept in a table, so that
//! standbys have it too.

use std::fs;
use std::time::UNIX_EPOCH;

use ring_core::ports::store::Store;

use crate::pg::{spi, xact};
use crate::storage::Tables;

/// Whether the directory differs from the recorded one. A new system identifier does not count,
/// since `pg_upgrade` makes one only after a clean shutdown. Always false for a node that is alone,
/// which has no peer to catch up with.
///
/// Creation times count only if both are known, since a new kernel may begin or cease to report
/// them. A label that is gone may just have been deleted, but one that has appeared is a sign of a
/// copy, since most originals have none.
pub fn is_copy(tables: &Tables) -> bool {
    let sql = "SELECT EXISTS (SELECT FROM ring_store.data_directory JOIN pg_control_system()
                              USING (system_identifier)
                              WHERE timeline <> $1 OR made <> nullif($2, '')
                                 OR coalesce(backup, '') <> nullif($3, ''))";
    let [timeline, made, backup] = &description();
    !tables.cluster().is_alone()
        && spi::query(sql, (timeline.as_str(), made.as_str(), backup.as_str()), |rows| {
            rows[0].get::<bool>(1)
        })
}

/// Records the current data directory as this node's own.
pub fn adopt(_: &Tables) {
    xact::commit_durably();
    spi::execute("DELETE FROM ring_store.data_directory", ());
    let [timeline, made, backup] = &description();
    spi::execute(
        "INSERT INTO ring_store.data_directory
         SELECT system_identifier, $1, nullif($2, ''), nullif($3, '') FROM pg_control_system()",
        (timeline.as_str(), made.as_str(), backup.as_str()),
    );
}

/// The timeline, the creation time and the backup's label. A part that is unknown is empty.
///
/// The paths are relative to the data directory, which is every process's working directory. Not
/// every file system records creation times.
fn description() -> [String; 3] {
    let sql = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)";
    let timeline: String = spi::query(sql, (), |rows| rows[0].get(1));
    let label = fs::read("backup_label.old").unwrap_or_default();
    let start_of_backup = label.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let made = fs::metadata("PG_VERSION").and_then(|file| file.created()).ok();
    let made = made.and_then(|at| at.duration_since(UNIX_EPOCH).ok()).filter(|at| !at.is_zero());
    let made = made.map(|at| at.as_nanos().to_string()).unwrap_or_default();
    [timeline, made, start_of_backup.escape_ascii().to_string()]
}
