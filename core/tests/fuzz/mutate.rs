//! Damage to valid encodings, most of it field by field, so that much of the result still decodes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use postcard::ser_flavors::Flavor;
use ring_core::document::codec;
use ring_core::document::token::SLOTS;
use serde::Serialize;

const TEXTS: [&str; 22] = [
    "",
    "\0",
    "ring\0",
    "pg_catalog",
    "\n",
    "'; SELECT 1; --",
    "\"",
    "\\",
    "a,b",
    "é",
    "{",
    "{}",
    "{\"a\": }",
    "{\"\\ud800\": 1}",
    "{\"\\u0000\": 1}",
    "[",
    "[1, [2]]",
    " 1",
    "1e999999999",
    "-0.0",
    "null",
    "$.a",
];
const LONGEST_RUN: usize = 12;

/// Runs `case` with one seed after another: `usual` of them, unless the environment says otherwise.
pub fn each_case(usual: u64, mut case: impl FnMut(&mut Rng)) {
    let setting = |name| Some(std::env::var(name).ok()?.parse::<u64>().expect(name));
    let first = setting("PG_RING_FUZZ_SEED").unwrap_or(0);
    for seed in first..first + setting("PG_RING_FUZZ_CASES").unwrap_or(usual) {
        let result = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(result.is_ok(), "this failed with PG_RING_FUZZ_SEED={seed}");
    }
}

/// An encoding, cut where postcard wrote one number, tag or string after another.
#[derive(Clone, Default)]
pub struct Tokens(Vec<Vec<u8>>);

impl Flavor for Tokens {
    type Output = Tokens;

    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.try_extend(&[byte])
    }

    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.push(bytes.into());
        Ok(())
    }

    /// Most of a ring's slots become one token, or they would take nearly all the damage.
    fn finalize(mut self) -> postcard::Result<Tokens> {
        let mut at = 0;
        while at + SLOTS < self.0.len() {
            if self.0[at] == number(SLOTS as u64) {
                let slots = self.0.drain(at + 3..=at + SLOTS).flatten().collect();
                self.0.insert(at + 3, slots);
            }
            at += 1;
        }
        Ok(self)
    }
}

impl Tokens {
    pub fn of(value: &impl Serialize) -> Tokens {
        postcard::serialize_with_flavor(value, Tokens::default()).unwrap()
    }

    pub fn damaged(&self, rng: &mut Rng) -> Vec<u8> {
        let mut tokens = self.clone();
        for _ in 0..rng.choice([1, 1, 1, 2, 2, 4]).unwrap() {
            tokens.damage(rng);
        }
        let mut bytes = tokens.0.concat();
        if rng.u8(..16) == 0 {
            bytes.truncate(rng.usize(..=bytes.len()));
        }
        bytes
    }

    fn damage(&mut self, rng: &mut Rng) {
        let tokens = &mut self.0;
        let at = rng.usize(..tokens.len());
        let value: u64 = codec::decode(&tokens[at]).unwrap_or(0);
        let run = at + 1..tokens.len().min(at + 1 + rng.usize(..=LONGEST_RUN));
        let is_text = tokens.get(at + 1).is_some_and(|next| next.len() as u64 == value);
        match rng.u8(..8) {
            0..=3 if is_text => {
                let text = if rng.bool() { text(rng).into() } else { edited(&tokens[at + 1], rng) };
                (tokens[at], tokens[at + 1]) = (number(text.len() as u64), text);
            }
            0 | 1 => tokens[at] = number(edge(rng)),
            2 => tokens[at] = number(rng.u64(..32)),
            3 => tokens[at] = tokens[rng.usize(..tokens.len())].clone(),
            // If that was a count, and the run is an element, the list is one shorter or one longer.
            4 | 5 => {
                tokens[at] = number(value.saturating_sub(1));
                tokens.drain(run);
            }
            6 => {
                tokens[at] = number(value.saturating_add(1));
                tokens.splice(run.start..run.start, tokens[run].to_vec());
            }
            _ => tokens[at] = edited(&tokens[at], rng),
        }
    }
}

pub fn text(rng: &mut Rng) -> String {
    let text = rng.choice(TEXTS).unwrap();
    text.repeat(rng.choice([1, 1, 1, 1, 2, 100]).unwrap())
}

/// With a few bytes replaced, removed or added.
pub fn edited(bytes: &[u8], rng: &mut Rng) -> Vec<u8> {
    let start = rng.usize(..=bytes.len());
    let end = bytes.len().min(start + rng.usize(..3));
    let new = match rng.u8(..4) {
        0 => Vec::new(),
        1 => vec![rng.u8(..)],
        2 => vec![*rng.choice(b"{}[]\",:.\\ 09-e").unwrap()],
        _ => text(rng).into(),
    };
    [&bytes[..start], &new, &bytes[end..]].concat()
}

fn edge(rng: &mut Rng) -> u64 {
    let bits = rng.choice([0, 1, 5, 12, 16, 31, 32, 62, 63, 64, 64]).unwrap();
    1u64.checked_shl(bits).unwrap_or(0).wrapping_sub(rng.u64(..=1))
}

fn number(value: u64) -> Vec<u8> {
    codec::encode(&value).into()
}
