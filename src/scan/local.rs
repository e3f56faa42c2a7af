//! Local plans: ordinary plans for a `SELECT`, on this node's heaps of copies. The hooks are here.
//!
//! Such a plan is made where this node stores all that the statement reads. Whether its copies are the
//! answer is known only when it starts, so it carries its query, which is otherwise planned again for
//! the custom scan. A plan that was cached while no local one could be made carries its query too.
//!
//! Every statement of the server passes through the hooks. So they call the next hook without a guard
//! and with nothing to drop, and its errors stay as they were raised.

mod admission;
mod clock;
mod culprit;
mod heap;
mod repeatable;
mod sources;

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Const, ParamListInfo, PlannedStmt, Query, QueryDesc, RangeTblEntry};
use serde::{Deserialize, Serialize};

pub use self::heap::{hide_dead_rows_first, offer_indexes, stands_in};
use self::sources::{Reads, Source};
use super::plan::ROUTED_BY_FIELD;
use crate::pg::nodes::{copy_of, items, list_of, new_node, pack, unpack};
use crate::pg::{snapshot, xact};
use crate::runtime::settings;
use crate::table::executor::{standard_ExecutorStart, standard_planner};

static EARLIER: OnceLock<(pg_sys::planner_hook_type, pg_sys::ExecutorStart_hook_type)> =
    OnceLock::new();

/// What a plan rests on.
#[derive(Serialize, Deserialize)]
struct Premises {
    /// Empty if the custom scan was preferred.
    tables: Vec<u32>,
    /// None unless the plan is local.
    sources: Option<Vec<Source>>,
    options: c_int,
}

pub fn install() {
    // SAFETY: the process has one thread, and the hooks live as long as it does.
    EARLIER.get_or_init(|| unsafe {
        (
            (&raw mut pg_sys::planner_hook).replace(Some(plan::<false>)),
            (&raw mut pg_sys::ExecutorStart_hook).replace(Some(start)),
        )
    });
}

type Planner = unsafe extern "C-unwind" fn(
    *mut Query,
    *const c_char,
    c_int,
    ParamListInfo,
) -> *mut PlannedStmt;

fn next_planner() -> Planner {
    EARLIER.get().and_then(|hooks| hooks.0).unwrap_or(standard_planner)
}

/// A query that could have a local plan, and has been rewritten if it can now.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rewritten {
    /// Null for any other query.
    original: *mut Query,
    premises: *mut Const,
    /// Whether the custom scan may be preferred, for its way to a key or a partition.
    may_be_routed: bool,
}

/// `INSISTS` rules out the custom scan's quicker ways to a row, a key or a partition.
unsafe extern "C-unwind" fn plan<const INSISTS: bool>(
    query: *mut Query,
    text: *const c_char,
    options: c_int,
    parameters: ParamListInfo,
) -> *mut PlannedStmt {
    // SAFETY: the next hook gets what Postgres gave us, or a query of the same results.
    unsafe {
        let Rewritten { original, premises, may_be_routed } = rewrite(query, options, INSISTS);
        let planned = next_planner()(query, text, options, parameters);
        if original.is_null() {
            return planned;
        }
        // A heap has no index on those fields, whereas the custom scan derives keys from them.
        if may_be_routed {
            ROUTED_BY_FIELD.set(false);
            let routed = next_planner()(copy(original), text, options, parameters);
            if ROUTED_BY_FIELD.get() && cost_of(routed) < cost_of(planned) {
                return attach(routed, original, preferring_scan(options));
            }
        }
        attach(planned, original, premises)
    }
}

#[pg_guard]
extern "C-unwind" fn preferring_scan(options: c_int) -> *mut Const {
    pack(&Premises { tables: Vec::new(), sources: None, options })
}

unsafe fn cost_of(planned: *mut PlannedStmt) -> f64 {
    // SAFETY: callers pass the live plan of a `SELECT`.
    unsafe { (*(*planned).planTree).total_cost }
}

#[pg_guard]
unsafe extern "C-unwind" fn copy(query: *mut Query) -> *mut Query {
    // SAFETY: callers pass a live query.
    unsafe { copy_of(query) }
}

#[pg_guard]
unsafe extern "C-unwind" fn rewrite(query: *mut Query, options: c_int, insists: bool) -> Rewritten {
    let insists = insists || settings::require_whole_reads();
    let unchanged = |original, premises| Rewritten { original, premises, may_be_routed: false };
    // SAFETY: the planner may change the query that it is given.
    unsafe {
        let uses = match sources::of_query(query, insists) {
            None => return unchanged(null_mut(), null_mut()),
            Some(Reads::OneRow) => return unchanged(copy_of(query), preferring_scan(options)),
            Some(Reads::Tables(uses)) => uses,
        };
        let tables = BTreeSet::from_iter(uses.iter().map(|it| it.table.to_u32()));
        let (original, tables) = (copy_of(query), Vec::from_iter(tables));
        let (sources, mut may_be_routed) = (sources::of_tables(&tables), false);
        for source in sources.iter().flatten() {
            let its_uses = uses.iter().filter(|it| it.table.to_u32() == source.table);
            its_uses.for_each(|it| heap::put_in_place(it, source));
            may_be_routed |= source.has_identity_fields && !insists;
        }
        Rewritten {
            original,
            premises: pack(&Premises { tables, sources, options }),
            may_be_routed,
        }
    }
}

