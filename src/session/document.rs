//! One document's way into the write set, and out of a scan.

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use ring_core::coordinator::documents::Target;
use ring_core::coordinator::scan::{Row, Scan};
use ring_core::json::{Json, MAX_DOCUMENT_BYTES, MAX_DOCUMENT_DEPTH};
use ring_core::placement::Key;
use ring_core::quorum::Level;
use ring_core::write_set::{Change, FRESH};

use super::host::{self, PgHost};
use super::transaction::{self, WRITES};
use crate::error::{self, OrRaise, bad_argument, required, unsupported};
use crate::pg::jsonb::{BadDocument, JsonbArgument};
use crate::pg::{sql_id, xact};
use crate::store::catalog::Found;

/// A whole document, with the id that it was given or has been found.
pub struct NewDocument {
    pub key: Key,
    /// The id was just made up, so no other document can have it.
    pub is_fresh: bool,
    content: Json,
}

impl NewDocument {
    pub fn new(collection: &Found, id: Option<pgrx::Uuid>, content: Json) -> Self {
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
            content,
        }
    }

    /// Returns its id.
    pub fn record(self, collection: &Found, level: Level) -> pgrx::Uuid {
        let floor = if self.is_fresh { FRESH } else { None };
        transaction::record(collection.id, self.key, &Change::Put(self.content), level, floor);
        sql_id(self.key.id)
    }
}

pub fn target<'h>(
    host: &'h PgHost,
    collection: &Found,
    key: Key,
    level: Level,
) -> Target<'h, PgHost> {
    Target {
        host,
        collection: collection.id,
        key,
        level,
        pending: transaction::pending(collection.id, key),
    }
}

pub fn next_row(scan: &mut Scan) -> Option<Row> {
    WRITES.with(|writes| host::run(async |host| scan.next(host, writes).await)).or_raise()
}

pub fn refuse_if_isolated() {
    if xact::promises_isolation() {
        unsupported("documents cannot be written under REPEATABLE READ or SERIALIZABLE")
            .detail("The last write to a document wins, so no conflict would be detected.")
            .hint("Use READ COMMITTED.")
            .raise();
    }
}

/// `name` is the argument's or the column's.
pub fn parse(value: Option<JsonbArgument>, name: &str) -> Json {
    required(value, name).to_document().unwrap_or_else(|flaw| match flaw {
        BadDocument::NotAnObject(kind) => {
            bad_argument(format!("{name} must be a JSON object, and is of type {kind}")).raise()
        }
        BadDocument::TooLarge => too_large(name),
        BadDocument::TooDeep => {
            let message = format!("{name} is nested more than {MAX_DOCUMENT_DEPTH} levels deep");
            error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message).raise()
        }
    })
}

fn too_large(name: &str) -> ! {
    let message = format!("{name} is larger than {} MB as text", MAX_DOCUMENT_BYTES >> 20);
    error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message)
        .hint("Split it into several documents.")
        .raise()
}
