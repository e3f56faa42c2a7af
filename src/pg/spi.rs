//! Runs SQL through SPI, with cached plans and fixed settings. Its main caller is the storage
//! layer.
//!
//! A statement sees the latest committed state, unless its caller asks otherwise. pgrx's `Spi` would
//! reuse the caller's snapshot, and a replica that answers from an old snapshot would deny writes
//! that it has acknowledged.

pub mod plan;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::LazyLock;

use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{FromDatum, IntoDatum};
use ring_core::document::json::Json;

use super::errors::keeping_fields;
use super::{c_string, guc, in_scratch, jsonb, types, xact};

/// The size of the plan cache. Each collection has a few plans, and emptying the cache when it is
/// full gets rid of those of dropped collections.
const MOST_PLANS: usize = 4096;

/// Any other `plan_cache_mode` would override our choice between a generic and a custom plan.
const PLANNING_AS_ASKED: (&CStr, &CStr) = (c"plan_cache_mode", c"auto");

/// Fixed values for every setting that could change a statement's result, or make it fail.
const SETTINGS: &[(&CStr, &CStr)] = &[
    // Nothing of the caller's is on the path, and text means the same on every node.
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"extra_float_digits", c"1"),
    (c"array_nulls", c"on"),
    (c"standard_conforming_strings", c"on"),
    (c"quote_all_identifiers", c"off"),
    // GIN would return a random part of its matches.
    (c"gin_fuzzy_search_limit", c"0"),
    // A statement works on about one write batch, and a merge must not fail.
    (c"temp_file_limit", c"-1"),
    // A kept plan must stay right as its table grows, whatever the statistics said when it was
    // made.
    PLANNING_AS_ASKED,
    (c"enable_nestloop", c"on"),
    (c"enable_seqscan", c"off"),
    (c"enable_sort", c"off"),
    (c"enable_indexscan", c"on"),
    (c"enable_bitmapscan", c"on"),
    (c"jit", c"off"),
];

static UNBIASED: LazyLock<Vec<(&CStr, &CStr)>> = LazyLock::new(|| {
    let is_bias = |name| [c"enable_seqscan", c"enable_sort"].contains(&name);
    SETTINGS
        .iter()
        .map(|&(name, value)| (name, if is_bias(name) { c"on" } else { value }))
        .collect()
});

thread_local! {
    static PLANS: RefCell<HashMap<String, pg_sys::SPIPlanPtr>> = RefCell::default();
    /// How many of our connections to SPI are open. They nest when a statement calls pg_ring.
    static CONNECTIONS: Cell<usize> = const { Cell::new(0) };
}

/// Counts one connection in [`CONNECTIONS`] until it is dropped, also by an error.
struct Counted;

impl Counted {
    fn new() -> Counted {
        CONNECTIONS.set(CONNECTIONS.get() + 1);
        Counted
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        CONNECTIONS.set(CONNECTIONS.get() - 1);
    }
}

/// Whether a statement that starts now is one of ours, or is called by one.
pub(super) fn is_running() -> bool {
    CONNECTIONS.get() > 0
}

/// A statement's parameters: a tuple of values.
pub trait Arguments {
    fn types() -> Vec<Oid>;
    fn datums(self) -> Vec<Datum>;
}

macro_rules! arguments {
    ($($name:ident $index:tt),*) => {
        impl<$($name: IntoDatum),*> Arguments for ($($name,)*) {
            fn types() -> Vec<Oid> {
                vec![$($name::type_oid()),*]
            }

            fn datums(self) -> Vec<Datum> {
                vec![$(self.$index.into_datum().expect("parameters are not null")),*]
            }
        }
    };
}

arguments!();
arguments!(A 0);
arguments!(A 0, B 1);
arguments!(A 0, B 1, C 2);
arguments!(A 0, B 1, C 2, D 3);
arguments!(A 0, B 1, C 2, D 3, E 4);
arguments!(A 0, B 1, C 2, D 3, E 4, F 5);
arguments!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
arguments!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8, J 9);

