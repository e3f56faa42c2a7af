//! Loads the rows of a dump, for the trigger on `ring.dump`: see `sql/65-dump.sql`. Only the last
//! row installs the collections, so a restore that fails leaves none half-filled.
//!
//! It all runs in the restoring session's own transactions, because the maintenance worker cannot
//! see an extension that is not committed yet.

use std::panic::AssertUnwindSafe;

use pgrx::PgSqlErrorCode::ERRCODE_WARNING;
use pgrx::{PgXactCallbackEvent, pg_extern, register_xact_callback};
use ring_core::admin::dump::restore::check_is_new;
use ring_core::admin::dump::{DocumentRecord, DumpEntry, DumpError, Manifest};
use ring_core::cluster::state::{Cluster, Collection};
use ring_core::ports::host::{Destination, Host};
use ring_core::ports::store::Store;
use ring_core::protocol::copies::Write;
use ring_core::protocol::message::{Envelope, Request};
use ring_core::replica;

use crate::pg;
use crate::runtime::error::{self, OrRaise, required};
use crate::storage::incarnation::displacement;
use crate::storage::{self, Tables, catalog, pending_restores, tables};
use crate::txn::{host, rights};

#[pg_extern]
fn restore_row(format: Option<i32>, entry: Option<&str>, doc: Option<&str>) {
    let entry = DumpEntry::parse(required(format, "format"), required(entry, "entry")).or_raise();
    require_new_cluster();
    match entry {
        DumpEntry::Begin { collection, identity } => {
            tables::open_default_tablespace();
            storage::open(|tables| pending_restores::begin(tables, collection, &identity))
        }
        DumpEntry::Document(record) => {
            storage::open(|tables| load(tables, &record, doc)).or_raise()
        }
        DumpEntry::End(manifest) => pg::lock::one_change_at_a_time(|| finish(&manifest)),
    }
}

/// Raises an error unless this is a new, empty cluster. The state alone does not show that, since a
/// rejoining node still has the tables of collections that its state lacks.
fn require_new_cluster() {
    let catalog = catalog::current();
    let has_no_tables = catalog.tables.is_empty().then_some(()).ok_or(DumpError::NotNew);
    has_no_tables.and(check_is_new(&catalog.cluster)).or_raise();
}

fn load(tables: &Tables, record: &DocumentRecord, content: Option<&str>) -> Result<(), DumpError> {
    let (cluster, collection) = (tables.cluster(), record.collection);
    let astray = || DumpError::Damaged("a document comes before its collection's first row".into());
    let key = pending_restores::identity(tables, collection).ok_or_else(astray)?.key_of(record.id);
    let (document, round) = (record.document(cluster.me, content)?, cluster.watermark.round);
    let write = Write { collection, key, document, needs_base: None, round };
    tables.commit_durably();
    pending_restores::sparing_locks(collection, || replica::merge(tables, vec![write]));
    Ok(())
}

/// Installs the dump's collections, once all their documents are loaded.
fn finish(manifest: &Manifest) {
    catalog::shut_out_maintenance_worker();
    require_new_cluster();
    let restorer = pg::role::current_name();
    storage::open(|tables| {
        let own = tables.cluster();
        let mut state =
            manifest.state_after(&own, |id| pending_restores::count(tables, id)).or_raise();
        pending_restores::end(tables, &manifest.collections);
        // Owners and privileges come from the tables, as the dump's own statements left them, so
        // that `--no-owner` and `--no-acl` work. Later statements are declared as usual.
        let epoch = state.epoch;
        for collection in state.collections.iter_mut().filter(|it| it.hidden.is_none()) {
            let access =
                pending_restores::table(tables, collection.id).and_then(storage::rights::of);
            collection.owner = access.as_ref().map_or(&restorer, |it| &it.owner).clone();
            let changes = access.map(|access| rights::changes_to_match(collection, &access));
            changes.iter().flatten().for_each(|right| collection.set_right(right, epoch));
        }
        tables.install(own.me, &state);
    });
    let cluster = catalog::current().cluster.clone();
    cluster.users_collections().for_each(complete_table);
    for listing in manifest.collections.iter().filter(|it| it.may_seem_to_dangle) {
        let name = &listing.collection.name;
        error::new(ERRCODE_WARNING, format!("sweeping collection \"{name}\" is paused"))
            .detail("Parents came or went around the dump, so a document may only seem to dangle.")
            .hint("Look at what ring.dangling lists, and then call ring.resume_sweep.")
            .warn();
    }
    manifest.source.iter().for_each(|source| displacement::hear_of_source(&cluster, source));
    displacement::warn_if_claimed(&cluster);
    wake_maintenance_worker_at_commit(&cluster);
}

/// Creates the collection's table if it is missing, and applies its privileges. The maintenance
/// worker would do so later, but its grants would collide with those that follow in the dump.
fn complete_table(collection: &Collection) {
    let (name, table) = (&collection.name, || catalog::current().table_of(collection.id));
    let is_name_free =
        pg::catalog::relation(&name.schema, &name.table).is_none() && !pg::catalog::has_type(name);
    if is_name_free {
        tables::create_table(collection);
    }
    match table() {
        // The locks on thousands of names would crowd the lock table, and nobody else sees a new table.
        Some(table) => {
            pg::lock::released_if_new(|| Some(table), || storage::rights::apply(table, collection))
        }
        None => error::new(
            ERRCODE_WARNING,
            format!("collection \"{name}\" is restored, but has no table"),
        )
        .hint("Something else has its name. Rename or drop that, and the table appears.")
        .warn(),
    }
}

/// Has the link start a maintenance worker at commit, to build the indexes. If this transaction
/// also created the extension, the link has given up on starting one, and any request makes it try
/// again.
fn wake_maintenance_worker_at_commit(cluster: &Cluster) {
    let request = Envelope::new(cluster, cluster.me, Request::Peers);
    // Wait for any answer now. It shows that the link has attached to the channel, and so will read
    // the later request even if this session has ended.
    let _ = host::run(async |host| {
        host.call(Destination::Local, request.clone(), host.timeout()).await
    });
    let request = AssertUnwindSafe(request);
    register_xact_callback(PgXactCallbackEvent::Commit, move || {
        let request = Envelope::clone(&request);
        host::send_only(|host| {
            host.forget(host.send(Destination::Local, request, None, host.timeout()))
        });
    });
}
