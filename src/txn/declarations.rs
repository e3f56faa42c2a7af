//! The current transaction's declarations, which are pg_ring's DDL. `api` and `table` add them, and
//! `transaction` has them carried out at commit.
//!
//! Each is checked at once, against a draft: the latest cluster state with the earlier declarations
//! applied. None takes effect before the commit, or a rollback could not undo it.

mod commit;

use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::rc::Rc;

use pgrx::PgSqlErrorCode::ERRCODE_ACTIVE_SQL_TRANSACTION;
use pgrx::pg_sys::Oid;
use ring_core::admin::dump::take::catch_up;
use ring_core::cluster::state::{Cluster, Collection, CollectionId, State};
use ring_core::control::declarations::{self, Alteration, Declaration, Origins, StateDraft};
use ring_core::ports::store::Store;

pub use self::commit::DeclarationCommit;
use super::{cluster, host, rights};
use crate::pg::{os, role, statement, xact};
use crate::runtime::error::{self, OrRaise, UserError};
use crate::storage::access;
use crate::storage::drafts::{self, Cause};
use crate::storage::{self, catalog};

enum DeclarationStep {
    Declare(Declaration),
    /// A call that does more than change the cluster state, such as a join.
    Call {
        function: &'static str,
        run: Box<dyn FnOnce(&Origins)>,
    },
    /// Applies the agreed privileges to a collection's table. The commit has to do that, because
    /// the maintenance worker leaves the table alone until the transaction ends.
    ApplyRights {
        table: Oid,
        origin: CollectionId,
    },
}

/// What a transaction may still do after a call that waits for its commit.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Anything,
    /// Nothing more may use the cluster: the members are about to change, so a request would go to
    /// the wrong nodes.
    OnlyCommit,
}