/// A column's type that copies its data out of the row. pgrx would also read a `&'static str`, which
/// would outlive the row.
pub trait Owned {}

impl Owned for bool {}
impl Owned for u8 {}
impl Owned for i32 {}
impl Owned for i64 {}
impl Owned for Oid {}
impl Owned for pgrx::Uuid {}
impl Owned for String {}
impl<T: Owned> Owned for Option<T> {}
impl<T: Owned> Owned for Vec<T> {}

pub struct Row {
    tuple: pg_sys::HeapTuple,
    description: pg_sys::TupleDesc,
}

impl Row {
    /// # Safety
    /// The tuple has this description. Both, and a snapshot that sees it, outlive the result.
    pub(super) unsafe fn new(tuple: pg_sys::HeapTuple, description: pg_sys::TupleDesc) -> Row {
        Row { tuple, description }
    }

    /// A column's value, or None if it is null. Columns count from 1. Its type is checked.
    pub fn optional<T: FromDatum + IntoDatum + Owned>(&self, column: i32) -> Option<T> {
        let (datum, is_null, type_id) = self.raw(column);
        // SAFETY: the datum has that type, and `T` is compared with it before it is read. The
        // result points to nothing in the row.
        unsafe { T::try_from_datum(datum, is_null, type_id) }
            .expect("the column has the type asked for")
    }

    pub fn get<T: FromDatum + IntoDatum + Owned>(&self, column: i32) -> T {
        self.optional(column).expect("the column is not null")
    }

    pub fn document(&self, column: i32) -> Json {
        // SAFETY: `Self::jsonb` checks the type, and a `Row` exists only while its snapshot is
        // active.
        unsafe { jsonb::print(self.jsonb(column)) }
    }

    pub fn stored_document(&self, column: i32) -> jsonb::StoredJsonb {
        // SAFETY: `Self::jsonb` checks the type, and a `Row` exists only while its snapshot is
        // active.
        unsafe { jsonb::StoredJsonb::of(self.jsonb(column)) }
    }

    fn jsonb(&self, column: i32) -> Datum {
        let (datum, is_null, type_id) = self.raw(column);
        assert!(!is_null && type_id == pg_sys::JSONBOID);
        datum
    }

    /// A column as a document, checked like any that a user writes. None if it is null or not
    /// `jsonb`.
    pub fn users_document(&self, column: i32) -> Option<Result<Json, jsonb::BadDocument>> {
        let (datum, is_null, type_id) = self.raw(column);
        // SAFETY: the datum was just checked to be jsonb, and is used only here, while the row and
        // its snapshot are live.
        (!is_null && type_id == pg_sys::JSONBOID)
            .then(|| unsafe { jsonb::JsonbArgument::from_datum(datum) }.to_document())
    }

    fn raw(&self, column: i32) -> (Datum, bool, Oid) {
        let mut is_null = false;
        // SAFETY: the tuple is live and has this description. SPI checks the column number.
        unsafe {
            let datum =
                pg_sys::SPI_getbinval(self.tuple, self.description, column, &raw mut is_null);
            (datum, is_null, pg_sys::SPI_gettypeid(self.description, column))
        }
    }
}

/// Runs one statement with a cached plan, and lends its rows to `read`. TOASTed values are fetched
/// only if they are read.
pub fn query<A: Arguments, T>(sql: &str, arguments: A, read: impl FnOnce(&[Row]) -> T) -> T {
    query_with(Planning::Kept, sql, arguments, &[], read)
}

/// As [`query`], but sees what the caller's own statements see, which at `REPEATABLE READ` is the
/// past. Not for a parallel query.
pub fn query_in_callers_snapshot<A: Arguments, T>(
    sql: &str,
    arguments: A,
    read: impl FnOnce(&[Row]) -> T,
) -> T {
    // SAFETY: SPI is connected, and the plan takes exactly the types of `A`. If the statement
    // fails, the abort pops the snapshot.
    connected(|| unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = run(
            kept_plan(sql, A::types(), pg_sys::CURSOR_OPT_GENERIC_PLAN),
            arguments.datums().into_iter().map(Some),
            read,
        );
        pg_sys::PopActiveSnapshot();
        result
    })
}

