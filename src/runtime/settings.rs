//! Defines the `ring.*` settings, which `_PG_init` registers, and gives the layers above their
//! values in the core's types. Values are read on each call, so that `SET` and a reload take
//! effect.

use std::ffi::CString;
use std::time::Duration;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum};
use ring_core::cluster::quorum::Level;
use ring_core::document::version::Micros;
use ring_core::ports::host::{LOCKS_BEFORE_ESCALATION, TimerKind};
use ring_core::ports::task_store::Policy;

use crate::pg;

#[derive(Clone, Copy, PostgresGucEnum)]
enum ReadLevel {
    #[name = c"one"]
    One,
    #[name = c"two"]
    Two,
    #[name = c"three"]
    Three,
    #[name = c"quorum"]
    Quorum,
    #[name = c"local_one"]
    LocalOne,
    #[name = c"local_quorum"]
    LocalQuorum,
    #[name = c"each_quorum"]
    EachQuorum,
    #[name = c"all"]
    All,
}

#[derive(Clone, Copy, PostgresGucEnum)]
enum WriteLevel {
    #[name = c"any"]
    Any,
    #[name = c"one"]
    One,
    #[name = c"two"]
    Two,
    #[name = c"three"]
    Three,
    #[name = c"quorum"]
    Quorum,
    #[name = c"local_one"]
    LocalOne,
    #[name = c"local_quorum"]
    LocalQuorum,
    #[name = c"each_quorum"]
    EachQuorum,
    #[name = c"all"]
    All,
}

static READ_LEVEL: GucSetting<ReadLevel> = GucSetting::<ReadLevel>::new(ReadLevel::Quorum);
static WRITE_LEVEL: GucSetting<WriteLevel> = GucSetting::<WriteLevel>::new(WriteLevel::Quorum);
static TIMEOUT_MILLIS: GucSetting<i32> = GucSetting::<i32>::new(5_000);
static MAINTENANCE_MILLIS: GucSetting<i32> = GucSetting::<i32>::new(10_000);
static PHI_THRESHOLD: GucSetting<f64> = GucSetting::<f64>::new(8.0);
static PEER_CONNINFO: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(Some(c""));
static ESCALATION_LOCKS: GucSetting<i32> = GucSetting::<i32>::new(LOCKS_BEFORE_ESCALATION as i32);
static READ_LEASES: GucSetting<bool> = GucSetting::<bool>::new(true);
static LOCAL_PLANS: GucSetting<bool> = GucSetting::<bool>::new(true);
static WHOLE_READS: GucSetting<bool> = GucSetting::<bool>::new(false);
static LEADERS_TIME: GucSetting<f64> = GucSetting::<f64>::new(0.0);
static ALLOW_FULL_SCAN: GucSetting<bool> = GucSetting::<bool>::new(true);
static ALLOW_RESURRECTION: GucSetting<bool> = GucSetting::<bool>::new(false);
static STANDALONE: GucSetting<bool> = GucSetting::<bool>::new(false);

static OUTBOX_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(1 << 20);
static STREAM_KILOBYTES: GucSetting<i32> = GucSetting::<i32>::new(100 << 10);
static TOMBSTONE_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(3600);
static LOG_RETENTION_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(7 * 86_400);

const HOUR_MILLIS: i32 = 3_600_000;

