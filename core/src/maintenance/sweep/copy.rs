//! Updates the fields that children copy from their parents, for each page that `examine` handles.
//!
//! Copies are written as background work, so they lose to any later write by a user.

use std::collections::{BTreeMap, BTreeSet};

use super::{Rule, SweepCounts, Sweeper};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::coordinator::documents::check_size;
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::WRITE_BATCH_BYTES;
use crate::coordinator::scan::Cursor;
use crate::document::json::{Json, Lookup};
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::version::NEVER;
use crate::ports::host::Host;

impl<H: Host> Sweeper<'_, H> {
    /// Refreshes the children in `families`, which are grouped by their parent's key and were read
    /// in `round`. A copied value may be large and its children many, so parents are read a page at
    /// a time, and children are written one write batch at a time.
    pub(super) async fn copy(
        &self,
        rule: &Rule,
        families: BTreeMap<Key, Vec<(Key, &Document)>>,
        round: u64,
        counts: &mut SweepCounts,
    ) -> Result<(), Error> {
        let keys = families.keys().copied();
        let mut parents = Cursor::of_keys(rule.parent, Level::All, Sources::Nearest, keys);
        parents.includes_dead = false;
        let (mut writes, mut bytes) = (Vec::new(), 0);
        while let Some((key, parent)) = parents.next(self.host).await? {
            let copied = rule.reference.copied_from(&parent.content);
            for (key, child) in &families[&key] {
                let Some(refreshed) = self.refreshed(child, &copied) else { continue };
                bytes += refreshed.bytes();
                writes.push((*key, refreshed));
                if bytes >= WRITE_BATCH_BYTES {
                    self.write(rule, round, &std::mem::take(&mut writes), counts).await?;
                    bytes = 0;
                }
            }
        }
        self.write(rule, round, &writes, counts).await
    }

    /// The child with the `copied` values written in. `None` if it has them already, or they would
    /// make it too large. A field that the parent lacks is left alone, or one misspelt path would
    /// strip that field from a whole collection.
    fn refreshed(&self, child: &Document, copied: &Json) -> Option<Document> {
        let wanted = child.content.graft(copied, &copied.field_names().collect::<BTreeSet<_>>());
        let mut names = child.content.changed_in(&wanted);
        // Skip fields with operations: those would apply on top, and change the parent's value.
        names.retain(|name| !child.versions.has_operations_within(name));
        if names.is_empty() || check_size(&wanted, &child.content).is_err() {
            return None;
        }
        // A user's write into a copied object must not keep it an object when the parent's is none.
        let (stamp, values) = (self.stamp_above(child), Lookup::new(&wanted));
        let held = names.iter().filter(|name| child.holds_as_object(name, &values));
        let child = child.clone().collapsed(stamp, &held.cloned().collect(), NEVER);
        Some(child.rewritten(stamp, &names, &wanted))
    }
}
