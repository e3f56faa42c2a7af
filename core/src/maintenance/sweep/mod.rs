//! The sweeper, which takes the place of `ON DELETE CASCADE`. The maintenance worker, the purge and
//! `ring.sweep` call it.
//!
//! A parent that is gone from all its replicas, and has children, gets a note. When the note's
//! grace period is over and a round of the GC watermark has ended, parent and children are read
//! from all their replicas again. If the parent is unchanged, each child is saved in the log, and
//! then changed as background work, which loses to any write by a user. Notes and log are
//! replicated, so any node can go on where another stopped.
//!
//! [`SweepProgress`] follows parents as they die or change. A [`Pass`] reads every child, and so
//! finds the rest: children written after their parent died, and those whose parent never existed.

mod copy;
mod examine;
pub mod log;
mod notes;
pub mod parents;
pub mod undo;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uuid::Uuid;

use super::search::{self, Children, Timeline};
use super::watermark::{self, Clocks};
use super::{Pace, afresh};
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::{Action, Reference};
use crate::cluster::state::{Cluster, CollectionId, HiddenKind};
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::document::key::{Key, Span};
use crate::document::version::Micros;
use crate::ports::host::Host;
use crate::ports::task_store::Policy;
use crate::protocol::maintenance::SearchOrder;
use notes::{Note, Notes};

const PARENTS_PER_SEARCH: usize = 1000;
/// Bounds the due notes that wait in memory for one round of the GC watermark.
const NOTES_PER_ROUND: usize = 20_000;

/// A reference, with the collections that it involves.
#[derive(Clone)]
pub struct Rule {
    pub reference: Reference,
    /// The id that the child collection was created with, which truncating does not change.
    pub origin: CollectionId,
    child: CollectionId,
    parent: CollectionId,
    notes: CollectionId,
    log: CollectionId,
}

impl Rule {
    pub fn all(state: &Cluster) -> Vec<Rule> {
        let each = state.collections.iter().flat_map(|c| c.references.iter().map(move |r| (c, r)));
        each.filter_map(|(child, reference)| {
            Some(Rule {
                reference: reference.clone(),
                origin: child.origin,
                child: child.id,
                parent: state.with_origin(reference.parent).ok()?.id,
                notes: state.hidden(HiddenKind::Notes, child.origin)?,
                log: state.hidden(HiddenKind::Log, child.origin)?,
            })
        })
        .collect()
    }

    /// The rules that may change a document now: not paused, and doing more than reporting.
    pub fn in_force(state: &Cluster) -> Vec<Rule> {
        let can_act = |rule: &Rule| rule.removes() || !rule.reference.copy.is_empty();
        Rule::all(state)
            .into_iter()
            .filter(|rule| can_act(rule) && rule.applies_in(state))
            .collect()
    }

    fn removes(&self) -> bool {
        self.reference.action != Action::Report
    }

    /// False once the reference is dropped, or sweeping of its collection is paused.
    fn applies_in(&self, state: &Cluster) -> bool {
        state.collection(self.child).is_ok_and(|child| {
            !child.is_sweep_paused && child.references.iter().any(|r| r.id == self.reference.id)
        })
    }
}

/// The outcome of examining some children.
#[derive(Default)]
struct SweepCounts {
    changed: u64,
    /// The parents that are gone, and have a child that is yet to be dealt with.
    unfinished: BTreeSet<Uuid>,
}

/// What [`Sweeper::sweep_due`] changed, and what it left for later.
pub struct SweepResult {
    pub changed: u64,
    /// The time until the next note is due, if any is waiting.
    pub wait: Option<Duration>,
    /// The origins of the collections that had notes, whether waiting or due.
    pub unfinished: BTreeSet<CollectionId>,
}

/// For each reference, the time up to which its parents' deaths and changes have been handled. It
/// is kept only in memory, since starting from zero finds the same parents again.
#[derive(Default)]
pub struct SweepProgress(BTreeMap<u64, Micros>);

impl SweepProgress {
    pub fn keep_only(&mut self, rules: &[Rule]) {
        let kept: BTreeSet<u64> = rules.iter().map(|rule| rule.reference.id).collect();
        self.0.retain(|id, _| kept.contains(id));
    }
}

/// One scan of all of a rule's children. It begins at a random token, so that passes which restarts
/// cut short still cover the whole ring between them.
pub struct Pass(Vec<Cursor>);

impl Pass {
    pub fn new(host: &impl Host, rule: &Rule) -> Pass {
        let start = Key { token: host.random().cast_signed(), ..Key::MAX };
        let spans = Span::ALL.up_to(start).into_iter().chain(Span::ALL.after(start));
        Pass(
            spans
                .map(|span| Cursor::new(rule.child, Level::All, Sources::Nearest, vec![span]))
                .collect(),
        )
    }
}

pub struct Sweeper<'a, H> {
    pub host: &'a H,
    pub clocks: Clocks,
    pub policy: Policy,
    pub pace: Pace,
}

