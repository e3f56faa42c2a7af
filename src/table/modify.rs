//! One statement's changes to one collection: `INSERT`, `COPY FROM`, `UPDATE`, `DELETE` or `MERGE`.
//! They only add to the transaction's write set.

use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_INVALID_COLUMN_REFERENCE;
use pgrx::pg_sys::{
    self, ItemPointerData, ModifyTableState, Oid, OnConflictAction, Relation, TupleTableSlot,
};
use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::OnDuplicate;
use ring_core::coordinator::scan::ScanRow;
use ring_core::coordinator::write_set::Body;
use ring_core::coordinator::write_set::{Edit, PendingChange};
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::document::version::NEVER;

use super::assigned::Assignments;
use super::changed::Changed;
use super::images::{Image, Images, Keep};
use super::{key_index, recheck, row};
use crate::pg;
use crate::pg::role::{self, Privilege};
use crate::runtime::error::{self, NEW_ID_HINT, OrRaise, unsupported};
use crate::runtime::settings;
use crate::storage::access;
use crate::storage::catalog::Found;
use crate::txn::document::{self, NewDocument};
use crate::txn::insert::Insert;
use crate::txn::upsert::Upsert;
use crate::txn::{locks, transaction};

pub struct Modify {
    table: Oid,
    collection: Found,
    level: Level,
    insert: Insert,
    pub on_conflict: Option<OnConflict>,
    /// The role that must have `UPDATE` before a row may replace a document. None once that is known,
    /// and where no row can.
    unchecked_replacer: Option<Oid>,
    assignments: Assignments,
    pub changed: Rc<Changed>,
    /// False if the plan cannot bring a row twice.
    may_repeat: bool,
    pub is_index_diverted: bool,
    /// The id of the last new row, to which its slot points.
    shown_id: [u8; 16],
}

pub struct OnConflict {
    /// None for `DO NOTHING`.
    upsert: Option<Upsert>,
    /// The row whose turn it is.
    proposal: Option<NewDocument>,
    /// Holds only the document that it conflicts with.
    existing: Rc<Images>,
}

impl Modify {
    /// # Safety
    /// The table is open.
    pub unsafe fn of_copy(table: Relation) -> Modify {
        // SAFETY: the caller's promise.
        unsafe { Modify::new(table, role::current(), std::ptr::null_mut()) }
    }

    /// # Safety
    /// The node has been initialized, and has one result relation, which uses `ring`. The current
    /// memory context is the query's.
    pub unsafe fn of_node(node: *mut ModifyTableState) -> Modify {
        // SAFETY: the caller's promise.
        unsafe {
            let (state, target) = ((*node).ps.state, (*node).resultRelInfo);
            let table = (*target).ri_RelationDesc;
            let mut modify = Modify::new(table, role::checked_role(state, target), state);
            modify.assignments = Assignments::of(node);
            let plan = &*(*node).ps.plan.cast::<pg_sys::ModifyTable>();
            modify.may_repeat = plan.operation != pg_sys::CmdType::CMD_UPDATE
                || (*plan.plan.lefttree).type_ != pg_sys::NodeTag::T_CustomScan
                || (*(*state).es_plannedstmt).hasModifyingCTE;
            if plan.onConflictAction != OnConflictAction::ONCONFLICT_NONE {
                if (*target).ri_IndexRelationDescs.is_null() {
                    pg_sys::ExecOpenIndices(target, true);
                }
                if (*target).ri_NumIndices == 0 {
                    error::new(ERRCODE_INVALID_COLUMN_REFERENCE, "ON CONFLICT needs the collection's primary key")
                        .hint("A restore adds it last. Finish that, or run ALTER TABLE with ADD PRIMARY KEY (id).")
                        .raise();
                }
                key_index::divert(table);
                let (collection, began) =
                    (&modify.collection, row::writes_seen_by((*state).es_snapshot));
                let updates = plan.onConflictAction == OnConflictAction::ONCONFLICT_UPDATE;
                modify.on_conflict = Some(OnConflict {
                    upsert: updates.then(|| {
                        Upsert::new(
                            collection.clone(),
                            modify.level,
                            recheck::mode_of(pg_sys::ExecUpdateLockMode(state, target)),
                        )
                    }),
                    proposal: None,
                    existing: Images::new(collection.clone(), began, Keep::Whole),
                });
            }
            modify
        }
    }

