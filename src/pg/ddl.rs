//! Support for index DDL: running statements that SPI cannot, such as `CREATE INDEX CONCURRENTLY`,
//! and checking that an index definition from a user or a peer cannot break out of its statement.
//! The job worker and the code that declares and stores indexes call it.

pub mod extensions;

use std::ffi::c_int;
use std::ptr::null_mut;

use pgrx::PgBox;
use pgrx::pg_sys::{self, NodeTag, Oid};

use super::{c_string, in_scratch};

/// Whether Postgres's lexer finds a `;` or a `.` token in the text. Without those, the text stays
/// within one statement, and can name only objects on the search path.
pub fn ends_statement_or_names_schema(text: &str) -> bool {
    tokens(text).iter().any(|(token, _)| [b';', b'.'].map(c_int::from).contains(token))
}

/// Takes the schemas out of a definition that Postgres has printed. It leaves any other dot.
pub fn without_schemas(text: &str) -> String {
    let (mut kept, mut from) = (String::new(), 0);
    for &[(before, start), (dot, _), (after, end)] in tokens(text).array_windows() {
        if dot == c_int::from(b'.') && before != c_int::from(b')') && after != c_int::from(b'*') {
            kept += &text[from..start];
            from = end;
        }
    }
    kept + &text[from..]
}

/// Each token, with the byte at which it begins.
fn tokens(text: &str) -> Vec<(c_int, usize)> {
    let text = c_string(text);
    let (mut state, mut token_value) =
        (pg_sys::core_yy_extra_type::default(), pg_sys::core_YYSTYPE::default());
    // SAFETY: the scanner is set up as `raw_parser` sets it up. The text, the state and the token
    // value outlive it, and reading stops at the end token.
    in_scratch(|| unsafe {
        let (keywords, tokens) =
            (&raw const pg_sys::ScanKeywords, (&raw const pg_sys::ScanKeywordTokens).cast());
        let scanner = pg_sys::scanner_init(text.as_ptr(), &raw mut state, keywords, tokens);
        state.standard_conforming_strings = true;
        let next = || {
            let mut start = 0;
            let token = pg_sys::core_yylex(&raw mut token_value, &raw mut start, scanner);
            (token != 0).then_some((token, start as usize))
        };
        std::iter::from_fn(next).collect()
    })
}

/// Runs one utility statement as if a client had sent it, so that it may commit as it goes. What it
/// allocates is never freed, so use it only in a short-lived worker, as a transaction's only work.
pub fn run_at_top_level(sql: &str) {
    let sql = c_string(sql);
    // SAFETY: these are the steps that a portal takes for a utility statement. The parse tree is in
    // `TopMemoryContext`, so it outlives the transactions that the statement commits. The statement
    // may pop the snapshot itself, so that is popped only if it is still set.
    unsafe {
        pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext);
        let statements =
            pg_sys::pg_parse_query(sql.as_ptr()).as_ref().filter(|list| list.length == 1);
        let parsed = (*statements.expect("the text is one statement").elements)
            .ptr_value
            .cast::<pg_sys::RawStmt>();
        let mut planned = PgBox::<pg_sys::PlannedStmt>::alloc_node(NodeTag::T_PlannedStmt);
        (planned.commandType, planned.utilityStmt) = (pg_sys::CmdType::CMD_UTILITY, (*parsed).stmt);
        let top_level = pg_sys::ProcessUtilityContext::PROCESS_UTILITY_TOPLEVEL;
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::ProcessUtility(
            planned.into_pg(),
            sql.as_ptr(),
            false,
            top_level,
            null_mut(),
            null_mut(),
            pg_sys::None_Receiver,
            null_mut(),
        );
        if pg_sys::ActiveSnapshotSet() {
            pg_sys::PopActiveSnapshot();
        }
    }
}

pub fn is_valid_index(index: Oid) -> bool {
    // SAFETY: a catalog look-up, which raises an error for an unknown id.
    unsafe { pg_sys::get_index_isvalid(index) }
}

/// Whether this process's last concurrent build had only its final wait for old snapshots left.
pub fn last_build_was_complete() -> bool {
    // SAFETY: a worker that is connected to a database has a status entry. Its progress counters
    // keep their values after the command ends.
    let phase = unsafe {
        (*pg_sys::MyBEEntry).st_progress_param[pg_sys::PROGRESS_CREATEIDX_PHASE as usize]
    };
    phase == i64::from(pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_3)
}

/// Marks an index valid, which is the last step of a concurrent build.
pub fn mark_valid(index: Oid) {
    // SAFETY: catalog changes, which raise an error for an unknown id.
    unsafe {
        pg_sys::index_set_state_flags(index, pg_sys::IndexStateFlagsAction::INDEX_CREATE_SET_VALID);
        pg_sys::CacheInvalidateRelcacheByRelid(pg_sys::IndexGetRelation(index, false));
    }
}
