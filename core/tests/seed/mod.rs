//! Where the randomness of the property tests comes from.

/// The same in every run, unless `PG_RING_TEST_SEED` says otherwise.
pub fn mixed_with(usual: u64) -> u64 {
    let parse = |text: String| text.parse::<u64>().expect("PG_RING_TEST_SEED is a number");
    // Shifted, so that tests which count up from their seed get cases of their own with each.
    usual ^ std::env::var("PG_RING_TEST_SEED").map_or(0, parse).rotate_left(32)
}