    unsafe fn new(table: Relation, role: Oid, statement: *mut pg_sys::EState) -> Modify {
        document::refuse_if_isolated();
        // SAFETY: callers pass an open table.
        let (collection, table) = unsafe { (row::collection_of(table), (*table).rd_id) };
        let level = settings::write_level();
        let replaces = collection.definition.on_duplicate == OnDuplicate::Replace;
        Modify {
            table,
            insert: Insert::new(collection.clone(), level),
            collection,
            level,
            on_conflict: None,
            unchecked_replacer: replaces.then_some(role),
            assignments: Assignments::default(),
            changed: Changed::shared(statement),
            may_repeat: false,
            is_index_diverted: false,
            shown_id: [0; 16],
        }
    }

    /// Call it after the last row.
    pub fn finish(&mut self) {
        self.insert.finish();
    }

    /// # Safety
    /// `slot` holds a row with the collection's columns first.
    pub unsafe fn new_document(&self, slot: *mut TupleTableSlot) -> NewDocument {
        // SAFETY: the caller's promise.
        let (id, content, expires_at) = unsafe {
            (row::id_in(slot, row::ID), row::document_in(slot), row::time_in(slot, row::EXPIRES_AT))
        };
        NewDocument::new(&self.collection, id, content, expires_at)
    }

    /// # Safety
    /// `slot` is a virtual one, and holds a row of the collection.
    pub unsafe fn insert(&mut self, slot: *mut TupleTableSlot) {
        // SAFETY: the caller's promise.
        let new = unsafe {
            let new = self.new_document(slot);
            self.show_as_stored(slot, &new);
            new
        };
        // It is an upsert, and like `ON CONFLICT DO UPDATE` takes both privileges.
        if let Some(role) = self.unchecked_replacer.take_if(|_| !new.is_fresh) {
            access::require_of(role, self.table, Privilege::Update);
        }
        self.changed.own(|| self.insert.add(new));
    }

    /// Gives a row of `INSERT … ON CONFLICT` its turn. Like a column's default, its id and its expiry
    /// show in `EXCLUDED`.
    ///
    /// # Safety
    /// `slot` is a virtual one, and holds the row that `new` was made of.
    pub unsafe fn propose(&mut self, slot: *mut TupleTableSlot, new: NewDocument) {
        // SAFETY: the caller's promise.
        unsafe { self.show_as_stored(slot, &new) };
        self.on_conflict.as_mut().expect("the statement has ON CONFLICT").proposal = Some(new);
    }

    pub fn has_proposal(&self) -> bool {
        self.on_conflict.as_ref().is_some_and(|it| it.proposal.is_some())
    }

    /// Prepares for the next rows of `INSERT … ON CONFLICT` that have a given or a derived id.
    pub fn look_ahead(&mut self, keys: impl Iterator<Item = Key>) {
        match self.on_conflict.as_mut().and_then(|it| it.upsert.as_mut()) {
            Some(upsert) => upsert.look_ahead(keys),
            None => self.insert.look_ahead(keys),
        }
    }

    /// The TID of the row that the proposal conflicts with.
    pub fn conflict(&mut self) -> Option<ItemPointerData> {
        let OnConflict { upsert, proposal, existing } = self.on_conflict.as_mut()?;
        let key = proposal.as_ref().filter(|new| !new.is_fresh)?.key;
        match upsert {
            Some(upsert) => Some(existing.offer(upsert.existing(key)?, Some(upsert.mode))),
            // Nothing but its id is looked at.
            None => self.insert.is_taken(key).then(|| {
                let Body { content, expires_at } = Body::default();
                existing.offer(ScanRow { key, content, expires_at, committed: None }, None)
            }),
        }
    }

