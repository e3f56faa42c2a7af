//! `ring.create_index` and `ring.drop_index`.
//!
//! Every node builds an index from its definition's text, so a definition may use only built-in
//! objects, which mean the same everywhere, and extensions' operator classes and types.

use pgrx::pg_extern;
use pgrx::pg_sys::Oid;
use ring_core::cluster::error::Error;
use ring_core::cluster::state::{Collection, Index, IndexDefinition};
use ring_core::control::declarations::Alteration;
use ring_core::control::indexes::{self, Uncommitted};
use ring_core::document::identity::Path;

use super::{owned_collection, short_name};
use crate::pg::errors::keeping_fields;
use crate::pg::lock::WorkClaim;
use crate::pg::{self, spi};
use crate::runtime::error::{OrRaise, bad_argument, required};
use crate::scan::indexable;
use crate::storage::catalog;
use crate::txn::{cluster, declarations};

const LONGEST_DEFINITION: usize = 8192;

#[pg_extern]
fn create_index(table: Option<Oid>, name: Option<&str>, definition: Option<&str>) -> i64 {
    declarations::prepare(c"ring.create_index");
    let (collection, name) = (owned_collection(table), short_name(name, "name"));
    let (table, written) = (required(table, "the collection"), required(definition, "definition"));
    // Checking the definition fires the database's event triggers, whose errors must reach the
    // client unchanged.
    let definition = keeping_fields(|| checked(written, &collection.identity().partition_by));
    let adding = |job| {
        Alteration::AddIndex(Index { job, name: name.into(), definition: definition.clone() })
    };
    if declarations::would_change(&collection, adding(0)) {
        // Check only a new index, so that one which was accepted earlier may be declared again.
        indexable::check(table, &collection, written);
        declarations::alter(&collection, adding(begin_build(&collection, name, &definition)));
    }
    job_of(&collection, name) as i64
}

/// Starts the build before the commit, and returns its job id. An uncommitted collection has no
/// copies to index, so it only gets the id.
fn begin_build(collection: &Collection, name: &str, definition: &IndexDefinition) -> u64 {
    let installed = catalog::current().cluster.clone();
    if installed.with_origin(collection.origin).is_err() {
        return declarations::reserve_id(c"ring.create_index");
    }
    let own = Uncommitted { name, node: installed.me, ticket: pg::os::random() as u32 };
    pg::lock::claim(WorkClaim::Index(own.ticket));
    let begin = async |host: &_| indexes::begin(host, collection.origin, &own, definition).await;
    cluster::change(c"ring.create_index", begin).or_raise()
}

fn job_of(collection: &Collection, name: &str) -> u64 {
    let declared = declarations::as_declared(collection).indexes;
    let index = declared.iter().find(|index| index.name == name);
    index.ok_or_else(|| Error::NoIndex(name.into())).or_raise().job
}

/// Has Postgres check the definition with the caller's own rights, and returns it as Postgres
/// prints it.
fn checked(definition: &str, partition_by: &[Path]) -> IndexDefinition {
    if definition.len() > LONGEST_DEFINITION {
        bad_argument(format!("an index's definition must have at most {LONGEST_DEFINITION} bytes"))
            .raise();
    }
    refuse_schemas(definition);
    let fields: Vec<String> = partition_by.iter().map(Path::to_string).collect();
    let spelt =
        spi::query("SELECT * FROM ring.check_index($1, $2)", (definition, fields), |rows| {
            let unqualified = |text: String| pg::ddl::without_schemas(&text);
            IndexDefinition {
                columns: unqualified(rows[0].get(1)),
                predicate: rows[0].optional(2).map(unqualified),
            }
        });
    // Postgres prints a whole-row reference with a dot, and no node would build such an index.
    spelt.predicate.iter().chain([&spelt.columns]).for_each(|part| refuse_schemas(part));
    spelt
}

fn refuse_schemas(text: &str) {
    if pg::ddl::ends_statement_or_names_schema(text) {
        bad_argument("an index's definition must have no semicolon, and name no schema")
            .hint("It may use built-in objects, and extensions' operator classes and types by their bare names.")
            .raise();
    }
}

#[pg_extern]
fn drop_index(table: Option<Oid>, name: Option<&str>) {
    declarations::prepare(c"ring.drop_index");
    let (collection, name) = (owned_collection(table), required(name, "name"));
    declarations::alter(&collection, Alteration::DropIndex(job_of(&collection, name)));
}
