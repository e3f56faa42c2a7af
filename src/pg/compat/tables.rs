//! What differs between PostgreSQL 15 and 18 for a table access method and its statements.

use std::ffi::{c_char, c_void};

use pgrx::pg_sys::{self, Bitmapset, MergeActionState, Oid, TableAmRoutine, TableScanDesc};

use crate::pg::items;

#[cfg(feature = "pg15")]
pub type FileName = pg_sys::RelFileNode;
#[cfg(not(feature = "pg15"))]
pub type FileName = pg_sys::RelFileLocator;

/// Which indexes need an entry after an update. The default is none.
#[cfg(feature = "pg15")]
pub type IndexesToUpdate = bool;
#[cfg(not(feature = "pg15"))]
pub type IndexesToUpdate = pg_sys::TU_UpdateIndexes::Type;

type NewFile = unsafe extern "C-unwind" fn(
    pg_sys::Relation,
    *const FileName,
    c_char,
    *mut pg_sys::TransactionId,
    *mut pg_sys::MultiXactId,
);

/// Adds the callbacks whose names or arguments differ. `ANALYZE` is to sample the one block that the
/// table claims to have.
pub const fn complete(mut routine: TableAmRoutine, new_file: NewFile) -> TableAmRoutine {
    #[cfg(feature = "pg15")]
    let place = &mut routine.relation_set_new_filenode;
    #[cfg(not(feature = "pg15"))]
    let place = &mut routine.relation_set_new_filelocator;
    *place = Some(new_file);
    routine.scan_analyze_next_block = Some(accept_block);
    routine
}

#[cfg(any(feature = "pg15", feature = "pg16"))]
extern "C-unwind" fn accept_block(
    _scan: TableScanDesc,
    _block: pg_sys::BlockNumber,
    _strategy: pg_sys::BufferAccessStrategy,
) -> bool {
    true
}

#[cfg(any(feature = "pg17", feature = "pg18"))]
#[pgrx::pg_guard]
unsafe extern "C-unwind" fn accept_block(
    _scan: TableScanDesc,
    blocks: *mut pg_sys::ReadStream,
) -> bool {
    // SAFETY: Postgres passes a live stream. This takes a block's number, and reads nothing.
    unsafe {
        pg_sys::read_stream_next_block(blocks, &mut std::ptr::null_mut())
            != pg_sys::InvalidBlockNumber
    }
}

/// # Safety
/// The table is open.
pub unsafe fn file_of(table: pg_sys::Relation) -> pg_sys::Oid {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        return (*table).rd_node.relNode;
        #[cfg(not(feature = "pg15"))]
        return (*table).rd_locator.relNumber;
    }
}

pub fn number_of(file: &FileName) -> pg_sys::Oid {
    #[cfg(feature = "pg15")]
    return file.relNode;
    #[cfg(not(feature = "pg15"))]
    return file.relNumber;
}

/// The actions of a `MERGE` that may apply to a row of its target.
///
/// # Safety
/// `table` is a result relation of a live node.
pub unsafe fn actions_on_rows(table: *mut pg_sys::ResultRelInfo) -> Vec<*mut MergeActionState> {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return items((*table).ri_matchedMergeAction);
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return {
            use pg_sys::MergeMatchKind::{MERGE_WHEN_MATCHED, MERGE_WHEN_NOT_MATCHED_BY_SOURCE};
            [MERGE_WHEN_MATCHED, MERGE_WHEN_NOT_MATCHED_BY_SOURCE]
                .into_iter()
                .flat_map(|kind| items((*table).ri_MergeActions[kind as usize]))
                .collect()
        };
    }
}

/// Those of them that are for one row. `holds` evaluates a condition on it.
///
/// # Safety
/// As for [`actions_on_rows`].
#[allow(unused_variables, reason = "there is one list before PostgreSQL 17")]
pub unsafe fn actions_on(
    table: *mut pg_sys::ResultRelInfo,
    holds: impl Fn(*mut pg_sys::ExprState) -> bool,
) -> Vec<*mut MergeActionState> {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return actions_on_rows(table);
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return {
            use pg_sys::MergeMatchKind::{MERGE_WHEN_MATCHED, MERGE_WHEN_NOT_MATCHED_BY_SOURCE};
            let is_matched = holds((*table).ri_MergeJoinCondition);
            let kind =
                if is_matched { MERGE_WHEN_MATCHED } else { MERGE_WHEN_NOT_MATCHED_BY_SOURCE };
            items((*table).ri_MergeActions[kind as usize])
        };
    }
}

/// Each table of a statement, with the columns that its text reads.
///
/// # Safety
/// The statement is live.
pub unsafe fn columns_read(statement: *mut pg_sys::PlannedStmt) -> Vec<(Oid, *mut Bitmapset)> {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(feature = "pg15")]
        let entries = items::<pg_sys::RangeTblEntry>((*statement).rtable);
        #[cfg(not(feature = "pg15"))]
        let entries = items::<pg_sys::RTEPermissionInfo>((*statement).permInfos);
        entries.into_iter().map(|entry| ((*entry).relid, (*entry).selectedCols)).collect()
    }
}

/// Calls `walker` on the parts of a query or an expression, until it returns true.
///
/// # Safety
/// The node is live, and `walker` takes that context.
pub unsafe fn walk_parts(
    node: *mut pg_sys::Node,
    walker: unsafe extern "C-unwind" fn(*mut pg_sys::Node, *mut c_void) -> bool,
    context: *mut c_void,
) -> bool {
    // SAFETY: the caller's promise, and the node is cast only to the type that its tag names.
    unsafe {
        if pgrx::is_a(node, pg_sys::NodeTag::T_Query) {
            pg_sys::query_tree_walker(node.cast(), Some(walker), context, 0)
        } else {
            pg_sys::expression_tree_walker(node, Some(walker), context)
        }
    }
}

/// Says which privileges a query needs on a table, and whose.
#[cfg(feature = "pg15")]
pub type Requirement = pg_sys::RangeTblEntry;
#[cfg(not(feature = "pg15"))]
pub type Requirement = pg_sys::RTEPermissionInfo;

/// # Safety
/// The entry is a table's, in that query's range table.
#[allow(unused_variables, reason = "an entry has its own before PostgreSQL 16")]
pub unsafe fn requirement_of(
    query: *mut pg_sys::Query,
    entry: *mut pg_sys::RangeTblEntry,
) -> *mut Requirement {
    #[cfg(feature = "pg15")]
    return entry;
    // SAFETY: the caller's promise.
    #[cfg(not(feature = "pg15"))]
    return unsafe { pg_sys::getRTEPermissionInfo((*query).rteperminfos, entry) };
}

/// Gives a query the range table that a parser has collected.
///
/// # Safety
/// Both are live.
pub unsafe fn take_range_table(query: *mut pg_sys::Query, parser: *mut pg_sys::ParseState) {
    // SAFETY: the caller's promise.
    unsafe {
        (*query).rtable = (*parser).p_rtable;
        #[cfg(not(feature = "pg15"))]
        {
            (*query).rteperminfos = (*parser).p_rteperminfos;
        }
    }
}
