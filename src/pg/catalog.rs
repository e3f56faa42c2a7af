//! Look-ups in Postgres's system catalogs, and notice of changes to them, for all layers above. The
//! look-ups must run inside a transaction. `storage::catalog` relies on [`watch`] and
//! [`announce_change`] to know when its cache is stale.

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pgrx::pg_sys::{self, Oid};
use pgrx::{IntoDatum, pg_guard};
use ring_core::cluster::state::CollectionName;

use super::{c_string, copy_c_string};

pub fn database() -> Oid {
    // SAFETY: set once, before this process runs any of our code.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn database_name() -> String {
    // SAFETY: the look-up returns null or a valid string.
    unsafe { copy_c_string(pg_sys::get_database_name(database())) }.unwrap_or_default()
}

pub fn has_database(database: Oid) -> bool {
    // SAFETY: a catalog look-up, which gives null for an unknown id.
    super::in_scratch(|| !unsafe { pg_sys::get_database_name(database) }.is_null())
}

/// All databases that allow connections, except templates. This works in a process that is not
/// connected to a database.
pub fn databases() -> Vec<Oid> {
    let mut found = Vec::new();
    // SAFETY: a plain scan of pg_database, whose rows begin with the fixed-size fields that are
    // read.
    unsafe {
        let lock = pg_sys::AccessShareLock as pg_sys::LOCKMODE;
        let table = pg_sys::table_open(pg_sys::DatabaseRelationId, lock);
        let scan =
            pg_sys::systable_beginscan(table, Oid::INVALID, false, null_mut(), 0, null_mut());
        while let Some(tuple) = pg_sys::systable_getnext(scan).as_mut() {
            let row = pg_sys::GETSTRUCT(tuple).cast::<pg_sys::FormData_pg_database>();
            if (*row).datallowconn && !(*row).datistemplate {
                found.push((*row).oid);
            }
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(table, lock);
    }
    found
}

/// The relation of any kind with this name, if there is one. No privilege is checked.
pub fn relation(schema: &str, name: &str) -> Option<Oid> {
    // SAFETY: both C strings outlive their calls. A missing schema gives the invalid OID, in which
    // the second look-up finds nothing.
    let found = unsafe {
        let schema = pg_sys::get_namespace_oid(c_string(schema).as_ptr(), true);
        pg_sys::get_relname_relid(c_string(name).as_ptr(), schema)
    };
    (found != Oid::INVALID).then_some(found)
}

/// Raises an error if there is no such function. No privilege is checked.
pub fn function(schema: &CStr, name: &CStr, arguments: &[Oid]) -> Oid {
    // SAFETY: a catalog look-up, by the three keys of that cache, which only reads them.
    let found = unsafe {
        pg_sys::GetSysCacheOid(
            pg_sys::SysCacheIdentifier::PROCNAMEARGSNSP as _,
            pg_sys::Anum_pg_proc_oid as _,
            name.as_ptr().into(),
            pg_sys::buildoidvector(arguments.as_ptr(), arguments.len() as _).into(),
            pg_sys::get_namespace_oid(schema.as_ptr(), false).into(),
            0.into(),
        )
    };
    assert!(found != Oid::INVALID, "function {name:?} is missing");
    found
}

pub fn is_in_schema(relation: Oid, schema: &CStr) -> bool {
    // SAFETY: catalog look-ups, by an id and a valid string. Each gives the invalid OID if it finds
    // nothing.
    unsafe {
        let schema = pg_sys::get_namespace_oid(schema.as_ptr(), true);
        schema != Oid::INVALID && pg_sys::get_rel_namespace(relation) == schema
    }
}

/// Whether the relation's access method is `ring`. This also works in databases without the
/// extension.
pub fn uses_ring(relation: Oid) -> bool {
    if relation.to_u32() < pg_sys::FirstNormalObjectId {
        return false;
    }
    // SAFETY: catalog look-ups. The row begins with the fixed-size fields, and is read before it is
    // released.
    unsafe {
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::RELOID as _, relation.into());
        if row.is_null() {
            return false;
        }
        let method = (*pg_sys::GETSTRUCT(row).cast::<pg_sys::FormData_pg_class>()).relam;
        pg_sys::ReleaseSysCache(row);
        method.to_u32() >= pg_sys::FirstNormalObjectId
            && method == pg_sys::get_am_oid(c"ring".as_ptr(), true)
    }
}