#[derive(Clone, Copy)]
pub enum Planning {
    /// A cached generic plan. The SQL text is the cache key, so it must determine the parameters'
    /// types.
    Kept,
    /// A custom plan for these values, which is not cached.
    Once,
    /// A generic plan, which is not cached. The planner does not see the values.
    Blind,
    /// With no bias against sorts and sequential scans. A plan that is kept is custom or generic as that of
    /// a prepared statement would be.
    AsForUser { is_kept: bool },
}

/// Frees a cached plan. The statement must call only built-in functions.
pub fn forget_plan(sql: &str) {
    if let Some(plan) = PLANS.with_borrow_mut(|plans| plans.remove(sql)) {
        // SAFETY: the cache held the only pointer to the plan. The plan is not running, because a
        // statement that calls only built-in functions cannot reach this code.
        unsafe { pg_sys::SPI_freeplan(plan) };
    }
}

/// A parameter as text, for its type's input function to parse.
pub struct TextArgument {
    pub type_id: Oid,
    pub text: Option<String>,
}

/// As [`query_with`], with [`Planning::Once`].
pub fn query_once<A: Arguments, T>(
    sql: &str,
    arguments: A,
    more: &[TextArgument],
    read: impl FnOnce(&[Row]) -> T,
) -> T {
    query_with(Planning::Once, sql, arguments, more, read)
}

/// As [`query`], with more parameters after `arguments`.
pub fn query_with<A: Arguments, T>(
    planning: Planning,
    sql: &str,
    arguments: A,
    more: &[TextArgument],
    read: impl FnOnce(&[Row]) -> T,
) -> T {
    let types =
        A::types().into_iter().chain(more.iter().map(|argument| argument.type_id)).collect();
    let is_unbiased = matches!(planning, Planning::AsForUser { .. });
    // SAFETY: SPI is connected, and the plan takes exactly the types of these values.
    connected_under(if is_unbiased { &UNBIASED } else { SETTINGS }, || unsafe {
        let plan = match planning {
            Planning::Kept => kept_plan(sql, types, pg_sys::CURSOR_OPT_GENERIC_PLAN),
            Planning::AsForUser { is_kept: true } => kept_plan(sql, types, 0),
            Planning::Once | Planning::AsForUser { .. } => {
                prepare(sql, types, pg_sys::CURSOR_OPT_CUSTOM_PLAN)
            }
            Planning::Blind => prepare(sql, types, pg_sys::CURSOR_OPT_GENERIC_PLAN),
        };
        let parse =
            |argument: &TextArgument| Some(types::parse(argument.type_id, argument.text.as_ref()?));
        run(plan, arguments.datums().into_iter().map(Some).chain(more.iter().map(parse)), read)
    })
}

/// Runs a user's SQL under the session's own settings. The plan is generic, or the planner could
/// evaluate an expression on values that the query's condition excludes.
pub fn users_query<A: Arguments, T>(sql: &str, arguments: A, read: impl FnOnce(&[Row]) -> T) -> T {
    // SAFETY: SPI is connected, and the plan takes exactly the types of `A`.
    connected_under(&[PLANNING_AS_ASKED], || unsafe {
        let plan = prepare(sql, A::types(), pg_sys::CURSOR_OPT_GENERIC_PLAN);
        run(plan, arguments.datums().into_iter().map(Some), read)
    })
}

/// Raises the error that [`users_query`] would raise before it runs anything.
pub fn check_users_query<A: Arguments>(sql: &str) {
    // SAFETY: SPI is connected.
    keeping_fields(|| connected_under(&[], || unsafe { prepare(sql, A::types(), 0) }));
}

/// Runs `work` under [`SETTINGS`], to parse text as our own statements would. What `work` allocates
/// is freed on return.
pub fn under_own_settings<T>(work: impl FnOnce() -> T) -> T {
    in_scratch(|| guc::with(SETTINGS, work))
}

pub(super) fn connected<T>(work: impl FnOnce() -> T) -> T {
    connected_under(SETTINGS, work)
}

