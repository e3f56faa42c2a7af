//! The rows that a scan has given, as it read them, for when the executor comes back to one by its
//! TID: to update, delete or lock it, or to check a join again.
//!
//! A TID is the number of a store, and an offset in its file. So it needs no index, and memory does
//! not grow with the rows. It means nothing once its plan node has ended, so no user may see one.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::itemptr::item_pointer_get_both;
use pgrx::pg_sys::{self, ItemPointerData, TupleTableSlot};
use ring_core::cluster::lock::LockMode;
use ring_core::coordinator::scan::ScanRow;
use ring_core::coordinator::write_set::{Body, LogPosition, Seen, Spill};
use ring_core::document::codec;
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use serde::{Deserialize, Serialize};

use super::{method, row};
use crate::pg::spill::TempSpill;
use crate::runtime::{error, settings};
use crate::storage::catalog::Found;
use crate::txn::locked_rows::{LockedRows, Purpose};
use crate::txn::locks;

/// Offsets are in these units, so that 32 bits of them reach far.
const UNIT_BYTES: usize = 64;
const LENGTH_BYTES: usize = size_of::<u32>();
/// Postgres gives a meaning to the highest numbers in that part of a TID.
const MOST_STORES: usize = 60_000;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Keep {
    Whole,
    /// Nothing will ask for the content.
    Versions,
}

#[derive(Serialize, Deserialize)]
pub struct Image {
    pub key: Key,
    pub committed: Option<Seen>,
    /// What the transaction sees, if that is not what is committed.
    own: Option<Body>,
    /// The lock that the transaction had when it read the row.
    lock: Option<LockMode>,
}

impl Image {
    pub fn body(&self) -> Body {
        let committed = || self.committed.as_ref().map(|seen| Body::of(&seen.document));
        self.own
            .clone()
            .or_else(committed)
            .expect("a row is committed, or is the transaction's own")
    }
}

pub struct Images {
    pub collection: Found,
    /// The rows show none of the transaction's writes from here on.
    pub began: LogPosition,
    pub locked: RefCell<LockedRows>,
    /// [`locks::rollbacks`] before the first row was read.
    rollbacks: u64,
    keep: Keep,
    number: u16,
    spill: RefCell<TempSpill>,
    units: Cell<u32>,
    /// The image that follows those in the spill. Most statements have no other, or are done with it
    /// before the next, so it is not encoded until then.
    latest: RefCell<Option<Rc<Image>>>,
    is_latest_kept: Cell<bool>,
    /// An earlier image that need not be decoded, and its offset.
    recalled: RefCell<Option<(u32, Rc<Image>)>>,
}

thread_local! {
    static STORES: RefCell<Vec<Weak<Images>>> = const { RefCell::new(Vec::new()) };
}

/// The image behind a TID, and its store.
pub fn at(tid: ItemPointerData) -> (Rc<Images>, Rc<Image>) {
    let (offset, number) = item_pointer_get_both(tid);
    let store = STORES.with_borrow(|all| all.get(usize::from(number).checked_sub(1)?)?.upgrade());
    let image = store.as_ref().and_then(|store| store.get(offset));
    store.zip(image).unwrap_or_else(|| method::refuse("a look-up by ctid"))
}

impl Images {
    /// For a plan node that is being initialized, which must call [`Self::close`] when it ends.
    pub fn new(collection: Found, began: LogPosition, keep: Keep) -> Rc<Images> {
        STORES.with_borrow_mut(|all| {
            let free = all.iter().position(|store| store.strong_count() == 0).unwrap_or(all.len());
            if free >= MOST_STORES {
                refuse_more();
            }
            let store = Rc::new(Images {
                rollbacks: locks::rollbacks(),
                locked: LockedRows::new(
                    collection.clone(),
                    settings::write_level(),
                    Purpose::Recheck,
                )
                .into(),
                collection,
                began,
                keep,
                number: free as u16 + 1,
                spill: TempSpill::of_statement().into(),
                units: 0.into(),
                latest: None.into(),
                is_latest_kept: false.into(),
                recalled: None.into(),
            });
            all.resize_with(all.len().max(free + 1), Weak::new);
            all[free] = Rc::downgrade(&store);
            store
        })
    }