pub fn define() {
    GucRegistry::define_enum_guc(
        c"ring.read_consistency",
        c"How many replicas a read must hear from.",
        c"",
        &READ_LEVEL,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_enum_guc(
        c"ring.write_consistency",
        c"How many replicas must have a write on disk before it commits.",
        c"A write keeps the level of its statement.",
        &WRITE_LEVEL,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"ring.read_leases",
        c"Lets one replica answer a read at a strong level while it holds a lease.",
        c"Whether the answer is fresh then depends on the rates of the nodes' clocks.",
        &READ_LEASES,
        GucContext::Userset,
        GucFlags::default(),
    );
    pg::guc::define_for_planning(
        c"ring.enable_local_plans",
        c"Lets a node query its copies as an ordinary table, where they are the answer.",
        &LOCAL_PLANS,
    );
    pg::guc::define_for_planning(
        c"ring.require_whole_reads",
        c"Makes a read fail unless it sees each transaction whole.",
        &WHOLE_READS,
    );
    GucRegistry::define_int_guc(
        c"ring.timeout",
        c"The longest single wait on other nodes.",
        c"",
        &TIMEOUT_MILLIS,
        10,
        HOUR_MILLIS,
        GucContext::Userset,
        GucFlags::UNIT_MS,
    );
    GucRegistry::define_int_guc(
        c"ring.locks_before_escalation",
        c"How many row locks a transaction takes before it locks whole slots.",
        c"Each takes memory on the node that keeps it.",
        &ESCALATION_LOCKS,
        1000,
        i32::MAX,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_int_guc(
        c"ring.maintenance_interval",
        c"How long repair, purge and the sweeper rest between their turns.",
        c"",
        &MAINTENANCE_MILLIS,
        100,
        24 * HOUR_MILLIS,
        GucContext::Sighup,
        GucFlags::UNIT_MS,
    );
    GucRegistry::define_int_guc(
        c"ring.outbox_limit",
        c"How much disk the writes that are owed to other nodes may take.",
        c"Past it, a repair brings them instead.",
        &OUTBOX_KILOBYTES,
        1 << 10,
        i32::MAX,
        GucContext::Sighup,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"ring.stream_limit",
        c"How much is copied each second to a node that joins, or that lacks most of a range.",
        c"",
        &STREAM_KILOBYTES,
        64,
        i32::MAX,
        GucContext::Sighup,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"ring.tombstone_min_age",
        c"How long a tombstone stays at least.",
        c"No value can bring a deleted document back.",
        &TOMBSTONE_SECONDS,
        0,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_S,
    );
    GucRegistry::define_int_guc(
        c"ring.sweep_log_retention",
        c"How long what the sweeper removed can be put back.",
        c"",
        &LOG_RETENTION_SECONDS,
        1,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_S,
    );
    GucRegistry::define_float_guc(
        c"ring.phi_threshold",
        c"The suspicion at which a silent node is marked down.",
        c"Higher values wait longer.",
        &PHI_THRESHOLD,
        1.0,
        1000.0,
        GucContext::Sighup,
        GucFlags::default(),
    );
    GucRegistry::define_float_guc(
        c"ring.leaders_time",
        c"How a local plan tells its parallel workers the time.",
        c"",
        &LEADERS_TIME,
        0.0,
        f64::MAX,
        GucContext::Suset,
        GucFlags::NO_SHOW_ALL | GucFlags::NO_RESET_ALL,
    );
    GucRegistry::define_string_guc(
        c"ring.peer_conninfo",
        c"More libpq options for connections to other nodes, such as passfile and sslmode.",
        c"",
        &PEER_CONNINFO,
        GucContext::Sighup,
        GucFlags::SUPERUSER_ONLY,
    );
    GucRegistry::define_bool_guc(
        c"ring.allow_full_scan",
        c"Allows queries that no id, key or partition narrows.",
        c"",
        &ALLOW_FULL_SCAN,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"ring.allow_resurrection",
        c"Lets ring.force_new_cluster unite backups between which a purge may have run.",
        c"Documents that were deleted and purged between them come back.",
        &ALLOW_RESURRECTION,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"ring.standalone",
        c"Keeps the node from all other nodes, and from changing, for looking into a backup.",
        c"",
        &STANDALONE,
        GucContext::Postmaster,
        GucFlags::default(),
    );
    pg::guc::reserve_prefix(c"ring");
}

pub fn read_level() -> Level {
    match READ_LEVEL.get() {
        ReadLevel::One => Level::One,
        ReadLevel::Two => Level::Two,
        ReadLevel::Three => Level::Three,
        ReadLevel::Quorum => Level::Quorum,
        ReadLevel::LocalOne => Level::LocalOne,
        ReadLevel::LocalQuorum => Level::LocalQuorum,
        ReadLevel::EachQuorum => Level::EachQuorum,
        ReadLevel::All => Level::All,
    }
}

pub fn write_level() -> Level {
    match WRITE_LEVEL.get() {
        WriteLevel::Any => Level::Any,
        WriteLevel::One => Level::One,
        WriteLevel::Two => Level::Two,
        WriteLevel::Three => Level::Three,
        WriteLevel::Quorum => Level::Quorum,
        WriteLevel::LocalOne => Level::LocalOne,
        WriteLevel::LocalQuorum => Level::LocalQuorum,
        WriteLevel::EachQuorum => Level::EachQuorum,
        WriteLevel::All => Level::All,
    }
}

pub fn locks_before_escalation() -> usize {
    ESCALATION_LOCKS.get() as usize
}

pub fn read_leases() -> bool {
    READ_LEASES.get()
}

pub fn enable_local_plans() -> bool {
    LOCAL_PLANS.get()
}

pub fn require_whole_reads() -> bool {
    WHOLE_READS.get()
}

/// Parallel workers get a copy of all settings, and of nothing else that is ours.
pub fn set_leaders_time(time: Micros) {
    pg::guc::set_local(c"ring.leaders_time", &CString::new(time.to_string()).unwrap_or_default());
}

pub fn leaders_time() -> Micros {
    LEADERS_TIME.get() as Micros
}

pub fn allow_resurrection() -> bool {
    ALLOW_RESURRECTION.get()
}

pub fn allow_full_scan() -> bool {
    ALLOW_FULL_SCAN.get()
}

pub fn is_standalone() -> bool {
    STANDALONE.get()
}

pub fn timeout() -> Duration {
    Duration::from_millis(TIMEOUT_MILLIS.get().unsigned_abs().into())
}

/// How long a fixed timer lasts. Only the tests' build can make that differ from `usual`.
pub fn scaled(kind: TimerKind, usual: Duration) -> Duration {
    #[cfg(feature = "testing")]
    return super::testing::scaled(kind, usual);
    #[cfg(not(feature = "testing"))]
    {
        let _ = kind;
        usual
    }
}

pub fn policy() -> Policy {
    let seconds =
        |setting: &GucSetting<i32>| Duration::from_secs(setting.get().unsigned_abs().into());
    Policy {
        interval: Duration::from_millis(MAINTENANCE_MILLIS.get().unsigned_abs().into()),
        tombstone_min_age: seconds(&TOMBSTONE_SECONDS),
        stream_bytes_per_second: u64::from(STREAM_KILOBYTES.get().unsigned_abs()) << 10,
        log_retention: seconds(&LOG_RETENTION_SECONDS),
    }
}

pub fn outbox_limit() -> u64 {
    u64::from(OUTBOX_KILOBYTES.get().unsigned_abs()) << 10
}

pub fn phi_threshold() -> f64 {
    PHI_THRESHOLD.get()
}

pub fn peer_conninfo() -> CString {
    PEER_CONNINFO.get().unwrap_or_default()
}

/// Settings for the processes that serve requests, overriding those of their database or role. The
/// short lock timeout keeps one locked row from holding up a connection that many requests share.
pub const SERVING: [(&str, &str); 9] = [
    ("standard_conforming_strings", "on"),
    ("lock_timeout", "200ms"),
    ("statement_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("search_path", "pg_catalog"),
    ("client_min_messages", "error"),
    ("client_connection_check_interval", "1s"),
];
