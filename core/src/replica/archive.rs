//! A replica's store of the increments that its copies do not list: for each field a stack of
//! numbered chunks, of which only the top few are ever touched while all is well.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use crate::cluster::state::CollectionId;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::operations::{Chunk, Journal};
use crate::ports::store::{ChunkStack, Store};
use crate::protocol::copies::{Copy, Depth, Select};

/// A copy and its chunks are read one after the other, and a merge may come in between.
const MOST_READINGS: usize = 8;

/// Lists this many more chunks. False if the archive no longer fits the journal.
fn lengthen(store: &impl Store, stack: ChunkStack, journal: &mut Journal, chunks: u64) -> bool {
    let top = journal.archived_chunks();
    let wanted = top.saturating_sub(chunks)..top;
    wanted.is_empty()
        || (store.archived(stack, wanted.clone()).into_iter().rev().all(|it| journal.lengthen(it))
            && journal.archived_chunks() == wanted.start)
}

/// Lists more of a copy's increments. It may be replaced by a later one.
pub fn deepen(store: &impl Store, collection: CollectionId, copy: &mut Copy, depth: Depth) {
    let key = copy.key;
    let deepen_field = |(field, journal): (&String, &mut Journal)| {
        let (stack, mut chunks) = (ChunkStack { collection, key, field }, 1);
        let mut fits = lengthen(store, stack, journal, depth.chunks);
        while fits && journal.older.as_ref().is_some_and(|older| older.last.time > depth.since) {
            fits = lengthen(store, stack, journal, chunks);
            chunks *= 2;
        }
        fits
    };
    for _ in 0..MOST_READINGS {
        if copy.versions.operations.iter_mut().all(deepen_field) {
            return;
        }
        store.visit(collection, &Select::Keys(vec![key]), &mut |_, versions, content| {
            (copy.versions, copy.content) = (versions, copy.content.as_ref().map(|_| content()));
            ControlFlow::Break(())
        });
    }
}

/// Merges into a locked copy, and brings its archive up to date. `incoming` lists all that it has.
/// None if that changes nothing.
pub fn merge(
    store: &impl Store,
    collection: CollectionId,
    key: Key,
    mut stored: Document,
    incoming: Document,
) -> Option<Document> {
    let before = stored.versions.clone();
    let mut chunks = 1;
    while let Some(field) = stored.versions.inexact_field(&incoming.versions) {
        let journal = stored.versions.operations.get_mut(&field).expect("only it has a tally");
        let is_whole =
            lengthen(store, ChunkStack { collection, key, field: &field }, journal, chunks);
        assert!(is_whole, "the archive of document {} lacks increments", key.id);
        chunks = chunks.saturating_mul(2);
    }
    let mut merged = stored.merge(incoming);
    let mut added = merged.versions.shorten();
    if merged.versions == before {
        return None;
    }
    for field in before.operations.iter().filter(|(_, its)| its.older.is_some()).map(|it| it.0) {
        added.entry(field.clone()).or_default();
    }
    added.retain(|field, _| {
        let [old, new] =
            [&before, &merged.versions].map(|it| it.operations.get(field)?.older.as_ref());
        old != new
    });
    save(store, collection, key, &merged, added);
    Some(merged)
}

/// Puts on each field's stack the chunks that were just taken out of `document`.
pub fn save(
    store: &impl Store,
    collection: CollectionId,
    key: Key,
    document: &Document,
    added: BTreeMap<String, Vec<Chunk>>,
) {
    for (field, chunks) in added {
        let top = document.versions.operations.get(&field).map_or(0, Journal::archived_chunks);
        store.archive(
            ChunkStack { collection, key, field: &field },
            top - chunks.len() as u64,
            &chunks,
        );
    }
}