/// Puts the query and the premises in a last entry of the range table. Nothing refers to that entry,
/// and the field is copied with the plan but not sent to parallel workers.
#[pg_guard]
unsafe extern "C-unwind" fn attach(
    planned: *mut PlannedStmt,
    query: *mut Query,
    premises: *mut Const,
) -> *mut PlannedStmt {
    // SAFETY: the plan is live, and the name is a static string.
    unsafe {
        let entry = new_node(RangeTblEntry {
            type_: pg_sys::NodeTag::T_RangeTblEntry,
            rtekind: pg_sys::RTEKind::RTE_RESULT,
            eref: pg_sys::makeAlias(c"*RESULT*".as_ptr(), null_mut()),
            values_lists: list_of([query, premises.cast()]),
            ..Default::default()
        });
        (*planned).rtable = pg_sys::lappend((*planned).rtable, entry.cast());
    }
    planned
}

/// What [`attach`] has put there.
unsafe fn attached(planned: *mut PlannedStmt) -> Option<(*mut Query, *mut Const)> {
    // SAFETY: callers pass a live plan. The planner leaves no values in an entry of its own.
    unsafe {
        let entries = (*planned).rtable.as_ref()?;
        let last = (*entries.elements.add(entries.length as usize - 1)).ptr_value;
        let last = &*last.cast::<RangeTblEntry>();
        match items::<Query>(last.values_lists)[..] {
            [query, premises] if last.rtekind == pg_sys::RTEKind::RTE_RESULT => {
                Some((query, premises.cast()))
            }
            _ => None,
        }
    }
}

unsafe extern "C-unwind" fn start(query: *mut QueryDesc, flags: c_int) {
    // SAFETY: the next hook gets what Postgres gave us, perhaps with another plan of the same query.
    unsafe {
        let Some((original, premises)) = attached((*query).plannedstmt) else {
            return start_as_planned(query, flags);
        };
        let mut options = 0;
        let verdict = judge(query, premises, &mut options);
        let (planner, next): (Planner, unsafe extern "C-unwind" fn(_, _)) = match verdict {
            Verdict::Local => {
                start_as_planned(query, flags);
                return watch(query, premises);
            }
            Verdict::Scan => return start_as_planned(query, flags),
            Verdict::ScanInstead => (next_planner(), start_as_planned),
            Verdict::LocalInstead if xact::promises_isolation() => (plan::<true>, start),
            Verdict::LocalInstead => (plan::<false>, start),
        };
        // A cursor may have been allowed to scroll only because the local plan can.
        if flags & pg_sys::EXEC_FLAG_BACKWARD as c_int != 0 {
            options |= pg_sys::CURSOR_OPT_SCROLL as c_int;
        }
        let context = new_context();
        let outer = (&raw mut pg_sys::CurrentMemoryContext).replace(context);
        (*query).plannedstmt =
            planner(copy(original), (*query).sourceText, options, (*query).params);
        pg_sys::CurrentMemoryContext = outer;
        next(query, flags);
        // A SQL function runs its statements many times in one context.
        pg_sys::MemoryContextSetParent(context, (*(*query).estate).es_query_cxt);
    }
}

unsafe extern "C-unwind" fn start_as_planned(query: *mut QueryDesc, flags: c_int) {
    snapshot::note_statement();
    let next = EARLIER.get().and_then(|hooks| hooks.1).unwrap_or(standard_ExecutorStart);
    // SAFETY: callers pass a statement that is about to start.
    unsafe { next(query, flags) }
}

/// Which kind of plan is to run, and whether that is another than the statement has.
#[repr(C)]
enum Verdict {
    Local,
    Scan,
    LocalInstead,
    ScanInstead,
}

#[pg_guard]
unsafe extern "C-unwind" fn judge(
    query: *mut QueryDesc,
    premises: *mut Const,
    options: &mut c_int,
) -> Verdict {
    // SAFETY: callers pass a statement that is about to start, and the premises of its plan. Resetting
    // the cache only marks plans as invalid.
    unsafe {
        let premises: Premises = unpack(premises);
        *options = premises.options;
        if premises.tables.is_empty() {
            let needs_snapshot = xact::promises_isolation() && sources::are_allowed();
            return if needs_snapshot { Verdict::LocalInstead } else { Verdict::Scan };
        }
        let cost = cost_of((*query).plannedstmt);
        if premises.sources.as_ref().is_some_and(|sources| admission::admit(query, sources, cost)) {
            return Verdict::Local;
        }
        match sources::of_tables(&premises.tables) {
            now if now.is_some() && now != premises.sources => {
                pg_sys::ResetPlanCache();
                Verdict::LocalInstead
            }
            _ if premises.sources.is_some() => Verdict::ScanInstead,
            _ => Verdict::Scan,
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn watch(query: *mut QueryDesc, premises: *mut Const) {
    // SAFETY: callers pass a statement that has started, and the premises of its plan.
    unsafe {
        clock::stop_for(query);
        culprit::watch(query, &unpack::<Premises>(premises).sources.unwrap_or_default());
    }
}

#[pg_guard]
extern "C-unwind" fn new_context() -> pg_sys::MemoryContext {
    crate::pg::new_context(c"pg_ring plan")
}