thread_local! {
    /// The steps in order, each with the subtransaction that added it.
    static STEPS: RefCell<Vec<(u32, DeclarationStep)>> = const { RefCell::new(Vec::new()) };
    /// A cache: an installed cluster state, and that state with the declarations in `STEPS`.
    static DRAFT: RefCell<Option<(Rc<Cluster>, StateDraft)>> = const { RefCell::new(None) };
    /// The first call that was deferred with [`Then::OnlyCommit`], and its subtransaction.
    static LAST_CALL: RefCell<Option<(u32, &'static str)>> = const { RefCell::new(None) };
}

/// Whether this transaction has any step to carry out at commit.
pub fn exist() -> bool {
    STEPS.with_borrow(|steps| !steps.is_empty())
}

/// Discards the steps of this subtransaction and of later ones. It runs during an abort, so it must
/// not fail.
pub fn forget_from(subtransaction: u32) {
    if STEPS.with_borrow(|steps| steps.last().is_some_and(|(own, _)| *own >= subtransaction)) {
        STEPS.with_borrow_mut(|steps| steps.retain(|(own, _)| *own < subtransaction));
        LAST_CALL.with_borrow_mut(|last| last.take_if(|(own, _)| *own >= subtransaction));
        drafts::forget_from(subtransaction);
        DRAFT.take();
    }
}

fn push(step: DeclarationStep) {
    STEPS.with_borrow_mut(|steps| steps.push((xact::subtransaction(), step)));
}

/// Checks that this transaction may declare, and catches up with the latest cluster state. Call it
/// before checking a declaration, or a node that was away would go by an outdated state.
pub fn prepare(call: &CStr) {
    if catalog::is_maintenance_worker_shut_out() {
        commit_first(format!(
            "{} cannot follow a restore in the same transaction",
            call.to_string_lossy()
        ));
    }
    cluster::check_can_change(call);
    let caught_up = host::run(async |host| catch_up(host).await);
    caught_up.map_err(|error| error.for_purpose(|| "change the cluster's state".into())).or_raise();
}

/// As [`prepare`], for a change of owner or privileges. A restore ends with such statements, so
/// they are allowed after one in the same transaction.
pub fn prepare_for_rights() {
    if !catalog::is_maintenance_worker_shut_out() {
        prepare(c"a change of privileges on a collection");
    }
}

/// Takes the cached draft, or rebuilds it if another state has been installed since. Raises an
/// error if that state has made one of this transaction's declarations impossible.
fn take_draft() -> (Rc<Cluster>, StateDraft) {
    let installed = catalog::current().cluster.clone();
    DRAFT.take().filter(|(base, _)| Rc::ptr_eq(base, &installed)).unwrap_or_else(|| {
        let mut draft = StateDraft::after(&installed);
        let applied = STEPS.with_borrow(|steps| {
            steps.iter().try_for_each(|(_, step)| match step {
                DeclarationStep::Declare(declaration) => draft.apply(declaration),
                _ => Ok(()),
            })
        });
        applied.or_raise();
        (installed, draft)
    })
}

fn with_draft<T>(read: impl FnOnce(&StateDraft) -> T) -> T {
    let (base, draft) = take_draft();
    let result = read(&draft);
    DRAFT.set(exist().then_some((base, draft)));
    result
}

/// The cluster's state, as this transaction sees it.
pub fn with_state<T>(read: impl FnOnce(&State) -> T) -> T {
    if exist() { with_draft(|draft| read(&draft.state)) } else { read(&catalog::current().cluster) }
}

pub fn state() -> State {
    with_state(State::clone)
}

/// Returns `collection` with the rules and rights that this transaction has given it. Do not read
/// or write under the result's id, which may exist only in the draft.
pub fn as_declared(collection: &Collection) -> Collection {
    with_draft(|draft| draft.state.with_origin(draft.origins.of(collection.origin)).cloned())
        .or_raise()
}

/// The table of the collection with this origin, as this transaction sees it.
pub fn table_of(origin: CollectionId) -> Option<Oid> {
    let catalog = catalog::current();
    match drafts::with_origin(origin) {
        Some(draft) => (draft.cause != Cause::Dropped).then_some(draft.table),
        None => catalog.table_of(catalog.cluster.with_origin(origin).ok()?.id),
    }
}

/// Checks a declaration against the draft, and queues it for the commit.
pub fn add(declaration: Declaration) {
    let (base, mut draft) = take_draft();
    draft.apply(&declaration).or_raise();
    // A single-transaction restore has the cluster to itself, and no other process can see that
    // cluster yet, so the state is installed directly.
    if catalog::is_maintenance_worker_shut_out() {
        return storage::open(|tables| tables.install(base.me, &draft.state));
    }
    push(DeclarationStep::Declare(declaration));
    DRAFT.set(Some((base, draft)));
}

fn altering(collection: &Collection, alteration: Alteration) -> Declaration {
    let owner = Some(as_declared(collection).owner);
    Declaration::Alter { origin: collection.origin, owner, alteration }
}

pub fn alter(collection: &Collection, alteration: Alteration) {
    add(altering(collection, alteration));
}

/// Whether [`alter`] would change anything. Raises the error that it would raise.
pub fn would_change(collection: &Collection, alteration: Alteration) -> bool {
    let declaration = altering(collection, alteration);
    let changes_draft = || {
        let (_, mut draft) = take_draft();
        let before = draft.state.collections.clone();
        draft.apply(&declaration).or_raise();
        draft.state.collections != before
    };
    changes_draft() || {
        learn_latest(c"a declaration");
        changes_draft()
    }
}

/// Installs the last state that was agreed on. [`prepare`] can miss a change that is still being
/// announced. A commit would discover that change, so only a call that may conclude that it has
/// nothing to commit needs this.
pub fn learn_latest(call: &CStr) {
    cluster::change(call, async |host| declarations::learn_latest(host).await).or_raise();
}

pub fn truncate(tables: &[Oid]) {
    prepare(c"TRUNCATE");
    let origin = |&table: &Oid| {
        let collection = catalog::collection_behind(table);
        access::require(table, role::Privilege::Truncate);
        if role::owns(table) && rights::was_only_former_owner(&collection, table) {
            UserError::from(ring_core::cluster::error::Error::NotOwner(collection.name.clone()))
                .raise();
        }
        collection.origin
    };
    add(Declaration::Truncate { seed: os::random(), origins: tables.iter().map(origin).collect() });
    tables.iter().copied().for_each(drafts::truncate);
}

/// Returns a number that is unique in the cluster, to be the id of a job or a reference.
pub fn reserve_id(call: &CStr) -> u64 {
    cluster::change(call, async |host| declarations::reserve_id(host).await).or_raise()
}

pub fn apply_rights_at_commit(table: Oid, origin: CollectionId) {
    if !catalog::is_maintenance_worker_shut_out() {
        push(DeclarationStep::ApplyRights { table, origin });
    }
}

/// Runs a call of `ring.<function>` that cannot be tried on the draft. If the call is the whole
/// transaction, nothing can fail after it, so it runs now. Otherwise it runs at commit.
pub fn now_or_at_commit(function: &'static str, then: Then, run: impl FnOnce(&Origins) + 'static) {
    cluster::check_can_change(&CString::new(format!("ring.{function}")).expect("it has no NUL"));
    if statement::is_only_a_call_of(function) {
        return run(&Origins::default());
    }
    push(DeclarationStep::Call { function, run: Box::new(run) });
    if then == Then::OnlyCommit {
        LAST_CALL
            .with_borrow_mut(|last| _ = last.get_or_insert((xact::subtransaction(), function)));
    }
}

/// Whether `job` is the build of an index that this transaction has declared.
pub fn has_index(job: u64) -> bool {
    any_alteration(|it| matches!(it, Alteration::AddIndex(index) if index.job == job))
}

/// Whether a call of `ring.<wanted>` is waiting for the commit.
pub fn has_call_of(wanted: &str) -> bool {
    let is_wanted = |step: &DeclarationStep| matches!(step, DeclarationStep::Call { function, .. } if *function == wanted);
    STEPS.with_borrow(|steps| steps.iter().any(|(_, step)| is_wanted(step)))
}

fn any_alteration(is_wanted: impl Fn(&Alteration) -> bool) -> bool {
    let has_it = |step: &DeclarationStep| matches!(step, DeclarationStep::Declare(Declaration::Alter { alteration, .. }) if is_wanted(alteration));
    STEPS.with_borrow(|steps| steps.iter().any(|(_, step)| has_it(step)))
}

/// Raises an error if this transaction has changed references or paused or resumed a sweep. It is
/// for calls that go by the committed references, and would ignore the change.
pub fn refuse_if_rules_changed(call: &str) {
    use Alteration::{AddReference, DropReference, PauseSweep};
    if any_alteration(|it| matches!(it, AddReference { .. } | DropReference(_) | PauseSweep(_))) {
        commit_first(format!(
            "{call} cannot follow a change of references in the same transaction"
        ));
    }
}

pub fn refuse_if_only_commit_may_follow() {
    if let Some((_, function)) = LAST_CALL.with_borrow(|last| *last) {
        commit_first(format!(
            "the cluster cannot be used after ring.{function} in the same transaction"
        ));
    }
}

/// Raises the error for a call that cannot run until earlier work has been committed.
pub fn commit_first(message: String) -> ! {
    error::new(ERRCODE_ACTIVE_SQL_TRANSACTION, message)
        .hint("That takes effect at commit. Commit first, or send the statements one by one.")
        .raise()
}