/// As [`uses_ring`], but also true of a foreign table of release 0.1.0 that is yet to be converted.
pub fn is_ring_table(relation: Oid) -> bool {
    // SAFETY: an unknown OID has no relkind, so `GetForeignTable` is reached only for a foreign
    // table. It returns a valid pointer or raises an error.
    uses_ring(relation)
        || unsafe {
            pg_sys::get_rel_relkind(relation) as u8 == pg_sys::RELKIND_FOREIGN_TABLE
                && (*pg_sys::GetForeignTable(relation)).serverid
                    == pg_sys::get_foreign_server_oid(c"pg_ring".as_ptr(), true)
        }
}

/// Whether a type has this name. If so, no table can take the name, which its row type needs too.
pub fn has_type(name: &CollectionName) -> bool {
    // SAFETY: the list points into two C strings, which outlive the look-up and are only read.
    unsafe {
        let [schema, table] = [&name.schema, &name.table].map(|part| c_string(part));
        let parts = [&schema, &table].iter().fold(null_mut(), |list, part| {
            pg_sys::lappend(list, pg_sys::makeString(part.as_ptr().cast_mut()).cast())
        });
        pg_sys::LookupTypeNameOid(null_mut(), pg_sys::makeTypeNameFromNameList(parts), true)
            != Oid::INVALID
    }
}

pub fn relation_name(relation: Oid) -> Option<CollectionName> {
    // SAFETY: the look-ups return null or a valid string.
    unsafe {
        let table = copy_c_string(pg_sys::get_rel_name(relation))?;
        let schema =
            copy_c_string(pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation)))?;
        Some(CollectionName { schema, table })
    }
}

/// A parsed relation name, as SQL reads one: with an optional schema, and folded to lower case
/// unless quoted.
pub struct WrittenName(*mut pg_sys::RangeVar);

impl WrittenName {
    /// Raises an error if `text` is not a valid name. The result points into the current memory
    /// context, so it must not be kept beyond the current SQL call.
    pub fn parse(text: &str) -> WrittenName {
        let text = text.into_datum().expect("text is never null");
        // SAFETY: the datum is a text value that is not toasted.
        WrittenName(unsafe {
            pg_sys::makeRangeVarFromNameList(pg_sys::textToQualifiedNameList(text.cast_mut_ptr()))
        })
    }

    pub fn schema(&self) -> Option<String> {
        // SAFETY: the node is live, and the field is null or a valid string.
        unsafe { copy_c_string((*self.0).schemaname) }
    }

    pub fn table(&self) -> String {
        // SAFETY: the node is live, and the field is a valid string.
        unsafe { copy_c_string((*self.0).relname) }.unwrap_or_default()
    }

    /// The relation that a query would find by this name.
    pub fn find(&self) -> Option<Oid> {
        let (no_lock, missing_ok) =
            (pg_sys::NoLock as pg_sys::LOCKMODE, pg_sys::RVROption::RVR_MISSING_OK);
        // SAFETY: a catalog look-up by a live node, with no callback.
        let found = unsafe {
            pg_sys::RangeVarGetRelidExtended(self.0, no_lock, missing_ok, None, null_mut())
        };
        (found != Oid::INVALID).then_some(found)
    }

    /// The OID of the schema in which `CREATE TABLE` would put this name, and the qualified name.
    pub fn place(&self) -> (Oid, CollectionName) {
        // SAFETY: catalog look-ups by a live node. The first raises an error if there is no schema.
        let (schema_id, schema) = unsafe {
            let id = pg_sys::RangeVarGetCreationNamespace(self.0);
            (id, copy_c_string(pg_sys::get_namespace_name(id)))
        };
        (schema_id, CollectionName { schema: schema.unwrap_or_default(), table: self.table() })
    }
}

thread_local! {
    static WATCHED: Cell<Oid> = const { Cell::new(Oid::INVALID) };
    static CHANGED: Cell<bool> = const { Cell::new(true) };
}

/// Clears the changed flag, and from now on sets it whenever `table` is dropped or passed to
/// [`announce_change`].
pub fn watch(table: Oid) {
    #[pg_guard]
    extern "C-unwind" fn on_invalidation(_argument: pg_sys::Datum, table: Oid) {
        if table == Oid::INVALID || table == WATCHED.get() {
            CHANGED.set(true);
        }
    }
    if WATCHED.replace(table) == Oid::INVALID {
        // SAFETY: the callback lives as long as the process, and only sets a flag.
        unsafe { pg_sys::CacheRegisterRelcacheCallback(Some(on_invalidation), 0.into()) };
    }
    CHANGED.set(false);
}

