//! Reads spans of a collection in key order, a page at a time.
//!
//! Each page is a separate read from the last key on, so a scan holds nothing open on any node, and
//! moves to other replicas when one fails half-way. No key is returned while an earlier one is
//! still disputed. Statements use [`Scan`], and commits, maintenance and dumps use [`Cursor`].

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::own_node::check_clock;
use super::read::{Reader, Sources};
use super::under_latest_state;
use super::write_set::{Body, LogPosition, PendingChange, Seen, Spill, WriteSet};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::CollectionId;
use crate::document::json::Json;
use crate::document::key::{Key, Span, Spans};
use crate::document::merge::{Document, Versions};
use crate::document::version::{Micros, NEVER, NodeId};
use crate::ports::host::Host;
use crate::ports::stats::{self, StatsKind, Timer};
use crate::protocol::copies::{Depth, ScanFilter, Select};

pub const PAGE_ROWS: u32 = 1000;
/// An index does not give its matches in key order, so each page goes through all of them. After
/// this many pages the scan stops using the index, since testing every row once is then cheaper.
const MOST_PAGES_BY_INDEX: u32 = 24;

const FETCHED_AHEAD_BYTES: usize = 1 << 20;

/// Iterates over a collection's committed, visible documents, with read repair.
pub struct Cursor {
    collection: CollectionId,
    level: Level,
    sources: Sources,
    kind: StatsKind,
    pub page_rows: u32,
    /// Documents that fail this filter may be left out, but need not be.
    pub scan_filter: Option<ScanFilter>,
    /// Whether deleted and expired documents are returned too.
    pub includes_dead: bool,
    pub absent: Vec<NodeId>,
    pub depth: Depth,
    /// How many documents the cursor has repaired.
    pub repaired: u64,
    /// The round of the GC watermark in which the current page was read.
    pub round: u64,
    pages_read: u32,
    /// Whether any document's visibility has depended on this node's clock.
    pub has_used_clock: bool,
    ready: BTreeMap<Key, Document>,
    disputed: Vec<Key>,
    unread: Spans,
}

impl Cursor {
    pub fn new(collection: CollectionId, level: Level, sources: Sources, spans: Vec<Span>) -> Self {
        let is_by_key = spans.iter().all(|span| span.first == span.last);
        Cursor {
            collection,
            level,
            sources,
            kind: if is_by_key { StatsKind::Read } else { StatsKind::Scan },
            page_rows: PAGE_ROWS,
            scan_filter: None,
            includes_dead: false,
            absent: Vec::new(),
            depth: Depth::NONE,
            repaired: 0,
            round: 0,
            pages_read: 0,
            has_used_clock: false,
            ready: BTreeMap::new(),
            disputed: Vec::new(),
            unread: Spans::new(spans),
        }
    }

    /// A cursor over these documents, even if deleted or expired. `keys` must be in ascending
    /// order.
    pub fn of_keys(
        collection: CollectionId,
        level: Level,
        sources: Sources,
        keys: impl IntoIterator<Item = Key>,
    ) -> Self {
        let spans = keys.into_iter().map(Span::of).collect();
        Cursor { includes_dead: true, ..Cursor::new(collection, level, sources, spans) }
    }

    /// Settles a page of disputed keys, or else reads the next page. Returns false at the end.
    pub async fn advance(&mut self, host: &impl Host) -> Result<bool, Error> {
        if self.disputed.is_empty() && self.unread.is_empty() {
            return Ok(false);
        }
        let timer = Timer::start(host, self.kind);
        let advanced = under_latest_state(host, async |cluster| {
            let reader = Reader::new(host, cluster, self.collection, self.level);
            let reader = Reader { absent: &self.absent, depth: self.depth, ..reader };
            if self.disputed.is_empty() {
                let spans: Vec<Span> = self.unread.iter().take(self.page_rows as usize).collect();
                let end = spans[spans.len() - 1].last;
                let select = if spans.iter().all(|span| span.first == span.last) {
                    Select::Keys(spans.iter().map(|span| span.first).collect())
                } else {
                    Select::Spans {
                        spans,
                        limit: self.page_rows,
                        scan_filter: self.scan_filter.clone(),
                    }
                };
                let run = reader.run(select, self.sources).await?;
                (self.ready, self.disputed) = (run.agreed, run.disputed);
                self.unread.pass(run.cut_at.unwrap_or(end));
                self.pages_read += 1;
                self.round = cluster.watermark.round;
                if let Some(scan_filter) =
                    self.scan_filter.as_mut().filter(|_| self.pages_read >= MOST_PAGES_BY_INDEX)
                {
                    scan_filter.index = None;
                }
            } else {
                let (mut settled, repaired) = reader.settle(&mut self.disputed).await?;
                if self.sources == Sources::Nobody {
                    settled.values_mut().for_each(|document| document.content = Json::default());
                }
                self.ready.extend(settled);
                self.repaired += repaired;
                stats::count_repairs(host, self.kind, repaired);
            }
            self.has_used_clock |= self.ready.values().any(|it| depends_on_clock(&it.versions));
            let now = host.wall_clock();
            self.ready.retain(|_, found| self.includes_dead || found.versions.is_visible(now));
            Ok(true)
        });
        timer.stop(advanced.await)
    }

    pub async fn next(&mut self, host: &impl Host) -> Result<Option<(Key, Document)>, Error> {
        Ok(self.peek(host).await?.and_then(|key| self.ready.remove_entry(&key)))
    }

    /// The next documents, at most about a page: all that are ready once the first is. `None` at
    /// the end.
    pub async fn next_batch(
        &mut self,
        host: &impl Host,
    ) -> Result<Option<BTreeMap<Key, Document>>, Error> {
        Ok(self.peek(host).await?.map(|_| {
            let later = self.disputed.first().map(|disputed| self.ready.split_off(disputed));
            std::mem::replace(&mut self.ready, later.unwrap_or_default())
        }))
    }