    /// Gives a row its TID. The next row takes that over, unless [`Self::keep_offered`] comes first.
    pub fn offer(&self, row: ScanRow, lock: Option<LockMode>) -> ItemPointerData {
        let ScanRow { key, mut content, expires_at, mut committed } = row;
        if self.keep == Keep::Versions {
            content = Json::default();
            committed.iter_mut().for_each(|seen| seen.document.content = Json::default());
        }
        let is_committed = committed.as_ref().is_some_and(|Seen { document, .. }| {
            document.content == content && document.versions.expires_at() == expires_at
        });
        let own = (!is_committed).then_some(Body { content, expires_at });
        let earlier = self.latest.replace(Some(Rc::new(Image { key, committed, own, lock })));
        if let Some(earlier) = earlier.filter(|_| self.is_latest_kept.take()) {
            self.append(&earlier);
        }
        row::tid(self.units.get(), self.number)
    }

    pub fn keep_offered(&self) {
        self.is_latest_kept.set(true);
    }

    /// Says that the executor is about to ask for this image.
    pub fn recall(&self, tid: ItemPointerData, image: Rc<Image>) {
        self.recalled.replace(Some((item_pointer_get_both(tid).0, image)));
    }

    /// Whether the row was read under such a lock, and so cannot have changed.
    pub fn is_current(&self, image: &Image, mode: LockMode) -> bool {
        image.lock.is_some_and(|lock| lock.covers(mode))
            && self.rollbacks == locks::rollbacks()
            && locks::is_held(&self.collection, image.key, mode)
    }

    /// Puts an image in a slot, under its TID.
    ///
    /// # Safety
    /// The slot is live, and is one of the table's.
    pub unsafe fn show(
        &self,
        image: &Image,
        table: pg_sys::Relation,
        tid: ItemPointerData,
        slot: *mut TupleTableSlot,
    ) {
        let Body { content, expires_at } = image.body();
        let expires_at = self.collection.definition.shown_expiry(expires_at);
        // SAFETY: the caller's promise.
        unsafe {
            row::store_document(slot, image.key.id, content, expires_at);
            ((*slot).tts_tid, (*slot).tts_tableOid) = (tid, (*table).rd_id);
        }
    }

    pub fn close(&self) {
        self.latest.take();
        self.recalled.take();
        self.units.take();
        self.spill.take().close();
    }

    fn append(&self, image: &Image) {
        let encoded = codec::encode(image);
        let mut record = [&(encoded.len() as u32).to_le_bytes(), &encoded[..]].concat();
        record.resize(record.len().next_multiple_of(UNIT_BYTES), 0);
        let units = self.units.get().checked_add((record.len() / UNIT_BYTES) as u32);
        let units = units.filter(|&units| units < u32::MAX).unwrap_or_else(|| refuse_more());
        self.spill.borrow_mut().append(&record);
        self.units.set(units);
    }

    fn get(&self, offset: u32) -> Option<Rc<Image>> {
        if offset >= self.units.get() {
            return self.latest.borrow().clone().filter(|_| offset == self.units.get());
        }
        if let Some((_, image)) = self.recalled.borrow().as_ref().filter(|(its, _)| *its == offset)
        {
            return Some(image.clone());
        }
        let (spill, start) = (self.spill.borrow(), u64::from(offset) * UNIT_BYTES as u64);
        let length = u32::from_le_bytes(spill.read(start, LENGTH_BYTES).try_into().ok()?);
        let encoded = spill.read(start + LENGTH_BYTES as u64, length as usize);
        Some(Rc::new(codec::decode(&encoded).expect("the spill returns what was appended")))
    }
}

fn refuse_more() -> ! {
    error::new(
        ERRCODE_PROGRAM_LIMIT_EXCEEDED,
        "too many documents are being changed or locked at once",
    )
    .hint("Split the statement, or close some cursors.")
    .raise()
}