/// Runs `work` connected to SPI, under a new snapshot. In a parallel query, which allows no new
/// snapshot, it reuses the active one. The statements that run there read no table.
fn connected_under<T>(settings: &[(&CStr, &CStr)], work: impl FnOnce() -> T) -> T {
    let _counted = Counted::new();
    // SAFETY: each connect and push is paired with its finish and pop. If `work` fails, the abort
    // cleans up SPI and the snapshot.
    in_scratch(|| unsafe {
        pg_sys::SPI_connect();
        pg_sys::PushActiveSnapshot(if xact::can_query() {
            pg_sys::GetLatestSnapshot()
        } else {
            pg_sys::GetActiveSnapshot()
        });
        let result = guc::with(settings, work);
        pg_sys::PopActiveSnapshot();
        pg_sys::SPI_finish();
        result
    })
}

/// # Safety
/// SPI is connected, and `values` are of the plan's types.
unsafe fn run<T>(
    plan: pg_sys::SPIPlanPtr,
    values: impl Iterator<Item = Option<Datum>>,
    read: impl FnOnce(&[Row]) -> T,
) -> T {
    let with_flag = |value: Option<Datum>| {
        (value.unwrap_or(0.into()), if value.is_some() { b' ' } else { b'n' })
    };
    let (mut datums, nulls): (Vec<Datum>, Vec<u8>) = values.map(with_flag).unzip();
    // SAFETY: the caller's promise. The rows are only lent, so they do not outlive the connection.
    unsafe {
        let snapshot = pg_sys::GetActiveSnapshot();
        let status = pg_sys::SPI_execute_snapshot(
            plan,
            datums.as_mut_ptr(),
            nulls.as_ptr().cast(),
            snapshot,
            null_mut(),
            !xact::can_query(),
            true,
            0,
        );
        assert!(status >= 0, "SPI failed with status {status}");
        let rows: Vec<Row> = pg_sys::SPI_tuptable.as_ref().map_or_else(Vec::new, |table| {
            let row = |index| Row { tuple: *table.vals.add(index), description: table.tupdesc };
            (0..table.numvals as usize).map(row).collect()
        });
        read(&rows)
    }
}

/// # Safety
/// SPI is connected.
unsafe fn prepare(sql: &str, mut types: Vec<Oid>, options: u32) -> pg_sys::SPIPlanPtr {
    // SAFETY: the caller's promise. Postgres copies the text and the types.
    let plan = unsafe {
        pg_sys::SPI_prepare_cursor(
            c_string(sql).as_ptr(),
            types.len() as i32,
            types.as_mut_ptr(),
            options as i32,
        )
    };
    assert!(!plan.is_null(), "SPI could not prepare a statement");
    plan
}

pub fn execute(sql: &str, arguments: impl Arguments) {
    query(sql, arguments, |_| ());
}

pub fn rows<T>(sql: &str, arguments: impl Arguments, read: impl FnMut(&Row) -> T) -> Vec<T> {
    query(sql, arguments, |rows| rows.iter().map(read).collect())
}

/// # Safety
/// SPI is connected by [`connected`], and no other kept plan is in use under that connection.
unsafe fn kept_plan(sql: &str, types: Vec<Oid>, options: u32) -> pg_sys::SPIPlanPtr {
    if let Some(plan) = PLANS.with_borrow(|plans| plans.get(sql).copied()) {
        return plan;
    }
    // SAFETY: the caller's promise. An outer connection may be running a plan, so the cache is
    // emptied only where there is none.
    unsafe {
        if PLANS.with_borrow(HashMap::len) >= MOST_PLANS && CONNECTIONS.get() == 1 {
            for plan in PLANS.take().into_values() {
                pg_sys::SPI_freeplan(plan);
            }
        }
        let plan = prepare(sql, types, options);
        assert_eq!(pg_sys::SPI_keepplan(plan), 0, "SPI could not keep a plan");
        PLANS.with_borrow_mut(|plans| plans.insert(sql.into(), plan));
        plan
    }
}
