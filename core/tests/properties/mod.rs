//! What the property tests share.

use proptest::test_runner::{Config, RngSeed};

pub fn config() -> Config {
    let rng_seed = RngSeed::Fixed(crate::seed::mixed_with(0x3e76e));
    Config { cases: 3000, rng_seed, failure_persistence: None, ..Config::default() }
}
