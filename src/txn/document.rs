//! What SQL functions (`api`) and statements (`table`) both do with a document: check it, add it to
//! the write set, and read it along with the transaction's own writes.
//!
//! Both share these checks, so that neither can store a document that the other would refuse.

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::documents::edit::Editor;
use ring_core::coordinator::documents::{DocumentTarget, predecessors};
use ring_core::coordinator::scan::{Scan, ScanRow};
use ring_core::coordinator::write_set::{Body, FRESH, PendingChange, Seen};
use ring_core::document::json::{Json, MAX_DOCUMENT_BYTES, MAX_DOCUMENT_DEPTH};
use ring_core::document::key::Key;
use ring_core::document::version::{Micros, NEVER};

use super::host::{self, PgHost};
use super::transaction::{self, WRITES};
use crate::pg::jsonb::{BadDocument, JsonbArgument, StoredJsonb};
use crate::pg::spill::TempSpill;
use crate::pg::{os, sql_id, xact};
use crate::runtime::error::{self, OrRaise, bad_argument, required, unsupported};
use crate::runtime::settings;
use crate::storage::catalog::Found;
use crate::storage::{self, copies};

const NEEDS_OF_LOCAL_PLANS: &str = "Such a plan is for a plain SELECT that names no system column, and is \
    not part of an INSERT or of a SQL function that PostgreSQL inlines. It needs the level quorum, an odd \
    number of copies, all documents on this node, and none on which an index throws, as ring.jobs counts them.";

/// A whole document to be written, with its id: given by the user, derived from its key fields, or
/// generated.
pub struct NewDocument {
    pub key: Key,
    /// The id was just generated, so no other document can have it.
    pub is_fresh: bool,
    pub body: Body,
}

impl NewDocument {
    /// With no `expires_at`, the collection's time to live applies.
    pub fn new(
        collection: &Found,
        id: Option<pgrx::Uuid>,
        content: Json,
        expires_at: Option<Micros>,
    ) -> Self {
        let expires_at =
            expires_at.or(collection.definition.ttl.map(from_now)).filter(|&at| at < NEVER);
        let identity = collection.identity();
        let key = match id {
            Some(id) => {
                let key = collection.key_of(id);
                identity.check(key.id, &content).map(|()| key)
            }
            None => identity.id_for(&content, uuid::Uuid::now_v7()).map(|id| identity.key_of(id)),
        };
        NewDocument {
            key: key.or_raise(),
            is_fresh: id.is_none() && identity.key.is_empty(),
            body: Body { content, expires_at },
        }
    }

    /// Adds the document to the write set, and returns its id.
    pub fn record(self, collection: &Found, level: Level) -> pgrx::Uuid {
        let floor = if self.is_fresh { FRESH } else { None };
        transaction::record(collection.id, self.key, &PendingChange::Put(self.body), level, floor);
        sql_id(self.key.id)
    }
}

fn from_now(ttl: Micros) -> Micros {
    os::wall_clock().saturating_add(ttl)
}

/// Prepares a read of one document that also sees this transaction's pending change to it.
pub fn target<'h>(
    host: &'h PgHost,
    collection: &Found,
    key: Key,
    level: Level,
) -> DocumentTarget<'h, PgHost> {
    DocumentTarget {
        host,
        collection: collection.id,
        key,
        level,
        pending: transaction::pending(collection.id, key),
    }
}

/// The stored content and the expiry of the document, if it exists. The outer None means that this
/// node's copy is not the answer.
pub fn own_copy(target: &DocumentTarget<PgHost>) -> Option<Option<(StoredJsonb, Option<Micros>)>> {
    let DocumentTarget { collection, key, .. } = *target;
    host::may_read_itself(collection).then(|| {
        storage::open(|tables| {
            target.read_own_copy(tables, || copies::visible_content(tables, collection, key))
        })
    })?
}

/// Runs `edit` with an editor, which records changes to one document's fields in the write set.
pub fn edit<T>(
    collection: &Found,
    key: Key,
    level: Level,
    edit: impl AsyncFnOnce(Editor<PgHost, TempSpill>) -> T,
) -> T {
    transaction::begin_write();
    let collection = collection.id;
    WRITES.with(|own| {
        host::run(async |host| edit(Editor { host, own, collection, key, level }).await)
    })
}

