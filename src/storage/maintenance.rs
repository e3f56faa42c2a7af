//! The SQL that repair, purge, folds and the sweeper run on this node's copies, through `Store`:
//! digests, searches and removals. A purge removes a copy only if its versions are exactly those
//! given, so that a later write is never lost.

use ring_core::cluster::state::CollectionId;
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::Versions;
use ring_core::document::version::{Micros, NEVER};
use ring_core::protocol::maintenance::{Place, Search, SearchOrder};
use ring_core::query::Digest;

use super::archive::FORGET_GONE;
use super::copies::{CANONICAL_VERSIONS, columns, copy_hash, is_unsettled, key_of};
use super::own_indexes::{WRITING_INDEX, parents_in};
use super::tables::copies_name;
use super::{catalog, heaps, indexes};
use crate::pg::{spi, sql_id};

pub(super) fn digests(collection: CollectionId, spans: &[Span], most_copies: u32) -> Vec<Digest> {
    if heaps::is_unmade(collection) {
        return vec![(0, 0); spans.len()];
    }
    let sql = format!(
        "SELECT digest.* FROM unnest($1, $2) AS span (first_token, last_token),
         LATERAL (SELECT count(*), coalesce(bit_xor(hash), 0)
                  FROM (SELECT {hash} AS hash FROM ring_store.{}
                        WHERE token BETWEEN first_token AND last_token LIMIT $3) AS copies) AS digest",
        copies_name(collection),
        hash = copy_hash(),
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
                SearchOrder::Death if heaps::has_none(heaps::DYING_ROWS, collection) => {
                    return Some(Vec::new());
                }
                SearchOrder::Operation if heaps::has_none(heaps::OPERATED_ROWS, collection) => {
                    return Some(Vec::new());
                }
                SearchOrder::Death => ("dead_at", format!("dead_at < {NEVER}")),
                SearchOrder::Operation => ("operated_at", is_unsettled(None)),
                SearchOrder::Writing => ("written_at", admission(WRITING_INDEX)?),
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

/// Removes the copies that have exactly these versions. It skips locked rows, so it cannot deadlock
/// with a merge, whatever order it goes in.
pub(super) fn purge(collection: CollectionId, copies: &[(Key, Versions)]) {
    if heaps::is_unmade(collection) {
        return;
    }
    let sql = format!(
        "WITH gone AS (
             DELETE FROM ring_store.{table} WHERE ctid = ANY (ARRAY(
                 SELECT (SELECT ctid FROM ring_store.{table}
                         WHERE token = dead.token AND id = dead.id
                           AND {CANONICAL_VERSIONS} = dead.canonical
                         FOR UPDATE SKIP LOCKED)
                 FROM unnest($1, $2, $3) AS dead (token, id, canonical)))
             RETURNING token, id, operated_at)
         {FORGET_GONE}",
        table = copies_name(collection)
    );
    let (tokens, ids) = columns(copies.iter().map(|(key, _)| key));
    let versions: Vec<Vec<u8>> = copies.iter().map(|(_, each)| each.canonical().into()).collect();
    spi::execute(&sql, (tokens, ids, versions, collection.0 as i64));
}

/// Removes up to `limit` copies in these spans, and returns the lowest key chosen. A change of
/// placement finishes on the strength of this, so the caller must commit durably.
pub(super) fn drop_copies(collection: CollectionId, spans: &[Span], limit: u32) -> Option<Key> {
    if heaps::has_none(heaps::ALL_ROWS, collection) {
        return None;
    }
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
