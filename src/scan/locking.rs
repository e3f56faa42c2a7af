//! What a scan does about the locks that its rows will get. It reads them at the write level, and
//! where it can, under those locks, so that they need not be read again.

use pgrx::pg_sys::{self, CmdType, PlannerInfo, RelOptInfo};
use ring_core::cluster::lock::LockMode;
use ring_core::document::key::Span;
use serde::{Deserialize, Serialize};

use super::probe::{Probe, Subject};
use crate::pg::items;
use crate::runtime::error::unsupported;
use crate::runtime::settings;
use crate::storage::catalog::Found;
use crate::table::recheck;
use crate::txn::locks::{self, LockMark, Waiting};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Locking {
    mode: LockMode,
    /// Whether it is by `FOR UPDATE` or the like.
    is_explicit: bool,
    /// Whether the scan is for one id, and the row will be locked if it exists.
    is_certain: bool,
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
            let explicit = marks
                .find(|&it| (*it).rti == (*rel).relid)
                .and_then(|it| recheck::mode_of_clause((*it).strength));
            let implied = (query.resultRelation as pg_sys::Index == (*rel).relid).then_some(
                match query.commandType {
                    CmdType::CMD_DELETE => LockMode::Exclusive,
                    _ => LockMode::NoKeyExclusive,
                },
            );
            let is_certain = matches!(probes, [Probe { subject: Subject::Id, is_list: false, .. }])
                && matches!(items::<pg_sys::RestrictInfo>((*rel).baserestrictinfo)[..],
                    [only] if pgrx::is_a((*only).clause.cast(), pg_sys::NodeTag::T_OpExpr))
                && pg_sys::bms_equal((*root).all_baserels, (*rel).relids)
                && query.commandType != CmdType::CMD_MERGE;
            Some(Locking {
                mode: explicit.or(implied)?,
                is_explicit: explicit.is_some(),
                is_certain,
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

    /// Call it just before the first read. It waits for no lock: a heap waits only for a row that it
    /// has found, and not for one that is being inserted.
    pub fn before_reading(self, collection: &Found, spans: &[Span]) -> Option<ReadLock> {
        let Locking { mode, is_certain, .. } = self;
        let mut unless_found = None;
        if let ([span], true) = (spans, is_certain)
            && span.first == span.last
        {
            unless_found = Some(locks::mark());
            locks::lock(collection, &[span.first], mode, settings::write_level(), Waiting::Try);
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
