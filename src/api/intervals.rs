//! Converts the `interval` arguments and results of the SQL functions. Months differ in length, so
//! an interval with months is either added to a timestamp by Postgres, or refused.

use std::time::Duration;

use pgrx::datum::Interval;
use ring_core::document::version::{Micros, NEVER};

use crate::pg::{os, time};
use crate::runtime::error::{bad_argument, required};

pub fn duration(timeout: Option<Interval>) -> Duration {
    let now = os::wall_clock();
    let left = time::plus(now, required(timeout, "timeout")).checked_sub(now);
    Duration::from_micros(left.unwrap_or_else(|| refuse_negative("timeout")))
}

/// When a document with this `ttl` expires.
pub fn expiry(ttl: Interval) -> Micros {
    let now = os::wall_clock();
    match time::plus(now, ttl) {
        at if at < now => refuse_negative("ttl"),
        at if at == now => refuse_zero_ttl(),
        at => at,
    }
}

/// The length of an interval that is stored, and applied later on any node. A day counts as 24
/// hours, and months are refused.
pub fn micros(interval: Interval, name: &str) -> Micros {
    let micros = interval.as_micros();
    if micros < 0 {
        refuse_negative(name);
    }
    if interval.months() != 0 && micros < NEVER.into() {
        bad_argument(format!("{name} must not have months or years, whose length varies"))
            .hint("Give it in days, such as '30 days' or '365 days'.")
            .raise();
    }
    micros.min(NEVER.into()) as Micros
}

/// The length of a collection's default `ttl`, which must not be zero.
pub fn time_to_live(ttl: Interval) -> Micros {
    match micros(ttl, "ttl") {
        0 => refuse_zero_ttl(),
        ttl => ttl,
    }
}

pub fn interval(micros: Micros) -> Interval {
    const DAY: Micros = 86_400_000_000;
    Interval::new(0, (micros / DAY) as i32, (micros % DAY) as i64).expect("the parts have one sign")
}

fn refuse_negative(name: &str) -> ! {
    bad_argument(format!("{name} must not be negative")).raise()
}

fn refuse_zero_ttl() -> ! {
    bad_argument("ttl must be more than zero").raise()
}
