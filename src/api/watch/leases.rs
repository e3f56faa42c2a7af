//! `ring.leases`, which shows the collections that this node reads alone, or is about to.

use pgrx::iter::TableIterator;
use pgrx::{name, pg_extern};
use ring_core::cluster::lease::LeaseStatus;

use super::check_catalog;
use crate::storage::{catalog, leases};

#[pg_extern]
fn lease_list() -> TableIterator<
    'static,
    (
        name!(collection, String),
        name!(held, bool),
        name!(granted_by, Vec<String>),
        name!(unsettled, i32),
    ),
> {
    if check_catalog().is_err() {
        return TableIterator::empty();
    }
    let cluster = catalog::current().cluster.clone();
    let statuses = leases::read(|table, now| table.statuses(&cluster, now));
    TableIterator::new(statuses.into_iter().filter_map(move |status| {
        let LeaseStatus { collection, is_held, grantors, unsettled } = status;
        let name = cluster.collection(collection).ok()?.name.to_string();
        let grantors = grantors.into_iter().map(|node| cluster.name_of(node).into()).collect();
        Some((name, is_held, grantors, unsettled as i32))
    }))
}
