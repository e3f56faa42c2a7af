//! Carries out the changes of tables that [`ring_core::maintenance::tables`] decides on. The
//! maintenance worker is the only caller.
//!
//! Each change is a transaction of its own, so a collection that fails holds up no other.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::state::{Cluster, CollectionId};
use ring_core::ports::host::{Instant, TimerKind};
use ring_core::ports::tables::{CollectionTables, Obstacle, TableChange};

use super::maintenance_worker::{transaction, waited_for_lock, warn};
use crate::pg::lock::Sole;
use crate::pg::{self, os};
use crate::runtime::settings;
use crate::storage::{self, catalog, heaps, rights, tables};

pub struct PgTables;

impl CollectionTables for PgTables {
    fn now(&self) -> Instant {
        os::now()
    }

    fn scaled(&self, kind: TimerKind, duration: Duration) -> Duration {
        settings::scaled(kind, duration)
    }

    fn installed(&self) -> Rc<Cluster> {
        catalog::current().cluster.clone()
    }

    fn registered(&self) -> Vec<CollectionId> {
        catalog::current().tables.iter().map(|(id, _)| *id).collect()
    }

    fn has_table(&self, collection: CollectionId) -> bool {
        catalog::current().table_of(collection).is_some()
    }

    fn change(&self, id: CollectionId, change: TableChange) -> Result<(), Obstacle> {
        transaction(|| apply(id, change)).map_err(|aborted| Obstacle {
            is_lock_wait: waited_for_lock(&aborted),
            message: aborted.message,
        })
    }

    fn warn(&self, purpose: &str, cause: &str) {
        warn(purpose, cause);
    }

    fn roles_or_schemas_changed(&self) -> bool {
        pg::catalog::roles_or_schemas_changed()
    }

    fn show_backlog(&self, has_backlog: bool) {
        pg::lock::set_sole(Sole::MakingTables, has_backlog);
    }
}

fn apply(id: CollectionId, change: TableChange) {
    let table = || catalog::current().table_of(id).into_iter();
    match change {
        TableChange::CreateHeap if heaps::exists(id) => {}
        TableChange::CreateHeap => {
            tables::open_default_tablespace();
            storage::open(|tables| heaps::make(tables, id));
        }
        TableChange::CreateTable(collection) => tables::create_table(collection),
        TableChange::ApplyGrants(collection) => {
            table().for_each(|table| rights::apply(table, collection));
        }
        TableChange::ApplyGrantsShortOfOwner(collection) => {
            table().for_each(|table| rights::apply_short_of_owner(table, collection));
        }
        TableChange::Drop => tables::drop_both(id),
        TableChange::SetAside => storage::open(|tables| tables::set_aside_one(tables, id)),
    }
}
