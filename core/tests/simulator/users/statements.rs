//! A user's statements, run through the core and tracked in a plain model beside it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use ring_core::cluster::change::ChangeKind;
use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{CollectionId, CollectionName};
use ring_core::coordinator::documents::DocumentTarget;
use ring_core::coordinator::excerpts;
use ring_core::coordinator::locks::LockMark;
use ring_core::coordinator::scan::{Scan, ScanRow};
use ring_core::coordinator::write_set::{
    Body, Edit, FRESH, Floor, LogPosition, PendingChange, WriteSet,
};
use ring_core::document::identity::Identity;
use ring_core::document::key::{Key, Span};
use ring_core::ports::host::Host;
use ring_core::protocol::copies::ScanFilter;
use ring_core::query::excerpt::{ExcerptRow, Selection, Wanted};
use ring_core::query::filter::Filter;
use uuid::Uuid;

use crate::extension::leases;
use crate::extension::row_locks::RowLocks;
use crate::extension::server::Backend;
use crate::history::fields::{BASE_FIELD, EXPIRY_FIELD, Fields, key_numbered, to_fields, to_json};
use crate::history::predicate::Predicate;
use crate::history::{CoveragePoint, DocumentId, Effect, Intent, Promise, Read, Tick};
use crate::world::World;
use crate::world::plan::Sabotage;

pub type Intents = BTreeMap<DocumentId, Intent>;

#[derive(Clone)]
pub struct Savepoint(LogPosition, LockMark, Intents);

/// An open transaction.
pub struct Session<'a> {
    pub host: &'a Backend,
    pub set: RefCell<WriteSet<Vec<u8>>>,
    pub locks: RowLocks,
    /// What the write set should amount to.
    pub intents: Intents,
    /// That of the next statement.
    pub level: Level,
}

impl<'a> Session<'a> {
    pub fn begin(host: &'a Backend, level: Level) -> Self {
        let locks = RowLocks::new(&host.server);
        Session { host, set: RefCell::default(), locks, intents: Intents::new(), level }
    }

