//! What `EXPLAIN` says of a scan.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

use pgrx::pg_guard;
use pgrx::pg_sys::{self, CustomScanState, ExplainState, Node};
use ring_core::document::identity::Route;
use ring_core::document::key::Span;
use ring_core::query::filter::{Value, ValueContent};

use super::choice::Choice;
use super::execution::Execution;
use super::quals::forecast;
use super::top::Bands;
use crate::pg::nodes::{constant_value, items};
use crate::pg::types;
use crate::runtime::error::OrRaise;
use crate::storage::catalog::Found;
use crate::storage::drafts;

#[pg_guard]
pub unsafe extern "C-unwind" fn explain_scan(
    node: *mut CustomScanState,
    _ancestors: *mut pg_sys::List,
    output: *mut ExplainState,
) {
    // SAFETY: the executor passes its live node, whose plan's expressions begin with the probes'.
    let (Execution { collection, level, plan, excerpts, .. }, route, constants) = unsafe {
        let execution = &*Execution::of(node);
        let mut values: Vec<*mut Node> =
            items((*(*node).ss.ps.plan.cast::<pg_sys::CustomScan>()).custom_exprs);
        // The sort key is no value.
        values.pop_if(|_| execution.plan.top.is_some());
        let sightings: Vec<_> = execution.plan.probes.iter().cloned().zip(values.clone()).collect();
        let constants: Option<Vec<_>> =
            values.into_iter().map(|value| constant_value(value)).collect();
        (execution, forecast(execution.collection.identity(), &sightings).route, constants)
    };
    let say = |label: &CStr, text: &str| {
        let text = CString::new(text).unwrap_or_default();
        // SAFETY: the output is live, and Postgres copies both strings.
        unsafe { pg_sys::ExplainPropertyText(label.as_ptr(), text.as_ptr(), output) };
    };
    let mut values = constants.map(|constants| constants.into_iter().map(Some));
    let choice = values.as_mut().map(|values| Choice::new(collection, plan, values));
    let mut known = choice.as_ref().zip(values.as_mut());
    let route = match choice.as_ref().map_or(route, |choice| choice.route) {
        Route::Id => "by id",
        Route::Key => "by key",
        Route::Partition => "by partition",
        Route::Everything if choice.as_ref().is_some_and(Choice::has_index) => "by index",
        Route::Everything if choice.is_none() && !collection.indexes.is_empty() => {
            "by index, if one fits"
        }
        Route::Everything => "whole collection",
    };
    say(c"Route", route);
    if let Some(filter) =
        choice.as_ref().and_then(|choice| choice.scan_filter.as_ref()?.filter.to_sql(literal))
    {
        say(c"Replica Filter", &filter);
    }
    if let (Some(top), Some((choice, values))) = (&plan.top, &mut known)
        && let Some(Bands { order, wanted, .. }) = top.bands(collection, choice, values)
        && let Some(by) = order.by.to_sql(literal)
    {
        say(
            c"Replica Limit",
            &format!("{wanted} by {by}{}", if order.descending { " DESC" } else { "" }),
        );
    }
    if plan.grouping.is_some() {
        say(c"Collection", &collection.name.to_string());
        let on_replicas = choice.as_ref().is_none_or(Choice::is_full_scan);
        say(
            c"Aggregation",
            if on_replicas {
                "on replicas, where their digests agree"
            } else {
                "of the rows found"
            },
        );
    }
    if excerpts.get() > 0 {
        say(c"Loops Answered by Excerpts", &excerpts.get().to_string());
    }
    say(c"Consistency", &level.to_string());
    say(
        c"Replicas",
        &choice
            .map_or("as the parameters decide".into(), |choice| replicas(collection, choice.spans)),
    );
}

fn literal(value: &Value) -> String {
    let text = match value.content.clone() {
        ValueContent::One(text) => text,
        ValueContent::Array(elements) => elements.map(types::array_text),
    };
    text.map_or("NULL".into(), |text| format!("'{}'", text.replace('\'', "''")))
}

/// The nodes that may be asked. As many are as the level needs.
fn replicas(collection: &Found, spans: Vec<Span>) -> String {
    let cluster = &drafts::cluster();
    let placement = cluster.placement(collection.id).or_raise();
    let lists = placement.lists_holding(spans.into_iter());
    let names: BTreeSet<&str> = lists
        .into_iter()
        .flat_map(|list| &placement.lists()[list])
        .map(|&node| cluster.name_of(node))
        .collect();
    if names.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") }
}
