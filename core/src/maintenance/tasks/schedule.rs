//! Decides when the maintenance worker runs repairs, purges, folds and sweeps, and how fast.
//! [`super::tasks`] starts these loops. A failure ends none of them: it is recorded for
//! `ring.health`, and the work is tried again.
//!
//! Each node repairs its share of the ring. Purges, folds and sweeps need every member anyway, so
//! the first member runs them for all.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::round_robin::RoundRobin;
use crate::cluster::error::Error;
use crate::cluster::state::{Cluster, CollectionId, HiddenKind};
use crate::document::token::SLOTS;
use crate::document::version::NodeId;
use crate::maintenance::repair::Comparison;
use crate::maintenance::sweep::{Pass, Rule, SweepProgress, Sweeper};
use crate::maintenance::{Pace, fold, purge};
use crate::ports::host::Host;
use crate::ports::task_store::TaskStore;
use crate::protocol::report::{TaskKind, Trouble};

const URGENT: Pace = Pace(19.0);
const POLL: Duration = Duration::from_secs(1);

/// The pace for work that nobody is waiting for, and that keeps `nodes` nodes busy. At the default
/// interval it costs each under 1% of a core, and a shorter interval makes it faster.
fn routine(task_store: &impl TaskStore, nodes: usize) -> Pace {
    Pace(task_store.policy().interval.as_secs_f64() * 20.0 * nodes as f64)
}

/// Compares everything after a start, a commit in doubt or an overflow of the outbox, since each
/// may have left writes on some replicas and in no outbox.
pub async fn repair_at_once(host: &impl Host, task_store: &impl TaskStore) {
    let (mut repaired_doubts, mut tried) = (None, None);
    loop {
        let doubts = task_store.doubts();
        // Hints are a cheaper way to catch up than repair, so they get a head start.
        await_interval(host, task_store, None).await;
        let (dropped_hints, absent) = (task_store.dropped_hints(), absent(host));
        let repairable: Vec<_> =
            dropped_hints.iter().filter(|d| !absent.contains(&d.node)).copied().collect();
        // Until the absent nodes are back, a second pass among the same nodes would find nothing.
        let situation = Some((doubts, repairable, absent.clone()));
        if (repaired_doubts == Some(doubts) && dropped_hints.is_empty())
            || (!absent.is_empty() && tried == situation)
        {
            continue;
        }
        tried = situation;
        // Hurry if hints were dropped, since purges and sweeps wait until that record is cleared.
        let pace = if dropped_hints.is_empty() { URGENT } else { Pace::BRISK };
        let mut is_complete = true;
        for collection in &host.cluster().collections {
            let comparison = Comparison::new(collection.id, 0..SLOTS, task_store.policy());
            is_complete &=
                compare(host, task_store, TaskKind::UrgentRepair, comparison, || pace).await;
        }
        if is_complete {
            repaired_doubts = Some(doubts);
            task_store.clear_dropped_hints(&dropped_hints);
        }
    }
}

/// Compares, again and again, the slots of which this node is the first replica that is up.
pub async fn repair_routinely(host: &impl Host, task_store: &impl TaskStore) {
    loop {
        await_interval(host, task_store, None).await;
        let cluster = host.cluster();
        // Collections with the same number of copies share a placement.
        let mut shares = BTreeMap::<_, Vec<usize>>::new();
        for collection in &cluster.collections {
            let (Ok(placement), absent) = (cluster.placement(collection.id), absent(host)) else {
                continue;
            };
            let is_ours = |slot: &usize| {
                let replicas = &placement.lists()[placement.list_of_slot()[*slot]];
                replicas.len() > 1
                    && !placement.is_moving(*slot)
                    && replicas.iter().find(|node| !absent.contains(node)) == Some(&cluster.me)
            };
            let share = shares
                .entry((Rc::as_ptr(&placement), absent.clone()))
                .or_insert_with(|| (0..SLOTS).filter(is_ours).collect());
            let comparison =
                Comparison::new(collection.id, share.iter().copied(), task_store.policy());
            let pace = || routine(task_store, placement.lists()[0].len());
            compare(host, task_store, TaskKind::RoutineRepair, comparison, pace).await;
        }
        task_store.note_repair();
    }
}

/// Runs a comparison to its end, retrying failed steps. Returns whether every replica took part.
async fn compare(
    host: &impl Host,
    task_store: &impl TaskStore,
    task_kind: TaskKind,
    mut comparison: Comparison,
    pace: impl Fn() -> Pace,
) -> bool {
    let mut is_complete = true;
    loop {
        let absent = absent(host);
        is_complete &= absent.is_empty();
        comparison.follow(task_store.policy());
        let step = comparison.step(host, &absent, pace()).await;
        match noted(task_store, task_kind, step) {
            Some(true) => {}
            Some(false) => return is_complete,
            None => await_interval(host, task_store, None).await,
        }
    }
}

pub async fn purge(host: &impl Host, task_store: &impl TaskStore) {
    let (mut round_robin, mut ageing) = (RoundRobin::default(), purge::Ageing::default());
    loop {
        let cluster = await_turn(host, task_store, TaskKind::Purge, None).await;
        let all: Vec<CollectionId> = cluster.collections.iter().map(|c| c.id).collect();
        let due = round_robin.begin_turn(host, task_store, &all, |id| task_store.written_at(id));
        let work = async {
            if !due.is_empty() {
                ageing.purge(host, &due, task_store.policy(), Pace::BRISK).await?;
            }
            round_robin.end_turn(BTreeSet::new());
            Ok(())
        };
        noted(task_store, TaskKind::Purge, work.await);
    }
}

