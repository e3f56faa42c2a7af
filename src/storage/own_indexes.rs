//! Defines the indexes that references need: a GIN index on each child's parent ids, and one on
//! `written_at` for each parent that fields are copied from. The job worker builds and drops them
//! like users' indexes, and `storage::maintenance` searches them. A search must use the same
//! expression, [`parents_in`], or Postgres would not match the index.

use std::collections::BTreeSet;

use pgrx::pg_extern;
use ring_core::cluster::reference::ParentLink;
use ring_core::cluster::state::{CollectionId, Index, IndexDefinition, State};
use ring_core::stored::Stored;

use crate::pg::jsonb::JsonbArgument;
use crate::pg::sql_id;
use crate::runtime::error::OrRaise;

/// The job id of the index on `written_at`. No real job has it, because the first epoch declares
/// nothing.
pub(super) const WRITING_INDEX: u64 = 1;

pub fn of(state: &State) -> Vec<(CollectionId, Index)> {
    let index = |job, columns| Index {
        job,
        name: String::new(),
        definition: IndexDefinition { columns, predicate: None },
    };
    let references = state.collections.iter().flat_map(|child| &child.references);
    let copied_from: BTreeSet<CollectionId> =
        references.filter(|each| !each.copy.is_empty()).map(|each| each.parent).collect();
    let mut all = Vec::new();
    for collection in &state.collections {
        for reference in &collection.references {
            let columns =
                format!("USING gin ({}) WITH (fastupdate = off)", parents_in(&reference.link));
            all.push((collection.id, index(reference.id, columns)));
        }
        if copied_from.contains(&collection.origin) {
            all.push((collection.id, index(WRITING_INDEX, "(written_at, token, id)".into())));
        }
    }
    all
}

/// The SQL expression for the parent ids that a document refers to. The link is hex-encoded, so
/// that none of the user's text is in the SQL.
pub(super) fn parents_in(link: &ParentLink) -> String {
    format!("ring_store.parent_ids(doc, decode('{:x}', 'hex'))", link.to_stored())
}

#[pg_extern]
fn parent_ids(doc: JsonbArgument, link: &[u8]) -> Vec<pgrx::Uuid> {
    let (link, doc) = (ParentLink::from_stored(link).or_raise(), doc.to_stored_document());
    link.mentions(&doc).into_iter().flat_map(|mention| mention.ids).map(sql_id).collect()
}
