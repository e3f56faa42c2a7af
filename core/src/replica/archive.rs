//! Keeps a hot counter's older increments out of its copy, so that the copy stays small.
//!
//! Each field has a stack of numbered chunks, of which normally only the top few are touched. The
//! stack must hold exactly the increments that the copy's journal sums up without listing, or a
//! merge could lose or double them. The replica's reads and merges call this.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use crate::cluster::state::CollectionId;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::operations::{Chunk, Journal};
use crate::ports::store::{ChunkStack, Store};
use crate::protocol::copies::{Copy, Depth, Select};

/// How often to try reading a copy with its chunks. They are read one after the other, and a merge
/// may come in between.
const MOST_READINGS: usize = 8;

/// Moves up to `chunks` more archived chunks into the journal's list. Returns false if the archive
/// no longer matches the journal.
fn lengthen(store: &impl Store, stack: ChunkStack, journal: &mut Journal, chunks: u64) -> bool {
    let top = journal.archived_chunks();
    let wanted = top.saturating_sub(chunks)..top;
    wanted.is_empty()
        || (store.archived(stack, wanted.clone()).into_iter().rev().all(|it| journal.lengthen(it))
            && journal.archived_chunks() == wanted.start)
}

/// Lists a copy's archived increments down to `depth`. If a merge has changed the archive
/// meanwhile, `copy` is replaced by the current one.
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

/// Merges `incoming` into a locked copy, updates the archive, and returns the result, or `None` if
/// nothing changed. `incoming` must list all of its increments.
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
        let journal = stored
            .versions
            .operations
            .get_mut(&field)
            .expect("only a journal has archived increments");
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

/// Pushes onto each field's stack the chunks that were just taken out of `document`.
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
