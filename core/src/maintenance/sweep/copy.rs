//! Brings the fields that children copy from their parents up to date.

use std::collections::{BTreeMap, BTreeSet};

use super::{Rule, SweepCounts, Sweeper};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::coordinator::documents::check_size;
use crate::coordinator::read::Sources;
use crate::coordinator::replicate::WRITE_BATCH_BYTES;
use crate::coordinator::scan::Cursor;
use crate::document::json::Json;
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::ports::host::Host;

impl<H: Host> Sweeper<'_, H> {
    /// `families` has the children, which were read in `round`, by their parent's key. A copied value
    /// may be large and its children many, so both pass through a write batch at a time.
    pub(super) async fn copy(
        &self,
        rule: &Rule,
        families: BTreeMap<Key, Vec<(Key, &Document)>>,
        round: u64,
        tally: &mut SweepCounts,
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
                    self.write(rule, round, &std::mem::take(&mut writes), tally).await?;
                    bytes = 0;
                }
            }
        }
        self.write(rule, round, &writes, tally).await
    }

    /// None if the child has these values, or they would make it too large. A field that the parent
    /// lacks is left alone, or one misspelt path would strip a whole collection of it.
    fn refreshed(&self, child: &Document, copied: &Json) -> Option<Document> {
        let wanted = child.content.graft(copied, &copied.field_names().collect::<BTreeSet<_>>());
        let mut names = child.content.changed_in(&wanted);
        // Writing under operations would not give the parent's value.
        names.retain(|name| !child.versions.operations.contains_key(name));
        (!names.is_empty() && check_size(&wanted, &child.content).is_ok())
            .then(|| child.clone().rewritten(self.stamp_above(child), &names, &wanted))
    }
}
