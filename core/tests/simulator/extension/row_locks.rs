//! A session's row locks, which end with its transaction, however that ends.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::lock::LockMode;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::transaction::TxnId;
use ring_core::coordinator::locks::{LockMark, Locker, Locks, WaitPolicy};
use ring_core::ports::ledger::Session;

use super::server::{Backend, Server};
use crate::history::{CoveragePoint, DocumentId};

/// As in PostgreSQL.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RowLocks {
    pub core: Locks,
    /// That of the next statement.
    pub policy: WaitPolicy,
    host: Backend,
    process: u32,
}

struct Process(Rc<Server>, u32);

impl Session for Process {
    fn process(&self) -> u32 {
        self.1
    }

    fn announce(&self, txn: TxnId) {
        self.0.announced.borrow_mut().insert(self.1, txn);
    }
}

pub fn waiting(lock_timeout: Option<Duration>) -> WaitPolicy {
    WaitPolicy::Wait { lock_timeout, deadlock_timeout: DEADLOCK_TIMEOUT }
}

impl RowLocks {
    pub fn new(server: &Rc<Server>) -> RowLocks {
        let process = server.world.executor.serial() as u32;
        let core = Locks::new(Process(server.clone(), process));
        RowLocks { core, policy: waiting(None), host: Backend::new(server), process }
    }

    /// Returns false if the policy went without the lock.
    pub async fn lock(
        &mut self,
        (collection, key): DocumentId,
        mode: LockMode,
        level: Level,
    ) -> Result<bool, Error> {
        let refused =
            self.core.acquire(&self.host, collection, &[key], mode, level, self.policy).await;
        let coverage_point = match &refused {
            Ok(keys) if !keys.is_empty() => Some(CoveragePoint::LockSkipped),
            Err(Error::LockTimeout(_)) => Some(CoveragePoint::RowLockTimeout),
            Err(Error::Deadlock(_)) => Some(CoveragePoint::Deadlock),
            _ => None,
        };
        coverage_point.into_iter().for_each(|it| self.host.server.world.history().count(it));
        Ok(refused?.is_empty())
    }

    pub fn locker(&mut self) -> Locker<'_> {
        Locker { locks: Some(&mut self.core), policy: self.policy }
    }

    pub fn roll_back_to(&mut self, mark: LockMark) {
        self.core.roll_back_to(Some(&self.host), mark);
    }

    /// The id under which other nodes know the open transaction, if they do.
    pub fn txn(&self) -> Option<TxnId> {
        self.host.server.announced.borrow().get(&self.process).copied()
    }

    pub fn end(&mut self, is_committed: bool) {
        self.core.end(Some(&self.host), is_committed);
        self.host.server.announced.borrow_mut().remove(&self.process);
    }

    /// Ends the transaction with no word to anybody, as when its session is killed.
    pub fn abandon(&mut self) {
        self.core.end(None::<&Backend>, false);
        self.end(false);
    }
}

impl Drop for RowLocks {
    fn drop(&mut self) {
        self.end(false);
    }
}
