//! What a scan does about the locks that its rows will get. It reads them at the write level, and
//! where it can, under those locks, so that they need not be read again.

use std::collections::VecDeque;

use pgrx::pg_sys::{self, CmdType, PlannerInfo, RelOptInfo};
use ring_core::cluster::lock::LockMode;
use ring_core::coordinator::scan::ScanRow;
use ring_core::document::key::Span;
use serde::{Deserialize, Serialize};

use super::probe::{Probe, Subject};
use crate::pg::items;
use crate::runtime::error::unsupported;
use crate::runtime::settings;
use crate::storage::catalog::Found;
use crate::table::images::Images;
use crate::table::{self, recheck};
use crate::txn::document;
use crate::txn::locked_rows::{BATCH_BYTES, BATCH_ROWS};
use crate::txn::locks::{self, LockMark, Waiting};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Locking {
    mode: LockMode,
    /// Whether it is by `FOR UPDATE` or the like.
    is_explicit: bool,
    /// Whether the scan is for one id, and the row will be locked if it exists.
    is_certain: bool,
    /// Whether that lock will be waited for, and nothing that is worked out before could tell when.
    may_wait_first: bool,
    /// Whether every row that passes the scan's conditions will be locked, and those may be tested twice.
    is_foreseeable: bool,
}

/// The rows that have passed the conditions, and are locked in batches before they are given. That is
/// for a statement whose plan cannot be read ahead, because it sets columns with a volatile function.
pub struct Ahead {
    mode: LockMode,
    rows: VecDeque<ScanRow>,
}

impl Ahead {
    /// `read` gives the next row that passes.
    pub fn next(
        &mut self,
        images: &Images,
        mut read: impl FnMut() -> Option<ScanRow>,
    ) -> Option<ScanRow> {
        if self.rows.is_empty() {
            let mut bytes = 0;
            while self.rows.len() < BATCH_ROWS
                && bytes < BATCH_BYTES
                && let Some(row) = read()
            {
                bytes += row.content.bytes()
                    + row.committed.as_ref().map_or(0, |it| it.document.bytes());
                self.rows.push_back(row);
            }
        }
        images.locked.borrow_mut().read_ahead(self.mode, self.rows.iter().map(|row| row.key));
        self.rows.pop_front()
    }
}

/// The lock under which a scan reads all its rows.
#[derive(Clone, Copy)]
pub struct ReadLock {
    pub mode: LockMode,
    /// Where to go back to if there is no row.
    unless_found: Option<LockMark>,
}

impl Locking {
    /// None if the statement locks no row of the scan, which has these probes among its conditions.
    ///
    /// # Safety
    /// Both are the planner's live structures.
    pub unsafe fn of(
        root: *mut PlannerInfo,
        rel: *mut RelOptInfo,
        probes: &[Probe],
    ) -> Option<Locking> {
        // SAFETY: the caller's promise.
        unsafe {
            let query = &*(*root).parse;
            let mut marks = items::<pg_sys::PlanRowMark>((*root).rowMarks).into_iter();
            let mark = marks.find(|&it| (*it).rti == (*rel).relid);
            let explicit = mark.and_then(|it| recheck::mode_of_clause((*it).strength));
            let implied = (query.resultRelation as pg_sys::Index == (*rel).relid).then_some(
                match query.commandType {
                    CmdType::CMD_DELETE => LockMode::Exclusive,
                    _ => LockMode::NoKeyExclusive,
                },
            );
            let is_alone = pg_sys::bms_equal((*root).all_baserels, (*rel).relids)
                && query.commandType != CmdType::CMD_MERGE;
            let is_certain = matches!(probes, [Probe { subject: Subject::Id, is_list: false, .. }])
                && matches!(items::<pg_sys::RestrictInfo>((*rel).baserestrictinfo)[..],
                    [only] if pgrx::is_a((*only).clause.cast(), pg_sys::NodeTag::T_OpExpr))
                && is_alone;
            let may_wait_first = is_certain
                && mark.is_none_or(|it| (*it).waitPolicy == pg_sys::LockWaitPolicy::LockWaitBlock)
                && !query.hasSubLinks
                && !pg_sys::contain_volatile_functions(query.targetList.cast());
            let conditions = pg_sys::extract_actual_clauses((*rel).baserestrictinfo, false).cast();
            let is_foreseeable = is_alone
                && implied.is_some()
                && !pg_sys::contain_volatile_functions(conditions)
                && !pg_sys::contain_subplans(conditions);
            Some(Locking {
                mode: explicit.or(implied)?,
                is_explicit: explicit.is_some(),
                is_certain,
                may_wait_first,
                is_foreseeable,
            })
        }
    }

    /// A write at a weak level promises no lock, but `FOR UPDATE` does.
    pub fn check(self, collection: &Found) {
        let level = settings::write_level();
        if self.is_explicit && !locks::applies(collection, None, level) {
            unsupported(format!(
                "FOR UPDATE and FOR SHARE cannot lock rows at the write level {level} here"
            ))
            .detail("A lock takes a majority of a row's replicas, and feature level 2.")
            .hint("Set ring.write_consistency to quorum. During an upgrade, finish that first.")
            .raise();
        }
    }

    pub fn ahead(self) -> Option<Ahead> {
        let is_needed = self.is_foreseeable && !table::is_read_ahead();
        is_needed.then(|| Ahead { mode: self.mode, rows: VecDeque::new() })
    }

    /// Call it just before the first read. A heap waits only for a row that it has found, and not for
    /// one that is being inserted. One replica's word is enough for that, and spares a hot row's
    /// waiters a read of replicas that never agree.
    pub fn before_reading(self, collection: &Found, spans: &[Span]) -> Option<ReadLock> {
        let Locking { mode, is_certain, may_wait_first, .. } = self;
        let mut unless_found = None;
        if let ([span], true) = (spans, is_certain)
            && span.first == span.last
        {
            unless_found = Some(locks::mark());
            let (key, level) = (span.first, settings::write_level());
            let is_busy = !locks::lock(collection, &[key], mode, level, Waiting::Try).is_empty();
            if is_busy && may_wait_first && document::seems_to_exist(collection.id, key) {
                locks::lock_row(collection, key, mode, level);
            }
        }
        let is_held =
            |span: &Span| span.first == span.last && locks::is_held(collection, span.first, mode);
        spans.iter().all(is_held).then_some(ReadLock { mode, unless_found })
    }
}

impl ReadLock {
    pub fn after_reading(&mut self, has_row: bool) {
        self.unless_found.take().filter(|_| !has_row).into_iter().for_each(locks::give_back);
    }
}
