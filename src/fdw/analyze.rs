//! `ANALYZE`: counts the whole collection, and samples it evenly.

use std::ffi::c_int;

use pgrx::pg_sys::{self, HeapTuple, Relation};
use pgrx::{IntoDatum, pg_guard};
use ring_core::coordinator::scan::Scan;
use ring_core::document::json::Json;
use ring_core::document::key::Span;

use super::row;
use crate::pg::jsonb::Jsonb;
use crate::pg::os;
use crate::runtime::settings;
use crate::txn::{document, transaction};

/// Postgres keeps no value over 1 kB in its statistics, so larger ones need not fill the sample.
const LARGEST_SAMPLED_BYTES: usize = 2048;

#[pg_guard]
pub unsafe extern "C-unwind" fn can_analyze(
    _table: Relation,
    sampler: *mut pg_sys::AcquireSampleRowsFunc,
    pages: *mut pg_sys::BlockNumber,
) -> bool {
    // SAFETY: both are there to be written. A collection has no pages, and our costs use none.
    unsafe {
        sampler.write(Some(sample));
        pages.write(1);
    }
    true
}

#[pg_guard]
unsafe extern "C-unwind" fn sample(
    table: Relation,
    _log_level: c_int,
    rows: *mut HeapTuple,
    wanted: c_int,
    total: *mut f64,
    dead: *mut f64,
) -> c_int {
    // SAFETY: Postgres passes the open table.
    let collection = unsafe { row::collection_of(table) };
    let mut scan =
        Scan::new(collection.id, settings::read_level(), vec![Span::ALL], transaction::mark());
    let (mut reservoir, mut seen) = (Vec::new(), 0u64);
    while let Some(found) = document::next_row(&mut scan) {
        seen += 1;
        let content = if found.content.bytes() > LARGEST_SAMPLED_BYTES {
            Json::default()
        } else {
            found.content
        };
        if reservoir.len() < wanted as usize {
            reservoir.push((found.key.id, content, found.expires_at));
        } else if let Some(replaced) = reservoir.get_mut((os::random() % seen) as usize) {
            *replaced = (found.key.id, content, found.expires_at);
        }
    }
    let count = reservoir.len() as c_int;
    // SAFETY: `rows` has room for `wanted` tuples, and the table's columns were checked.
    unsafe {
        for (at, (id, content, expires_at)) in reservoir.into_iter().enumerate() {
            let (mut values, mut nulls) = row::values(
                id,
                Jsonb(content).into_datum(),
                collection.definition.shown_expiry(expires_at),
            );
            let (values, nulls) = (&raw mut values, &raw mut nulls);
            rows.add(at).write(pg_sys::heap_form_tuple(
                (*table).rd_att,
                values.cast::<pg_sys::Datum>(),
                nulls.cast::<bool>(),
            ));
        }
        total.write(seen as f64);
        dead.write(0.0);
    }
    count
}
