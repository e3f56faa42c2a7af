//! The core's [`Store`] over a transaction: it reads the disk, and collects changes until commit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use ring_core::cluster::lease::{LeaseTable, LeaseTime};
use ring_core::cluster::state::{Cluster, CollectionId, State};
use ring_core::cluster::watermark::Watermark;
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::{Document, Versions};
use ring_core::document::operations::Chunk;
use ring_core::document::version::NodeId;
use ring_core::ports::leases::LeaseMemory;
use ring_core::ports::store::{ChunkStack, Store, Visitor};
use ring_core::ports::trust::Trust;
use ring_core::protocol::copies::Select;
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::jobs::{Assignment, IndexProgress, MigrationProgress};
use ring_core::protocol::maintenance::{Place, Search, SearchOrder, WatermarkStatus};
use ring_core::protocol::message::Reply;
use ring_core::protocol::outbox::{Backlog, OutboxEntry};
use ring_core::protocol::paxos::Acceptor;
use ring_core::protocol::report::NodeReport;
use ring_core::query::{Digest, Query, Question};

use super::{Change, Lock, Transaction};
use crate::extension::server::Server;
use crate::extension::{indexes, link, scan_filter};
use crate::world::plan::Sabotage;

const MOST_DROPPED_AT_ONCE: usize = 3;

impl LeaseMemory for Transaction<'_> {
    fn leases<T>(&self, read: impl FnOnce(&LeaseTable, LeaseTime) -> T) -> T {
        self.server.leases(read)
    }

    fn change_leases<T>(&self, change: impl FnOnce(&mut LeaseTable, LeaseTime) -> T) -> T {
        self.server.change_leases(change)
    }
}

