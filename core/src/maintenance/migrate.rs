//! Runs one page of a migration, which rewrites a collection's documents in key order as background
//! work. The migration worker calls it.
//!
//! Each changed document gets the job's number in the same write, so repeating a page changes no
//! document twice. The expression stays on the node where it was given: if it travelled in the
//! cluster state, any peer could run code as any role.
//!
//! Overwriting a field's operations would lose those that the migration has not seen. So before it
//! changes such a field, the migration folds the operations from before its start. Later operations
//! count as coming after the migration. It does the same with nested writes before it removes an
//! object that they have written into.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::{Pace, fold};
use crate::cluster::error::Error;
use crate::cluster::migration::Migration;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Collection, CollectionId};
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::write_all;
use crate::coordinator::scan::Cursor;
use crate::document::identity::Identity;
use crate::document::json::{Json, Lookup};
use crate::document::key::{Key, Span};
use crate::document::merge::{Document, MAX_VERSIONS_BYTES};
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::jobs::MigrationProgress;

/// The migration expression's result for one document, or its error. `Ok(None)` if the filter
/// leaves the document out.
pub type Verdict = Result<Option<Json>, String>;

/// Migrates up to `rows` more documents. `evaluate` may give verdicts on only the first few, to
/// bound their size. Returns the new progress, and the nodes that may lack what was written.
pub async fn step(
    host: &impl Host,
    collection: &Collection,
    migration: &Migration,
    mut progress: MigrationProgress,
    rows: u32,
    evaluate: impl FnOnce(&[(Uuid, &Json)]) -> Result<Vec<Verdict>, Error>,
) -> Result<(MigrationProgress, Vec<NodeId>), Error> {
    let spans = Vec::from_iter(progress.unread);
    let mut cursor = Cursor::new(collection.id, Level::Quorum, Sources::Nearest, spans);
    cursor.page_rows = rows;
    let batch = cursor.next_batch(host).await?.unwrap_or_default();
    (progress.unread, progress.trouble) = (progress.unread.filter(|_| !batch.is_empty()), None);

    let is_marked = |document: &Document| document.versions.migrated_by >= migration.job;
    let folds_until = progress.folds_until;
    let is_folded = |Document { versions, .. }: &Document| {
        folds_until.is_some_and(|time| versions.operated_at().min(versions.nested_at()) > time)
    };
    let input =
        |it: &Document| if is_folded(it) { it.assigned_content() } else { it.content.clone() };
    let unmarked = batch.iter().filter(|(_, document)| !is_marked(document));
    let inputs: Vec<_> = unmarked.map(|(key, document)| (key.id, input(document))).collect();
    let mut verdicts =
        evaluate(&Vec::from_iter(inputs.iter().map(|(id, it)| (*id, it))))?.into_iter();
    let may_need_fold =
        |it: &Document| !it.versions.operations.is_empty() || it.versions.is_nested();
    let operated = batch.iter().filter(|(_, document)| may_need_fold(document));
    let operated: Vec<Key> = operated.map(|(key, _)| *key).collect();

    let (mut writes, mut must_fold) = (Vec::<(Key, Document)>::new(), false);
    for (key, document) in batch {
        if is_marked(&document) {
            progress.changed += 1;
        } else {
            let Some(verdict) = verdicts.next() else { break };
            let (identity, before) = (&collection.definition.identity, input(&document));
            if let (Ok(Some(result)), false) = (&verdict, migration.dry_run || is_folded(&document))
            {
                let values = Lookup::new(result);
                let needs_fold = |name: &String| {
                    document.versions.has_operations_within(name)
                        || document.holds_as_object(name, &values)
                };
                must_fold =
                    may_need_fold(&document) && before.changed_in(result).iter().any(needs_fold);
                if must_fold {
                    break;
                }
            }
            let rewrite =
                |result| rewritten(host, identity, migration.job, document, &before, &result);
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
    let mut left_out = Vec::new();
    if !migration.dry_run && !writes.is_empty() {
        left_out = write(host, collection.id, cursor.round, writes).await?;
    }
    if must_fold {
        let until = match folds_until {
            Some(time) => time,
            None => fold::advance_past_now(host).await?,
        };
        fold::these(host, collection.id, operated, until, true, Pace::AT_ONCE, || true).await?;
        progress.folds_until = Some(until);
    }
    Ok((progress, left_out))
}

/// Writes to all replicas if possible, and otherwise to a quorum. Returns the nodes that may have
/// been left out.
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
    // A slow expression can outlast the round in which its input was read, and replicas then refuse
    // the writes. So read again: a document that has not been purged since is safe to send.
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

/// The document with `result` written over it and marked with `job`. `None` if no field differs.
fn rewritten(
    host: &impl Host,
    identity: &Identity,
    job: u64,
    document: Document,
    before: &Json,
    result: &Json,
) -> Result<Option<Document>, String> {
    let names = before.changed_in(result);
    if names.is_empty() {
        return Ok(None);
    }
    identity.check_patch(before, &names, result).map_err(|error| error.to_string())?;
    let stamp = host.stamp(host.cluster().me, document.versions.written_at());
    let mut document = document.rewritten(stamp, &names, result);
    if document.versions.assignment_bytes() > MAX_VERSIONS_BYTES {
        return Err(Error::TooManyFields.to_string());
    }
    document.versions.migrated_by = job;
    Ok(Some(document))
}
