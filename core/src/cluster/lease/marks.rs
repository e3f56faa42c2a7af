//! The keys that a holder has merged without knowing that a quorum and all other holders have them.
//!
//! If it showed such a write alone, a later read elsewhere could miss it. Only `lease` calls this.

use arrayvec::ArrayVec;

use crate::cluster::state::CollectionId;
use crate::document::key::Key;
use crate::document::version::NodeId;

/// A mark is usually gone within a tenth of a second.
const MOST_MARKS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Mark {
    me: NodeId,
    collection: CollectionId,
    pub key: Key,
    /// The transaction that merges the write. The mark must outlast it.
    pub writer: u64,
    /// Rises from each mark to the next.
    pub number: u64,
}

pub struct Marks {
    all: ArrayVec<Mark, MOST_MARKS>,
    added: u64,
}

impl Marks {
    pub const NONE: Marks = Marks { all: ArrayVec::new_const(), added: 0 };

    /// Returns false if there is no room.
    pub fn add(&mut self, me: NodeId, collection: CollectionId, key: Key, writer: u64) -> bool {
        self.added += 1;
        self.all.try_push(Mark { me, collection, key, writer, number: self.added }).is_ok()
    }

    pub fn of(&self, me: NodeId, collection: CollectionId) -> impl Iterator<Item = &Mark> {
        self.all.iter().filter(move |it| (it.collection, it.me) == (collection, me))
    }

    pub fn remove(
        &mut self,
        me: NodeId,
        collection: CollectionId,
        is_gone: impl Fn(&Mark) -> bool,
    ) {
        self.all.retain(|it| (it.collection, it.me) != (collection, me) || !is_gone(it));
    }
}
