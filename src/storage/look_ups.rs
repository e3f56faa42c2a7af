//! What a process remembers of its look-ups, of which there is one for each field, in bounded memory.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use ring_core::cluster::state::CollectionId;

use crate::pg::spi;

const MOST_LOOK_UPS: usize = 100;
/// Of a condition, in bytes. A longer one is not remembered.
pub(super) const LONGEST: usize = 1000;

thread_local! {
    static INDEX_OF: RefCell<HashMap<(CollectionId, String), u64>> = RefCell::default();
    static PLANNED: RefCell<HashSet<String>> = RefCell::default();
}

/// The job of the index that last served this condition, which takes longer to find than to use.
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

/// For a statement whose plan is about to be kept. Those of dropped tables and indexes go in time.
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
