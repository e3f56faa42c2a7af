//! Rows in Postgres tuplestores, which spill to disk past `work_mem`. `scan::execution` collects partial
//! aggregates in one, and combines them with SQL. A store must not be used after its memory context
//! or its transaction has ended.

use std::ptr::{null, null_mut};

use pgrx::pg_sys::{self, Oid, TupleDesc, TupleTableSlot, Tuplestorestate};
use pgrx::{IntoDatum, PgTupleDesc};

use super::{c_string, in_scratch, spi};

/// Rows of one column, `texts text[]`. It lives in the memory context in which it was made.
pub struct TextRows {
    store: *mut Tuplestorestate,
    description: TupleDesc,
}

impl TextRows {
    pub fn new() -> Self {
        // SAFETY: the descriptor is allocated with one column, which is the one that is
        // initialized.
        unsafe {
            let description = pg_sys::CreateTemplateTupleDesc(1);
            pg_sys::TupleDescInitEntry(
                description,
                1,
                c"texts".as_ptr(),
                pg_sys::TEXTARRAYOID,
                -1,
                1,
            );
            TextRows { store: new_store(), description }
        }
    }

    pub fn push(&mut self, texts: Vec<Option<String>>) {
        // SAFETY: the value has the column's type, and the store copies it.
        in_scratch(|| unsafe {
            let (mut value, mut is_null) =
                (texts.into_datum().expect("an array is not null"), false);
            pg_sys::tuplestore_putvalues(
                self.store,
                self.description,
                &raw mut value,
                &raw mut is_null,
            );
        });
    }

    /// Runs `sql`, which reads these rows as the table `stored`, and keeps its result.
    ///
    /// # Safety
    /// `expected` outlives the result, and the current memory context does too.
    pub unsafe fn query(self, sql: &str, expected: TupleDesc) -> Results {
        const ROWS_PER_FETCH: std::ffi::c_long = 1000;
        // SAFETY: `relation` outlives the cursor that reads it. The cursor's column types are
        // asserted to be the expected ones, and the store copies each row before SPI frees it. The
        // caller guarantees that `expected` and the memory context outlive the result.
        unsafe {
            let results = Results {
                store: new_store(),
                slot: pg_sys::MakeSingleTupleTableSlot(
                    expected,
                    &raw const pg_sys::TTSOpsMinimalTuple,
                ),
            };
            let types = |description| {
                PgTupleDesc::from_pg_unchecked(description)
                    .iter()
                    .map(|column| column.atttypid)
                    .collect::<Vec<_>>()
            };
            let mut relation = pg_sys::EphemeralNamedRelationData {
                md: pg_sys::EphemeralNamedRelationMetadataData {
                    name: c"stored".as_ptr().cast_mut(),
                    reliddesc: Oid::INVALID,
                    tupdesc: self.description,
                    enrtype: pg_sys::EphemeralNameRelationType::ENR_NAMED_TUPLESTORE,
                    enrtuples: pg_sys::tuplestore_tuple_count(self.store) as f64,
                },
                reldata: self.store.cast(),
            };
            spi::connected(|| {
                pg_sys::SPI_register_relation(&raw mut relation);
                let cursor = pg_sys::SPI_cursor_open_with_args(
                    null(),
                    c_string(sql).as_ptr(),
                    0,
                    null_mut(),
                    null_mut(),
                    null(),
                    true,
                    0,
                );
                assert_eq!(types((*cursor).tupDesc), types(expected));
                loop {
                    pg_sys::SPI_cursor_fetch(cursor, true, ROWS_PER_FETCH);
                    let (fetched, count) = (pg_sys::SPI_tuptable, pg_sys::SPI_processed as usize);
                    (0..count).for_each(|at| {
                        pg_sys::tuplestore_puttuple(results.store, *(*fetched).vals.add(at))
                    });
                    pg_sys::SPI_freetuptable(fetched);
                    if count == 0 {
                        break pg_sys::SPI_cursor_close(cursor);
                    }
                }
            });
            pg_sys::tuplestore_end(self.store);
            results
        }
    }
}

pub struct Results {
    store: *mut Tuplestorestate,
    slot: *mut TupleTableSlot,
}

impl Results {
    /// Stores the next row in `into`, or returns false at the end.
    ///
    /// # Safety
    /// `into` is live, and has the columns that were expected.
    pub unsafe fn next(&mut self, into: *mut TupleTableSlot) -> bool {
        // SAFETY: the caller's promise. The slot takes a copy of the row.
        unsafe {
            let found = pg_sys::tuplestore_gettupleslot(self.store, true, false, self.slot);
            if found {
                pg_sys::ExecForceStoreHeapTuple(
                    pg_sys::ExecFetchSlotHeapTuple(self.slot, false, null_mut()),
                    into,
                    false,
                );
                // A row from a file is in the current context, which may be gone by the next call.
                clear_slot(self.slot);
            }
            found
        }
    }

    /// Frees the store and its slot. If the transaction aborts, it frees them instead.
    pub fn close(self) {
        // SAFETY: both are live, and nothing can use them after this.
        unsafe {
            pg_sys::ExecDropSingleTupleTableSlot(self.slot);
            pg_sys::tuplestore_end(self.store);
        }
    }
}

fn new_store() -> *mut Tuplestorestate {
    // SAFETY: the call takes no pointers, and only the main thread touches `work_mem`.
    unsafe { pg_sys::tuplestore_begin_heap(false, false, pg_sys::work_mem) }
}

/// # Safety
/// `slot` is live.
pub unsafe fn clear_slot(slot: *mut TupleTableSlot) {
    // SAFETY: the caller's promise. This is what ExecClearTuple does.
    unsafe {
        let clear = (*(*slot).tts_ops).clear.expect("every slot can be cleared");
        pg_sys::ffi::pg_guard_ffi_boundary(|| clear(slot));
    }
}
