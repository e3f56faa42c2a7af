//! Points in time, between Postgres's count from 2000 and ours from 1970.

use pgrx::datum::TimestampWithTimeZone;
use ring_core::version::{Micros, NEVER};

const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

pub fn to_sql(time: Micros) -> TimestampWithTimeZone {
    (time < NEVER)
        .then(|| TimestampWithTimeZone::try_from(time as i64 - POSTGRES_EPOCH_MICROS).ok())
        .flatten()
        .unwrap_or(TimestampWithTimeZone::positive_infinity())
}

/// `infinity` is [`NEVER`], and all before 1970 is its first instant.
pub fn from_sql(time: TimestampWithTimeZone) -> Micros {
    i64::from(time).saturating_add(POSTGRES_EPOCH_MICROS).max(1) as Micros
}