    pub fn world(&self) -> &'a World {
        &self.host.server.world
    }

    pub fn savepoint(&self) -> Savepoint {
        Savepoint(self.set.borrow().mark(), self.locks.core.mark(), self.intents.clone())
    }

    pub fn roll_back_to(&mut self, Savepoint(mark, locks, intents): Savepoint) {
        if !self.world().is_sabotaged(Sabotage::RollbackToSavepointDoesNothing) {
            self.set.borrow_mut().roll_back_to(mark);
        }
        self.locks.roll_back_to(locks);
        self.intents = intents;
        self.world().history().count(CoveragePoint::RollbackToSavepoint);
    }

    /// A generated id, whose floor is [`FRESH`], needs no lock.
    pub async fn put(&mut self, id: DocumentId, fields: Fields, floor: Floor) -> Result<(), Error> {
        if floor != FRESH {
            self.lock(id, LockMode::Exclusive).await?;
        }
        let body =
            Body { content: to_json(&fields), expires_at: fields.get(EXPIRY_FIELD).copied() };
        self.write(id, &PendingChange::Put(body), floor, Effect::Put(fields), self.tick());
        Ok(())
    }

    pub async fn delete(&mut self, id: DocumentId) -> Result<(), Error> {
        self.lock(id, LockMode::Exclusive).await?;
        self.write(id, &PendingChange::Delete, None, Effect::Delete, self.tick());
        Ok(())
    }

    async fn lock(&mut self, id: DocumentId, mode: LockMode) -> Result<(), Error> {
        let level = self.level_in_use();
        self.locks.lock(id, mode, level).await.map(drop)
    }

    pub async fn patch(
        &mut self,
        id: DocumentId,
        set: Fields,
        unset: Vec<String>,
    ) -> Result<(), Error> {
        self.lock(id, LockMode::NoKeyExclusive).await?;
        let began = self.begin_statement();
        let mut names: BTreeSet<String> = set.keys().chain(&unset).cloned().collect();
        let expires_at = names.remove(EXPIRY_FIELD).then(|| set.get(EXPIRY_FIELD).copied());
        let patched = self
            .target(id)
            .patch(Edit { names, values: to_json(&set), expires_at, ..Edit::default() })
            .await;
        let (change, floor) = patched.inspect_err(|error| {
            if matches!(error, Error::NoDocument { .. }) {
                self.observe(id, began, None);
            }
        })?;
        // If a second patch lowered the version to beat, the write could be lost. That takes too
        // many coincidences to show in a run, so the cause is checked here.
        let earlier =
            self.set.borrow().records().find(|r| (r.collection, r.key) == id).map(|r| r.floor);
        if floor.is_some() && Some(floor) < earlier {
            let what = "a second patch forgot a version that the first must beat".into();
            self.world().broke(Promise::LaterWriteWins, Some(id), what);
        }
        let unsets = unset.iter().map(|name| (name.clone(), None));
        let written = set.iter().map(|(name, &value)| (name.clone(), Some(value))).chain(unsets);
        let effect = match self.intents.get(&id).map(|intent| intent.effect.clone()) {
            Some(Effect::Put(mut fields)) => {
                fields.retain(|name, _| !unset.contains(name));
                Effect::Put(fields.into_iter().chain(set.clone()).collect())
            }
            Some(Effect::Patch(fields)) => {
                Effect::Patch(fields.into_iter().chain(written).collect())
            }
            Some(Effect::Delete) => {
                self.world().broke(
                    Promise::OwnWritesAreSeen,
                    Some(id),
                    "patched its delete".into(),
                );
                Effect::Delete
            }
            None => {
                if let PendingChange::Patch { seen, .. } = &change {
                    self.observe(id, began, Some(to_fields(&seen.document.content)));
                }
                Effect::Patch(written.collect())
            }
        };
        self.write(id, &change, floor, effect, began);
        Ok(())
    }

    pub async fn get(&self, id: DocumentId) -> Result<(), Error> {
        let began = self.begin_statement();
        let found = leases::get(self.target(id), &self.locks).await?;
        self.observe(id, began, found.as_ref().map(to_fields));
        self.world().history().count(CoveragePoint::Get);
        if matches!(&self.host.cluster().change, Some(change) if matches!(change.kind, ChangeKind::Copies(..)))
        {
            self.world().history().count(CoveragePoint::ReadWhileCopiesChange);
        }
        Ok(())
    }

    /// Returns the rows that meet the predicate. The others that the core gave are checked too.
    pub async fn scan(
        &self,
        collection: CollectionId,
        page_rows: u32,
        predicate: Option<&Predicate>,
    ) -> Result<BTreeMap<Key, Fields>, Error> {
        let (world, began, mark) = (self.world(), self.begin_statement(), self.set.borrow().mark());
        let level = self.level_in_use().max(Level::One);
        if world.rng.chance(0.3)
            && let Some(mut rows) = self.plan_locally(collection).await
        {
            rows.retain(|_, fields| predicate.is_none_or(|it| it.holds(fields)));
            return Ok(rows);
        }
        if world.rng.chance(0.3)
            && let Some(rows) = self.read_excerpts(collection, predicate).await?
        {
            return Ok(rows);
        }
        let parts = world.rng.pick(&[1, 1, 2, 5]);
        let spans = (0..parts).map(|part| Span::share(part, parts)).collect();
        let mut scan = Scan::new(collection, level, spans, mark);
        scan.committed.page_rows = page_rows;
        scan.committed.scan_filter = predicate.and_then(|it| self.scan_filter_for(it));
        let mut rows = BTreeMap::new();
        while let Some(ScanRow { key, content, .. }) =
            leases::relying(self.host, &self.locks, scan.next(self.host, &self.set)).await?
        {
            if rows.keys().next_back() >= Some(&key) {
                let what = "a scan returned it twice, or out of order".into();
                world.broke(Promise::Completeness, Some((collection, key)), what);
            }
            rows.insert(key, to_fields(&content));
        }
        self.observe_all(collection, began, &rows, predicate);
        let is_filtered = scan.committed.scan_filter.is_some();
        world.history().count(if is_filtered {
            CoveragePoint::FilteredScan
        } else {
            CoveragePoint::Scan
        });
        rows.retain(|_, fields| predicate.is_none_or(|it| it.holds(fields)));
        Ok(rows)
    }

    /// All rows, if a local plan is admitted.
    pub async fn plan_locally(&self, collection: CollectionId) -> Option<BTreeMap<Key, Fields>> {
        let began = self.begin_statement();
        self.set.borrow().is_empty().then_some(())?;
        let rows =
            leases::snapshot(self.host, &self.locks, collection, self.level_in_use()).await?;
        let rows = rows.iter().map(|(&key, content)| (key, to_fields(content))).collect();
        self.observe_all(collection, began, &rows, None);
        Some(rows)
    }

    /// The rows that meet the predicate, if each slot's replica answers alone.
    pub async fn read_excerpts(
        &self,
        collection: CollectionId,
        predicate: Option<&Predicate>,
    ) -> Result<Option<BTreeMap<Key, Fields>>, Error> {
        let (began, level) = (self.begin_statement(), self.level_in_use().max(Level::One));
        if !self.set.borrow().is_empty() {
            return Ok(None);
        }
        let conditions = Vec::from_iter(predicate.map(Predicate::to_filter));
        let wanted = Wanted::Rows(Selection { conditions, limit: None, needs_content: true });
        let read = excerpts::read(self.host, collection, level, &wanted);
        let Some(excerpt) = leases::relying(self.host, &self.locks, read).await? else {
            return Ok(None);
        };
        let mut rows = BTreeMap::new();
        for ExcerptRow { id, content, .. } in excerpt.rows {
            let key = Identity::default().key_of(id);
            if rows.insert(key, to_fields(&content.unwrap())).is_some() {
                self.world().broke(
                    Promise::Completeness,
                    Some((collection, key)),
                    "two excerpts had it".into(),
                );
            }
        }
        self.observe_all(collection, began, &rows, predicate);
        self.world().history().count(CoveragePoint::Excerpt);
        Ok(Some(rows))
    }

    fn observe_all(
        &self,
        collection: CollectionId,
        began: Tick,
        rows: &BTreeMap<Key, Fields>,
        predicate: Option<&Predicate>,
    ) {
        let known =
            BTreeSet::from_iter(self.world().ids.borrow().iter().copied().map(key_numbered));
        for &key in known.union(&rows.keys().copied().collect()) {
            let found = rows.get(&key).cloned();
            let unless = predicate.filter(|_| found.is_none());
            self.observe_filtered((collection, key), began, found, unless);
        }
    }

    /// Picks any of the scan filters that the core allows, since an index may favour any of them.
    fn scan_filter_for(&self, predicate: &Predicate) -> Option<ScanFilter> {
        let filters = match self.world().is_sabotaged(Sabotage::FiltersSpanFields) {
            true => vec![predicate.to_filter()],
            false => Filter::candidates(predicate.conditions()),
        };
        (!filters.is_empty())
            .then(|| ScanFilter { filter: self.world().rng.pick(&filters), index: None })
    }

    pub fn tick(&self) -> Tick {
        self.world().executor.serial()
    }

    /// A commit found no document under one of its patches, which is a read like any other.
    pub fn observe_refusal(&self, name: &CollectionName, id: Uuid, began: Tick) {
        let collection = self.host.cluster().collection_named(name).map(|found| found.id);
        let is_meant = |(it, _): &(&DocumentId, _)| (Some(it.0), it.1.id) == (collection, id);
        let Some((&id, intent)) = self.intents.iter().find(is_meant) else { return };
        let level = intent.statements.iter().map(|&(level, _)| level).max().unwrap();
        let (ended, hidden, clock) = (self.tick(), BTreeSet::new(), 0..=0);
        let read = Read { level, began, ended, found: None, hidden, clock, unless: None };
        self.world().history().of(id).reads.push(read);
    }

    fn begin_statement(&self) -> Tick {
        self.host.clock_readings.take();
        self.tick()
    }

    fn level_in_use(&self) -> Level {
        let is_weakened = self.world().is_sabotaged(Sabotage::QuorumMeansOne);
        if is_weakened && self.level == Level::Quorum { Level::One } else { self.level }
    }

    fn target(&self, (collection, key): DocumentId) -> DocumentTarget<'a, Backend> {
        let set = self.set.borrow();
        let pending = set.pending(collection, key, set.mark());
        DocumentTarget { host: self.host, collection, key, level: self.level_in_use(), pending }
    }

    fn write(
        &mut self,
        id: DocumentId,
        change: &PendingChange,
        floor: Floor,
        effect: Effect,
        began: Tick,
    ) {
        self.set.borrow_mut().record(id.0, id.1, change, self.level_in_use(), floor);
        let mut statements = self.intents.remove(&id).map_or(Vec::new(), |old| old.statements);
        statements.push((self.level, began));
        let base = match change {
            PendingChange::Patch { seen, .. } => seen.document.versions.base_version(),
            _ => None,
        };
        self.intents.insert(id, Intent { effect, statements, base });
    }

    fn observe(&self, id: DocumentId, began: Tick, found: Option<Fields>) {
        self.observe_filtered(id, began, found, None);
    }

    /// Checks what the transaction's own writes decide, and records the rest as a read. A document
    /// that was not found is absent, `unless` it fails that predicate.
    fn observe_filtered(
        &self,
        id: DocumentId,
        began: Tick,
        found: Option<Fields>,
        unless: Option<&Predicate>,
    ) {
        let (world, level) = (self.world(), self.level);
        let own = self.intents.get(&id).map(|intent| &intent.effect);
        let (earliest, latest) = self.host.clock_readings.get().unwrap_or_default();
        let own_expiry = own.and_then(|effect| effect.decides(EXPIRY_FIELD)?);
        let has_expired = |now| own_expiry.is_some_and(|at| at <= now);
        let (shows_own, hidden) = match own {
            None => (true, BTreeSet::new()),
            Some(_) if has_expired(earliest) || (has_expired(latest) && found.is_none()) => {
                (found.is_none(), [BASE_FIELD.into()].into())
            }
            Some(Effect::Put(fields)) => {
                let may_be_left_out = unless.is_some_and(|it| !it.holds(fields));
                (
                    may_be_left_out || found == Some(to_fields(&to_json(fields))),
                    [BASE_FIELD.into()].into(),
                )
            }
            Some(Effect::Delete) => (found.is_none(), [BASE_FIELD.into()].into()),
            Some(Effect::Patch(fields)) => {
                let content = || fields.iter().filter(|(name, _)| *name != EXPIRY_FIELD);
                let shows = |found: &Fields| {
                    content().all(|(name, value)| found.get(name) == value.as_ref())
                };
                (
                    found.as_ref().is_none_or(shows),
                    content().map(|(name, _)| name.clone()).collect(),
                )
            }
        };
        if !shows_own {
            world.broke(
                Promise::OwnWritesAreSeen,
                Some(id),
                format!("read {found:?} over {own:?}"),
            );
        }
        if !hidden.contains(BASE_FIELD) {
            let unless = unless.cloned().map(|predicate| match own {
                Some(Effect::Patch(it)) => {
                    Predicate::Patched(Vec::from_iter(it.clone()), predicate.into())
                }
                _ => predicate,
            });
            let what = format!("reads {found:?} at {level}, since #{began}, unless {unless:?}");
            world.note(self.host.server.index, Some(id), what);
            let (ended, clock) = (self.tick(), earliest..=latest);
            let read = Read { level, began, ended, found, hidden, clock, unless };
            world.history().of(id).reads.push(read);
        }
    }
}
