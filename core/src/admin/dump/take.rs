//! Reads a whole cluster as the rows of a dump, a page at a time. The extension's dump function
//! calls it, and declarations share [`catch_up`].
//!
//! It always reads at `quorum`, so that it misses no write acknowledged at that level. A dump is no
//! snapshot, so collections are read in an order that keeps references intact where possible.

use super::{Death, DocumentRecord, DumpEntry, DumpError, Listing, Manifest, Source};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::{Action, Reference};
use crate::cluster::state::{Cluster, Collection, CollectionId, HiddenKind, State};
use crate::coordinator::gather::{Fanout, Gather};
use crate::coordinator::own_node::install_here;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::coordinator::under_latest_state;
use crate::document::clock::MAX_SKEW_MICROS;
use crate::document::json::Json;
use crate::document::key::{Key, Span};
use crate::document::merge::Document;
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::protocol::message::{Reply, Request};

pub type DumpRow = (DumpEntry, Option<Json>);

/// Installs the latest state that a majority knows. A node that was away would otherwise leave out
/// the collections that it has not heard of.
pub async fn catch_up(host: &impl Host) -> Result<(), Error> {
    let latest = under_latest_state(host, async |cluster| {
        if !cluster.is_alone() {
            let needs = &[Level::Quorum.of(&cluster.voters())];
            let purpose = &|| "list the collections".into();
            let gather = Gather { cluster, needs, purpose, fanout: Fanout::Everyone(None) };
            // The content of the reply is unused: only a node at the same epoch gives one.
            let agrees = |reply| matches!(reply, Reply::Backlog(_)).then_some(());
            gather.run(host, |_| Request::Backlog, agrees).await?;
        }
        // Copy the state only if it is newer. Every declaration calls this function, and copying a
        // large state would be much of its cost.
        let is_news = host.cluster().epoch < cluster.epoch;
        Ok(is_news.then(|| Cluster::new(cluster.me, cluster.state.clone())))
    })
    .await?;
    match latest {
        Some(latest) => install_here(host, &latest).await,
        None => Ok(()),
    }
}

pub struct Dump {
    /// `None` after the last row, and from the start if there are no collections, since such a dump
    /// needs no row.
    manifest: Option<Manifest>,
    /// The position in the manifest of the collection that is being read.
    at: usize,
    cursor: Option<Cursor>,
    began: Micros,
    /// One for each collection of the manifest, in the same order.
    latest: Vec<Latest>,
}

/// The times of the latest write and the latest death among a collection's dumped documents.
#[derive(Clone, Copy, Default)]
struct Latest {
    write: Micros,
    death: Micros,
}

impl Dump {
    pub fn new(state: &State, now: Micros, has_table: impl Fn(CollectionId) -> bool) -> Dump {
        let listing = |collection: &Collection| Listing {
            collection: collection.clone(),
            has_table: has_table(collection.id),
            documents: 0,
            may_seem_to_dangle: false,
        };
        let collections: Vec<_> = in_reading_order(state).into_iter().map(listing).collect();
        let addresses = state.members.iter().filter_map(|member| member.address.as_ref());
        let databases = addresses.map(|address| address.dbname.clone()).collect();
        let source = (!state.is_alone()).then_some(Source { databases });
        let manifest = Manifest { epoch: state.epoch, collections, source };
        Dump {
            latest: vec![Latest::default(); manifest.collections.len()],
            began: now,
            manifest: Some(manifest).filter(|it| !it.collections.is_empty()),
            at: 0,
            cursor: None,
        }
    }

    pub async fn next(&mut self, host: &impl Host) -> Result<Option<DumpRow>, DumpError> {
        while let Some(manifest) =
            self.manifest.as_mut().filter(|it| self.at < it.collections.len())
        {
            let Some(cursor) = &mut self.cursor else {
                let collection = &manifest.collections[self.at].collection;
                self.cursor = Some(cursor_on(collection, manifest));
                let identity = collection.definition.identity.clone();
                return Ok(Some((DumpEntry::Begin { collection: collection.id, identity }, None)));
            };
            let (listing, next) = (&mut manifest.collections[self.at], cursor.next(host).await?);
            // This node's clock decides what has expired, so a wrong one could drop live documents.
            if host.clock_is_skewed() || (cursor.has_used_clock && host.clock_is_disputed()) {
                return Err(DumpError::ClockSkewed);
            }
            match next {
                None => (self.at, self.cursor) = (self.at + 1, None),
                // The migration is not in the manifest, so the restored cluster would not know
                // which documents it has changed.
                Some((_, document)) if document.versions.migrated_by > manifest.epoch => {
                    return Err(DumpError::MigrationBegan(listing.collection.name.clone()));
                }
                // A patch whose put never came is no document, and is left out.
                Some((_, document)) if document.versions.base.is_none() => {}
                Some((key, document)) => {
                    listing.documents += 1;
                    let (record, content) = row(listing.collection.id, key, document, host);
                    let latest = &mut self.latest[self.at];
                    let of_its_kind = record.death.map_or(&mut latest.write, |_| &mut latest.death);
                    *of_its_kind = record.time.max(*of_its_kind);
                    return Ok(Some((DumpEntry::Document(record), content)));
                }
            }
        }
        let Some(mut manifest) = self.manifest.take() else { return Ok(None) };
        for child in 0..manifest.collections.len() {
            let may_seem_to_dangle = self.may_seem_to_dangle(&manifest.collections, child);
            manifest.collections[child].may_seem_to_dangle = may_seem_to_dangle;
        }
        Ok(Some((DumpEntry::End(manifest), None)))
    }

