//! Tokens are frozen, and spread ids evenly over the slots.

mod seed;

use ring_core::document::token::{SLOTS, Token, slot_of, token};
use uuid::Uuid;

const SEED: u64 = 0x5107;

/// A chi-squared test, at five standard deviations.
#[track_caller]
fn assert_spread_evenly(id: impl FnMut(u64) -> Uuid) {
    const IDS_PER_SLOT: u64 = 64;
    let mut counts = vec![0_u64; SLOTS];
    for id in (0..IDS_PER_SLOT * SLOTS as u64).map(id) {
        counts[slot_of(token(&id))] += 1;
    }
    let squares = counts.iter().map(|n| n.abs_diff(IDS_PER_SLOT).pow(2));
    let chi_squared = squares.sum::<u64>() / IDS_PER_SLOT;
    let freedom = SLOTS as u64 - 1;
    assert!(
        chi_squared <= freedom + 5 * (2 * freedom).isqrt(),
        "chi-squared is {chi_squared} with {freedom} degrees of freedom"
    );
}

/// Stored data depends on these values, which come from an independent SipHash-2-4.
#[test]
fn tokens_and_their_slots_are_frozen() {
    let golden: [(&str, Token, usize); 5] = [
        ("00000000-0000-0000-0000-000000000000", 5467281897938315874, 3261),
        ("00000000-0000-0000-0000-000000000001", 8123429735838365399, 3851),
        ("00010203-0405-0607-0809-0a0b0c0d0e0f", -381807743351379308, 1963),
        ("0190b5a2-7c3e-7d41-9f08-5be2c61a44d7", -3865988888466286256, 1189),
        ("ffffffff-ffff-ffff-ffff-ffffffffffff", -5465681706915642364, 834),
    ];
    for (id, expected_token, expected_slot) in golden {
        assert_eq!(token(&id.parse().unwrap()), expected_token, "{id}");
        assert_eq!(slot_of(expected_token), expected_slot, "{id}");
    }
}

#[test]
fn slots_are_equal_ranges_in_token_order() {
    let width = (1_i128 << Token::BITS) / SLOTS as i128;
    for slot in 0..SLOTS {
        let first = i128::from(Token::MIN) + slot as i128 * width;
        for token in [first, first + width / 2, first + width - 1] {
            assert_eq!(slot_of(token.try_into().unwrap()), slot);
        }
    }
}

#[test]
fn random_ids_spread_evenly() {
    let mut rng = fastrand::Rng::with_seed(seed::mixed_with(SEED));
    assert_spread_evenly(|_| {
        uuid::Builder::from_random_bytes(rng.u128(..).to_be_bytes()).into_uuid()
    });
}

#[test]
fn sequential_ids_spread_evenly() {
    assert_spread_evenly(|n| {
        let (millis, counter) = (1_750_000_000_000 + n / 100, (n % 100) as u8);
        let tail = [0, 0, 0, 0, 0, 0, 0, 0, 0, counter];
        uuid::Builder::from_unix_timestamp_millis(millis, &tail).into_uuid()
    });
}
