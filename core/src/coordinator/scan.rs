//! Reads a whole collection in key order, a page at a time.
//!
//! Each page is a read of its own from the last key on, so a scan holds nothing open on any node,
//! and moves to other replicas when one fails half-way.

use std::cell::RefCell;
use std::collections::BTreeMap;

use super::read::{Reader, Sources};
use super::under_latest_state;
use crate::error::Error;
use crate::host::Host;
use crate::json::Json;
use crate::merge::Document;
use crate::message::Select;
use crate::placement::Key;
use crate::quorum::Level;
use crate::state::CollectionId;
use crate::write_set::{Mark, Spill, WriteSet};

pub const PAGE_ROWS: u32 = 1000;

/// The committed, visible documents of a collection. Passing over them repairs them.
pub struct Cursor {
    collection: CollectionId,
    level: Level,
    sources: Sources,
    pub page_rows: u32,
    ready: BTreeMap<Key, Document>,
    disputed: Vec<Key>,
    after: Option<Key>,
    on_last_page: bool,
}

impl Cursor {
    pub fn new(collection: CollectionId, level: Level, sources: Sources) -> Self {
        Cursor {
            collection,
            level,
            sources,
            page_rows: PAGE_ROWS,
            ready: BTreeMap::new(),
            disputed: Vec::new(),
            after: None,
            on_last_page: false,
        }
    }

    /// One step of network work: a page of disputes, or else the next page. False at the end.
    pub async fn advance(&mut self, host: &impl Host) -> Result<bool, Error> {
        if self.disputed.is_empty() && self.on_last_page {
            return Ok(false);
        }
        under_latest_state(host, async |cluster| {
            let reader = Reader { host, cluster, collection: self.collection, level: self.level };
            if self.disputed.is_empty() {
                let select = Select::Range { after: self.after, limit: self.page_rows };
                let run = reader.run(select, self.sources).await?;
                (self.ready, self.disputed) = (run.agreed, run.disputed);
                (self.after, self.on_last_page) = (run.cut_at, run.cut_at.is_none());
            } else {
                let settled = reader.settle(&mut self.disputed).await?;
                if self.sources != Sources::Nobody {
                    self.ready.extend(settled);
                }
            }
            Ok(true)
        })
        .await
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

/// A [`Cursor`] under the writes that the scanning transaction had made when the scan began.
/// Leaving out later ones keeps a statement from reading its own output.
pub struct Scan {
    pub committed: Cursor,
    began: Mark,
    next_pending: Option<Key>,
}

impl Scan {
    pub fn new(
        collection: CollectionId,
        level: Level,
        own: &WriteSet<impl Spill>,
        began: Mark,
    ) -> Self {
        let committed = Cursor::new(collection, level, Sources::Nearest);
        Scan { committed, began, next_pending: own.next_key(collection, None, began) }
    }

    pub async fn next(
        &mut self,
        host: &impl Host,
        own: &RefCell<WriteSet<impl Spill>>,
    ) -> Result<Option<(Key, Json)>, Error> {
        loop {
            let next_committed = self.committed.peek(host).await?;
            let Some(key) = next_committed.into_iter().chain(self.next_pending).min() else {
                return Ok(None);
            };
            let mut content = self.committed.ready.remove(&key).map(|document| document.content);
            if self.next_pending == Some(key) {
                let (own, collection) = (own.borrow(), self.committed.collection);
                if let Some(change) = own.pending(collection, key, self.began) {
                    content = change.over(content.as_ref());
                }
                self.next_pending = own.next_key(collection, Some(key), self.began);
            }
            if let Some(content) = content {
                return Ok(Some((key, content)));
            }
        }
    }
}
