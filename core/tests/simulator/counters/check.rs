//! Judges what was read and stored by the fate of each operation.

use ring_core::document::json::Json;

use super::{Field, Reading, Record, Step};
use crate::checks::documents::is_majority;
use crate::history::{DocumentId, Fate, Promise, Tick, Violation};
use crate::world::World;

/// At quorum, a read has all that was acknowledged or read at quorum before it began.
pub fn readings(world: &World, id: DocumentId, record: &Record) {
    for field in Field::EACH {
        let judge =
            Judge { world, id, field, steps: record.steps.get(&field).map_or(&[], |it| it) };
        let known_at = |step: &Step| match step.fate {
            Fate::Acknowledged(tick) if is_majority(step.level) => tick,
            _ => Tick::MAX,
        };
        let mut known: Vec<Tick> = judge.steps.iter().map(known_at).collect();
        for &Reading { level, began, ended, ref content } in &record.readings {
            let is_due = |number: usize| is_majority(level) && known[number] < began;
            let counted = judge.value(content, ended, Promise::FreshReads, is_due);
            for number in counted.into_iter().filter(|_| is_majority(level)) {
                known.get_mut(number).into_iter().for_each(|tick| *tick = ended.min(*tick));
            }
        }
    }
}

/// Once they have converged, all replicas have all that was acknowledged or read at quorum.
pub fn copies(world: &World, id: DocumentId, record: &Record) {
    let (placement, tick) =
        (world.latest().unwrap().placement(id.0).unwrap(), world.executor.serial());
    let content_on =
        |&node| Some(world.node_of(node)?.disk.borrow().copies.get(&id)?.content.clone());
    let contents: Vec<_> = placement.replicas(&id.1).iter().map(content_on).collect();
    if contents
        .iter()
        .any(|it| it.as_ref().map(Json::fields) != contents[0].as_ref().map(Json::fields))
    {
        world.broke(Promise::Convergence, Some(id), format!("one version has {contents:?}"));
    }
    for (&field, steps) in &record.steps {
        let mut is_due: Vec<_> =
            steps.iter().map(|it| matches!(it.fate, Fate::Acknowledged(_))).collect();
        for reading in record.readings.iter().filter(|reading| is_majority(reading.level)) {
            for number in field.counted_in(&reading.content) {
                is_due.get_mut(number).into_iter().for_each(|is_due| *is_due = true);
            }
        }
        let content = contents[0].clone().unwrap_or_default();
        Judge { world, id, field, steps }
            .value(&content, tick, Promise::Durability, |it| is_due[it]);
    }
}

struct Judge<'a> {
    world: &'a World,
    id: DocumentId,
    field: Field,
    steps: &'a [Step],
}

impl Judge<'_> {
    /// Returns the operations that counted. One that is due and did not breaks `if_missing`.
    fn value(
        &self,
        content: &Json,
        tick: Tick,
        if_missing: Promise,
        is_due: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let counted = self.field.counted_in(content);
        let is_refused =
            |&&number: &&usize| self.steps.get(number).is_none_or(|it| it.fate == Fate::Refused);
        let is_missing =
            |&number: &usize| is_due(number) && counted.binary_search(&number).is_err();
        let faults = [
            (
                counted.windows(2).find(|it| it[0] == it[1]).map(|it| it[0]),
                Promise::CountsOnce,
                "counts twice",
            ),
            (counted.iter().find(is_refused).copied(), Promise::Atomicity, "counts"),
            ((0..self.steps.len()).find(is_missing), if_missing, "is missing"),
        ];
        for (number, promise, what) in faults {
            let Some(number) = number else { continue };
            let what = format!("{:?} {number} {what}: {:?}", self.field, self.steps.get(number));
            self.world.history().violations.push(Violation {
                promise,
                document: Some(self.id),
                tick,
                what,
            });
        }
        counted
    }
}