/// The scan's next row, with this transaction's own writes applied.
pub fn next_row(scan: &mut Scan) -> Option<ScanRow> {
    WRITES.with(|writes| host::read(async |host| scan.next(host, writes).await)).or_raise()
}

/// False if the transaction has put or deleted the document, so that what is committed is hidden.
pub fn shows_committed(collection: CollectionId, key: Key) -> bool {
    WRITES.with_borrow(|writes| writes.last_record(collection, key).is_none_or(|it| it.is_patch))
}

/// Whether the nearest replica has the document. That may be stale, so no result may rest on it.
pub fn seems_to_exist(collection: CollectionId, key: Key) -> bool {
    let found =
        host::run(async |host| predecessors(host, collection, Level::One, &[key].into()).await);
    found.or_raise().values().any(|it| it.is_visible(os::wall_clock()))
}

/// The row that the transaction sees now, given what is committed, even if that is dead.
pub fn row_over(collection: CollectionId, key: Key, committed: Option<Seen>) -> Option<ScanRow> {
    let now = os::wall_clock();
    let committed = committed.filter(|seen| seen.document.versions.is_visible(now));
    let stored = committed.as_ref().map(|seen| Body::of(&seen.document));
    let Body { content, expires_at } = match transaction::pending(collection, key) {
        Some(change) => change.over(stored.as_ref(), now),
        None => stored,
    }?;
    Some(ScanRow { key, content, expires_at, committed })
}

/// Refuses a write under an isolation level that pg_ring cannot honour.
pub fn refuse_if_isolated() {
    if xact::promises_isolation() {
        unsupported("documents cannot be written under REPEATABLE READ or SERIALIZABLE")
            .detail(
                "Rows are locked as under READ COMMITTED, so an earlier change would go unnoticed.",
            )
            .hint("Use READ COMMITTED.")
            .raise();
    }
}

/// For each read of several rows that takes no lock, and is no local plan.
pub fn refuse_if_wanted_whole() {
    if settings::require_whole_reads() && !crate::pg::worker::is_ours() {
        let message =
            "this read could see a part of a transaction, and ring.require_whole_reads is on";
        error::new(pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(format!(
                "Only a local plan sees each whole, and only if it gets its leases within \
                 ring.timeout. {NEEDS_OF_LOCAL_PLANS}"
            ))
            .hint("Read before the transaction writes or locks anything, or read FOR SHARE.")
            .raise();
    }
}

/// `pg_dump` has no other isolation level, and a dump is not promised to be a snapshot.
pub fn refuse_isolated_scan() {
    if !super::pg_dump::is_running() {
        refuse_isolated_read();
    }
}

pub fn refuse_isolated_read() {
    if xact::promises_isolation() {
        unsupported("documents cannot be read in this way under REPEATABLE READ, or at all under SERIALIZABLE")
            .detail(
                format!("It would see later commits, since only a local plan keeps to a snapshot. \
                 {NEEDS_OF_LOCAL_PLANS}"),
            )
            .hint("Use READ COMMITTED.")
            .raise();
    }
}

/// Converts a `jsonb` value to a document, or raises an error. `name` is the argument or column
/// that the error names.
pub fn parse(value: Option<JsonbArgument>, name: &str) -> Json {
    required(value, name).to_document().unwrap_or_else(|flaw| refuse(&flaw, name))
}

pub fn refuse(flaw: &BadDocument, name: &str) -> ! {
    let message = describe_flaw(flaw, name);
    match flaw {
        BadDocument::NotAnObject(_) => bad_argument(message),
        BadDocument::TooDeep => error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message),
        BadDocument::TooLarge => error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message)
            .hint("Split it into several documents."),
    }
    .raise()
}

pub fn describe_flaw(flaw: &BadDocument, name: &str) -> String {
    match flaw {
        BadDocument::NotAnObject(kind) => {
            format!("{name} must be a JSON object, and is of type {kind}")
        }
        BadDocument::TooLarge => {
            format!("{name} is larger than {} MB as text", MAX_DOCUMENT_BYTES >> 20)
        }
        BadDocument::TooDeep => {
            format!("{name} is nested more than {MAX_DOCUMENT_DEPTH} levels deep")
        }
    }
}
