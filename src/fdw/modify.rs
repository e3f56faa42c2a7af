//! `INSERT`, `COPY FROM`, `UPDATE`, `DELETE` and `TRUNCATE`. All but the last only add to the
//! transaction's write set.

mod assigned;

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::rc::{Rc, Weak};

use pgrx::pg_sys::{self, CmdType, EState, ModifyTableState, Oid, ResultRelInfo, TupleTableSlot};
use pgrx::{PgMemoryContexts, pg_guard};
use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{CollectionId, OnDuplicate};
use ring_core::coordinator::write_set::{Edit, PendingChange};
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::document::version::{Micros, NEVER};

use super::nodes::items;
use super::row;
use super::scan::LAST_TARGET;
use crate::pg::jsonb::{self, JsonbArgument};
use crate::pg::role::{self, Privilege};
use crate::runtime::error::{NEW_ID_HINT, OrRaise, unsupported};
use crate::runtime::settings;
use crate::storage::catalog::Found;
use crate::txn::document::{self, NewDocument};
use crate::txn::insert::Insert;
use crate::txn::{declarations, transaction};
use assigned::Assigned;

/// The executor holds a batch in memory, and a row can have 16 MB.
const ROWS_PER_LOOK_UP: c_int = 16;
const OLD_ID: &CStr = c"ring_id";
const OLD_DOC: &CStr = c"ring_doc";
const OLD_EXPIRY: &CStr = c"ring_expires_at";

struct Modify {
    collection: Found,
    level: Level,
    insert: Insert,
    skips_duplicates: bool,
    /// The role that must have `UPDATE` before a row may replace a document. None once that is known,
    /// and where no row can.
    unchecked_replacer: Option<Oid>,
    /// Where the plan's rows have the old row. Zero for a column that they lack.
    old_id: i16,
    old_doc: i16,
    old_expiry: i16,
    assigned: Assigned,
    changed: Rc<Changed>,
}

/// The rows of one collection that one statement has changed. A join may bring a row twice, and so
/// may two parts of a `WITH`. As in a plain table, only the first changes it.
struct Changed {
    by: (*mut EState, CollectionId),
    ids: RefCell<HashSet<uuid::Uuid>>,
}

