//! Per-process caches for `storage::spans` and `storage::excerpt`: which index serves a look-up, and which
//! queries have a cached plan. Each field that is searched adds an entry, so the caches are bounded, or a
//! session's memory would grow without limit.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use ring_core::cluster::state::CollectionId;

use crate::pg::spi;

const MOST_LOOK_UPS: usize = 100;
/// The longest condition that is cached, in bytes.
pub(super) const LONGEST: usize = 1000;

thread_local! {
    static INDEX_OF: RefCell<HashMap<(CollectionId, String), u64>> = RefCell::default();
    static PLANNED: RefCell<HashSet<String>> = RefCell::default();
}

/// The job id of the index that last served this condition. Finding an index takes longer than
/// using it.
pub(super) fn index_of(collection: CollectionId, condition: &str) -> Option<u64> {
    INDEX_OF.with_borrow(|known| known.get(&(collection, condition.into())).copied())
}

pub(super) fn remember_index(collection: CollectionId, condition: &str, job: u64) {
    INDEX_OF.with_borrow_mut(|known| {
        if known.len() >= MOST_LOOK_UPS {
            known.clear();
        }
        known.insert((collection, condition.into()), job);
    });
}

/// Registers a statement whose plan is about to be cached, and frees all the others if there are
/// too many. That also gets rid of the plans of dropped tables and indexes.
pub(super) fn make_room_for(sql: &str) {
    PLANNED.with_borrow_mut(|planned| {
        if !planned.contains(sql) {
            if planned.len() >= MOST_LOOK_UPS {
                planned.drain().for_each(|sql| spi::forget_plan(&sql));
            }
            planned.insert(sql.into());
        }
    })
}
