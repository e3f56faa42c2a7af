//! Finds the collections that a query reads, and decides whether to try a local plan for it.

use std::ffi::c_void;

use pgrx::pg_sys::{self, Node, NodeTag, Oid, Query, RangeTblEntry};
use pgrx::{is_a, pg_guard};
use ring_core::cluster::state::CollectionId;
use ring_core::coordinator::own_copies::Footing;
use ring_core::document::key::Span;
use serde::{Deserialize, Serialize};

use crate::pg::compat::tables;
use crate::pg::nodes::items;
use crate::pg::role::{self, Privilege};
use crate::pg::{self, xact};
use crate::runtime::settings;
use crate::storage::heaps::{self, Heap};
use crate::storage::{self, catalog, drafts};
use crate::table::row;
use crate::txn::{host, pg_dump};

/// A collection as a local plan reads it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub table: u32,
    pub collection: CollectionId,
    pub has_ttl: bool,
    pub heap: Heap,
    pub has_identity_fields: bool,
}

/// An entry for a collection's table, in the range table of a query or a subquery.
pub struct Use {
    pub query: *mut Query,
    pub entry: *mut RangeTblEntry,
    pub table: Oid,
}

/// Whether this transaction may have local plans now.
pub fn are_allowed() -> bool {
    // Only the custom scan can tell that it would read everything.
    settings::enable_local_plans()
        && settings::allow_full_scan()
        && xact::can_query()
        && !xact::is_serializable()
        && !(pg_dump::is_running() || pg_dump::skips_rows())
}

pub enum Reads {
    /// One row is whole by either plan, and the custom scan waits only for writes to that.
    OneRow,
    Tables(Vec<Use>),
}

/// None if the query can have no local plan, or reads no collection. A caller that `insists` on one is
/// never told of [`Reads::OneRow`].
///
/// # Safety
/// The query is live.
pub unsafe fn of_query(query: *mut Query, insists: bool) -> Option<Reads> {
    // SAFETY: the caller's promise, and the walker gets the list that it expects.
    unsafe {
        let mut queries = Vec::<*mut Query>::new();
        if !xact::can_query() || locks_or_writes(query.cast(), (&raw mut queries).cast()) {
            return None;
        }
        let mut entries = Vec::new();
        for query in queries {
            let is_ours = |&(_, it): &(_, *mut RangeTblEntry)| {
                (*it).rtekind == pg_sys::RTEKind::RTE_RELATION
                    && pg::catalog::uses_ring((*it).relid)
            };
            let ours = (1..).zip(items((*query).rtable)).filter(is_ours);
            entries.extend(ours.map(|(number, entry)| (query, number, entry)));
        }
        match entries[..] {
            [] => None,
            [(query, number, _)] if !insists && gives_id((*(*query).jointree).quals, number) => {
                Some(Reads::OneRow)
            }
            _ => {
                let uses = entries.into_iter().map(|(query, _, entry)| use_of(query, entry));
                uses.collect::<Option<_>>().map(Reads::Tables)
            }
        }
    }
}

/// Adds each query in `node` to the vector behind `queries`, until one is more than a plain `SELECT`.
#[pg_guard]
unsafe extern "C-unwind" fn locks_or_writes(node: *mut Node, queries: *mut c_void) -> bool {
    // SAFETY: the node is null or live, and is cast only to the type that its tag names.
    unsafe {
        if is_a(node, NodeTag::T_Query) {
            let query = &*node.cast::<Query>();
            if query.commandType != pg_sys::CmdType::CMD_SELECT || !query.rowMarks.is_null() {
                return true;
            }
            (*queries.cast::<Vec<*mut Query>>()).push(node.cast());
            let has_subquery = |it: *mut RangeTblEntry| !(*it).subquery.is_null();
            if !query.hasSubLinks
                && query.cteList.is_null()
                && !items(query.rtable).into_iter().any(has_subquery)
            {
                return false;
            }
        }
        !node.is_null() && tables::walk_parts(node, locks_or_writes, queries)
    }
}

/// Whether the condition gives the id of the row that is wanted of this entry.
unsafe fn gives_id(condition: *mut Node, entry: i32) -> bool {
    // SAFETY: callers pass null or a live node, which is cast only to the type that its tag names.
    unsafe {
        let (operator, arguments) = match condition.as_ref().map(|it| it.type_) {
            Some(NodeTag::T_BoolExpr) => {
                let all = &*condition.cast::<pg_sys::BoolExpr>();
                return all.boolop == pg_sys::BoolExprType::AND_EXPR
                    && items(all.args).into_iter().any(|part| gives_id(part, entry));
            }
            Some(NodeTag::T_OpExpr) => {
                let it = &*condition.cast::<pg_sys::OpExpr>();
                (it.opno, it.args)
            }
            _ => return false,
        };
        let is_id = |node: *mut Node| {
            is_a(node, NodeTag::T_Var) && {
                let column = &*node.cast::<pg_sys::Var>();
                (column.varno, column.varattno, column.varlevelsup) == (entry, row::ID, 0)
            }
        };
        let gives = |id, value| is_id(id) && !pg_sys::contain_vars_of_level(value, 0);
        matches!(items(arguments)[..], [left, right] if gives(left, right) || gives(right, left))
            && pg_sys::get_opcode(operator) == Oid::from(pg_sys::F_UUID_EQ)
    }
}

unsafe fn use_of(query: *mut Query, entry: *mut RangeTblEntry) -> Option<Use> {
    // SAFETY: callers pass a live query, and an entry of it for a table.
    let (table, reader, is_plain) = unsafe {
        let requirement = &*tables::requirement_of(query, entry);
        let first_column = pg_sys::bms_next_member(requirement.selectedCols, -1);
        let is_plain = (*entry).tablesample.is_null()
            && (*entry).securityQuals.is_null()
            && !(0..-pg_sys::FirstLowInvalidHeapAttributeNumber).contains(&first_column);
        ((*entry).relid, requirement.checkAsUser, is_plain)
    };
    let reader = if reader == Oid::INVALID { role::current() } else { reader };
    // The planner shows the heap's statistics to the query's operators.
    (is_plain && role::is_held_by(reader, table, Privilege::Select)).then_some(Use {
        query,
        entry,
        table,
    })
}

/// None while no local plan can be made for one of these tables. Otherwise their heaps stay locked.
pub fn of_tables(tables: &[u32]) -> Option<Vec<Source>> {
    are_allowed().then(|| tables.iter().map(|&table| of_table(table.into())).collect())?
}

fn of_table(table: Oid) -> Option<Source> {
    let catalog = catalog::current();
    let (id, cluster) = (catalog.collection_of(table)?, &catalog.cluster);
    let (collection, placement) = (cluster.collection(id).ok()?, cluster.placement(id).ok()?);
    let footing = Footing::of(cluster, &placement, Span::ALL, settings::read_level())?;
    if (footing == Footing::Lease && !settings::read_leases())
        || drafts::behind(table).is_some()
        || !host::may_read_itself(id)
    {
        return None;
    }
    Some(Source {
        table: table.to_u32(),
        collection: id,
        has_ttl: collection.definition.ttl.is_some(),
        heap: storage::open(|tables| heaps::for_plan(tables, id))?,
        has_identity_fields: !collection.definition.identity.fields().is_empty(),
    })
}
