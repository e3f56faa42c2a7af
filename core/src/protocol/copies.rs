//! The payloads of the requests that read and write a replica's copies, and of their replies.
//!
//! Coordinators and maintenance send them, and `replica` answers. Postcard encodes fields by
//! position, so a change of layout would break nodes of an earlier release.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::CollectionId;
use crate::document::codec::DecodeError;
use crate::document::json::Json;
use crate::document::key::{Key, Span};
use crate::document::merge::{Document, Versions};
use crate::document::version::{Micros, NEVER, Version};
use crate::query::Content;
use crate::query::filter::Filter;
use crate::stored::{OwedWrite, Stored};

/// Which archived increments a reader wants listed: this many chunks of each field, and all that
/// follow this time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Depth {
    pub chunks: u64,
    pub since: Micros,
}

impl Depth {
    pub const NONE: Depth = Depth { chunks: 0, since: NEVER };
    pub const ALL: Depth = Depth { chunks: u64::MAX, since: 0 };

    /// Whether this depth adds little to the size of a copy.
    pub fn is_shallow(self) -> bool {
        self.chunks <= 16 && self.since == NEVER
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub collection: CollectionId,
    pub key: Key,
    pub document: Document,
    /// For a patch: a replica whose base is older than this does not count as having the write.
    pub needs_base: Option<Version>,
    /// The round of the GC watermark in which the data was read or stamped. Replicas refuse the
    /// write two rounds later, since it could bring back a purged document.
    pub round: u64,
}

impl Write {
    /// Encodes writes as an outbox entry or a hint stores them.
    pub fn to_stored(writes: &[Write]) -> Bytes {
        let owed =
            writes.iter().map(|&Write { collection, key, ref document, needs_base, round }| {
                OwedWrite { collection, key, document: Cow::Borrowed(document), needs_base, round }
            });
        Vec::from_iter(owed).to_stored()
    }

    pub fn from_stored(bytes: &[u8]) -> Result<Vec<Write>, DecodeError> {
        let write = |OwedWrite { collection, key, document, needs_base, round }| Write {
            collection,
            key,
            document: document.into_owned(),
            needs_base,
            round,
        };
        Ok(Vec::from_stored(bytes)?.into_iter().map(write).collect())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Read {
    pub collection: CollectionId,
    pub select: Select,
    pub content: Content,
    pub depth: Depth,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Select {
    /// The copies with these keys, which ascend.
    Keys(Vec<Key>),
    /// The first `limit` copies in `spans`, which are disjoint and ascend. Copies that fail the
    /// scan filter may be left out.
    Spans { spans: Vec<Span>, limit: u32, scan_filter: Option<ScanFilter> },
}

impl Select {
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        let (keys, spans): (&[Key], &[Span]) = match self {
            Select::Keys(keys) => (keys, &[]),
            Select::Spans { spans, .. } => (&[], spans),
        };
        keys.iter().copied().map(Span::of).chain(spans.iter().copied())
    }

    /// The lowest feature level whose release can read this.
    pub fn level(&self) -> FeatureLevel {
        match self {
            Select::Spans { scan_filter: Some(it), .. } => it.filter.level(),
            _ => FeatureLevel::V1,
        }
    }

    /// Whether this selects a few documents, keys or partitions, rather than being bulk work.
    pub fn is_narrow(&self) -> bool {
        const MOST_SPANS: usize = 16;
        self.spans().nth(MOST_SPANS).is_none()
            && self.spans().all(|span| span.first.token == span.last.token)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScanFilter {
    pub filter: Filter,
    /// The job id of an index that can serve the filter.
    pub index: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Page {
    /// In key order.
    pub copies: Vec<Copy>,
    /// The page says nothing about keys above this one.
    pub cut_at: Option<Key>,
}

/// One replica's copy of a document.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Copy {
    pub key: Key,
    pub versions: Versions,
    pub content: Option<Json>,
}

impl Copy {
    pub fn into_document(self) -> Option<Document> {
        Some(Document { versions: self.versions, content: self.content? })
    }
}
