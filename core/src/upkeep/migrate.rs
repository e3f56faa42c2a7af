//! Rewrites a collection's documents, in key order and as background work.
//!
//! Each document that it changes gets the job's mark in the same write, so a page that is done
//! twice changes nothing twice. The expression stays on the node where it was given: one that came
//! with the cluster's state would let any peer run code as any role.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::write_all;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::error::Error;
use crate::host::Host;
use crate::identity::Identity;
use crate::json::Json;
use crate::merge::{Document, MAX_VERSIONS_BYTES};
use crate::placement::{Key, Span};
use crate::quorum::Level;
use crate::state::{Collection, CollectionId};
use crate::version::NodeId;

/// What the cluster's state knows of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Migration {
    /// The epoch that declared it.
    pub job: u64,
    /// A hash of its expression and filter.
    pub text: Uuid,
    pub dry_run: bool,
    pub runner: NodeId,
    /// Names its [`Assignment`] on the runner.
    pub ticket: u64,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Status {
    Running,
    Done,
    Cancelled,
    Failed,
}

impl Migration {
    pub fn end(&mut self, status: Status) {
        if self.status == Status::Running {
            self.status = status;
        }
    }
}

/// What only its runner knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub ticket: u64,
    pub origin: CollectionId,
    pub expression: String,
    pub filter: Option<String>,
    pub dry_run: bool,
    /// Who started it, and those of their settings that an expression's meaning depends on.
    pub role: u32,
    pub settings: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    pub expression: String,
    pub unread: Option<Span>,
    /// Documents looked at.
    pub done: u64,
    pub changed: u64,
    pub errors: u64,
    pub first_error: Option<(Uuid, String)>,
    /// Why the last step failed, if it did.
    pub trouble: Option<String>,
}

/// What the expression makes of a document. None if the filter leaves it out.
pub type Verdict = Result<Option<Json>, String>;

impl Progress {
    pub fn new(Assignment { expression, filter, .. }: &Assignment) -> Self {
        let filter = filter.iter().map(|filter| format!(" WHERE {filter}")).collect::<String>();
        Progress {
            expression: format!("{expression}{filter}").chars().take(500).collect(),
            unread: Some(Span::ALL),
            done: 0,
            changed: 0,
            errors: 0,
            first_error: None,
            trouble: None,
        }
    }

    /// Tokens are spread evenly, so the share of them that is read says how many documents there are.
    pub fn total(&self) -> Option<u64> {
        let Some(unread) = self.unread else { return Some(self.done) };
        let share = unread.first.token.abs_diff(i64::MIN) as f64 / u64::MAX as f64;
        (self.done > 0).then(|| ((self.done as f64 / share) as u64).max(self.done))
    }
}

/// Does up to `rows` more documents, and returns the progress after them.
pub async fn step(
    host: &impl Host,
    collection: &Collection,
    migration: &Migration,
    mut progress: Progress,
    rows: u32,
    evaluate: impl FnOnce(&[(Uuid, &Json)]) -> Result<Vec<Verdict>, Error>,
) -> Result<Progress, Error> {
    let spans = Vec::from_iter(progress.unread);
    let mut cursor = Cursor::new(collection.id, Level::Quorum, Sources::Nearest, spans);
    cursor.page_rows = rows;
    let batch = cursor.next_batch(host).await?.unwrap_or_default();
    progress.unread = batch.keys().next_back().and_then(|&last| Span::ALL.after(last));
    progress.done += batch.len() as u64;
    progress.trouble = None;

    let (marked, unmarked): (Vec<_>, Vec<_>) =
        batch.into_iter().partition(|(_, document)| document.versions.migrated_by >= migration.job);
    progress.changed += marked.len() as u64;
    let inputs: Vec<_> =
        unmarked.iter().map(|(key, document)| (key.id, &document.content)).collect();
    let verdicts = evaluate(&inputs)?;

    let mut writes: Vec<(Key, Document)> = Vec::new();
    for ((key, document), verdict) in unmarked.into_iter().zip(verdicts) {
        let identity = &collection.definition.identity;
        let rewrite = |result| rewritten(host, identity, migration.job, document, &result);
        match verdict.and_then(|result| result.map_or(Ok(None), rewrite)) {
            Ok(document) => writes.extend(document.map(|document| (key, document))),
            Err(cause) => {
                progress.errors += 1;
                progress.first_error.get_or_insert((key.id, cause));
            }
        }
    }
    progress.changed += writes.len() as u64;
    if !migration.dry_run {
        write_all(host, collection.id, Level::Quorum, cursor.round, writes).await?;
    }
    Ok(progress)
}

/// None if nothing differs.
fn rewritten(
    host: &impl Host,
    identity: &Identity,
    job: u64,
    document: Document,
    result: &Json,
) -> Result<Option<Document>, String> {
    let names = document.content.changed_in(result);
    if names.is_empty() {
        return Ok(None);
    }
    identity.check_patch(&document.content, &names, result).map_err(|error| error.to_string())?;
    let stamp = host.stamp(host.cluster().me, document.versions.written_at());
    let mut document = document.rewritten(stamp, &names, result);
    if document.versions.bytes() > MAX_VERSIONS_BYTES {
        return Err(Error::TooManyFields.to_string());
    }
    document.versions.migrated_by = job;
    Ok(Some(document))
}
