//! Which row of the collection a row of an `UPDATE`'s, a `DELETE`'s or a `MERGE`'s plan will lock, and
//! how. A batch must lock no row that the executor would leave alone.

use std::rc::Rc;

use pgrx::pg_sys::{self, CmdType, ItemPointerData, ModifyTableState, TupleTableSlot};
use ring_core::cluster::lock::LockMode;

use crate::pg::compat::tables;
use crate::pg::{self, nodes};
use crate::table::images::{self, Image, Images};
use crate::table::row;

pub struct Target {
    tid: ItemPointerData,
    images: Rc<Images>,
    image: Rc<Image>,
    /// None if the row needs no lock, or has it.
    mode: Option<LockMode>,
}

impl Target {
    /// # Safety
    /// The node is running, and `slot` holds the row that its plan has just given.
    pub unsafe fn of(node: *mut ModifyTableState, slot: *mut TupleTableSlot) -> Option<Target> {
        // SAFETY: the caller's promise. All but an `INSERT` have a column for the TID.
        unsafe {
            let column = Some((*(*node).resultRelInfo).ri_RowIdAttNo).filter(|&it| it > 0)?;
            let tid = *row::column(slot, column)?.cast_mut_ptr::<ItemPointerData>();
            let (images, image) = images::at(tid);
            let mut target = Target { tid, images, image, mode: None };
            let command = match (*node).operation {
                CmdType::CMD_MERGE => target.merge_action(node, slot),
                command => command,
            };
            let mode = match command {
                CmdType::CMD_UPDATE => Some(LockMode::NoKeyExclusive),
                CmdType::CMD_DELETE => Some(LockMode::Exclusive),
                _ => None,
            };
            target.mode = mode.filter(|&mode| !target.images.is_current(&target.image, mode));
            Some(target)
        }
    }

    /// What the first action that applies would do.
    unsafe fn merge_action(
        &self,
        node: *mut ModifyTableState,
        planned: *mut TupleTableSlot,
    ) -> CmdType::Type {
        // SAFETY: callers pass the running node and its plan's row. The executor is between two rows,
        // and sets all of this anew for the next.
        unsafe {
            let (table, context) = ((*node).resultRelInfo, (*node).ps.ps_ExprContext);
            let holds = |condition: *mut pg_sys::ExprState| {
                condition.is_null() || {
                    let old = (*table).ri_oldTupleSlot;
                    self.images.show(&self.image, (*table).ri_RelationDesc, self.tid, old);
                    ((*context).ecxt_scantuple, (*context).ecxt_innertuple) = (old, planned);
                    pg::in_scratch(|| nodes::holds(condition, context))
                }
            };
            let action =
                tables::actions_on(table, holds).into_iter().find(|&it| holds((*it).mas_whenqual));
            action.map_or(CmdType::CMD_NOTHING, |it| (*(*it).mas_action).commandType)
        }
    }

    pub fn bytes(&self) -> usize {
        self.image.committed.as_ref().map_or(0, |seen| seen.document.bytes())
            + self.image.body().content.bytes()
    }

    /// `upcoming` begins with this one.
    pub fn read_ahead<'t>(&self, upcoming: impl Iterator<Item = &'t Target>) {
        if let Some(mode) = self.mode {
            let keys = upcoming.filter(|it| it.mode == self.mode).map(|it| it.image.key);
            self.images.locked.borrow_mut().read_ahead(mode, keys);
        }
    }

    pub fn recall(self) {
        self.images.recall(self.tid, self.image);
    }
}