    /// Whether the collection at `child` may have documents that dangle in the dump, but never did
    /// in the dumped cluster. The sweeper would wrongly act on them after a restore.
    fn may_seem_to_dangle(&self, listings: &[Listing], child: usize) -> bool {
        let is_in_doubt = |reference: &Reference| {
            // Ignore what is older than the grace period: the dumped cluster's own sweeper was free
            // to act on that as well.
            let since = self.began.saturating_sub(reference.grace.min(MAX_SKEW_MICROS));
            let parent = listings.iter().position(|it| it.collection.origin == reference.parent);
            parent.is_some_and(|parent| {
                let may_miss_new_parent = parent <= child && self.latest[child].write >= since;
                self.latest[parent].death >= since
                    || (reference.missing_grace.is_some() && may_miss_new_parent)
            })
        };
        let collection = &listings[child].collection;
        let mut harmful = collection.references.iter().filter(|it| it.action != Action::Report);
        !collection.is_sweep_paused && harmful.any(is_in_doubt)
    }
}

/// The collections with children before their parents, and hidden collections last. A dump is no
/// snapshot, but in this order it does not take a child and miss a parent that was written
/// meanwhile. Nor does it miss the log entry of a child that was swept meanwhile.
fn in_reading_order(state: &State) -> Vec<&Collection> {
    let (mut unread, mut order) = (Vec::from_iter(state.users_collections()), Vec::new());
    while !unread.is_empty() {
        let has_no_unread_child = |parent: &&Collection| {
            let mut others = unread.iter().filter(|child| child.id != parent.id);
            others.all(|child| child.references.iter().all(|it| it.parent != parent.origin))
        };
        // If the references form a cycle, any collection will do.
        order.push(unread.remove(unread.iter().position(has_no_unread_child).unwrap_or(0)));
    }
    order.extend(state.collections.iter().filter(|collection| collection.hidden.is_some()));
    order
}

fn cursor_on(collection: &Collection, manifest: &Manifest) -> Cursor {
    // Votes belong to `put_if` calls that are over by the restore. Leaving out the sweeper's notes
    // only restarts every grace period.
    let is_left_out = matches!(collection.hidden, Some((HiddenKind::Votes | HiddenKind::Notes, _)));
    let spans = if is_left_out { Vec::new() } else { vec![Span::ALL] };
    let mut cursor = Cursor::new(collection.id, Level::Quorum, Sources::Nearest, spans);
    // Keep tombstones where the sweeper needs them. Without one, a deleted parent would look as if
    // it had never existed, and a child that a user deleted would look like one that undo may put
    // back.
    cursor.includes_dead =
        manifest.collections.iter().any(|Listing { collection: other, .. }| {
            other.hidden == Some((HiddenKind::Log, collection.origin))
                || other.references.iter().any(|reference| reference.parent == collection.origin)
        });
    cursor
}

fn row(
    collection: CollectionId,
    key: Key,
    document: Document,
    host: &impl Host,
) -> (DocumentRecord, Option<Json>) {
    let versions = &document.versions;
    let death = match versions.removed_at() {
        Some(_) => Some(Death::Swept),
        None => (!versions.is_visible(host.wall_clock())).then_some(Death::Deleted),
    };
    let has_content = death != Some(Death::Deleted);
    let record = DocumentRecord {
        collection,
        id: key.id,
        time: if death.is_some() { versions.dead_at() } else { versions.latest_time() },
        death,
        expires_at: versions.expires_at().filter(|_| has_content),
        migrated_by: Some(versions.migrated_by).filter(|&job| job > 0),
    };
    (record, has_content.then_some(document.content))
}
