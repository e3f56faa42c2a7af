//! Rewrites a collection's documents, in key order and as background work.
//!
//! Each document that it changes gets the job's mark in the same write, so a page that is done
//! twice changes nothing twice. The expression stays on the node where it was given: one that came
//! with the cluster's state would let any peer run code as any role.

use std::collections::BTreeMap;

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

/// Does up to `rows` more documents. `evaluate` may give verdicts on only the first few, to bound
/// their size. Returns the progress, and the nodes that may lack what was written.
pub async fn step(
    host: &impl Host,
    collection: &Collection,
    migration: &Migration,
    mut progress: Progress,
    rows: u32,
    evaluate: impl FnOnce(&[(Uuid, &Json)]) -> Result<Vec<Verdict>, Error>,
) -> Result<(Progress, Vec<NodeId>), Error> {
    let spans = Vec::from_iter(progress.unread);
    let mut cursor = Cursor::new(collection.id, Level::Quorum, Sources::Nearest, spans);
    cursor.page_rows = rows;
    let batch = cursor.next_batch(host).await?.unwrap_or_default();
    (progress.unread, progress.trouble) = (progress.unread.filter(|_| !batch.is_empty()), None);

    let is_marked = |document: &Document| document.versions.migrated_by >= migration.job;
    let unmarked = batch.iter().filter(|(_, document)| !is_marked(document));
    let inputs: Vec<_> = unmarked.map(|(key, document)| (key.id, &document.content)).collect();
    let mut verdicts = evaluate(&inputs)?.into_iter();

    let mut writes: Vec<(Key, Document)> = Vec::new();
    for (key, document) in batch {
        if is_marked(&document) {
            progress.changed += 1;
        } else {
            let Some(verdict) = verdicts.next() else { break };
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
        (progress.done, progress.unread) = (progress.done + 1, Span::ALL.after(key));
    }
    progress.changed += writes.len() as u64;
    if migration.dry_run || writes.is_empty() {
        return Ok((progress, Vec::new()));
    }
    Ok((progress, write(host, collection.id, cursor.round, writes).await?))
}

/// To all replicas if it can, and else to a quorum. Returns the nodes that may have been left out.
async fn write(
    host: &impl Host,
    collection: CollectionId,
    round: u64,
    writes: Vec<(Key, Document)>,
) -> Result<Vec<NodeId>, Error> {
    let peers: Vec<NodeId> = host.cluster().peers().map(|peer| peer.id).collect();
    let level =
        if peers.iter().any(|&peer| host.suspects(peer)) { Level::Quorum } else { Level::All };
    if write_all(host, collection, level, round, &writes).await.is_ok() {
        return Ok(if level == Level::All { Vec::new() } else { peers });
    }
    // A slow expression can outlast its round. What has not been purged since is still safe to send.
    let mut writes = BTreeMap::from_iter(writes);
    let mut cursor =
        Cursor::of_keys(collection, Level::Quorum, Sources::Nearest, writes.keys().copied());
    let mut is_everywhere = level == Level::All;
    while let Some(mut current) = cursor.next_batch(host).await? {
        current.retain(|_, document| document.versions.base.is_some());
        let merged =
            |(key, document): (Key, Document)| Some((key, document.merge(writes.remove(&key)?)));
        let again: Vec<_> = current.into_iter().filter_map(merged).collect();
        is_everywhere = is_everywhere
            && write_all(host, collection, Level::All, cursor.round, &again).await.is_ok();
        if !is_everywhere {
            write_all(host, collection, Level::Quorum, cursor.round, &again).await?;
        }
    }
    Ok(if is_everywhere { Vec::new() } else { peers })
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
