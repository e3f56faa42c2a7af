//! What repair, purge and the sweeper ask of this node's copies, and the indexes that they need.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use pgrx::pg_extern;
use ring_core::codec::STORED;
use ring_core::merge::Versions;
use ring_core::placement::{Key, Span};
use ring_core::query::Digest;
use ring_core::reference::Link;
use ring_core::state::{CollectionId, Index, IndexDefinition, State};
use ring_core::upkeep::health::{Duty, MoveProgress, Report, Trouble};
use ring_core::upkeep::horizon::{Horizon, Standing};
use ring_core::upkeep::search::{Order, Place, Search};
use ring_core::version::{Micros, NEVER};

use super::archive::FORGET_GONE;
use super::copies::{COPY_HASH, columns, has_operations, key_of};
use super::tables::copies_name;
use super::{Tables, catalog, indexes, migrations, outbox};
use crate::error::OrRaise;
use crate::pg::jsonb::JsonbArgument;
use crate::pg::{self, os, spi, sql_id};
use crate::settings;

/// Stands for the job of the index on `written_at`. The first epoch declares nothing.
const WRITING_INDEX: u64 = 1;

thread_local! {
    /// Only the keeper has these, and so it answers for [`report`].
    pub static TROUBLES: RefCell<BTreeMap<Duty, Trouble>> = RefCell::default();
    pub static LAST_REPAIR: Cell<Option<Micros>> = const { Cell::new(None) };
    pub static MOVED: Cell<Option<MoveProgress>> = const { Cell::new(None) };
}

/// The indexes that references call for. They are built and dropped like those of users.
pub fn own_indexes(state: &State) -> Vec<(CollectionId, Index)> {
    let index = |job, columns| Index {
        job,
        name: String::new(),
        definition: IndexDefinition { columns, predicate: None },
    };
    let mut all = Vec::new();
    for collection in &state.collections {
        for reference in &collection.references {
            let columns =
                format!("USING gin ({}) WITH (fastupdate = off)", parents_in(&reference.link));
            all.push((collection.id, index(reference.id, columns)));
        }
        let mut references = state.collections.iter().flat_map(|child| &child.references);
        if references.any(|each| each.parent == collection.origin && !each.copy.is_empty()) {
            all.push((collection.id, index(WRITING_INDEX, "(written_at, token, id)".into())));
        }
    }
    all
}

/// The link goes in as hexadecimal, so none of the user's text is in the SQL.
fn parents_in(link: &Link) -> String {
    format!("ring_store.parent_ids(doc, decode('{:x}', 'hex'))", STORED.encode(link))
}

#[pg_extern]
fn parent_ids(doc: JsonbArgument, link: &[u8]) -> Vec<pgrx::Uuid> {
    let (link, doc): (Link, _) = (STORED.decode(link).or_raise(), doc.to_stored_document());
    link.mentions(&doc).into_iter().flat_map(|mention| mention.ids).map(sql_id).collect()
}

pub(super) fn pin_horizon() -> Horizon {
    loop {
        let horizon = catalog::current().cluster.horizon;
        pg::lock::share_round(horizon.round);
        // The next round may have begun, and found the lock free, just before it was taken.
        if catalog::current().cluster.horizon.round == horizon.round {
            return horizon;
        }
    }
}

pub(super) fn standing() -> Standing {
    let earlier = catalog::current().cluster.horizon.round.checked_sub(1);
    Standing {
        clock: os::wall_clock(),
        has_earlier_writes: earlier.is_some_and(pg::lock::round_is_shared),
    }
}

pub(super) fn report(tables: &Tables) -> Report {
    let of_indexes =
        "SELECT 'an index could not be built or dropped: ' || message FROM ring_store.job_failures";
    let mut job_failures = spi::rows(of_indexes, (), |row| row.get(1));
    job_failures.extend(migrations::troubles(tables));
    Report {
        clock: os::wall_clock(),
        outbox_bytes: outbox::bytes(),
        outbox_limit: settings::outbox_limit(),
        debts: outbox::creditors(tables),
        troubles: TROUBLES.with_borrow(|troubles| troubles.clone().into_iter().collect()),
        last_repair: LAST_REPAIR.get(),
        job_failures,
        moved: MOVED.get(),
    }
}

