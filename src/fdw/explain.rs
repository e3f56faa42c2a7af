//! What `EXPLAIN` says of a scan.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, ExplainState, ForeignScanState};
use ring_core::identity::{Known, Route};

use super::nodes::items;
use super::quals::forecast;
use super::scan::Execution;
use crate::error::OrRaise;
use crate::store::catalog::{self, Found};

#[pg_guard]
pub unsafe extern "C-unwind" fn explain_scan(
    node: *mut ForeignScanState,
    output: *mut ExplainState,
) {
    // SAFETY: the executor passes its live node, with one expression in its plan for each probe.
    let (execution, forecast) = unsafe {
        let execution = Execution::of(node);
        let values = items((*(*node).ss.ps.plan.cast::<pg_sys::ForeignScan>()).fdw_exprs);
        let sightings: Vec<_> = execution.plan.probes.iter().cloned().zip(values).collect();
        let forecast = forecast(execution.collection.identity(), &sightings);
        (execution, forecast)
    };
    let say = |label: &CStr, text: &str| {
        let text = CString::new(text).unwrap_or_default();
        // SAFETY: the output is live, and Postgres copies both strings.
        unsafe { pg_sys::ExplainPropertyText(label.as_ptr(), text.as_ptr(), output) };
    };
    let route = match forecast.route {
        Route::Id => "by id",
        Route::Key => "by key",
        Route::Partition => "by partition",
        Route::Everything => "whole collection",
    };
    let known =
        forecast.known.or_else(|| (forecast.route == Route::Everything).then(Known::default));
    say(c"Route", route);
    say(c"Consistency", &execution.level.to_string());
    say(
        c"Replicas",
        &known
            .map_or("those of each value".into(), |known| replicas(&execution.collection, &known)),
    );
}

/// The nodes that may be asked. As many are as the level needs.
fn replicas(collection: &Found, known: &Known) -> String {
    let cluster = &catalog::current().cluster;
    let placement = cluster.placement(collection.id).or_raise();
    let lists = placement.lists_holding(collection.identity().spans(known).1.into_iter());
    let names: BTreeSet<&str> = lists
        .into_iter()
        .flat_map(|list| &placement.lists()[list])
        .map(|&node| cluster.name_of(node))
        .collect();
    if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") }
}
