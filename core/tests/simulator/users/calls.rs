//! Transactions that leave it to their caller to keep a history.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::coordinator::commit::commit;
use ring_core::coordinator::documents::DocumentTarget;
use ring_core::coordinator::documents::edit::Editor;
use ring_core::coordinator::documents::put_if::PutIf;
use ring_core::coordinator::locks::LockMark;
use ring_core::coordinator::write_set::{
    Body, Condition, Edit, Floor, LogPosition, PendingChange, WriteSet,
};
use ring_core::document::json::Json;
use ring_core::document::operations::Operation;
use ring_core::ports::host::Host;

use crate::extension::leases;
use crate::extension::row_locks::RowLocks;
use crate::extension::server::Backend;
use crate::extension::transaction::Transaction;
use crate::faults::crash_point;
use crate::history::fields::key_numbered;
use crate::history::{CoveragePoint, DocumentId, Fate};
use crate::world::World;
use crate::world::plan::{Sabotage, TIMEOUT};

/// A session, with its open transaction.
pub struct Calls {
    pub host: Backend,
    pub set: WriteSet<Vec<u8>>,
    pub locks: RowLocks,
    /// That of the next statement.
    pub level: Level,
}

#[derive(Debug)]
pub struct Ending {
    pub fate: Fate,
    /// None after a crash or a cancel too.
    pub error: Option<Error>,
}

impl Ending {
    pub fn is_acknowledged(&self) -> bool {
        matches!(self.fate, Fate::Acknowledged(_))
    }

    pub fn condition_failed(&self) -> bool {
        matches!(self.error, Some(Error::ConditionFailed { .. }))
    }
}

/// How far a commit got. It outlives a crash.
#[derive(Default)]
pub struct Trace {
    exposed: Cell<bool>,
    acknowledged: Cell<Option<Fate>>,
}

impl Trace {
    pub fn fate(&self, world: &World) -> Fate {
        let is_in_doubt =
            self.exposed.get() && !world.is_sabotaged(Sabotage::DoubtIsReportedAsRefusal);
        self.acknowledged.get().unwrap_or(if is_in_doubt { Fate::InDoubt } else { Fate::Refused })
    }

    /// Counts the fate of a transaction that has ended, and tells its node of any doubt.
    pub fn conclude(&self, world: &World, node: usize) -> Fate {
        let fate = self.fate(world);
        if let (Fate::InDoubt, Some(server)) = (fate, &*world.nodes[node].server.borrow()) {
            server.doubts.update(|doubts| doubts + 1);
        }
        world.history().count(match fate {
            Fate::Acknowledged(_) => CoveragePoint::AcknowledgedCommit,
            Fate::InDoubt => CoveragePoint::CommitInDoubt,
            Fate::Refused => CoveragePoint::RefusedCommit,
        });
        fate
    }
}

pub fn json(text: &str) -> Json {
    Json::try_from(Arc::from(text)).unwrap()
}

pub fn put_of(content: &str) -> PendingChange {
    PendingChange::Put(Body { content: json(content), expires_at: None })
}

/// An id that nobody has used. None until there is a collection.
pub fn new_id(world: &World) -> Option<DocumentId> {
    let collections: Vec<_> = world.latest()?.users_collections().map(|it| it.id).collect();
    (!collections.is_empty()).then(|| (world.rng.pick(&collections), key_numbered(world.rng.any())))
}

/// Commits what `statements` wrote, unless they fail.
pub async fn transact(
    world: &World,
    node: usize,
    level: Level,
    statements: impl AsyncFnOnce(&mut Calls) -> Result<(), Error> + 'static,
) -> Ending {
    let trace = Rc::new(Trace::default());
    let traced = trace.clone();
    let session = async move |host| {
        let mut calls = Calls::begin(host, level);
        statements(&mut calls).await?;
        calls.commit(&traced).await
    };
    let error = world.session(node, session).await.and_then(Result::err);
    Ending { fate: trace.conclude(world, node), error }
}

/// The content and the version, unless the read failed.
pub async fn get(
    world: &World,
    node: usize,
    level: Level,
    id: DocumentId,
) -> Option<(Option<Json>, Option<String>)> {
    let get = async move |host| {
        let calls = Calls::begin(host, level);
        leases::relying(&calls.host, &calls.locks, calls.target(id).get_versioned()).await.ok()
    };
    world.session(node, get).await?
}

impl Calls {
    pub fn begin(host: Backend, level: Level) -> Calls {
        let is_weakened = host.server.world.is_sabotaged(Sabotage::QuorumMeansOne);
        Calls {
            locks: RowLocks::new(&host.server),
            host,
            set: WriteSet::default(),
            level: if is_weakened { Level::One } else { level },
        }
    }

