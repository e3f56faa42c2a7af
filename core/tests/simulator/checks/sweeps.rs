//! Checks that the sweeper waits for a parent to stay gone, logs what it removes, and never
//! overrides a user's write.

use std::collections::BTreeSet;
use std::rc::Rc;

use ring_core::cluster::placement::Placement;
use ring_core::cluster::state::{CollectionId, HiddenKind};
use ring_core::document::json::Json;
use ring_core::document::merge::Base;
use ring_core::document::version::{Micros, NodeId, Version, micros};
use serde_json::Value;

use super::purges::died_at;
use crate::history::fields::{PARENT_FIELD, key_numbered, to_fields, version_of};
use crate::history::{
    Action, DocumentHistory, DocumentId, Effect, Fate, History, Promise, Stored, Tick, Work,
};
use crate::world::plan::Plan;

pub fn check(
    plan: &Plan,
    history: &History,
    id: DocumentId,
    broke: &mut impl FnMut(Promise, Tick, String),
) {
    let child = &history.documents[&id];
    for Stored { tick, copy, .. } in &child.stored {
        let is_removed = copy.versions.removed_at().is_some();
        if is_removed && !child.was_swept(*tick, |field| version_of(&copy.versions, field)) {
            broke(Promise::UsersWin, *tick, format!("{copy:?} hides a write that no sweep saw"));
        }
    }
    for work in &child.background {
        let parent = match work.action {
            Action::Removal(_) => to_fields(&work.copy.content).get(PARENT_FIELD).copied(),
            Action::Cut(version) => child.users_value(PARENT_FIELD, version),
            Action::Migration(_) => continue,
        };
        // Its node had installed the collection's drop, so there is no rule left to judge it by.
        if work.cluster.collection(id.0).is_ok()
            && let Err(what) = (Sweep { plan, history, id, work }).judge(parent)
        {
            broke(Promise::SweepsAreSafe, work.tick, format!("swept, though {what}"));
        }
    }
}

struct Sweep<'a> {
    plan: &'a Plan,
    history: &'a History,
    id: DocumentId,
    work: &'a Work,
}

/// A time throughout which one replica had no living copy of a document.
struct Absence {
    since: Micros,
    until: Micros,
    /// The latest base that it has held.
    base: Option<Version>,
}