/// Rises whenever a configuration or a dictionary of full-text search may have changed.
pub fn text_search_changes() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    static LISTENING: Once = Once::new();
    extern "C-unwind" fn on_invalidation(_argument: pg_sys::Datum, _cache: c_int, _hash: u32) {
        COUNT.fetch_add(1, Relaxed);
    }
    LISTENING.call_once(|| {
        for cache in
            [pg_sys::SysCacheIdentifier::TSCONFIGMAP, pg_sys::SysCacheIdentifier::TSDICTOID]
        {
            // SAFETY: the callback lives as long as the process, and only counts.
            unsafe {
                pg_sys::CacheRegisterSyscacheCallback(cache as _, Some(on_invalidation), 0.into())
            };
        }
    });
    COUNT.load(Relaxed)
}

/// Processes pending cache invalidations. Otherwise this transaction learns of others' committed
/// catalog changes only when it next takes a new lock.
pub fn take_in_changes() {
    // SAFETY: the call takes no pointers. It may read catalogs, and callers are in a transaction.
    unsafe { pg_sys::AcceptInvalidationMessages() };
}

pub fn watched_table_changed() -> bool {
    CHANGED.get()
}

/// Marks `table` as changed: for this session now, and for all others when the transaction commits.
pub fn announce_change(table: Oid) {
    // SAFETY: callers are in a transaction, and an unknown table raises an error.
    unsafe {
        pg_sys::CacheInvalidateRelcacheByRelid(table);
        pg_sys::CommandCounterIncrement();
    }
    CHANGED.set(true);
}

/// Whether any role, role membership or schema has changed since this process last asked. The first
/// call returns true.
pub fn roles_or_schemas_changed() -> bool {
    thread_local! {
        static HAS_HEARD: Cell<Option<bool>> = const { Cell::new(None) };
    }
    #[pg_guard]
    extern "C-unwind" fn on_invalidation(_argument: pg_sys::Datum, _cache: c_int, _hash: u32) {
        HAS_HEARD.set(Some(true));
    }
    HAS_HEARD.replace(Some(false)).unwrap_or_else(|| {
        use pg_sys::SysCacheIdentifier::{AUTHMEMROLEMEM, AUTHOID, NAMESPACEOID};
        for cache in [AUTHOID, AUTHMEMROLEMEM, NAMESPACEOID] {
            // SAFETY: the callback lives as long as the process, and only sets a flag.
            unsafe {
                pg_sys::CacheRegisterSyscacheCallback(
                    cache as c_int,
                    Some(on_invalidation),
                    0.into(),
                )
            };
        }
        true
    })
}

/// The index of a collection's primary key. The caller must have locked the table.
pub fn primary_key(table: Oid) -> Option<Oid> {
    // SAFETY: the table is read while it is open, and the list holds ids. A collection's table has no
    // other index, but for a copy of that one.
    unsafe {
        let table = pg_sys::relation_open(table, pg_sys::NoLock as _);
        let first =
            pg_sys::RelationGetIndexList(table).as_ref().map(|ids| (*ids.elements).oid_value);
        pg_sys::relation_close(table, pg_sys::NoLock as _);
        first
    }
}

/// The relations that a view's query names. There are none for anything but a view.
pub fn under_view(relation: Oid) -> Vec<Oid> {
    let (mut named, lock) = (std::ptr::null_mut(), pg_sys::AccessShareLock as i32);
    // SAFETY: the view is open while its rules are read, and the list that is made holds ids.
    unsafe {
        if pg_sys::get_rel_relkind(relation) as u8 != pg_sys::RELKIND_VIEW {
            return Vec::new();
        }
        let (view, mut relations) = (pg_sys::relation_open(relation, lock), Vec::new());
        let rules = (*view).rd_rules.as_ref();
        let rules = rules.map(|it| std::slice::from_raw_parts(it.rules, it.numLocks as usize));
        for &rule in rules.unwrap_or_default() {
            if (*rule).event == pg_sys::CmdType::CMD_SELECT {
                let (mut functions, mut has_policies) = (std::ptr::null_mut(), false);
                let query = (*rule).actions.cast();
                pg_sys::extract_query_dependencies(
                    query,
                    &mut named,
                    &mut functions,
                    &mut has_policies,
                );
            }
        }
        pg_sys::relation_close(view, lock);
        if let Some(list) = named.as_ref() {
            let cells = std::slice::from_raw_parts(list.elements, list.length as usize);
            relations.extend(cells.iter().map(|cell| cell.oid_value));
        }
        relations
    }
}
