//! `ring.largest_partitions`, which ranks a collection's partitions. It fails if time runs out,
//! since a ranking of only some partitions would mislead.

use std::sync::Arc;

use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;
use pgrx::datum::Interval;
use pgrx::iter::TableIterator;
use pgrx::pg_sys::Oid;
use pgrx::{name, pg_extern};
use ring_core::admin::partitions::{self, Partition, Ranking};

use crate::api::{duration, readable};
use crate::pg::jsonb::Jsonb;
use crate::runtime::error::{self, OrRaise, bad_argument, required};
use crate::runtime::settings;
use crate::storage::catalog;
use crate::txn::host;

const MOST_PARTITIONS: i32 = 1000;

#[pg_extern]
#[allow(clippy::type_complexity, reason = "pgrx reads the columns from this signature")]
fn largest_partitions(
    table: Option<Oid>,
    top: Option<i32>,
    timeout: Option<Interval>,
) -> TableIterator<
    'static,
    (
        name!(partition, Jsonb),
        name!(documents, i64),
        name!(bytes, i64),
        name!(replicas, Vec<String>),
    ),
> {
    let collection = readable(required(table, "the collection"));
    let (top, timeout, level) = (required(top, "top"), duration(timeout), settings::read_level());
    if !(1..=MOST_PARTITIONS).contains(&top) {
        bad_argument(format!("top must be from 1 to {MOST_PARTITIONS}")).raise();
    }
    if collection.identity().partition_by.is_empty() {
        bad_argument(format!("collection \"{}\" has no partition_by", collection.name)).raise();
    }
    let ranking = host::run(async |host| {
        partitions::largest(host, &collection, level, top as usize, timeout).await
    });
    let largest = match ranking.or_raise() {
        Ranking::Complete(largest) => largest,
        Ranking::OutOfTime(share) => {
            let (name, percent) = (&collection.name, (100.0 * share).floor());
            let message = format!("only {percent}% of collection \"{name}\" was read in time");
            error::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Give it a longer timeout.")
                .raise()
        }
    };
    let cluster = catalog::current().cluster.clone();
    let placement = cluster.placement(collection.id).or_raise();
    TableIterator::new(largest.into_iter().map(
        move |Partition { bytes, documents, key, values }| {
            let values = Arc::<str>::from(values).try_into().expect("the values are an object");
            let replicas =
                placement.replicas(&key).iter().map(|&node| cluster.name_of(node).into());
            (Jsonb(values), documents as i64, bytes as i64, replicas.collect())
        },
    ))
}
