//! Documents, drawn from so few values that most filters match some and not all.
//!
//! `k`, `p` and `login` follow from a document's number and never change. Any other field may be
//! absent. `n`, `price`, `flag` and `o.x` can be cast whenever a query runs, and `v` is anything.

use fastrand::Rng;

pub const PARTITIONS: usize = 7;
pub const FIELDS: [&str; 7] = ["n", "price", "flag", "s", "tags", "o", "v"];

/// Fields on which every unguarded cast throws.
pub const SPOILED: &str = r#"{"n": "oops", "price": [], "flag": 7, "o": {"x": "1e"}}"#;

const WORDS: [&str; 10] = ["open", "closed", "Open", "opal", "", "it's", "é", "10", "a_b", "null"];
const TAGS: [&str; 4] = ["red", "green", "blue", "open"];
const ANYTHING: [&str; 16] = [
    "null",
    "1",
    "1.0",
    "2",
    "-1.5",
    "12345678901234567890.5",
    r#""1""#,
    r#""open""#,
    r#""true""#,
    "true",
    "false",
    "[]",
    r#"[1, "open"]"#,
    "[[1]]",
    "{}",
    r#"{"x": 1, "0": 2}"#,
];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn integer(rng: &mut Rng) -> String {
    rng.i32(-2..12).to_string()
}

/// Quarters with two decimals: their sums are exact as floats, and equal ones print alike.
pub fn price(rng: &mut Rng) -> String {
    format!("{:.2}", f64::from(rng.i32(-4..20)) / 4.0)
}

pub fn word(rng: &mut Rng) -> String {
    pick(rng, &WORDS).to_owned()
}

pub fn tag(rng: &mut Rng) -> String {
    pick(rng, &TAGS).to_owned()
}

pub fn field_name(rng: &mut Rng) -> String {
    pick(rng, &FIELDS).to_owned()
}

/// JSON that this field may hold.
pub fn value(rng: &mut Rng, field: &str) -> String {
    match field {
        "n" => integer(rng),
        "price" => price(rng),
        "flag" => rng.bool().to_string(),
        "s" if rng.u8(..10) == 0 => "null".to_owned(),
        "s" => format!("\"{}\"", word(rng)),
        "tags" => format!("{:?}", (0..rng.u8(..4)).map(|_| tag(rng)).collect::<Vec<_>>()),
        "o" if rng.bool() => format!(r#"{{"x": {}}}"#, integer(rng)),
        "o" => format!(r#"{{"x": {}, "y": {{"z": "{}"}}}}"#, integer(rng), word(rng)),
        _ => pick(rng, &ANYTHING).to_owned(),
    }
}

fn members(rng: &mut Rng, fields: &[&str]) -> String {
    let members = fields.iter().map(|field| format!("\"{field}\": {}", value(rng, field)));
    members.collect::<Vec<_>>().join(", ")
}

/// An object with these fields.
pub fn object(rng: &mut Rng, fields: &[&str]) -> String {
    format!("{{{}}}", members(rng, fields))
}

/// An object with one field or two.
pub fn fragment(rng: &mut Rng) -> String {
    let fields: Vec<_> = (0..pick(rng, &[1, 1, 2])).map(|_| pick(rng, &FIELDS)).collect();
    object(rng, &fields)
}

/// The members that make up the keys of document number `k`.
pub fn identity(k: usize) -> String {
    format!(r#""k": {k}, "p": {}, "login": {{"code": "c{k}"}}"#, k % PARTITIONS)
}

pub fn document(rng: &mut Rng, k: usize) -> String {
    let fields: Vec<_> = FIELDS.into_iter().filter(|_| rng.u8(..6) > 0).collect();
    let separator = if fields.is_empty() { "" } else { ", " };
    format!("{{{}{separator}{}}}", identity(k), members(rng, &fields))
}