impl<'a, H: Host> Sweeper<'a, H> {
    /// Fails unless every node is up.
    pub async fn new(host: &'a H, policy: Policy, pace: Pace) -> Result<Self, Error> {
        Ok(Sweeper { host, clocks: Clocks::read(host).await?, policy, pace })
    }

    /// Examines the next page of a pass, and returns how many children had copied fields refreshed.
    /// `None` at the end, or once the rule is paused or dropped. After a failure the pass can go
    /// on.
    pub async fn pass_on(&self, rule: &Rule, pass: &mut Pass) -> Result<Option<u64>, Error> {
        let mut counts = SweepCounts::default();
        while let Some(cursor) = pass.0.last_mut().filter(|_| rule.applies_in(&self.host.cluster()))
        {
            if self.visit_page(rule, cursor, &Notes::new(), &mut counts).await? {
                return Ok(Some(counts.changed));
            }
            pass.0.pop();
        }
        Ok(None)
    }

    /// Examines the children of the parents that have died or changed since the times in `watch`,
    /// and advances those times. Returns how many children were changed.
    pub async fn catch_up(
        &mut self,
        rules: &[Rule],
        watch: &mut SweepProgress,
    ) -> Result<u64, Error> {
        let timelines = |rule: &Rule, since, until| {
            let orders = [
                (SearchOrder::Death, rule.removes()),
                (SearchOrder::Writing, !rule.reference.copy.is_empty()),
            ];
            let parent = rule.parent;
            let wanted = orders.into_iter().filter(|(_, is_wanted)| *is_wanted);
            wanted.map(move |(order, _)| Timeline::new(parent, order, since, until))
        };
        let (mut has_news, reach) = (false, self.clocks.reach(self.host.cluster().watermark));
        for rule in rules {
            let since = *watch.0.entry(rule.reference.id).or_default();
            for mut timeline in timelines(rule, since, reach) {
                has_news = has_news || timeline.next(self.host).await?.is_some();
            }
        }
        if !has_news {
            return Ok(0);
        }
        // End a round first, or a write could still arrive in a span of time that counts as
        // handled.
        let until = self.await_watermark().await?;
        let mut counts = SweepCounts::default();
        for rule in rules {
            for mut timeline in timelines(rule, watch.0[&rule.reference.id], until) {
                while let Some(keys) = self.pace.step(self.host, timeline.next(self.host)).await? {
                    let parents: Vec<Uuid> = keys.iter().map(|key| key.id).collect();
                    self.visit_children(rule, &parents, &Notes::new(), &mut counts).await?;
                    counts.unfinished.clear();
                }
            }
            watch.0.insert(rule.reference.id, until);
        }
        Ok(counts.changed)
    }

    /// Acts on the notes that are due, in the collections with these origins.
    pub async fn sweep_due(&mut self, origins: &[CollectionId]) -> Result<SweepResult, Error> {
        let mut sweep_result = SweepResult { changed: 0, wait: None, unfinished: BTreeSet::new() };
        let (cluster, mut due) = (self.host.cluster(), Vec::new());
        let rules = Rule::all(&cluster);
        for hidden in origins.iter().filter_map(|&origin| cluster.hidden(HiddenKind::Notes, origin))
        {
            let mut cursor = Cursor::new(hidden, Level::All, Sources::Nearest, vec![Span::ALL]);
            while let Some(batch) = self.pace.step(self.host, cursor.next_batch(self.host)).await? {
                let mut void = Vec::new();
                for note in batch.values().filter_map(|stored| stored.content.to_record::<Note>()) {
                    let rule = rules.iter().find(|rule| rule.reference.id == note.reference);
                    match (rule, note.wait(&self.clocks, self.host.now())) {
                        // The note's reference may be newer than this node's cluster state.
                        (None, _) if note.reference > cluster.epoch => {}
                        (None, _) | (_, None) => void.push(note),
                        (Some(rule), _) if !rule.applies_in(&cluster) => {}
                        (Some(rule), Some(wait)) => {
                            sweep_result.unfinished.insert(rule.origin);
                            if wait.is_zero() {
                                due.push((rule, note));
                            } else {
                                sweep_result.wait =
                                    Some(wait.min(sweep_result.wait.unwrap_or(wait)));
                            }
                        }
                    }
                }
                afresh(async || notes::remove(self.host, hidden, void.iter()).await).await?;
                if due.len() >= NOTES_PER_ROUND {
                    sweep_result.changed += self.act(std::mem::take(&mut due)).await?;
                }
            }
        }
        sweep_result.changed += self.act(due).await?;
        Ok(sweep_result)
    }

    async fn act(&mut self, due: Vec<(&Rule, Note)>) -> Result<u64, Error> {
        if due.is_empty() {
            return Ok(0);
        }
        self.await_watermark().await?;
        let mut by_rule = BTreeMap::<u64, (&Rule, Notes)>::new();
        for (rule, note) in due {
            let (_, notes) = by_rule.entry(rule.reference.id).or_insert((rule, Notes::new()));
            notes.insert(note.parent, note);
        }
        let mut changed = 0;
        for (rule, notes) in by_rule.into_values() {
            let mut counts = SweepCounts::default();
            let parents: Vec<Uuid> = notes.keys().copied().collect();
            self.visit_children(rule, &parents, &notes, &mut counts).await?;
            let finished = notes.values().filter(|note| !counts.unfinished.contains(&note.parent));
            afresh(async || notes::remove(self.host, rule.notes, finished.clone()).await).await?;
            changed += counts.changed;
        }
        Ok(changed)
    }