pub async fn fold(host: &impl Host, task_store: &impl TaskStore) {
    let mut round_robin = RoundRobin::default();
    loop {
        let cluster = await_turn(host, task_store, TaskKind::Fold, None).await;
        let all: Vec<CollectionId> = cluster.users_collections().map(|c| c.id).collect();
        let due = round_robin.begin_turn(host, task_store, &all, |id| task_store.written_at(id));
        let folded = fold::run(host, &due, Pace::BRISK).await;
        noted(task_store, TaskKind::Fold, folded.map(|busy| round_robin.end_turn(busy)));
    }
}

/// Follows parents as they die or change, and acts on the notes as they fall due.
pub async fn sweep_promptly(host: &impl Host, task_store: &impl TaskStore) {
    let (mut round_robin, mut watch, mut wait) =
        (RoundRobin::default(), SweepProgress::default(), None);
    loop {
        let cluster = await_turn(host, task_store, TaskKind::PromptSweep, wait).await;
        let mut all: Vec<CollectionId> = cluster.users_collections().map(|c| c.origin).collect();
        all.retain(|&origin| cluster.hidden(HiddenKind::Notes, origin).is_some());
        let written_at = |origin| {
            let references = &cluster.with_origin(origin).ok()?.references;
            let parents = references.iter().flat_map(|it| cluster.with_origin(it.parent));
            let watched = parents.map(|it| it.id).chain(cluster.hidden(HiddenKind::Notes, origin));
            watched.filter_map(|id| task_store.written_at(id)).max()
        };
        let origins = round_robin.begin_turn(host, task_store, &all, written_at);
        let work = async {
            if origins.is_empty() {
                return Ok(None);
            }
            let mut sweeper = Sweeper::new(host, task_store.policy(), Pace::BRISK).await?;
            let mut rules = Rule::in_force(&cluster);
            watch.keep_only(&rules);
            rules.retain(|rule| origins.contains(&rule.origin));
            sweeper.catch_up(&rules, &mut watch).await?;
            let sweep_result = sweeper.sweep_due(&origins).await?;
            round_robin.end_turn(sweep_result.unfinished);
            // The swept children may be parents themselves, so look again soon.
            Ok(if sweep_result.changed > 0 { Some(Duration::ZERO) } else { sweep_result.wait })
        };
        // Wait at least `POLL`, so that notes which fall due close together share one turn.
        wait = noted(task_store, TaskKind::PromptSweep, work.await)
            .flatten()
            .map(|wait| wait.max(POLL));
    }
}

pub async fn sweep_routinely(host: &impl Host, task_store: &impl TaskStore) {
    loop {
        let mut rules =
            Rule::in_force(&*await_turn(host, task_store, TaskKind::RoutineSweep, None).await);
        rules.sort_by_cached_key(|_| host.random());
        for rule in rules {
            let mut pass = Pass::new(host, &rule);
            loop {
                let step = async {
                    let sweeper = Sweeper::new(host, task_store.policy(), Pace::BRISK).await?;
                    sweeper.pass_on(&rule, &mut pass).await
                };
                match noted(
                    task_store,
                    TaskKind::RoutineSweep,
                    routine(task_store, 3).step(host, step).await,
                ) {
                    Some(Some(_)) => {}
                    Some(None) => break,
                    None => await_interval(host, task_store, None).await,
                }
            }
        }
    }
}

/// Records the outcome for `ring.health`, and returns `None` if the work failed. Work on a
/// collection that was dropped meanwhile counts as done.
pub(super) fn noted<T: Default>(
    task_store: &impl TaskStore,
    task_kind: TaskKind,
    result: Result<T, Error>,
) -> Option<T> {
    let result = match result {
        Err(Error::CollectionDropped) => Ok(T::default()),
        result => result,
    };
    task_store.note(task_kind, result.as_ref().err().map(trouble_of));
    result.ok()
}

pub(super) fn trouble_of(error: &Error) -> Trouble {
    Trouble { cause: error.with_detail(), is_watermark: matches!(error, Error::WatermarkHeld(_)) }
}

fn absent(host: &impl Host) -> Vec<NodeId> {
    host.cluster().peers().map(|peer| peer.id).filter(|&node| host.suspects(node)).collect()
}

/// Waits for the next turn of a task that only the first member runs. On any other node, this does
/// not return.
async fn await_turn(
    host: &impl Host,
    task_store: &impl TaskStore,
    task_kind: TaskKind,
    sooner: Option<Duration>,
) -> Rc<Cluster> {
    loop {
        await_interval(host, task_store, sooner).await;
        let cluster = host.cluster();
        if cluster.first_member().id == cluster.me {
            return cluster;
        }
        // Clear any failure that this node recorded while it was first, before it rejoined.
        task_store.note(task_kind, None);
    }
}

/// Sleeps for the maintenance interval, or for `sooner` if that is shorter. It sleeps in short
/// steps, so that a changed setting takes effect at once.
pub(super) async fn await_interval(
    host: &impl Host,
    task_store: &impl TaskStore,
    sooner: Option<Duration>,
) {
    let began = host.now();
    let interval = || task_store.policy().interval.min(sooner.unwrap_or(Duration::MAX));
    while let Some(left) = (began + interval()).checked_sub(host.now())
        && !left.is_zero()
    {
        host.sleep(left.min(POLL)).await;
    }
}
