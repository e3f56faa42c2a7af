//! Converts points in time between Postgres, which counts microseconds from 2000, and the core,
//! which counts from 1970. `infinity` corresponds to [`NEVER`]. The SQL functions and the
//! table's rows use it.

pub mod timeout;

use pgrx::datum::{Interval, TimestampWithTimeZone};
use pgrx::{IntoDatum, pg_sys};
use ring_core::document::version::{Micros, NEVER};

const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;
/// About 285,000 years. Postgres's times end a little later.
const LONGEST_INTERVAL_MICROS: i128 = 9_000_000_000_000_000_000;

pub fn to_sql(time: Micros) -> TimestampWithTimeZone {
    (time < NEVER)
        .then(|| TimestampWithTimeZone::try_from(time as i64 - POSTGRES_EPOCH_MICROS).ok())
        .flatten()
        .unwrap_or(TimestampWithTimeZone::positive_infinity())
}

/// `infinity` becomes [`NEVER`], and any time before 1970 becomes the first microsecond of 1970.
pub fn from_sql(time: TimestampWithTimeZone) -> Micros {
    i64::from(time).saturating_add(POSTGRES_EPOCH_MICROS).max(1) as Micros
}

/// Adds an interval as SQL's `+` does, in the session's time zone. An interval too long for
/// Postgres's calendar gives [`NEVER`].
pub fn plus(time: Micros, interval: Interval) -> Micros {
    match interval.as_micros() {
        LONGEST_INTERVAL_MICROS.. => return NEVER,
        micros if micros < -i128::from(time) => return 0,
        _ => {}
    }
    let terms = [to_sql(time).into_datum(), interval.into_datum()];
    // SAFETY: the function takes these two types, and returns a time.
    from_sql(
        unsafe { pgrx::direct_function_call(pg_sys::timestamptz_pl_interval, &terms) }
            .expect("a sum is not null"),
    )
}
