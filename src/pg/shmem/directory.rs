//! The directory of the ledgers' unfinished records, for all databases. It tells a strong read which
//! transactions may have staged its keys, so that most reads touch no table of the ledger.
//!
//! It may say too much, but never too little: `storage::ledger::listing` keeps that rule. An entry
//! never moves, so a reader needs no lock. One that changes under the reader was no longer needed, and
//! what the reader makes of it is only a needless look at the tables. A transaction may be listed twice.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use pgrx::pg_sys::Oid;
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::TxnId;
use ring_core::document::key::Span;
use ring_core::document::token::Token;
use ring_core::document::version::NodeId;

use crate::pg::catalog;

/// A commit is listed on its coordinator for a quarter of a second, so this serves some 30,000 a second.
const ENTRIES: usize = 1 << 14;
/// How many entries, from the one that its nonce names, may list a transaction.
const WINDOW: usize = 32;
const FREE: u64 = 0;
/// The tag of an entry that is being filled or emptied. No database has the OID zero.
const TAKEN: u64 = 1;

/// A Bloom filter of staged writes. The first word stands for their collections, and the others for
/// their tokens.
#[derive(Clone, Copy, Default)]
pub struct Filter([u64; Filter::WORDS]);

impl Filter {
    const WORDS: usize = 5;
    pub const ALL: Filter = Filter([u64::MAX; Filter::WORDS]);

    pub fn add(&mut self, collection: CollectionId, token: Token) {
        for bit in Filter::bits(collection, token) {
            self.0[bit / 64] |= 1 << (bit % 64);
        }
    }

    fn may_meet(&self, collection: CollectionId, span: &Span) -> bool {
        let bits = Filter::bits(collection, span.first.token);
        let bits = if span.first.token == span.last.token { &bits[..] } else { &bits[..1] };
        bits.iter().all(|bit| self.0[bit / 64] >> (bit % 64) & 1 == 1)
    }

    /// Ids and tokens are hashes already.
    fn bits(collection: CollectionId, token: Token) -> [usize; 3] {
        let [first, second, ..] = (collection.0 ^ token as u64).to_le_bytes().map(usize::from);
        [collection.0 as usize % 64, 64 + first, 64 + second]
    }
}

struct Entry {
    nonce: AtomicU64,
    node: AtomicU64,
    process: AtomicU32,
    filter: [AtomicU64; Filter::WORDS],
}

impl Entry {
    fn txn(&self) -> TxnId {
        let node = NodeId(self.node.load(SeqCst));
        TxnId { node, process: self.process.load(SeqCst), nonce: self.nonce.load(SeqCst) }
    }
}

/// It starts as zeroes.
pub struct Directory {
    /// For each entry, its database and the upper half of its nonce.
    tags: [AtomicU64; ENTRIES],
    /// A bit for each entry whose staged writes may hold up reads.
    marking: [AtomicU64; ENTRIES / 64],
    entries: [Entry; ENTRIES],
}

impl Directory {
    /// Lists the transaction, and adds `staged` to its filter. A new entry begins with `earlier`.
    /// Returns false if there is no room.
    pub fn enter(&self, txn: TxnId, earlier: Filter, staged: Filter, marks_keys: bool) -> bool {
        let add = |at: usize| {
            let words = self.entries[at].filter.iter().zip(staged.0).filter(|(_, bits)| *bits != 0);
            words.for_each(|(word, bits)| _ = word.fetch_or(bits, SeqCst));
            if marks_keys {
                self.marking[at / 64].fetch_or(1 << (at % 64), SeqCst);
            }
        };
        if self.places(txn).inspect(|&at| add(at)).count() > 0 {
            return true;
        }
        let Some(at) = window(txn).find(|&at| self.take(at, FREE)) else { return false };
        let entry = &self.entries[at];
        entry.nonce.store(txn.nonce, SeqCst);
        entry.node.store(txn.node.0, SeqCst);
        entry.process.store(txn.process, SeqCst);
        entry.filter.iter().zip(earlier.0).for_each(|(word, bits)| word.store(bits, SeqCst));
        add(at);
        self.tags[at].store(tag(txn), SeqCst);
        true
    }

    /// The transaction's record must be locked, for this and for [`Self::remove`].
    pub fn unmark(&self, txn: TxnId) {
        self.places(txn).for_each(|at| self.unmark_at(at));
    }

    pub fn remove(&self, txn: TxnId) {
        self.places(txn).for_each(|at| self.free(at));
    }

    /// Frees the entries of the databases that have been dropped.
    pub fn remove_orphans(&self) {
        for (at, tag) in self.tags.iter().map(|tag| tag.load(SeqCst)).enumerate() {
            if tag > TAKEN && !catalog::has_database(database_of(tag)) && self.take(at, tag) {
                self.free(at);
            }
        }
    }

    /// This database's transactions.
    pub fn all(&self) -> impl Iterator<Item = TxnId> {
        let database = catalog::database();
        let is_own = move |(tag, _): &(&AtomicU64, _)| database_of(tag.load(SeqCst)) == database;
        self.tags.iter().zip(&self.entries).filter(is_own).map(|(_, entry)| entry.txn())
    }

    /// This database's transactions that may hold up a read of these spans.
    pub fn marking(&self, collection: CollectionId, spans: &[Span]) -> Vec<TxnId> {
        let mut found = Vec::new();
        for (word, bits) in self.marking.iter().enumerate() {
            let mut bits = bits.load(SeqCst);
            while bits != 0 {
                let at = word * 64 + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let filter = Filter(self.entries[at].filter.each_ref().map(|it| it.load(SeqCst)));
                if spans.iter().any(|span| filter.may_meet(collection, span))
                    && database_of(self.tags[at].load(SeqCst)) == catalog::database()
                {
                    found.push(self.entries[at].txn());
                }
            }
        }
        found
    }

    fn places(&self, txn: TxnId) -> impl Iterator<Item = usize> {
        let tag = tag(txn);
        window(txn)
            .filter(move |&at| self.tags[at].load(SeqCst) == tag && self.entries[at].txn() == txn)
    }

    fn take(&self, at: usize, tag: u64) -> bool {
        self.tags[at].compare_exchange(tag, TAKEN, SeqCst, SeqCst).is_ok()
    }

    fn unmark_at(&self, at: usize) {
        self.marking[at / 64].fetch_and(!(1 << (at % 64)), SeqCst);
    }

    fn free(&self, at: usize) {
        self.unmark_at(at);
        self.tags[at].store(FREE, SeqCst);
    }
}

fn window(txn: TxnId) -> impl Iterator<Item = usize> {
    (0..WINDOW).map(move |step| (txn.nonce as usize % ENTRIES + step) % ENTRIES)
}

fn tag(txn: TxnId) -> u64 {
    u64::from(catalog::database().to_u32()) << 32 | txn.nonce >> 32
}

fn database_of(tag: u64) -> Oid {
    Oid::from((tag >> 32) as u32)
}
