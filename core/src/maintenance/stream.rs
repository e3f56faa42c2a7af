//! Copies spans of a collection from one replica to another that has little of them. Repair calls
//! it.
//!
//! A stream compares nothing and may skip pages, so the caller must compare the spans again
//! afterwards.

use std::time::Duration;

use futures_lite::future::zip;

use crate::cluster::error::Error;
use crate::cluster::state::CollectionId;
use crate::coordinator::gather::{ask_one, done};
use crate::coordinator::scan::PAGE_ROWS;
use crate::coordinator::under_latest_state;
use crate::document::key::{Key, Span, Spans};
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::copies::{Depth, Read, Select, Write};
use crate::protocol::message::{Reply, Request};
use crate::query::Content;

pub struct Stream {
    collection: CollectionId,
    source: NodeId,
    target: NodeId,
    unread: Spans,
    /// The page that has been read, and is yet to be sent.
    page: Vec<Write>,
}

impl Stream {
    pub fn new(collection: CollectionId, source: NodeId, target: NodeId, spans: Vec<Span>) -> Self {
        Stream { collection, source, target, unread: Spans::new(spans), page: Vec::new() }
    }

    /// Sends one page while reading the next, at no more than `bytes_per_second`. False at the end.
    pub async fn step(&mut self, host: &impl Host, bytes_per_second: u64) -> Result<bool, Error> {
        let bytes: usize = self.page.iter().map(|write| write.document.bytes()).sum();
        let due = host.now() + Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64);
        let (sent, read) = zip(self.send(host), self.read(host)).await;
        sent?;
        let (page, last) = read?;
        self.page = page;
        self.unread.pass(last);
        host.sleep(due.saturating_sub(host.now())).await;
        Ok(!(self.page.is_empty() && self.unread.is_empty()))
    }

    /// Reads the next page from the source, and returns it with the last key that it covers.
    async fn read(&self, host: &impl Host) -> Result<(Vec<Write>, Key), Error> {
        let collection = self.collection;
        under_latest_state(host, async |cluster| {
            let placement = cluster.placement(collection)?;
            let is_held = |span: &Span| placement.replicas(&span.first).contains(&self.source);
            let spans: Vec<Span> = self.unread.iter().filter(is_held).collect();
            if spans.is_empty() {
                return Ok((Vec::new(), Key::MAX));
            }
            let select = Select::Spans { spans, limit: PAGE_ROWS, scan_filter: None };
            let (content, depth) = (Content::All, Depth::ALL);
            let request = Request::Read(Read { collection, select, content, depth });
            let page = |reply| if let Reply::Page(page) = reply { Some(page) } else { None };
            let page =
                ask_one(host, cluster, self.source, "copy documents", &request, page).await?;
            let round = cluster.watermark.round;
            let writes = page.copies.into_iter().filter_map(|copy| {
                let key = copy.key;
                Some(Write {
                    collection,
                    key,
                    document: copy.into_document()?,
                    needs_base: None,
                    round,
                })
            });
            Ok((writes.collect(), page.cut_at.unwrap_or(Key::MAX)))
        })
        .await
    }

    async fn send(&self, host: &impl Host) -> Result<(), Error> {
        under_latest_state(host, async |cluster| {
            let placement = cluster.placement(self.collection)?;
            let is_for_target =
                |write: &&Write| placement.replicas(&write.key).contains(&self.target);
            let writes: Vec<Write> = self.page.iter().filter(is_for_target).cloned().collect();
            // Skip a page that the GC watermark has outdated. The next comparison finds what is
            // missing.
            if writes.first().is_none_or(|write| !cluster.watermark.admits(write.round)) {
                return Ok(());
            }
            ask_one(host, cluster, self.target, "copy documents", &Request::Merge(writes), done)
                .await
        })
        .await
    }
}
