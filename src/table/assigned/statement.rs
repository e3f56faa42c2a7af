//! The `SET` lists of one statement. An `UPDATE` and an `ON CONFLICT DO UPDATE` have one, and a `MERGE`
//! may have several.

use std::ptr::null_mut;

use pgrx::pg_sys::{
    self, CmdType, ExprContext, List, ModifyTableState, TargetEntry, TupleTableSlot,
};

use super::{Assigned, Place, Planner};
use crate::pg::compat::tables;
use crate::pg::nodes::items;
use crate::table::row;

#[derive(Default)]
pub struct Assignments {
    node: *mut ModifyTableState,
    /// Each list, with the slot that gets its rows unless it is the only one.
    lists: Vec<(Option<*mut TupleTableSlot>, Assigned)>,
}

impl Assignments {
    /// # Safety
    /// The node is initialized, and changes a collection. The current memory context is the query's.
    pub unsafe fn of(node: *mut ModifyTableState) -> Assignments {
        // SAFETY: the caller's promise. A projection finds its slot anew for each row.
        unsafe {
            let (plan, target) =
                (&*(*node).ps.plan.cast::<pg_sys::ModifyTable>(), (*node).resultRelInfo);
            let mut lists = Vec::new();
            match plan.operation {
                CmdType::CMD_UPDATE => {
                    lists.push((None, Assigned::find((*plan.plan.lefttree).targetlist)))
                }
                CmdType::CMD_INSERT => {
                    lists.push((None, beside(node, plan.onConflictSet, plan.onConflictCols)))
                }
                _ => {}
            }
            for state in tables::actions_on_rows(target) {
                let action = &*(*state).mas_action;
                if action.commandType == CmdType::CMD_UPDATE {
                    // The callback is not told which action runs, so each gets a slot of its own.
                    let slots = &raw mut (*(*node).ps.state).es_tupleTable;
                    let slot = pg_sys::table_slot_create((*target).ri_RelationDesc, slots);
                    (*(*state).mas_proj).pi_state.resultslot = slot;
                    lists.push((Some(slot), beside(node, action.targetList, action.updateColnos)));
                }
            }
            Assignments { node, lists }
        }
    }

    /// The list that has made the new row in `slot`, and the context in which it has done so.
    pub fn behind(&self, slot: *mut TupleTableSlot) -> (&Assigned, *mut ExprContext) {
        let found = self.lists.iter().find(|(its, _)| its.is_none_or(|its| its == slot));
        let (_, assigned) = found.expect("a new row comes from a SET list");
        // SAFETY: a list belongs to a live node.
        (assigned, unsafe { (*self.node).ps.ps_ExprContext })
    }
}

/// For a list that the node evaluates itself, whose entries assign these columns.
unsafe fn beside(node: *mut ModifyTableState, entries: *mut List, columns: *mut List) -> Assigned {
    // SAFETY: callers pass the live node, and two of its lists. The first begins with an entry for
    // each of the columns.
    unsafe {
        let planner = Planner {
            root: null_mut(),
            entries,
            table: (*(*node).resultRelInfo).ri_RangeTableIndex,
        };
        let assigning = items::<TargetEntry>(entries).into_iter().take_while(|&it| !(*it).resjunk);
        let clues = assigning.enumerate().flat_map(|(at, entry)| {
            match (*(*columns).elements.add(at)).int_value as i16 {
                row::DOC => planner.clues((*entry).expr),
                row::EXPIRES_AT => planner.expiry_clues((*entry).expr),
                _ => Vec::new(),
            }
        });
        let place = |value| Place::Expression(pg_sys::ExecInitExpr(value, node.cast()));
        Assigned(clues.map(|(clue, value)| (clue, place(value))).collect())
    }
}
