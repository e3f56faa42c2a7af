//! Checks a `jsonb` value's printed size and depth against the document limits, without printing
//! it. `pg::jsonb` and `api::conflicts` call it on users' values. The count must match Postgres's
//! printer, or the limit would be wrong.
//!
//! A few stored bytes can print as gigabytes (`1e131071` is 131 kB), and Postgres's iterator and
//! printer need seconds for millions of small values. So this reads the stored form, which
//! `utils/jsonb.h` and `numeric.c` describe. Because of `pg_upgrade`, it is the same in every
//! version.

use ring_core::document::json::{MAX_DOCUMENT_BYTES, MAX_DOCUMENT_DEPTH};

use super::jsonb::BadDocument;

/// A value whose stored form is larger than this is certainly past the limit. The worst ratio is
/// that of a digit in an array, which takes 12 stored bytes for 3 of text.
pub const MOST_STORED_BYTES: usize = 5 * MAX_DOCUMENT_BYTES;

const WORD: usize = 4;
/// The bits that hold the count in a container's header, and the length or end offset in an entry.
const SIZE_BITS: u32 = 0x0FFF_FFFF;
const IS_SCALAR: u32 = 0x1000_0000;
const IS_OBJECT: u32 = 0x2000_0000;
const HAS_END_FOR_LENGTH: u32 = 0x8000_0000;

/// Checks the bytes after a value's length word, as if the value were nested `depth` levels deep.
pub fn check(stored: &[u8], depth: usize) -> Result<(), BadDocument> {
    container(stored, depth, &mut Room(MAX_DOCUMENT_BYTES))
}

pub fn check_string(text: &str) -> Result<(), BadDocument> {
    string(text.as_bytes(), &mut Room(MAX_DOCUMENT_BYTES))
}

/// The bytes of text that the limit still allows.
struct Room(usize);

impl Room {
    fn take(&mut self, bytes: usize) -> Result<(), BadDocument> {
        self.0 = self.0.checked_sub(bytes).ok_or(BadDocument::TooLarge)?;
        Ok(())
    }
}

/// Counts an array or an object: a header, an entry for each key and value, and then their
/// contents.
fn container(stored: &[u8], depth: usize, room: &mut Room) -> Result<(), BadDocument> {
    let (words, _) = stored.as_chunks::<WORD>();
    let header = u32::from_ne_bytes(words[0]);
    let count = (header & SIZE_BITS) as usize * if header & IS_OBJECT == 0 { 1 } else { 2 };
    if header & IS_SCALAR == 0 {
        if depth >= MAX_DOCUMENT_DEPTH {
            return Err(BadDocument::TooDeep);
        }
        // Two brackets, and ", " or ": " between any two entries.
        room.take(2 * count.max(1))?;
    }
    let (contents, mut start) = (&stored[WORD * (1 + count)..], 0);
    for &entry in &words[1..=count] {
        let entry = u32::from_ne_bytes(entry);
        let size = (entry & SIZE_BITS) as usize;
        let end = if entry & HAS_END_FOR_LENGTH == 0 { start + size } else { size };
        let aligned = || &contents[start.next_multiple_of(WORD)..end];
        match entry >> 28 & 7 {
            0 => string(&contents[start..end], room),
            1 => room.take(number_bytes(aligned())),
            2 => room.take("false".len()),
            3 => room.take("true".len()),
            4 => room.take("null".len()),
            _ => container(aligned(), depth + 1, room),
        }?;
        start = end;
    }
    Ok(())
}

fn string(text: &[u8], room: &mut Room) -> Result<(), BadDocument> {
    room.take(text.len() + 2)?;
    let added_by_escape = |byte: &u8| match byte {
        b'"' | b'\\' | b'\x08' | b'\x0c' | b'\n' | b'\r' | b'\t' => 1,
        ..b' ' => 5,
        _ => 0,
    };
    room.take(text.iter().map(added_by_escape).sum())
}

/// The printed length of a `numeric`. It is stored as a length, a short or long header, and digits
/// in base 10,000. The weight is the first digit's exponent, and the scale is how many decimal
/// places are printed.
fn number_bytes(stored: &[u8]) -> usize {
    let short_length_bit = if cfg!(target_endian = "little") { 0x01 } else { 0x80 };
    let length_bytes = if stored[0] & short_length_bit == 0 { WORD } else { 1 };
    let (words, _) = stored[length_bytes..].as_chunks::<2>();
    let header = u16::from_ne_bytes(words[0]);
    let (is_negative, scale, weight, digits) = if header & 0x8000 == 0 {
        (header & 0x4000 != 0, header & 0x3FFF, i16::from_ne_bytes(words[1]), &words[2..])
    } else {
        let weight = (header & 0x3F).cast_signed() - (header & 0x40).cast_signed();
        (header & 0x2000 != 0, header >> 7 & 0x3F, weight, &words[1..])
    };
    let whole = match (usize::try_from(weight), digits.first()) {
        (Ok(weight), Some(&first)) => {
            4 * weight + 1 + u16::from_ne_bytes(first).checked_ilog10().unwrap_or(0) as usize
        }
        _ => 1,
    };
    usize::from(is_negative) + whole + usize::from(scale) + usize::from(scale > 0)
}
