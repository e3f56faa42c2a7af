//! Carries out a transaction's declarations, before or after its writes. The pre-commit callback in
//! `transaction` calls it.
//!
//! Declarations and writes cannot be one atomic step, so a failure after either has taken effect
//! must be `40003`. The writes are likelier to fail, so they go first unless they need what is
//! declared.

use std::cell::Cell;
use std::collections::BTreeMap;

use pgrx::PgSqlErrorCode::ERRCODE_WARNING;
use ring_core::cluster::error::Error;
use ring_core::cluster::state::{CollectionId, CollectionName};
use ring_core::control::declarations::{self, Declaration, Origins};
use ring_core::coordinator::commit::claim_rows;
use ring_core::coordinator::write_set::{Condition, WriteSet};

use super::{DRAFT, DeclarationStep, LAST_CALL, STEPS, commit_first, prepare, take_draft};
use crate::pg::spill::TempSpill;
use crate::pg::xact;
use crate::runtime::error::{self, OrRaise};
use crate::storage::drafts::{self, Cause, CollectionDraft};
use crate::storage::{catalog, rights};
use crate::txn::locks::{self, Waiting};
use crate::txn::{cluster, host};

pub struct DeclarationCommit<'a> {
    steps: Vec<DeclarationStep>,
    drafts: Vec<CollectionDraft>,
    /// Whether some of the commit may have taken effect, so that a failure leaves it in doubt.
    exposed: &'a Cell<bool>,
}

impl<'a> DeclarationCommit<'a> {
    /// Drops the writes that a truncation or a drop has made void, and gives the others their final
    /// collection ids. Returns the declarations that the caller must finish after the writes, or
    /// `None` if there are none or they had to go first.
    pub fn begin(
        writes: &mut WriteSet<TempSpill>,
        exposed: &'a Cell<bool>,
    ) -> Option<DeclarationCommit<'a>> {
        if !super::exist() {
            return None;
        }
        LAST_CALL.take();
        refuse_calls_that_cost_locks();
        let has_calls = STEPS.with_borrow(|steps| {
            steps.iter().any(|(_, it)| matches!(it, DeclarationStep::Call { .. }))
        });
        if !writes.is_empty() && !has_calls {
            // Check the declarations again, so that one which is bound to fail does so before
            // anything is written.
            prepare(c"COMMIT");
            take_draft();
        }
        DRAFT.take();
        let steps = STEPS.take().into_iter().map(|(_, step)| step).collect();
        let commit = DeclarationCommit { steps, drafts: drafts::all(), exposed };
        drafts::forget_from(0);
        if !commit.drafts.is_empty() {
            catalog::announce_change();
        }

