//! The table `increments`, which archives the older increments that a counter's copy no longer
//! lists. [`ring_core::replica::archive`] uses it through `Store`. Whatever removes a copy must
//! remove its chunks too, with [`FORGET_GONE`], or they would be left behind.

use std::ops::Range;

use ring_core::document::identity::derived_id;
use ring_core::document::operations::Chunk;
use ring_core::ports::store::ChunkStack;
use ring_core::stored::Stored;

use crate::pg::{spi, sql_id};
use crate::runtime::error::OrRaise;

const OF_STACK: &str = "collection = $1 AND token = $2 AND id = $3 AND field = $4";

/// A fixed-size id for a field, whose name may be too long for an index entry.
pub(super) fn field_id(name: &str) -> uuid::Uuid {
    derived_id("field", &name)
}

/// A statement that removes the chunks of the copies in `gone`, which has their `token`, `id` and
/// `operated_at`. The collection is the fourth parameter.
pub(super) const FORGET_GONE: &str = "DELETE FROM ring_store.increments AS chunk USING gone
     WHERE (chunk.collection, chunk.token, chunk.id) = ($4, gone.token, gone.id)
       AND gone.operated_at < 9223372036854775807";

pub(super) fn read(
    ChunkStack { collection, key, field }: ChunkStack,
    numbers: Range<u64>,
) -> Vec<Chunk> {
    let sql = format!(
        "SELECT chunk FROM ring_store.increments
         WHERE {OF_STACK} AND number >= $5 AND number < $6 ORDER BY number"
    );
    let (id, field) = (sql_id(key.id), sql_id(field_id(field)));
    let arguments =
        (collection.0 as i64, key.token, id, field, numbers.start as i64, numbers.end as i64);
    spi::rows(&sql, arguments, |row| Chunk::from_stored(&row.get::<Vec<u8>>(1)).or_raise())
}

pub(super) fn write(
    ChunkStack { collection, key, field }: ChunkStack,
    first_number: u64,
    chunks: &[Chunk],
) {
    let (collection, id, field) = (collection.0 as i64, sql_id(key.id), sql_id(field_id(field)));
    let first_number = first_number as i64;
    spi::execute(
        &format!("DELETE FROM ring_store.increments WHERE {OF_STACK} AND number >= $5"),
        (collection, key.token, id, field, first_number),
    );
    let chunks: Vec<Vec<u8>> = chunks.iter().map(|chunk| chunk.to_stored().into()).collect();
    spi::execute(
        "INSERT INTO ring_store.increments
         SELECT $1, $2, $3, $4, $5 + position - 1, chunk
         FROM unnest($6) WITH ORDINALITY AS new (chunk, position)",
        (collection, key.token, id, field, first_number, chunks),
    );
}