    /// # Safety
    /// `slot` is live.
    pub unsafe fn insert_proposal(&mut self, slot: *mut TupleTableSlot) {
        let OnConflict { upsert, proposal, .. } =
            self.on_conflict.as_mut().expect("the statement has ON CONFLICT");
        let new = proposal.take().expect("the row was proposed");
        self.changed.own(|| match upsert {
            Some(upsert) => upsert.add(new),
            None => self.insert.add_claimed(new),
        });
        // SAFETY: the caller's promise.
        unsafe { (*slot).tts_tid = row::NO_IMAGE };
    }

    /// False if the document has gone since it was found.
    ///
    /// # Safety
    /// `slot` holds the new row, which the statement has just worked out.
    pub unsafe fn update(&mut self, old: &Image, slot: *mut TupleTableSlot) -> bool {
        // SAFETY: the caller's promise. The edit does not point into the scratch context.
        let edit = pg::in_scratch(|| unsafe { self.edit(old, slot) });
        let Modify { collection, level, changed, .. } = &*self;
        if edit.is_empty() {
            if self.may_repeat {
                changed.note_unwritten(collection.id, old.key);
            }
            return true;
        }
        let patched = changed.own(|| {
            document::edit(collection, old.key, *level, async |editor| {
                editor.update(old.committed.clone(), edit)
            })
        });
        if matches!(patched, Err(Error::NoDocument { .. })) {
            return false;
        }
        patched.or_raise();
        true
    }

    /// What makes the new row of the old. It leaves `slot` as a later read will give the row.
    unsafe fn edit(&self, old: &Image, slot: *mut TupleTableSlot) -> Edit {
        let id = old.key.id;
        // SAFETY: callers pass the new row, and the statement's context still has what it was made of.
        unsafe {
            if row::id_in(slot, row::ID).is_none_or(|new| new.as_bytes() != id.as_bytes()) {
                unsupported("a document's id cannot be changed").hint(NEW_ID_HINT).raise();
            }
            let (assigned, planned) = self.assignments.behind(slot);
            let expires_at = row::time_in(slot, row::EXPIRES_AT).filter(|&at| at < NEVER);
            if assigned.has_overlay() {
                let doc = row::column(slot, row::DOC)
                    .and_then(|doc| assigned.overlaid(planned, doc))
                    .map(|doc| pg_sys::pg_detoast_datum_copy(doc.cast_mut_ptr()).into());
                row::store_copy(slot, id, || doc, None);
            }
            row::set_expiry(slot, self.collection.definition.shown_expiry(expires_at));
            let (old, new) = (old.body().content, row::document_in(slot));
            let expires_at = assigned.has_expiry(planned).then_some(expires_at);
            let names = assigned.names(planned, &old, &new);
            let values = Json::default().graft(&new, &names);
            Edit { values, names, expires_at, ..Edit::default() }
        }
    }

    pub fn delete(&self, old: &Image) {
        let Modify { collection, level, changed, .. } = self;
        // A locked row is known to be as it was found, so the commit need not ask for its version.
        let seen = old.committed.as_ref().filter(|_| {
            locks::is_held(collection, old.key, LockMode::Exclusive)
                && transaction::written_since(collection.id, old.key, Default::default()).is_none()
        });
        let floor = seen.map(|seen| seen.document.versions.latest_time());
        changed.own(|| {
            transaction::record(collection.id, old.key, &PendingChange::Delete, *level, floor)
        });
    }

    /// Makes `RETURNING` give the row as a later read will.
    unsafe fn show_as_stored(&mut self, slot: *mut TupleTableSlot, new: &NewDocument) {
        self.shown_id = new.key.id.into_bytes();
        // SAFETY: callers pass a virtual slot with the collection's columns first. The executor is done
        // with a row's id before it brings the next, and this state does not move meanwhile.
        unsafe {
            row::set(slot, row::ID, Some(self.shown_id.as_ptr().into()));
            row::set_expiry(slot, self.collection.definition.shown_expiry(new.body.expires_at));
            (*slot).tts_tid = row::NO_IMAGE;
        }
    }
}
