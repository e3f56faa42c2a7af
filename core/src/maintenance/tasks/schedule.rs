//! When a keeper runs [`crate::maintenance`], and how fast.
//!
//! Each node repairs its share of the ring. Purges, folds and sweeps need every member anyway, so the first
//! member runs them for all.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::Chores;
use super::rota::Rota;
use crate::cluster::error::Error;
use crate::cluster::ring::SLOTS;
use crate::cluster::state::{Cluster, CollectionId, Ledger};
use crate::document::version::NodeId;
use crate::maintenance::repair::Comparison;
use crate::maintenance::sweep::{Pass, Rule, Sweeper, Watch};
use crate::maintenance::{Pace, fold, purge};
use crate::ports::host::Host;
use crate::protocol::report::{Duty, Trouble};

const URGENT: Pace = Pace(19.0);
const POLL: Duration = Duration::from_secs(1);

/// For work that nobody is waiting for, and that keeps `nodes` busy. At the default interval that
/// costs each under 1% of a core, and a shorter interval makes it faster.
fn routine(chores: &impl Chores, nodes: usize) -> Pace {
    Pace(chores.policy().interval.as_secs_f64() * 20.0 * nodes as f64)
}

/// Compares everything after a start, a commit in doubt or an overflow of the outbox, since each
/// may have left writes on some replicas and in no outbox.
pub async fn repair_at_once(host: &impl Host, chores: &impl Chores) {
    let (mut mended_doubts, mut tried) = (None, None);
    loop {
        let doubts = chores.doubts();
        // Hints are the cheaper way to catch up, so they get a head start.
        await_interval(host, chores, None).await;
        let (debts, absent) = (chores.debts(), absent(host));
        let payable: Vec<_> = debts.iter().filter(|d| !absent.contains(&d.node)).copied().collect();
        // Until the others are back, a second pass among the same nodes would find nothing.
        let situation = Some((doubts, payable, absent.clone()));
        if (mended_doubts == Some(doubts) && debts.is_empty())
            || (!absent.is_empty() && tried == situation)
        {
            continue;
        }
        tried = situation;
        // Purges and sweeps wait for a debt.
        let pace = if debts.is_empty() { URGENT } else { Pace::BRISK };
        let mut is_complete = true;
        for collection in &host.cluster().collections {
            let comparison = Comparison::new(collection.id, 0..SLOTS, chores.policy());
            is_complete &= compare(host, chores, Duty::UrgentRepair, comparison, || pace).await;
        }
        if is_complete {
            mended_doubts = Some(doubts);
            chores.clear_debts(&debts);
        }
    }
}

/// Compares, again and again, the slots of which this node is the first replica that is up.
pub async fn repair_routinely(host: &impl Host, chores: &impl Chores) {
    loop {
        await_interval(host, chores, None).await;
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
            let comparison = Comparison::new(collection.id, share.iter().copied(), chores.policy());
            let pace = || routine(chores, placement.lists()[0].len());
            compare(host, chores, Duty::RoutineRepair, comparison, pace).await;
        }
        chores.note_repair();
    }
}

/// Returns whether no replica was left out.
async fn compare(
    host: &impl Host,
    chores: &impl Chores,
    duty: Duty,
    mut comparison: Comparison,
    pace: impl Fn() -> Pace,
) -> bool {
    let mut is_complete = true;
    loop {
        let absent = absent(host);
        is_complete &= absent.is_empty();
        let step = comparison.step(host, &absent, pace()).await;
        match noted(chores, duty, step) {
            Some(true) => {}
            Some(false) => return is_complete,
            None => await_interval(host, chores, None).await,
        }
    }
}

pub async fn purge(host: &impl Host, chores: &impl Chores) {
    let (mut rota, mut ageing) = (Rota::default(), purge::Ageing::default());
    loop {
        let cluster = await_turn(host, chores, Duty::Purge, None).await;
        let all: Vec<CollectionId> = cluster.collections.iter().map(|c| c.id).collect();
        let due = rota.begin_turn(host, chores, &all, |id| chores.written_at(id));
        let work = async {
            if !due.is_empty() {
                ageing.purge(host, &due, chores.policy(), Pace::BRISK).await?;
            }
            rota.end_turn(BTreeSet::new());
            Ok(())
        };
        noted(chores, Duty::Purge, work.await);
    }
}