    /// Takes out of `dead` the parents whose tombstones must not be purged yet, because they have
    /// children to sweep. Without its tombstone, a deleted parent would look as if it had never
    /// existed.
    pub(super) async fn keep_out_parents(
        &self,
        collection: CollectionId,
        dead: &mut BTreeSet<Key>,
    ) -> Result<(), Error> {
        let rules = Rule::all(&self.host.cluster());
        for rule in rules.iter().filter(|rule| rule.parent == collection && rule.removes()) {
            let noted = notes::of(self.host, rule, dead.iter().map(|key| key.id)).await?;
            dead.retain(|key| !noted.contains_key(&key.id));
            let mut counts = SweepCounts::default();
            let parents: Vec<Uuid> = dead.iter().map(|key| key.id).collect();
            self.visit_children(rule, &parents, &Notes::new(), &mut counts).await?;
            dead.retain(|key| !counts.unfinished.contains(&key.id));
        }
        Ok(())
    }

    async fn await_watermark(&mut self) -> Result<Micros, Error> {
        let watermark;
        (watermark, self.clocks) = watermark::advance(self.host, 1).await?;
        Ok(watermark.time)
    }

    async fn visit_children(
        &self,
        rule: &Rule,
        parents: &[Uuid],
        due: &Notes,
        counts: &mut SweepCounts,
    ) -> Result<(), Error> {
        let mut groups: Vec<&[Uuid]> = parents.chunks(PARENTS_PER_SEARCH).collect();
        while let Some(group) = groups.pop() {
            let search = search::children(self.host, rule.child, rule.reference.id, group);
            match self.pace.step(self.host, search).await? {
                Children::These(keys) => {
                    self.visit(rule, keys.into_iter().map(Span::of).collect(), due, counts).await?
                }
                Children::TooMany if group.len() > 1 => {
                    groups.extend(group.chunks(group.len().div_ceil(2)))
                }
                // No index, or too many children: scan them all, which covers the other groups too.
                _ => return self.visit(rule, vec![Span::ALL], due, counts).await,
            }
        }
        Ok(())
    }

    async fn visit(
        &self,
        rule: &Rule,
        spans: Vec<Span>,
        due: &Notes,
        counts: &mut SweepCounts,
    ) -> Result<(), Error> {
        let mut cursor = Cursor::new(rule.child, Level::All, Sources::Nearest, spans);
        while self.pace.step(self.host, self.visit_page(rule, &mut cursor, due, counts)).await? {}
        Ok(())
    }

    /// Examines the cursor's next page, and reads it again if the GC watermark outdates the first
    /// read. False at the end.
    async fn visit_page(
        &self,
        rule: &Rule,
        cursor: &mut Cursor,
        due: &Notes,
        counts: &mut SweepCounts,
    ) -> Result<bool, Error> {
        let Some(children) = cursor.next_batch(self.host).await? else { return Ok(false) };
        let spans: Vec<Span> = children.keys().copied().map(Span::of).collect();
        let mut first_reading = Some((children, cursor.round));
        afresh(async || {
            let (children, round) = match first_reading.take() {
                Some(reading) => reading,
                None => {
                    let round = self.host.cluster().watermark.round;
                    let again =
                        Cursor::new(rule.child, Level::All, Sources::Nearest, spans.clone());
                    (again.collect(self.host).await?, round)
                }
            };
            self.examine(rule, children, round, due, counts).await
        })
        .await?;
        Ok(true)
    }
}

/// Applies the rules of the collections with these origins until nothing more changes. It does not
/// wait for notes whose grace period is still running. Returns how many changes it made.
pub async fn now(host: &impl Host, origins: &[CollectionId], policy: Policy) -> Result<u64, Error> {
    let mut sweeper = Sweeper::new(host, policy, Pace::AT_ONCE).await?;
    let mut rules = Rule::in_force(&host.cluster());
    rules.retain(|rule| origins.contains(&rule.origin));
    // The passes find every parent that died before them, so only later deaths need following.
    let began = sweeper.clocks.earliest();
    let mut watch = SweepProgress(rules.iter().map(|rule| (rule.reference.id, began)).collect());
    let mut changed = 0;
    for rule in &rules {
        let mut pass = Pass::new(host, rule);
        while let Some(copied) = sweeper.pass_on(rule, &mut pass).await? {
            changed += copied;
        }
    }
    loop {
        let reaped = sweeper.sweep_due(origins).await?.changed;
        if reaped == 0 {
            return Ok(changed);
        }
        sweeper.clocks = Clocks::read(host).await?;
        changed += reaped + sweeper.catch_up(&rules, &mut watch).await?;
    }
}
