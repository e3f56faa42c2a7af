//! Finds copies through the indexes that every node keeps for maintenance. Purges, folds and the
//! sweeper call it.
//!
//! A result is only a candidate, because the replica that gave it may be stale. Callers must read
//! the documents from all their replicas before they act.

use std::collections::BTreeSet;

use uuid::Uuid;

use crate::cluster::error::Error;
use crate::cluster::state::CollectionId;
use crate::coordinator::gather::ask_all;
use crate::coordinator::under_latest_state;
use crate::document::key::Key;
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::protocol::maintenance::{Place, Search, SearchOrder};
use crate::protocol::message::{Reply, Request};

const PAGE_COPIES: u32 = 1000;
/// The index returns children in no order, so a search cannot be paged: it returns all of them, or
/// gives up at this many.
const MOST_CHILDREN: u32 = 20_000;

/// Pages through the documents that died, were written or were operated on in a span of time, on
/// any replica.
pub struct Timeline {
    collection: CollectionId,
    order: SearchOrder,
    after: Option<Place>,
    until: Micros,
}

impl Timeline {
    /// Covers the time after `since`, up to and including `until`.
    pub fn new(collection: CollectionId, order: SearchOrder, since: Micros, until: Micros) -> Self {
        Timeline { collection, order, after: Some((since, Key::MAX)), until }
    }

    /// The next page of keys, or `None` at the end. A node whose index is not ready adds nothing.
    pub async fn next(&mut self, host: &impl Host) -> Result<Option<BTreeSet<Key>>, Error> {
        let Timeline { collection, order, after: Some(after), until } = *self else {
            return Ok(None);
        };
        let search = Search::Timeline { order, after, until, limit: PAGE_COPIES };
        let pages: Vec<_> = ask(host, collection, search).await?.into_iter().flatten().collect();
        let full = pages.iter().filter(|page| page.len() >= PAGE_COPIES as usize);
        self.after = full.filter_map(|page| page.last().copied()).min();
        let is_covered = |place: &Place| self.after.is_none_or(|last| *place <= last);
        let keys: BTreeSet<Key> =
            pages.into_iter().flatten().filter(is_covered).map(|(_, key)| key).collect();
        Ok((!keys.is_empty()).then_some(keys))
    }
}

pub enum Children {
    These(BTreeSet<Key>),
    TooMany,
    NotIndexed,
}

/// Asks every node for the documents that mention one of `parents` through `reference`.
pub async fn children(
    host: &impl Host,
    collection: CollectionId,
    reference: u64,
    parents: &[Uuid],
) -> Result<Children, Error> {
    let search = Search::Children { reference, parents: parents.into(), limit: MOST_CHILDREN };
    let pages: Option<Vec<_>> = ask(host, collection, search).await?.into_iter().collect();
    Ok(match pages {
        None => Children::NotIndexed,
        Some(pages) if pages.iter().any(|page| page.len() >= MOST_CHILDREN as usize) => {
            Children::TooMany
        }
        Some(pages) => Children::These(pages.into_iter().flatten().map(|(_, key)| key).collect()),
    })
}

async fn ask(
    host: &impl Host,
    collection: CollectionId,
    search: Search,
) -> Result<Vec<Option<Vec<Place>>>, Error> {
    let request = Request::Find(collection, search);
    under_latest_state(host, async |cluster| {
        cluster.collection(collection)?;
        let found = |reply| if let Reply::Found(places) = reply { Some(places) } else { None };
        let purpose = format!("search {}", cluster.describe(collection));
        Ok(ask_all(host, cluster, &purpose, &request, found).await?.into_values().collect())
    })
    .await
}