    /// Reads all the documents into memory, so use it only for a few, or for small ones.
    pub async fn collect(mut self, host: &impl Host) -> Result<BTreeMap<Key, Document>, Error> {
        let mut all = BTreeMap::new();
        while let Some(batch) = self.next_batch(host).await? {
            all.extend(batch);
        }
        Ok(all)
    }

    async fn peek(&mut self, host: &impl Host) -> Result<Option<Key>, Error> {
        loop {
            let first = self.ready.keys().next().copied();
            if first.is_some_and(|key| self.disputed.first().is_none_or(|&disputed| key < disputed))
            {
                return Ok(first);
            }
            if !self.advance(host).await? {
                return Ok(None);
            }
        }
    }
}

/// Whether the document has an expiry, which a node whose clock is wrong would misjudge.
pub(super) fn depends_on_clock(versions: &Versions) -> bool {
    (1..NEVER).contains(&versions.visible_until())
}

/// A [`Cursor`] overlaid with the writes that the transaction had made when the scan began. Leaving
/// out later writes keeps a statement from reading its own output.
pub struct Scan {
    pub committed: Cursor,
    began: LogPosition,
    /// The spans that have yet to be searched for pending changes.
    unsearched: Spans,
    next_pending: Option<Key>,
    /// The committed documents under our next few patches, which the scan filter may have left out.
    fetched_ahead: BTreeMap<Key, Option<Seen>>,
}

pub struct ScanRow {
    pub key: Key,
    /// The content as the scanning transaction sees it.
    pub content: Json,
    pub expires_at: Option<Micros>,
    pub committed: Option<Seen>,
}

impl Scan {
    pub fn new(
        collection: CollectionId,
        level: Level,
        spans: Vec<Span>,
        began: LogPosition,
    ) -> Self {
        let committed = Cursor::new(collection, level, Sources::Nearest, spans.clone());
        Scan {
            committed,
            began,
            unsearched: Spans::new(spans),
            next_pending: None,
            fetched_ahead: BTreeMap::new(),
        }
    }

    pub async fn next(
        &mut self,
        host: &impl Host,
        own: &RefCell<WriteSet<impl Spill>>,
    ) -> Result<Option<ScanRow>, Error> {
        let collection = self.committed.collection;
        loop {
            if self.next_pending.is_none() {
                self.next_pending = next_pending(own, collection, self.began, &mut self.unsearched);
            }
            let next_committed = self.committed.peek(host).await?;
            check_clock(host, self.committed.has_used_clock)?;
            let Some(key) = next_committed.into_iter().chain(self.next_pending).min() else {
                return Ok(None);
            };
            let round = self.committed.round;
            let mut committed =
                self.committed.ready.remove(&key).map(|document| Seen { document, round });
            let pending = self.next_pending.take_if(|pending| *pending == key);
            let change = pending.and_then(|key| own.borrow().pending(collection, key, self.began));
            if committed.is_none()
                && change.as_ref().is_some_and(|change| self.may_change_match(change))
            {
                committed = self.under_patch(host, own, key).await?;
            }
            let stored = committed.as_ref().map(|seen| Body::of(&seen.document));
            let body = match change {
                Some(change) => change.over(stored.as_ref(), host.wall_clock()),
                None => stored,
            };
            if let Some(Body { content, expires_at }) = body {
                return Ok(Some(ScanRow { key, content, expires_at, committed }));
            }
        }
    }

    /// Whether our own change could make a document match although the replicas filtered it out.
    fn may_change_match(&self, change: &PendingChange) -> bool {
        let (Some(scan_filter), PendingChange::Patch { edit, .. }) =
            (&self.committed.scan_filter, change)
        else {
            return false;
        };
        scan_filter.filter.field().is_none_or(|field| edit.writes(&field))
    }

    /// Fetches the committed document under our patch of `key`. It also fetches those under the
    /// next patches, since an `UPDATE` may have left thousands.
    async fn under_patch(
        &mut self,
        host: &impl Host,
        own: &RefCell<WriteSet<impl Spill>>,
        key: Key,
    ) -> Result<Option<Seen>, Error> {
        if !self.fetched_ahead.contains_key(&key) {
            let Cursor { collection, level, .. } = self.committed;
            let (mut keys, mut ahead, mut bytes) = (vec![key], self.unsearched.clone(), 0);
            while bytes < FETCHED_AHEAD_BYTES
                && let Some(next) = next_pending(own, collection, self.began, &mut ahead)
                && let Some(change) = own.borrow().pending(collection, next, self.began)
            {
                if let (true, PendingChange::Patch { seen, .. }) =
                    (self.may_change_match(&change), &change)
                {
                    bytes += seen.document.bytes();
                    keys.push(next);
                }
            }
            let spans = keys.iter().copied().map(Span::of).collect();
            let mut cursor = Cursor::new(collection, level, Sources::Nearest, spans);
            self.fetched_ahead = keys.into_iter().map(|key| (key, None)).collect();
            while let Some((key, document)) = cursor.next(host).await? {
                self.fetched_ahead.insert(key, Some(Seen { document, round: cursor.round }));
            }
        }
        Ok(self.fetched_ahead.remove(&key).flatten())
    }
}

/// The first key in `spans` with a pending change. `spans` is advanced past that key.
fn next_pending(
    own: &RefCell<WriteSet<impl Spill>>,
    collection: CollectionId,
    as_of: LogPosition,
    spans: &mut Spans,
) -> Option<Key> {
    let next = spans.iter().find_map(|span| own.borrow().first_key(collection, span, as_of));
    spans.pass(next.unwrap_or(Key::MAX));
    next
}
