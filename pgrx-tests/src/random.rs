//! Seeded randomness for tests, so that a failure can be repeated. `PG_RING_TEST_SEED` sets the
//! seed.

use std::env;
use std::sync::{LazyLock, Mutex};

use fastrand::Rng;

/// A new generator. Each test has a process of its own, so it gets the same generators in every
/// run, and only which thread gets which can vary.
pub fn random() -> Rng {
    static SOURCE: LazyLock<Mutex<Rng>> = LazyLock::new(|| {
        let parse = |text: String| text.parse().expect("PG_RING_TEST_SEED is a number");
        Mutex::new(Rng::with_seed(env::var("PG_RING_TEST_SEED").map_or(1, parse)))
    });
    SOURCE.lock().expect("no holder panics").fork()
}
