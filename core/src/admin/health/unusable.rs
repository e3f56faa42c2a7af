//! Findings about useless indexes and keys. Both kinds are refused when they are declared, but 0.1.0
//! accepted them, and a join can make an index useless. [`HealthSurvey::checks`] calls these.

use futures_lite::future;

use super::{Finding, HealthSurvey, PATIENCE};
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, Collection, CollectionId};
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::document::identity::{Path, spelling};
use crate::document::key::Span;
use crate::ports::host::Host;

fn expression_in(collection: &Collection) -> Option<&Path> {
    let fields = collection.definition.identity.fields();
    fields.iter().find(|path| path.0.iter().any(|name| spelling::is_expression(name)))
}

/// The empty collections whose key or partition looks like an expression. A single document would
/// show that it is a field's real name, as `mass(kg)` may be.
pub(super) async fn never_written(host: &impl Host, cluster: &Cluster) -> Vec<CollectionId> {
    let mut found = Vec::new();
    let search = async {
        for collection in cluster.users_collections().filter(|it| expression_in(it).is_some()) {
            let mut cursor =
                Cursor::new(collection.id, Level::One, Sources::Nobody, vec![Span::ALL]);
            (cursor.includes_dead, cursor.page_rows) = (true, 1);
            if matches!(cursor.next(host).await, Ok(None)) {
                found.push(collection.id);
            }
        }
    };
    future::or(search, host.sleep(PATIENCE)).await;
    found
}

impl HealthSurvey {
    pub(super) fn keys(&self) -> Vec<Finding> {
        let hint = "Unless documents are to have a field of that very name, every write fails. Create the collection anew, with the computed value in a field of its own.";
        let finding = |id: &CollectionId| {
            let path = expression_in(self.cluster.collection(*id).ok()?)?;
            let collection = self.cluster.describe(*id);
            Some((
                format!(
                    "{collection} is empty, and its key or partition \"{path}\" looks like an expression"
                ),
                hint,
            ))
        };
        self.never_written.iter().filter_map(finding).collect()
    }

    pub(super) fn unusable_indexes(&self) -> Vec<Finding> {
        let hint = "It only slows writes, since no node stores the whole collection. Drop it, store the computed value in a field, and index that. Or give the collection as many replicas as there are nodes.";
        let finding = |UnusableIndex { collection, name, flaw }: &UnusableIndex| {
            let collection = self.cluster.describe(*collection);
            (format!("no query can use index \"{name}\" of {collection}: {flaw}"), hint)
        };
        self.unusable_indexes.iter().map(finding).collect()
    }
}

pub struct UnusableIndex {
    pub collection: CollectionId,
    pub name: String,
    pub flaw: String,
}