impl Changed {
    /// It goes with the memory that holds `statement`, so a reused address finds nothing.
    fn shared(statement: *mut EState, collection: CollectionId) -> Rc<Changed> {
        thread_local! {
            static RUNNING: RefCell<Vec<Weak<Changed>>> = const { RefCell::new(Vec::new()) };
        }
        let by = (statement, collection);
        RUNNING.with_borrow_mut(|running| {
            running.retain(|changed| changed.strong_count() > 0);
            let found = running.iter().filter_map(Weak::upgrade).find(|changed| changed.by == by);
            found.unwrap_or_else(|| {
                let new = Rc::new(Changed { by, ids: RefCell::default() });
                running.push(Rc::downgrade(&new));
                new
            })
        })
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn add_old_columns(
    root: *mut pg_sys::PlannerInfo,
    index: pg_sys::Index,
    _entry: *mut pg_sys::RangeTblEntry,
    _table: pg_sys::Relation,
) {
    // SAFETY: the planner passes its live structures. The executor checks the columns' types.
    unsafe {
        let add = |column, type_id, name: &CStr| {
            let var = pg_sys::makeVar(index as c_int, column, type_id, -1, Oid::INVALID, 0);
            pg_sys::add_row_identity_var(root, var, index, name.as_ptr());
        };
        add(row::ID, pg_sys::UUIDOID, OLD_ID);
        let query = &*(*root).parse;
        if query.commandType == CmdType::CMD_UPDATE || !query.returningList.is_null() {
            add(row::DOC, pg_sys::JSONBOID, OLD_DOC);
            add(row::EXPIRES_AT, pg_sys::TIMESTAMPTZOID, OLD_EXPIRY);
        }
        if query.commandType == CmdType::CMD_UPDATE && query.resultRelation == index as c_int {
            assigned::add_columns(root, index);
        }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin(
    node: *mut ModifyTableState,
    table: *mut ResultRelInfo,
    _private: *mut pg_sys::List,
    _subplan: c_int,
    _flags: c_int,
) {
    // SAFETY: the executor passes its live node, whose plan has one below it.
    unsafe {
        let plan = &*(*node).ps.plan.cast::<pg_sys::ModifyTable>();
        let position = |name: &CStr| {
            pg_sys::ExecFindJunkAttributeInTlist((*plan.plan.lefttree).targetlist, name.as_ptr())
        };
        let modify = set_up(node, table);
        modify.skips_duplicates =
            plan.onConflictAction == pg_sys::OnConflictAction::ONCONFLICT_NOTHING;
        [modify.old_id, modify.old_doc, modify.old_expiry] =
            [OLD_ID, OLD_DOC, OLD_EXPIRY].map(position);
        modify.assigned = Assigned::find((*plan.plan.lefttree).targetlist);
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn begin_copy(node: *mut ModifyTableState, table: *mut ResultRelInfo) {
    // SAFETY: the executor passes its live node.
    unsafe { set_up(node, table) };
}

unsafe fn set_up<'t>(node: *mut ModifyTableState, table: *mut ResultRelInfo) -> &'t mut Modify {
    document::refuse_if_isolated();
    // SAFETY: the table is open. The query's context outlives it, and drops the state even on an error.
    unsafe {
        let (collection, level) =
            (row::collection_of((*table).ri_RelationDesc), settings::write_level());
        let insert = Insert::new(collection.clone(), level);
        let replaces = collection.definition.on_duplicate == OnDuplicate::Replace;
        let modify = Modify {
            unchecked_replacer: replaces.then(|| role::checked_role((*node).ps.state, table)),
            changed: Changed::shared((*node).ps.state, collection.id),
            collection,
            level,
            insert,
            skips_duplicates: false,
            old_id: 0,
            old_doc: 0,
            old_expiry: 0,
            assigned: Assigned::default(),
        };
        let mut context = PgMemoryContexts::For((*(*node).ps.state).es_query_cxt);
        (*table).ri_FdwState = context.leak_and_drop_on_delete(modify).cast();
        state_of(table)
    }
}

unsafe fn state_of<'t>(table: *mut ResultRelInfo) -> &'t mut Modify {
    // SAFETY: callers pass a live table that has been set up.
    unsafe { &mut *(*table).ri_FdwState.cast() }
}

/// Only skipping duplicates needs answers before rows can be counted.
#[pg_guard]
pub unsafe extern "C-unwind" fn batch_size(table: *mut ResultRelInfo) -> c_int {
    // SAFETY: the executor passes a live table, after setting it up.
    let can_batch = unsafe {
        state_of(table).skips_duplicates
            && (*table).ri_projectReturning.is_null()
            && (*table).ri_WithCheckOptions.is_null()
    };
    if can_batch { ROWS_PER_LOOK_UP } else { 1 }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn insert(
    state: *mut EState,
    table: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    _planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: the executor passes its live state, a live table, and a row of it.
    unsafe {
        let modify = state_of(table);
        let new = modify.new_document(slot);
        let (id, expires_at) = (new.key.id, new.body.expires_at);
        if !modify.skips_duplicates {
            // It is an upsert, and like `ON CONFLICT DO UPDATE` takes both privileges.
            if let Some(role) = modify.unchecked_replacer.take_if(|_| !new.is_fresh) {
                role::require_of(role, (*(*table).ri_RelationDesc).rd_id, Privilege::Update);
            }
            modify.insert.add(new);
        } else if modify.insert.add_unless_present(vec![new]) == [false] {
            return null_mut();
        }
        show_as_stored(state, slot, id, modify.collection.definition.shown_expiry(expires_at));
        slot
    }
}

/// The slots that come back are only counted.
#[pg_guard]
pub unsafe extern "C-unwind" fn insert_batch(
    _state: *mut EState,
    table: *mut ResultRelInfo,
    slots: *mut *mut TupleTableSlot,
    _planned: *mut *mut TupleTableSlot,
    count: *mut c_int,
) -> *mut *mut TupleTableSlot {
    // SAFETY: the executor passes a live table, and `count` rows of it.
    unsafe {
        let modify = state_of(table);
        let new = |&slot: &_| modify.new_document(slot);
        let rows = std::slice::from_raw_parts(slots, *count as usize).iter().map(new).collect();
        *count =
            modify.insert.add_unless_present(rows).into_iter().filter(|&inserted| inserted).count()
                as c_int;
    }
    slots
}

#[pg_guard]
pub unsafe extern "C-unwind" fn update(
    state: *mut EState,
    table: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: the executor passes a live table, its new row, and the plan's row with our columns.
    unsafe {
        let modify = state_of(table);
        let Some(key) = modify.first_change(planned) else { return null_mut() };
        if row::id_in(slot, row::ID).is_none_or(|id| id.as_bytes() != key.id.as_bytes()) {
            unsupported("a document's id cannot be changed").hint(NEW_ID_HINT).raise();
        }
        let given = row::time_in(slot, row::EXPIRES_AT);
        if modify.assigned.has_overlay() {
            in_row_context(state, || {
                let doc = row::column(slot, row::DOC)
                    .and_then(|doc| modify.assigned.overlaid(planned, doc))
                    .map(|doc| pg_sys::pg_detoast_datum_copy(doc.cast_mut_ptr()).into());
                row::store(slot, key.id, doc, given);
            });
        }
        let new = document_in(slot);
        let old = jsonb::print(row::column(planned, modify.old_doc).expect("a row has a document"));
        let expires_at = given.filter(|&at| at < NEVER);
        let shown = modify.collection.definition.shown_expiry(expires_at);
        if shown != given {
            show_as_stored(state, slot, key.id, shown);
        }
        let expires_at = modify.assigned.has_expiry(planned).then_some(expires_at);
        let names = in_row_context(state, || modify.assigned.names(planned, &old, &new));
        let values = Json::default().graft(&new, &names);
        let edit = Edit { values, names, expires_at, ..Edit::default() };
        if modify.patch(key, edit) { slot } else { null_mut() }
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn delete(
    state: *mut EState,
    table: *mut ResultRelInfo,
    slot: *mut TupleTableSlot,
    planned: *mut TupleTableSlot,
) -> *mut TupleTableSlot {
    // SAFETY: the executor passes a live table, a slot for its row, and the plan's row with our
    // columns, which lasts as long as the slot is used.
    unsafe {
        let modify = state_of(table);
        let Some(key) = modify.first_change(planned) else { return null_mut() };
        transaction::record(modify.collection.id, key, &PendingChange::Delete, modify.level, None);
        let (doc, expires_at) = match modify.old_doc {
            0 => (None, None),
            _ => (row::column(planned, modify.old_doc), row::time_in(planned, modify.old_expiry)),
        };
        in_row_context(state, || row::store(slot, key.id, doc, expires_at));
        slot
    }
}

#[pg_guard]
pub unsafe extern "C-unwind" fn end(_state: *mut EState, table: *mut ResultRelInfo) {
    // SAFETY: the executor passes a live table, after setting it up.
    unsafe { state_of(table) }.insert.finish();
}

#[pg_guard]
pub unsafe extern "C-unwind" fn truncate(
    tables: *mut pg_sys::List,
    _behavior: pg_sys::DropBehavior::Type,
    _restart_sequences: bool,
) {
    // SAFETY: Postgres passes a list of open tables.
    let tables = unsafe { items::<pg_sys::RelationData>(tables).into_iter().map(|it| (*it).rd_id) };
    declarations::truncate(&Vec::from_iter(tables));
}

impl Modify {
    /// The old row's key, unless this statement has changed it already.
    unsafe fn first_change(&mut self, planned: *mut TupleTableSlot) -> Option<Key> {
        // SAFETY: callers pass the plan's row, which has the old id where `begin` found it.
        let key = self.collection.key_of(unsafe { row::id_in(planned, self.old_id) }?);
        self.changed.ids.borrow_mut().insert(key.id).then_some(key)
    }

    unsafe fn new_document(&self, slot: *mut TupleTableSlot) -> NewDocument {
        // SAFETY: callers pass a row of the collection.
        let (id, content, expires_at) = unsafe {
            (row::id_in(slot, row::ID), document_in(slot), row::time_in(slot, row::EXPIRES_AT))
        };
        NewDocument::new(&self.collection, id, content, expires_at)
    }

    /// False if the document has gone since it was found.
    fn patch(&self, key: Key, edit: Edit) -> bool {
        if edit.is_empty() {
            return true;
        }
        let reading = (self.collection.id, key, self.level.max(Level::One));
        let patched = document::edit(&self.collection, key, self.level, async |editor| {
            let committed = match LAST_TARGET.take() {
                Some((read, committed)) if read == reading => committed,
                _ => editor.committed().await?,
            };
            editor.update(committed, edit)
        });
        if matches!(patched, Err(Error::NoDocument { .. })) {
            return false;
        }
        patched.or_raise();
        true
    }
}

/// # Safety
/// `slot` holds a collection's row.
unsafe fn document_in(slot: *mut TupleTableSlot) -> Json {
    // SAFETY: the caller's promise.
    unsafe {
        document::parse(
            row::column(slot, row::DOC).map(|doc| JsonbArgument::from_datum(doc)),
            "doc",
        )
    }
}

/// Makes `RETURNING` give the row as a later read will.
///
/// # Safety
/// `state` is the executor's, and `slot` holds a collection's row.
unsafe fn show_as_stored(
    state: *mut EState,
    slot: *mut TupleTableSlot,
    id: uuid::Uuid,
    expires_at: Option<Micros>,
) {
    // SAFETY: the caller's promise. The document is copied to the per-row context first, since
    // clearing the slot may free it.
    unsafe {
        in_row_context(state, || {
            let doc = row::column(slot, row::DOC)
                .map(|doc| pg_sys::pg_detoast_datum_copy(doc.cast_mut_ptr()).into());
            row::store(slot, id, doc, expires_at);
        });
    }
}

/// Modifying callbacks run in the query's context, where each row's values would pile up.
unsafe fn in_row_context<T>(state: *mut EState, work: impl FnOnce() -> T) -> T {
    // SAFETY: callers pass the executor's live state, which resets this context for each row.
    unsafe {
        crate::pg::in_context((*pg_sys::MakePerTupleExprContext(state)).ecxt_per_tuple_memory, work)
    }
}
