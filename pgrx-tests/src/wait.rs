//! Waits for conditions. Tests use these and never sleep for a fixed time, which would be slow on a
//! fast machine and flaky on a busy one.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Generous, since only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Waits until `condition` holds. `what` completes the sentence "gave up waiting until …".
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    eventually_within(PATIENCE, what, condition);
}

/// As [`eventually`], for a test in which the time limit matters.
#[track_caller]
pub fn eventually_within(limit: Duration, what: &str, condition: impl FnMut() -> bool) {
    assert!(poll(limit, condition), "gave up waiting until {what}, after {limit:?}");
}

/// Waits until `actual` returns `expected`. A failure shows the last value.
#[track_caller]
pub fn eventually_eq<A, E>(what: &str, expected: E, mut actual: impl FnMut() -> A)
where
    A: PartialEq<E> + Debug,
    E: Debug,
{
    if !poll(PATIENCE, || actual() == expected) {
        assert_eq!(actual(), expected, "gave up waiting until {what}");
    }
}

/// Whether `condition` came to hold within `limit`.
pub fn poll(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    let mut pause = FIRST_PAUSE;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    true
}