pub async fn fold(host: &impl Host, chores: &impl Chores) {
    let mut rota = Rota::default();
    loop {
        let cluster = await_turn(host, chores, Duty::Fold, None).await;
        let all: Vec<CollectionId> = cluster.users_collections().map(|c| c.id).collect();
        let due = rota.begin_turn(host, chores, &all, |id| chores.written_at(id));
        let folded = fold::run(host, &due, Pace::BRISK).await;
        noted(chores, Duty::Fold, folded.map(|busy| rota.end_turn(busy)));
    }
}

/// Follows parents as they die or change, and acts on the notes as they fall due.
pub async fn sweep_promptly(host: &impl Host, chores: &impl Chores) {
    let (mut rota, mut watch, mut wait) = (Rota::default(), Watch::default(), None);
    loop {
        let cluster = await_turn(host, chores, Duty::PromptSweep, wait).await;
        let mut all: Vec<CollectionId> = cluster.users_collections().map(|c| c.origin).collect();
        all.retain(|&origin| cluster.ledger(Ledger::Notes, origin).is_some());
        let written_at = |origin| {
            let references = &cluster.with_origin(origin).ok()?.references;
            let parents = references.iter().flat_map(|it| cluster.with_origin(it.parent));
            let watched = parents.map(|it| it.id).chain(cluster.ledger(Ledger::Notes, origin));
            watched.filter_map(|id| chores.written_at(id)).max()
        };
        let origins = rota.begin_turn(host, chores, &all, written_at);
        let work = async {
            if origins.is_empty() {
                return Ok(None);
            }
            let mut sweeper = Sweeper::new(host, chores.policy(), Pace::BRISK).await?;
            let mut rules = Rule::in_force(&cluster);
            watch.keep_only(&rules);
            rules.retain(|rule| origins.contains(&rule.origin));
            sweeper.catch_up(&rules, &mut watch).await?;
            let harvest = sweeper.reap(&origins).await?;
            rota.end_turn(harvest.unfinished);
            // What it removed may be parents in turn.
            Ok(if harvest.changed > 0 { Some(Duration::ZERO) } else { harvest.wait })
        };
        // Notes that fall due one after another are taken together.
        wait = noted(chores, Duty::PromptSweep, work.await).flatten().map(|wait| wait.max(POLL));
    }
}

pub async fn sweep_routinely(host: &impl Host, chores: &impl Chores) {
    loop {
        let mut rules = Rule::in_force(&*await_turn(host, chores, Duty::RoutineSweep, None).await);
        rules.sort_by_cached_key(|_| host.random());
        for rule in rules {
            let mut pass = Pass::new(host, &rule);
            loop {
                let step = async {
                    let sweeper = Sweeper::new(host, chores.policy(), Pace::BRISK).await?;
                    sweeper.pass_on(&rule, &mut pass).await
                };
                match noted(chores, Duty::RoutineSweep, routine(chores, 3).step(host, step).await) {
                    Some(Some(_)) => {}
                    Some(None) => break,
                    None => await_interval(host, chores, None).await,
                }
            }
        }
    }
}

/// Keeps the outcome for `ring.health`. None if the work failed.
pub(super) fn noted<T: Default>(
    chores: &impl Chores,
    duty: Duty,
    result: Result<T, Error>,
) -> Option<T> {
    let result = match result {
        Err(Error::CollectionDropped) => Ok(T::default()),
        result => result,
    };
    let trouble = |error: &Error| Trouble {
        cause: error.with_detail(),
        is_horizon: matches!(error, Error::HorizonHeld(_)),
    };
    chores.note(duty, result.as_ref().err().map(trouble));
    result.ok()
}

fn absent(host: &impl Host) -> Vec<NodeId> {
    host.cluster().peers().map(|peer| peer.id).filter(|&node| host.suspects(node)).collect()
}

/// Never returns on any node but the first member.
async fn await_turn(
    host: &impl Host,
    chores: &impl Chores,
    duty: Duty,
    sooner: Option<Duration>,
) -> Rc<Cluster> {
    loop {
        await_interval(host, chores, sooner).await;
        let cluster = host.cluster();
        if cluster.first_member().id == cluster.me {
            return cluster;
        }
        // It may have been first before it rejoined.
        chores.note(duty, None);
    }
}

/// In steps, so that a changed setting takes effect at once.
async fn await_interval(host: &impl Host, chores: &impl Chores, sooner: Option<Duration>) {
    let began = host.now();
    let interval = || chores.policy().interval.min(sooner.unwrap_or(Duration::MAX));
    while let Some(left) = (began + interval()).checked_sub(host.now())
        && !left.is_zero()
    {
        host.sleep(left.min(POLL)).await;
    }
}
