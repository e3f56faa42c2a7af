//! Reads, merges and drops this node's copies.
//!
//! Nothing here checks a request or asks for a flush: its callers, which answer a batch or commit a
//! write set, do both.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use super::{archive, leases};
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::{Key, Span};
use crate::document::merge::Document;
use crate::document::token::SLOTS;
use crate::document::version::Version;
use crate::ports::store::Store;
use crate::protocol::copies::{Copy, Depth, Page, Read, Select, Write};
use crate::query::Content;

/// A page ends with the copy that takes it past this size.
const PAGE_BYTES: usize = 1 << 20;
const COPIES_PER_TIDYING: u32 = 5000;

/// Drops a batch of copies that this node is not a replica for, from slot `from` on, and returns
/// the slot at which to resume, if any. It goes by this node's own placement, so a request that
/// arrives late can do no harm.
pub(super) fn drop_unowned(
    store: &impl Store,
    cluster: &Cluster,
    collection: CollectionId,
    from: usize,
) -> Option<usize> {
    let placement = cluster.placement(collection).ok()?;
    let foreign = (from..SLOTS)
        .map(Span::of_slot)
        .filter(|span| !placement.replicas(&span.first).contains(&cluster.me));
    store
        .drop_copies(collection, &foreign.collect::<Vec<_>>(), COPIES_PER_TIDYING)
        .map(|key| key.slot())
}

/// Reads one page, and adds its size to `total_bytes`.
pub fn read(store: &impl Store, read: &Read, total_bytes: &mut usize) -> Page {
    let mut page = Page::default();
    let mut bytes = 0;
    let limit = match read.select {
        Select::Spans { limit, .. } => limit as usize,
        Select::Keys(_) => usize::MAX,
    };
    let looked_up_to = store.visit(read.collection, &read.select, &mut |key, versions, content| {
        let wanted = match &read.content {
            Content::None => false,
            Content::All => true,
            Content::Slots(slots) => slots.contains(key.slot()),
        };
        let content = wanted.then(content);
        bytes += versions.bytes() + content.as_ref().map_or(0, |content| content.bytes());
        page.copies.push(Copy { key, versions, content });
        page.cut_at = (bytes >= PAGE_BYTES || page.copies.len() >= limit).then_some(key);
        if page.cut_at.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    page.cut_at = page.cut_at.or(looked_up_to);
    if read.depth != Depth::NONE {
        bytes += deepen(store, read, &mut page);
    }
    *total_bytes += bytes;
    page
}

/// Adds archived increments to the page's copies, and cuts the page short if they fill it. Returns
/// the size of the versions that it deepened.
fn deepen(store: &impl Store, read: &Read, page: &mut Page) -> usize {
    let mut bytes = 0;
    let fills_page = |copy: &mut Copy| {
        if copy.versions.unlisted_increments() > 0 {
            archive::deepen(store, read.collection, copy, read.depth);
            bytes += copy.versions.bytes();
        }
        bytes >= PAGE_BYTES
    };
    if let Some(last) = page.copies.iter_mut().position(fills_page) {
        page.copies.truncate(last + 1);
        page.cut_at = Some(page.copies[last].key);
    }
    bytes
}

/// Merges writes into this node's copies, and returns the base version that each copy then has. The
/// caller asks for a flush if it needs one.
///
/// Every merging transaction locks rows in the order of collection and key, so none can deadlock.
pub fn merge(
    store: &impl Store,
    writes: Vec<Write>,
) -> BTreeMap<(CollectionId, Key), Option<Version>> {
    let mut pooled = BTreeMap::<CollectionId, BTreeMap<Key, Vec<Document>>>::new();
    for Write { collection, key, document, .. } in writes {
        pooled.entry(collection).or_default().entry(key).or_default().push(document.listed_only());
    }
    let mut bases = BTreeMap::new();
    for (collection, pools) in pooled {
        leases::note_merge(store, collection, pools.keys());
        let merged = pools.into_iter().map(|(key, pool)| (key, Document::merge_all(pool)));
        let mut documents: Vec<_> = merged.collect();
        let unlisted: Vec<_> = documents.iter_mut().map(|(_, it)| it.versions.shorten()).collect();
        let inserted = BTreeSet::from_iter(store.insert_or_lock(collection, &documents));
        for ((key, mut document), chunks) in documents.into_iter().zip(unlisted) {
            let base = if inserted.contains(&key) {
                archive::save(store, collection, key, &document, chunks);
                document.versions.base_version()
            } else {
                document.versions.lengthen(chunks);
                merge_locked(store, collection, key, document)
            };
            bases.insert((collection, key), base);
        }
    }
    bases
}

/// Merges `incoming` into an existing, locked copy, and returns the copy's resulting base version.
fn merge_locked(
    store: &impl Store,
    collection: CollectionId,
    key: Key,
    incoming: Document,
) -> Option<Version> {
    let mut base = incoming.versions.base_version();
    let mut changed = None;
    store.visit(collection, &Select::Keys(vec![key]), &mut |_, versions, content| {
        base = base.max(versions.base_version());
        if !versions.covers(&incoming.versions) {
            let matters = !incoming.versions.covers(&versions) || !versions.operations.is_empty();
            changed = Some(if matters {
                Document { versions, content: content() }
            } else {
                Document::default()
            });
        }
        ControlFlow::Break(())
    });
    if let Some(merged) =
        changed.and_then(|it| archive::merge(store, collection, key, it, incoming))
    {
        store.replace(collection, key, &merged);
    }
    base
}
