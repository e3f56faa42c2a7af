//! Exact decimals, added as Postgres's `numeric` adds them.
//!
//! Counters are made of these. A sum must not depend on the order of its terms, as it would with
//! floats, or replicas would disagree on a counter's value.

use bigdecimal::BigDecimal;
use serde::{Deserialize, Serialize};

/// The most characters in one increment.
pub const MAX_STEP_LENGTH: usize = 1000;
/// The most characters in a counter's starting value. It is far enough below the 131,072 digits of
/// a `numeric` that no sum of increments reaches that limit.
pub const MAX_NUMBER_LENGTH: usize = 100_000;
/// The most characters in any [`Number`], which no sum reaches. The limit exists because parsing
/// takes quadratic time, and cannot be cancelled.
const LONGEST: usize = 2 * MAX_NUMBER_LENGTH;

/// Digits, with a sign and a fraction if it has them: the way Postgres prints a number.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Number(String);

#[derive(Debug, thiserror::Error)]
#[error("not a plain decimal number")]
pub struct NotANumber;

impl TryFrom<String> for Number {
    type Error = NotANumber;

    fn try_from(text: String) -> Result<Self, NotANumber> {
        (text.len() <= LONGEST && is_decimal(&text)).then_some(Number(text)).ok_or(NotANumber)
    }
}

fn is_decimal(text: &str) -> bool {
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    text.strip_prefix('-').unwrap_or(text).splitn(2, '.').all(is_digits)
}

/// Strips the zeros that end a decimal's fraction, which are all that can differ between equal
/// decimals. Other text is returned unchanged.
pub fn without_trailing_zeros(text: &str) -> &str {
    if text.contains('.') && is_decimal(text) {
        text.trim_end_matches('0').trim_end_matches('.')
    } else {
        text
    }
}

impl Number {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The exact sum, with as many decimal places as the term with the most.
    pub fn sum<'n>(terms: impl IntoIterator<Item = &'n Number>) -> Number {
        let (mut whole, mut rest, mut places) = (0i128, BigDecimal::default(), 0);
        for Number(text) in terms {
            // Nearly every step is a small integer, and a hot counter adds them up again and again.
            match text.parse::<i64>() {
                Ok(small) => whole += i128::from(small),
                Err(_) => {
                    let term: BigDecimal = text.parse().expect("it is a decimal");
                    places = term.fractional_digit_count().max(places);
                    rest += term;
                }
            }
        }
        Number((rest + BigDecimal::from(whole)).with_scale(places).to_plain_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_keep_every_digit_and_the_most_places() {
        for (terms, expected) in [
            (vec!["0.1", "0.2"], "0.3"),
            (vec!["1.50", "-1.5"], "0.00"),
            (vec!["-0.001", "0"], "-0.001"),
            (vec!["9223372036854775807", "9223372036854775807", "1"], "18446744073709551615"),
            (
                vec!["100000000000000000000000", "0.0000000001"],
                "100000000000000000000000.0000000001",
            ),
        ] {
            let terms: Vec<Number> = terms.into_iter().map(|term| Number(term.into())).collect();
            assert_eq!(Number::sum(&terms).as_str(), expected);
        }
    }

    #[test]
    fn only_what_postgres_prints_is_a_number() {
        assert!(!["", "-", "1e9", "NaN", "1.", ".5", "1.2.3", "+1"].into_iter().any(is_decimal));
    }
}