    pub fn savepoint(&self) -> (LogPosition, LockMark) {
        (self.set.mark(), self.locks.core.mark())
    }

    pub fn roll_back_to(&mut self, (writes, locks): (LogPosition, LockMark)) {
        self.set.roll_back_to(writes);
        self.locks.roll_back_to(locks);
    }

    /// Returns false if the session's policy went without the lock.
    pub async fn lock(&mut self, id: DocumentId, mode: LockMode) -> Result<bool, Error> {
        self.locks.lock(id, mode, self.level).await
    }

    pub async fn put(&mut self, id: DocumentId, content: &str) -> Result<(), Error> {
        self.lock(id, LockMode::Exclusive).await?;
        self.write(id, &put_of(content), None);
        Ok(())
    }

    /// With locks the condition is checked at once, and without them by the commit.
    pub async fn put_if(
        &mut self,
        id: DocumentId,
        content: &str,
        expected: Option<String>,
    ) -> Result<(), Error> {
        if !self.host.cluster().has_locks() {
            self.write(id, &put_of(content), None);
            self.set.require(Condition { collection: id.0, key: id.1, expected });
            return Ok(());
        }
        let (own, (collection, key)) = (RefCell::new(std::mem::take(&mut self.set)), id);
        let editor = Editor { host: &self.host, own: &own, collection, key, level: self.level };
        let body = Body { content: json(content), expires_at: None };
        let put = PutIf { body, expected, keeps_expiry: false };
        let result = editor.put_if(&mut self.locks.locker(), put).await;
        self.set = own.take();
        result
    }

    pub async fn delete(&mut self, id: DocumentId) -> Result<(), Error> {
        self.lock(id, LockMode::Exclusive).await?;
        self.write(id, &PendingChange::Delete, None);
        Ok(())
    }

    pub async fn patch(&mut self, id: DocumentId, edit: Edit) -> Result<(), Error> {
        self.lock(id, LockMode::NoKeyExclusive).await?;
        let (change, floor) = self.target(id).patch(edit).await?;
        self.write(id, &change, floor);
        Ok(())
    }

    pub async fn operate(
        &mut self,
        id: DocumentId,
        field: &str,
        it: Operation,
    ) -> Result<(), Error> {
        self.lock(id, LockMode::Operate).await?;
        let (change, floor) = self.target(id).operate(field, it).await?;
        self.write(id, &change, floor);
        Ok(())
    }

    pub fn write(&mut self, (collection, key): DocumentId, change: &PendingChange, floor: Floor) {
        self.set.record(collection, key, change, self.level, floor);
    }

    pub fn target(&self, (collection, key): DocumentId) -> DocumentTarget<'_, Backend> {
        let pending = self.set.pending(collection, key, self.set.mark());
        DocumentTarget { host: &self.host, collection, key, level: self.level, pending }
    }

    /// It may end with no error and no acknowledgement, as when it is cancelled.
    pub async fn commit(&mut self, trace: &Trace) -> Result<(), Error> {
        let world = self.host.server.world.clone();
        if world.is_sabotaged(Sabotage::CommitsForgetTheirLocks) {
            self.locks.end(false);
        }
        let result = self.try_to_commit(trace).await;
        self.end(
            trace.acknowledged.get().is_some() || world.is_sabotaged(Sabotage::DoubtFreesLocks),
        );
        result
    }

    /// The session can then begin another transaction.
    pub fn end(&mut self, is_committed: bool) {
        self.locks.end(is_committed);
        self.set = WriteSet::default();
    }

    async fn try_to_commit(&mut self, trace: &Trace) -> Result<(), Error> {
        let (host, world) = (&self.host, &self.host.server.world);
        let transaction = Transaction::begin(&host.server);
        let is_cancelled = world.fault(world.plan.commit_faults);
        let deadline =
            host.now() + if is_cancelled { world.rng.millis(0..30) } else { TIMEOUT * 60 };
        let sending =
            commit(host, &transaction, &mut self.set, &mut self.locks.core, &trace.exposed);
        let Some(sent) = world.executor.before(deadline, host.committing(sending)).await else {
            assert!(is_cancelled, "a commit hangs");
            return Ok(());
        };
        assert!(sent.is_ok() || trace.exposed.get() == matches!(sent, Err(Error::InDoubt(_))));
        let after_commit = sent?;
        host.failpoint("own-commit").await;
        if transaction.commit().await.is_ok() {
            trace.acknowledged.set(Some(Fate::Acknowledged(world.executor.serial())));
            crash_point(&host.server).await;
            after_commit.send(host);
        }
        Ok(())
    }
}