impl Store for Transaction<'_> {
    fn commit_durably(&self) {
        self.is_durable.set(true);
    }

    fn cluster(&self) -> Rc<Cluster> {
        self.disk().cluster.clone()
    }

    fn hold_cluster(&self) -> Rc<Cluster> {
        self.share(Lock::Cluster);
        self.cluster()
    }

    fn release_cluster(&self) {
        assert!(self.changes.borrow().is_empty(), "something was written under the lock");
        self.server.locks.0.borrow_mut().remove(&(Lock::Cluster, self.number));
    }

    fn pin_watermark(&self) -> Watermark {
        let watermark = self.cluster().watermark;
        self.share(Lock::Round(watermark.round));
        let is_ignored = self.server.world.is_sabotaged(Sabotage::StampsIgnoreTheWatermark);
        if is_ignored { Watermark { time: 0, ..watermark } } else { watermark }
    }

    fn writers(&self) -> Vec<u64> {
        let is_hidden = self.server.world.is_sabotaged(Sabotage::CatchUpsAwaitNoWriters);
        let locks = self.server.locks.0.borrow();
        let pins = locks.iter().filter(|(lock, _)| matches!(lock, Lock::Round(_)) && !is_hidden);
        pins.map(|&(_, holder)| holder).filter(|&it| it != self.number).collect()
    }

    fn own_number(&self) -> u64 {
        self.number
    }

    fn is_prompt(&self, node: NodeId) -> bool {
        link::with_opinions(self.server, |it| {
            !it.suspects.contains(&node) && !it.laggards.contains(&node)
        })
    }

    fn watermark_status(&self) -> WatermarkStatus {
        let Server { world, index, locks, .. } = self.server;
        self.hides_records.set(world.is_sabotaged(Sabotage::RoundsIgnoreStagedWrites));
        let earlier = self.cluster().watermark.round.checked_sub(1);
        let has_earlier_writes = earlier.is_some_and(|round| locks.is_held(Lock::Round(round)));
        WatermarkStatus { clock: world.wall_time(*index), has_earlier_writes }
    }

    fn install(&self, me: NodeId, state: &State) {
        self.change(Change::Cluster(self.cluster().succeeded_by(me, state.clone())));
    }

    fn acceptor(&self) -> Acceptor<State> {
        self.disk().acceptor.clone()
    }

    fn save_acceptor(&self, acceptor: &Acceptor<State>) {
        self.change(Change::Acceptor(Box::new(acceptor.clone())));
    }

    fn visit(
        &self,
        collection: CollectionId,
        select: &Select,
        visitor: &mut Visitor,
    ) -> Option<Key> {
        let limit = match select {
            Select::Keys(_) => usize::MAX,
            Select::Spans { .. } if self.server.world.is_sabotaged(Sabotage::RangesEndEarly) => 1,
            Select::Spans { limit, .. } => *limit as usize,
        };
        let is_selected =
            |key: &Key| select.spans().any(|span| (span.first..=span.last).contains(key));
        let mut copies: BTreeMap<Key, Document> = (self.disk().copies_in(collection, Span::ALL))
            .filter(|(key, _)| is_selected(key))
            .map(|(key, copy)| (key, copy.clone()))
            .collect();
        for change in self.changes.borrow().iter() {
            if let Change::Copy((of, key), own) = change
                && *of == collection
                && is_selected(key)
            {
                copies.insert(*key, own.clone());
            }
        }
        let gave_up_at = match select {
            Select::Spans { scan_filter: Some(it), .. } => {
                scan_filter::sift(&self.server.world, it, &mut copies)
            }
            _ => None,
        };
        for (key, copy) in copies.into_iter().take(limit) {
            if visitor(key, copy.versions.clone(), &|| copy.content.clone()).is_break() {
                break;
            }
        }
        gave_up_at
    }

    /// Gives no summary, since computing one would take SQL.
    fn query(&self, Query { collection, span, question }: &Query) -> Reply {
        let Question::Excerpt(query) = question else { return Reply::Summary(None) };
        Reply::Excerpt(Some(
            scan_filter::excerpt(query, self.disk().copies_in(*collection, *span)).into(),
        ))
    }

    fn index_progress(&self) -> Vec<IndexProgress> {
        Vec::new()
    }

    fn insert_or_lock(&self, collection: CollectionId, documents: &[(Key, Document)]) -> Vec<Key> {
        assert!(self.holds(Lock::Cluster), "a merge must hold the state that placed it");
        assert!(documents.is_sorted_by_key(|(key, _)| key), "rows are locked in key order");
        let mut inserted = Vec::new();
        for (key, document) in documents {
            self.lock(Lock::Row((collection, *key)));
            if !self.disk().copies.contains_key(&(collection, *key)) {
                self.replace(collection, *key, document);
                inserted.push(*key);
            }
        }
        inserted
    }

    fn replace(&self, collection: CollectionId, key: Key, document: &Document) {
        assert!(self.holds(Lock::Row((collection, key))));
        let mut document = document.clone();
        if self.server.world.is_sabotaged(Sabotage::RemovalsAreFinal)
            && document.versions.removal.is_some()
            && document.versions.removed_at().is_none()
        {
            document = document.removed(0);
        }
        self.change(Change::Copy((collection, key), document));
    }

    fn archived(
        &self,
        ChunkStack { collection, key, field }: ChunkStack,
        numbers: Range<u64>,
    ) -> Vec<Chunk> {
        let disk = self.disk();
        let stack = disk.archive.get(&(collection, key)).and_then(|shelves| shelves.get(field));
        let wanted = stack.into_iter().flatten().take(numbers.end as usize);
        wanted.skip(numbers.start as usize).cloned().collect()
    }

    fn archive(
        &self,
        ChunkStack { collection, key, field }: ChunkStack,
        first_number: u64,
        chunks: &[Chunk],
    ) {
        assert!(self.holds(Lock::Row((collection, key))));
        self.change(Change::Chunks((collection, key), field.into(), first_number, chunks.into()));
    }

    fn digests(&self, collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest> {
        let disk = self.disk();
        let is_moving = disk.cluster.target().is_some();
        let sabotage =
            if is_moving { Sabotage::MovesCopyNothing } else { Sabotage::CatchUpsCopyNothing };
        if self.server.world.is_sabotaged(sabotage) {
            return vec![(0, 0); spans.len()];
        }
        let copies: Vec<_> = disk.copies_in(collection, Span::ALL).collect();
        spans.iter().map(|&span| indexes::digest(&copies, span, most_copies)).collect()
    }

    fn find(&self, collection: CollectionId, search: &Search) -> Option<Vec<Place>> {
        let is_for_fold = matches!(search, Search::Timeline { order: SearchOrder::Operation, .. });
        let is_hidden = is_for_fold && self.server.world.is_sabotaged(Sabotage::NothingIsFolded);
        indexes::find(&self.disk(), collection, search).filter(|_| !is_hidden)
    }

    fn purge(&self, collection: CollectionId, copies: &[(Key, Versions)]) {
        for (key, versions) in copies {
            let id = (collection, *key);
            if !self.server.locks.is_held(Lock::Row(id))
                && self.disk().copies.get(&id).is_some_and(|copy| copy.versions == *versions)
            {
                self.lock(Lock::Row(id));
                self.change(Change::Purge(id));
            }
        }
    }

    fn drop_copies(&self, collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key> {
        // Far fewer than it may, so that tidying takes several steps.
        let limit = MOST_DROPPED_AT_ONCE.min(limit as usize);
        let disk = self.disk();
        let copies = spans.iter().flat_map(|&span| disk.copies_in(collection, span));
        let keys: Vec<Key> = copies.map(|(key, _)| key).take(limit).collect();
        for &key in &keys {
            self.lock(Lock::Row((collection, key)));
            self.change(Change::Drop((collection, key)));
        }
        keys.get(limit - 1).copied()
    }

    fn set_aside(&self) {
        self.change(Change::SetAside);
    }

    fn own_incarnation_counter(&self) -> Option<IncarnationCounter> {
        let mut counter = *self.disk().incarnations.last()?;
        if self.server.has_written.take() {
            counter.count += 1;
            self.change(Change::IncarnationCounter(counter));
        }
        Some(counter)
    }

    fn count_of_incarnation(&self, incarnation: u64) -> Option<u64> {
        if self.server.world.is_sabotaged(Sabotage::AnyIncarnationIsAccepted) {
            return Some(u64::MAX);
        }
        self.disk()
            .incarnations
            .iter()
            .find(|counter| counter.incarnation == incarnation)
            .map(|counter| counter.count)
    }

    fn incarnation_counter_of(&self, node: NodeId) -> Option<IncarnationCounter> {
        self.disk().incarnation_counter_of(node)
    }

    fn trust(&self) -> Trust {
        self.server.trust()
    }

    fn raise_trust(&self, trust: Trust) {
        self.server.earn(trust);
    }

    fn report(&self) -> NodeReport {
        NodeReport {
            clock: self.server.world.wall_time(self.server.index),
            ..NodeReport::default()
        }
    }

    fn assign(&self, assignment: &Assignment) {
        self.change(Change::Assignment(Box::new(assignment.clone())));
    }

    fn migration_progress(&self) -> Vec<(u64, MigrationProgress)> {
        self.disk().migrations.clone().into_iter().collect()
    }

    fn outbox_has_room(&self, bytes: usize) -> bool {
        self.disk().outbox_bytes() + bytes <= self.server.world.plan.outbox_bytes
    }

    fn append_to_outbox(&self, entry: &OutboxEntry) {
        let half = self.server.active_half.get();
        self.share(Lock::Outbox(half));
        self.change(Change::Outbox(half, entry.clone()));
    }

    fn backlog(&self) -> Option<Backlog> {
        self.disk().backlog()
    }
}