        let fates = commit.fates();
        locks::for_commit(|locks| locks.do_without(fates.keys().copied()));
        let awaits_id = |id| fates.get(&id).is_some_and(Option::is_some);
        // A call goes before the writes, because a change of placement would wait for the locks
        // that the writes take.
        if !has_calls && !writes.records().any(|record| awaits_id(record.collection)) {
            readdress(writes, &fates);
            return Some(commit);
        }
        let may_fail = |it: &Condition| !awaits_id(it.collection) || it.expected.is_some();
        if writes.condition().is_some_and(may_fail) {
            commit_first(
                "ring.put_if cannot share a transaction with writes to a new or truncated \
                 collection, or with a change of placement"
                    .into(),
            );
        }
        let origins = commit.finish();
        let cluster = catalog::current().cluster.clone();
        let id_of = |origin| cluster.with_origin(origins.of(origin)).or_raise().id;
        let ids = fates.into_iter().map(|(id, origin)| (id, origin.map(id_of))).collect();
        readdress(writes, &ids);
        ids.into_values().flatten().for_each(|id| claim(writes, id));
        None
    }

    /// Maps each collection id that will not exist after the commit to the origin of the collection
    /// that gets its writes, or to `None` if they are to be dropped.
    fn fates(&self) -> BTreeMap<CollectionId, Option<CollectionId>> {
        let cluster = catalog::current().cluster.clone();
        let mut fates = BTreeMap::new();
        for CollectionDraft { collection, cause, .. } in &self.drafts {
            let origin = collection.origin;
            if matches!(cause, Cause::Truncated | Cause::Dropped) {
                fates.values_mut().filter(|it| **it == Some(origin)).for_each(|it| *it = None);
                let installed = cluster.collections.iter().filter(|it| it.subject() == origin);
                fates.extend(installed.map(|it| (it.id, None)));
            }
            if matches!(cause, Cause::Created | Cause::Truncated) {
                fates.insert(collection.id, Some(origin));
            }
        }
        fates
    }

    /// Carries out the steps in order, and then attaches new tables and applies privileges. Returns
    /// the origins that the new collections have turned out to have.
    pub fn finish(self) -> Origins {
        let (mut origins, mut batch) = (Origins::default(), Vec::new());
        let (mut tables, mut created) = (BTreeMap::new(), Vec::new());
        for step in self.steps {
            match step {
                DeclarationStep::Declare(declaration) => {
                    if let Declaration::Create { name, .. } = &declaration {
                        created.push(name.clone());
                    }
                    batch.push(declaration);
                }
                DeclarationStep::Call { run, .. } => {
                    agree(&std::mem::take(&mut batch), &mut origins, self.exposed);
                    run(&origins);
                    self.exposed.set(true);
                }
                DeclarationStep::ApplyRights { table, origin } => {
                    tables.insert(origin, table);
                }
            }
        }
        agree(&batch, &mut origins, self.exposed);

        let cluster = catalog::current().cluster.clone();
        let agreed = |origin| cluster.with_origin(origins.of(origin)).ok();
        let made = self.drafts.iter().filter(|draft| draft.cause == Cause::Created);
        for draft in made.clone() {
            match agreed(draft.collection.origin) {
                Some(collection) => drafts::attach(draft, collection.id),
                None => drafts::discard(draft),
            }
        }
        for (origin, table) in tables {
            xact::commit_durably();
            agreed(origin)
                .filter(|it| !it.grants.is_empty())
                .inspect(|it| rights::apply(table, it));
        }
        if made.count() > 0 {
            catalog::announce_change();
        }
        created.iter().for_each(warn_unless_it_has_table);
        origins
    }
}

/// These calls run before the writes, and move documents or rename the node. The transaction would
/// lose its locks, and so fail after the call had taken effect.
fn refuse_calls_that_cost_locks() {
    let calls = ["alter_collection", "init", "join", "leave", "remove_node", "force_new_cluster"];
    if let Some(call) = calls.into_iter().find(|call| locks::exist() && super::has_call_of(call)) {
        commit_first(format!("ring.{call} cannot share a transaction with locks on documents"));
    }
}

/// Has the cluster agree on a batch of declarations.
fn agree(batch: &[Declaration], origins: &mut Origins, exposed: &Cell<bool>) {
    if !batch.is_empty() {
        let agreed = cluster::change(c"COMMIT", async |host| {
            declarations::commit(host, batch, origins).await
        });
        agreed
            .map_err(|error: Error| if exposed.get() { error.in_doubt() } else { error })
            .or_raise();
        exposed.set(true);
    }
}

/// Moves the writes under each key of `ids` to the id that it maps to, or drops them for `None`.
fn readdress(writes: &mut WriteSet<TempSpill>, ids: &BTreeMap<CollectionId, Option<CollectionId>>) {
    if writes.records().any(|record| ids.contains_key(&record.collection)) {
        writes.readdress(|id| ids.get(&id).copied().unwrap_or(Some(id)));
    }
}

/// The declarations have taken effect by now, so any failure is in doubt.
fn claim(writes: &mut WriteSet<TempSpill>, collection: CollectionId) {
    let claimed = locks::with_locker(collection, Waiting::Wait, |mut locker| {
        host::run(async |host| claim_rows(host, writes, &mut locker, collection).await)
    });
    claimed.map_err(Error::in_doubt).or_raise();
}

fn warn_unless_it_has_table(name: &CollectionName) {
    let catalog = catalog::current();
    if catalog.cluster.collection_named(name).is_some_and(|it| catalog.table_of(it.id).is_none()) {
        let message = format!("collection \"{name}\" exists, but has no table on this node yet");
        error::new(ERRCODE_WARNING, message)
            .detail("It appears as soon as no transaction holds its name or its schema.")
            .warn();
    }
}
