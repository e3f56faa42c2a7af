//! `put_if` as a locked write: it locks the row, reads it, and compares its version.
//!
//! The lock keeps the version as it is until the commit, so a transaction may have any number of
//! these. A cluster that has no locks yet decides one condition at the commit: see `conditional`.

use super::edit::Editor;
use crate::cluster::error::Error;
use crate::cluster::lock::LockMode;
use crate::cluster::quorum::Level;
use crate::coordinator::conditional::{current_versions, refusal};
use crate::coordinator::locks::Locker;
use crate::coordinator::write_set::{Body, Condition, Edit, PendingChange, Spill};
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::ports::stats::count_failed_write;

pub struct PutIf {
    pub body: Body,
    /// The committed document's version, or None if there must be none. The transaction's own writes
    /// do not change it.
    pub expected: Option<String>,
    /// Whether a document that the transaction sees keeps its expiry, in place of the body's.
    pub keeps_expiry: bool,
}

impl<H: Host, S: Spill> Editor<'_, H, S> {
    /// It locks and reads at `quorum`, and writes at that level as well as at the editor's.
    pub async fn put_if(&self, locker: &mut Locker<'_>, put: PutIf) -> Result<(), Error> {
        let Editor { host, own, collection, key, level } = *self;
        let PutIf { mut body, expected, keeps_expiry } = put;
        locker.acquire(host, collection, &[key], LockMode::Exclusive, Level::Quorum).await?;
        let current = current_versions(host, collection, key).await?;
        let condition = Condition { collection, key, expected };
        if let Some(refusal) = refusal(host, &condition, None, &current)? {
            count_failed_write(host, &refusal);
            return Err(refusal);
        }
        let mut own = own.borrow_mut();
        if keeps_expiry {
            match KeptExpiry::after(own.pending(collection, key, own.mark()), host.wall_clock()) {
                KeptExpiry::Own(at) => body.expires_at = at,
                KeptExpiry::Committed if condition.expected.is_some() => {
                    body.expires_at = current.expires_at();
                }
                KeptExpiry::Committed | KeptExpiry::None => {}
            }
        }
        own.record(collection, key, &PendingChange::Put(body), level, Some(current.latest_time()));
        own.add_level(collection, key, Level::Quorum);
        Ok(())
    }
}

/// Whose expiry a `put_if` with no `ttl` carries over.
pub enum KeptExpiry {
    /// The one that the transaction has given the document.
    Own(Option<Micros>),
    Committed,
    /// The transaction has deleted the document, or let it expire.
    None,
}

impl KeptExpiry {
    pub fn after(pending: Option<PendingChange>, now: Micros) -> KeptExpiry {
        match pending {
            Some(own) if own.hides_document(now) => KeptExpiry::None,
            Some(
                PendingChange::Put(Body { expires_at, .. })
                | PendingChange::Patch { edit: Edit { expires_at: Some(expires_at), .. }, .. },
            ) => KeptExpiry::Own(expires_at),
            _ => KeptExpiry::Committed,
        }
    }
}