impl Sweep<'_> {
    fn judge(&self, parent: Option<u64>) -> Result<(), String> {
        let (cluster, number) = (&self.work.cluster, parent.ok_or("it names no parent")?);
        let child = cluster.collection(self.id.0).unwrap();
        let reference = child.references.first().ok_or("there is no rule")?;
        let parents = cluster.with_origin(reference.parent).unwrap().id;
        let (key, never_written) = (key_numbered(number), DocumentHistory::default());
        let parent = self.history.documents.get(&(parents, key)).unwrap_or(&never_written);

        let records = |kind| {
            let all =
                self.history.hidden_collections.get(&cluster.hidden(kind, child.origin).unwrap());
            all.into_iter().flatten().filter(|(stored, _)| stored.tick < self.work.tick)
        };
        let logged = records(HiddenKind::Log).filter(|(_, entry)| self.is_logged_by(entry, number));
        let holders: BTreeSet<NodeId> = logged.map(|(stored, _)| stored.node).collect();
        let log = cluster.hidden(HiddenKind::Log, child.origin).unwrap();
        let replicas = self.placements(log).filter_map(|it| it.lists().iter().map(Vec::len).min());
        if Some(holders.len()) < replicas.min() {
            return Err(format!("only {} replicas of the log have it", holders.len()));
        }

        let mut notes =
            records(HiddenKind::Notes).filter(|(_, n)| n["parent"] == key.id.to_string());
        let (first_note, _) = notes.next().ok_or("its parent was never noted")?;
        let puts = parent.writes.iter().filter(|write| {
            matches!(write.intent.effect, Effect::Put(_))
                && matches!(write.fate, Fate::Acknowledged(tick) if tick < first_note.tick)
        });
        // A node that joined after a purge never had what was purged.
        let moved = parent.purged.iter().filter(|it| it.placement_epoch != cluster.placement_epoch);
        let forgotten = moved.filter_map(|purge| purge.copy.versions.base_version()).max();
        let awaited = puts.map(|put| put.version).max().filter(|&put| Some(put) > forgotten);
        let was_gone = |&node: &NodeId| {
            self.absences(parent, node).iter().any(|absence| self.suffices(absence, awaited))
        };
        if self.placements(parents).any(|placement| placement.replicas(&key).iter().all(was_gone)) {
            Ok(())
        } else {
            Err(format!("{} was not gone for long from all its replicas", key.id))
        }
    }

    /// The placements under which the sweeper's second check of the parent may have run: all since
    /// the round in which it read the child.
    fn placements(&self, collection: CollectionId) -> impl Iterator<Item = Rc<Placement>> {
        let mut seen = BTreeSet::new();
        let installed = self.history.installed.iter().filter(|(tick, _)| *tick < self.work.tick);
        let clusters = [&self.work.cluster].into_iter().chain(installed.map(|(_, it)| it));
        clusters
            .filter(|it| it.id == self.work.cluster.id && it.watermark.round >= self.work.round)
            .filter(move |it| it.collection(collection).is_ok() && seen.insert(it.placement_epoch))
            .filter_map(move |it| it.placement(collection).ok())
    }

    fn is_logged_by(&self, entry: &Value, parent: u64) -> bool {
        let mut before = to_fields(&self.work.copy.content);
        before.insert(PARENT_FIELD.into(), parent);
        entry["id"] == self.id.1.id.to_string()
            && to_fields(&Json::of_record(&entry["doc"])) == before
    }

    /// Whether this absence of the parent justifies the sweep. `awaited` is a put that was
    /// acknowledged before the sweeper's first check, so a replica that lacks it is only behind.
    fn suffices(&self, absence: &Absence, awaited: Option<Version>) -> bool {
        let Some(rule) = self.plan.rule else { return false };
        let grace = if absence.base.is_some() { Some(rule.grace) } else { rule.missing_grace };
        let has_lasted =
            |grace| self.plan.bad_clocks || absence.since + micros(grace) <= absence.until;
        // The second check follows the reading of the child.
        let round_began = self.history.rounds.get(&self.work.round).copied().unwrap_or(0);
        grace.is_some_and(has_lasted) && absence.until >= round_began && absence.base >= awaited
    }

    fn absences(&self, parent: &DocumentHistory, node: NodeId) -> Vec<Absence> {
        let (mut ended, mut since, mut base) = (Vec::new(), Some(0), None);
        let copies = parent.stored.iter().filter(|it| it.node == node && it.tick < self.work.tick);
        let mut drops = parent.dropped.iter().filter(|it| it.node == node).peekable();
        for Stored { tick, time, copy, .. } in copies {
            // A node that gave the slot up and takes it back has had no copy meanwhile.
            while let Some(dropped) = drops.next_if(|dropped| dropped.tick < *tick) {
                since = Some(dropped.time.min(since.unwrap_or(Micros::MAX)));
            }
            let death = died_at(self.plan, parent, copy, *tick);
            // A delete's stamp may be ahead of the true time.
            let is_deleted = matches!(copy.versions.base, Some(Base::Delete(_)));
            let death = death.map(|at| if is_deleted { *time } else { at.max(*time) });
            let was_gone = since.filter(|since| since <= time);
            if death != Some(*time) || was_gone.is_none() {
                ended.extend(was_gone.map(|since| Absence { since, until: *time, base }));
                since = death;
            }
            base = base.max(copy.versions.base_version());
        }
        let until = self.work.time;
        ended.extend(since.filter(|&since| since <= until).map(|since| Absence {
            since,
            until,
            base,
        }));
        ended
    }
}
