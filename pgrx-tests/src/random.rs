//! The choices of a test's clients, which `PG_RING_TEST_SEED` decides.

use std::env;
use std::sync::{LazyLock, Mutex};

use fastrand::Rng;

/// Each test has a process of its own, and so the same choices in every run. Only their order among
/// its threads varies.
pub fn random() -> Rng {
    static SOURCE: LazyLock<Mutex<Rng>> = LazyLock::new(|| {
        let parse = |text: String| text.parse().expect("PG_RING_TEST_SEED is a number");
        Mutex::new(Rng::with_seed(env::var("PG_RING_TEST_SEED").map_or(1, parse)))
    });
    SOURCE.lock().expect("no holder panics").fork()
}
