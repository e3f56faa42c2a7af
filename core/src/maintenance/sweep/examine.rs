//! Applies one rule to one page of children. Every walk of the [`Sweeper`] ends up here.
//!
//! A child is swept only if its parent is still gone in the version that a due note recorded. Its
//! log entry is on all replicas before the child changes, so that the sweep can be undone.

use std::collections::{BTreeMap, BTreeSet};

use super::log::{self, LogEntry};
use super::notes::{self, Notes};
use super::parents::{Fate, Gone, Parents};
use super::{Rule, SweepCounts, Sweeper};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::{Action, Mention, Reference};
use crate::coordinator::replicate::{write_all, write_batches};
use crate::document::key::Key;
use crate::document::merge::Document;
use crate::document::version::{Stamp, micros};
use crate::ports::host::Host;

/// A child's mention of a parent that is gone.
pub(super) struct Suspect<'a> {
    pub child: Key,
    pub mention: &'a Mention<'a>,
    pub gone: Gone,
}

impl<H: Host> Sweeper<'_, H> {
    /// Sweeps the children whose missing parent has a note in `due`, notes the other parents that
    /// are gone, and refreshes copied fields. The children were read in `round`.
    pub(super) async fn examine(
        &self,
        rule: &Rule,
        children: BTreeMap<Key, Document>,
        round: u64,
        due: &Notes,
        counts: &mut SweepCounts,
    ) -> Result<(), Error> {
        let (host, reference) = (self.host, &rule.reference);
        let each = children.iter().flat_map(|(&key, child)| {
            reference.link.mentions(&child.content).into_iter().map(move |mention| (key, mention))
        });
        let each: Vec<(Key, Mention)> = each.collect();
        let mentions = each.iter().map(|(_, mention)| mention);
        let parents =
            Parents::read(host, rule, Level::All, self.clocks.earliest(), mentions).await?;

        let (mut suspects, mut families) = (Vec::new(), BTreeMap::<Key, Vec<_>>::new());
        for (child, mention) in &each {
            match parents.fate_of(mention) {
                Fate::Alive(parent) if !reference.copy.is_empty() => {
                    families.entry(parent).or_default().push((*child, &children[child]))
                }
                Fate::Gone(gone)
                    if rule.removes() && notes::grace(reference, gone.reason).is_some() =>
                {
                    suspects.push(Suspect { child: *child, mention, gone })
                }
                _ => {}
            }
        }
        log::leave_out_spared(host, rule, &mut suspects).await?;
        let applies = rule.applies_in(&host.cluster());
        let is_due = |suspect @ Suspect { child, gone, .. }: &Suspect| {
            applies
                && due.get(&gone.parent).is_some_and(|note| note.is_of(gone))
                && !awaits_fold(reference, &children[child], suspect)
        };
        let (doomed, waiting): (Vec<_>, Vec<_>) = suspects.into_iter().partition(is_due);
        counts.unfinished.extend(waiting.iter().map(|suspect| suspect.gone.parent));
        // Keep the note where the field has operations: one of them may bring the mention back, and
        // a fold that is under way may undo the removal.
        let in_question =
            doomed.iter().filter(|it| is_cut_under_operations(reference, &children[&it.child]));
        counts.unfinished.extend(in_question.map(|suspect| suspect.gone.parent));
        if !applies {
            return Ok(());
        }
        notes::add(host, rule, &self.clocks, waiting.iter().map(|suspect| &suspect.gone)).await?;

        let (mut entries, mut writes) = (Vec::new(), Vec::new());
        for suspects in doomed.chunk_by(|one, next| one.child == next.child) {
            let (key, child) = (suspects[0].child, &children[&suspects[0].child]);
            let stamp = self.stamp_above(child);
            let swept_at = self.clocks.at_most(host.now());
            let entry = LogEntry::new(rule, child, suspects, swept_at);
            let kept_until = swept_at.saturating_add(micros(self.policy.log_retention));
            entries.extend(entry.stored(host, child, kept_until));
            writes.push((key, self.swept(rule, child, suspects, stamp)));
        }
        write_all(host, rule.log, Level::All, round, &entries).await?;
        self.write(rule, round, &writes, counts).await?;
        self.copy(rule, families, round, counts).await
    }

    /// Writes changed children to all replicas. Each write batch is counted as soon as it is
    /// written, since a later batch may fail and have the page read again.
    pub(super) async fn write(
        &self,
        rule: &Rule,
        round: u64,
        children: &[(Key, Document)],
        counts: &mut SweepCounts,
    ) -> Result<(), Error> {
        for write_batch in write_batches(children, |(_, child)| child.bytes()) {
            write_all(self.host, rule.child, Level::All, round, write_batch).await?;
            counts.changed += write_batch.len() as u64;
        }
        Ok(())
    }

    fn swept(&self, rule: &Rule, child: &Document, suspects: &[Suspect], stamp: Stamp) -> Document {
        let (action, json_path) = (rule.reference.action, &rule.reference.link.json_path);
        if action == Action::Delete {
            return child.clone().removed(stamp.time);
        }
        let doomed: BTreeSet<&str> = suspects.iter().map(|each| each.mention.value).collect();
        let left =
            json_path.cut(&child.assigned_content(), action, &|value| doomed.contains(value));
        child.clone().rewritten(stamp, &[json_path.field().into()].into(), &left)
    }

    /// A timestamp above the child's last write. It is above the GC watermark too, so that no
    /// [`super::SweepProgress`] has already passed the write.
    pub(super) fn stamp_above(&self, child: &Document) -> Stamp {
        let cluster = self.host.cluster();
        self.host.stamp(cluster.me, child.versions.written_at().max(cluster.watermark.time))
    }
}

/// Whether the mention must be folded before it can be removed. The sweeper writes beneath a
/// field's operations, so it cannot remove a mention that one of those operations added.
fn awaits_fold(reference: &Reference, child: &Document, suspect: &Suspect) -> bool {
    let json_path = &reference.link.json_path;
    let is_under = || {
        json_path.values(&child.assigned_content()).iter().any(|it| it.0 == suspect.mention.value)
    };
    is_cut_under_operations(reference, child) && !is_under()
}

fn is_cut_under_operations(reference: &Reference, child: &Document) -> bool {
    reference.action != Action::Delete
        && child.versions.has_operations_within(reference.link.json_path.field())
}
