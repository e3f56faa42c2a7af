//! Who in this transaction has changed a row since a statement began. A join may bring a row twice,
//! and so may two parts of a `WITH`. As in a plain table, only the first changes it.
//!
//! The write set says whether a row was written, and where in its log. So all that is kept here is
//! which stretches of the log are the statement's own, rather than those of functions that it calls.

use std::cell::RefCell;
use std::mem::take;
use std::ops::Range;
use std::rc::{Rc, Weak};

use pgrx::pg_sys::EState;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::write_set::{LogPosition, PendingChange, WriteSet};
use ring_core::document::key::Key;

use crate::pg::os;
use crate::pg::spill::TempSpill;
use crate::pg::xact::TransactionEvent;
use crate::txn::transaction;

#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    Statement,
    Function,
}

pub struct Changed {
    statement: *mut EState,
    stretches: RefCell<Vec<Range<LogPosition>>>,
    /// Tells its rows in [`UNWRITTEN`] from those of other statements.
    salt: u64,
}

thread_local! {
    /// The rows that were updated with nothing to write. A write set serves as a set that spills.
    static UNWRITTEN: RefCell<WriteSet<TempSpill>> = RefCell::default();
}

pub fn on_event(event: TransactionEvent) {
    match event {
        TransactionEvent::PreCommit | TransactionEvent::PrePrepare => {
            UNWRITTEN.take().into_spill().close()
        }
        // A `FATAL` error aborts without unwinding, so the set may still be borrowed.
        TransactionEvent::Aborted => {
            UNWRITTEN.with(|set| drop(set.try_borrow_mut().map(|mut set| take(&mut *set))))
        }
        _ => {}
    }
}

impl Changed {
    /// It goes with the memory that holds `statement`, so a reused address finds nothing.
    pub fn shared(statement: *mut EState) -> Rc<Changed> {
        thread_local! {
            static RUNNING: RefCell<Vec<Weak<Changed>>> = const { RefCell::new(Vec::new()) };
        }
        RUNNING.with_borrow_mut(|running| {
            running.retain(|changed| changed.strong_count() > 0);
            let found =
                running.iter().filter_map(Weak::upgrade).find(|it| it.statement == statement);
            found.unwrap_or_else(|| {
                let new = Rc::new(Changed {
                    statement,
                    stretches: RefCell::default(),
                    salt: os::random(),
                });
                running.push(Rc::downgrade(&new));
                new
            })
        })
    }

    /// Counts what `write` adds to the write set as the statement's own.
    pub fn own<T>(&self, write: impl FnOnce() -> T) -> T {
        let (start, result, end) = (transaction::mark(), write(), transaction::mark());
        let mut stretches = self.stretches.borrow_mut();
        let start = stretches.pop_if(|last| last.end == start).map_or(start, |last| last.start);
        stretches.push(start..end);
        result
    }

    pub fn note_unwritten(&self, collection: CollectionId, key: Key) {
        let salted = CollectionId(collection.0 ^ self.salt);
        UNWRITTEN.with_borrow_mut(|set| {
            set.record(salted, key, &PendingChange::Delete, Level::One, None)
        });
    }

    pub fn author(&self, collection: CollectionId, key: Key, began: LogPosition) -> Option<Author> {
        let salted = CollectionId(collection.0 ^ self.salt);
        if UNWRITTEN.with_borrow(|set| set.last_record(salted, key).is_some()) {
            return Some(Author::Statement);
        }
        let written = transaction::written_since(collection, key, began)?;
        let stretches = self.stretches.borrow();
        let around = stretches.get(stretches.partition_point(|stretch| stretch.end <= written));
        let is_own = around.is_some_and(|stretch| stretch.contains(&written));
        Some(if is_own { Author::Statement } else { Author::Function })
    }
}