pub(super) fn digests(collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest> {
    let sql = format!(
        "SELECT digest.* FROM unnest($1, $2) AS span (first_token, last_token),
         LATERAL (SELECT count(*), coalesce(bit_xor(hash), 0)
                  FROM (SELECT {COPY_HASH} AS hash FROM ring_store.{}
                        WHERE token BETWEEN first_token AND last_token LIMIT $3) AS copies) AS digest",
        copies_name(collection)
    );
    let (firsts, lasts) = tokens(spans);
    spi::rows(&sql, (firsts, lasts, i64::from(most_copies)), |row| {
        (row.get::<i64>(1) as u64, row.get::<i64>(2) as u64)
    })
}

pub(super) fn find(collection: CollectionId, search: &Search) -> Option<Vec<Place>> {
    let table = copies_name(collection);
    let place = |row: &spi::Row| (row.get::<i64>(3) as Micros, key_of(row));
    let admission = |job| indexes::is_ready(collection, job).then(|| indexes::admission(job));
    match search {
        &Search::Timeline { order, after: (time, key), until, limit } => {
            let (column, rows) = match order {
                Order::Death => ("dead_at", format!("dead_at < {NEVER}")),
                Order::Operation => ("operated_at", has_operations(None)),
                Order::Writing => ("written_at", admission(WRITING_INDEX)?),
            };
            let sql = format!(
                "SELECT token, id, {column} FROM ring_store.{table}
                 WHERE {rows} AND ({column}, token, id) > ($1, $2, $3) AND {column} <= $4
                 ORDER BY {column}, token, id LIMIT $5"
            );
            let [time, until] = [time, until].map(|time| time.min(NEVER) as i64);
            Some(spi::rows(&sql, (time, key.token, sql_id(key.id), until, i64::from(limit)), place))
        }
        Search::Children { reference, parents, limit } => {
            let cluster = &catalog::current().cluster;
            let references = &cluster.collection(collection).ok()?.references;
            let link = &references.iter().find(|each| each.id == *reference)?.link;
            let matching = |rows: &str| {
                format!(
                    "SELECT token, id, 0::bigint FROM ring_store.{table} WHERE {rows} AND {} && $1",
                    parents_in(link)
                )
            };
            let sql = format!(
                "{} UNION ALL {} LIMIT $2",
                matching(&admission(*reference)?),
                matching("NOT indexed")
            );
            let parents: Vec<_> = parents.iter().copied().map(sql_id).collect();
            Some(spi::rows(&sql, (parents, i64::from(*limit)), place))
        }
    }
}

/// It waits for no row, so it needs no order to keep clear of deadlocks with merges.
pub(super) fn purge(collection: CollectionId, copies: &[(Key, Versions)]) {
    let sql = format!(
        "WITH gone AS (
             DELETE FROM ring_store.{table} WHERE ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM ring_store.{table}
                         WHERE token = dead.token AND id = dead.id AND versions = dead.versions
                         FOR UPDATE SKIP LOCKED)
                 FROM unnest($1, $2, $3) AS dead (token, id, versions)))
             RETURNING token, id, operated_at)
         {FORGET_GONE}",
        table = copies_name(collection)
    );
    let (tokens, ids) = columns(copies.iter().map(|(key, _)| key));
    let versions: Vec<Vec<u8>> =
        copies.iter().map(|(_, each)| STORED.encode(each).into()).collect();
    spi::execute(&sql, (tokens, ids, versions, collection.0 as i64));
}

/// A change ends on the strength of this, so it must survive a crash.
pub(super) fn drop_copies(collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key> {
    pg::xact::commit_durably();
    let sql = format!(
        "WITH chosen AS (
             SELECT copy.* FROM unnest($1, $2) AS span (first_token, last_token),
             LATERAL (SELECT ctid AS place, token, id FROM ring_store.{table}
                      WHERE token BETWEEN first_token AND last_token OFFSET 0) AS copy
             LIMIT $3),
         gone AS (DELETE FROM ring_store.{table} WHERE ctid = ANY (ARRAY(SELECT place FROM chosen))
                  RETURNING token, id, operated_at),
         forgotten AS ({FORGET_GONE})
         SELECT token, id FROM chosen",
        table = copies_name(collection)
    );
    let (firsts, lasts) = tokens(spans);
    // A chosen row that another transaction changes meanwhile stays, so the next call looks again.
    spi::rows(&sql, (firsts, lasts, i64::from(limit), collection.0 as i64), key_of)
        .into_iter()
        .min()
}

fn tokens(spans: &[Span]) -> (Vec<i64>, Vec<i64>) {
    spans.iter().map(|span| (span.first.token, span.last.token)).unzip()
}
