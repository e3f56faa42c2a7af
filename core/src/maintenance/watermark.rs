//! Advances the GC watermark: the point behind which every write has either arrived or never will.
//! Purges, folds, sweeps and changes of placement call it.
//!
//! The watermark is part of the cluster state, and moves in rounds. A round is over once every
//! member has installed it, has ended the commits that it began earlier, and has delivered those.
//! Only then can the next begin, so a node that is down stops the watermark until it is back.
//!
//! Each write carries the round in which its data was read, and replicas refuse it two rounds
//! later. So two rounds after a tombstone was seen on all replicas, nothing that it covers can
//! arrive any more: not a hint, a repair or a stalled commit. This does not depend on any clock.
//!
//! No member gives a write a timestamp at or below the watermark's time, and that time never goes
//! back. So a new write cannot lose to a tombstone that some replicas have purged and others still
//! hold. The time follows the slowest clock. If all clocks are set back behind it, it advances in
//! small steps until they catch up.

use std::rc::Rc;
use std::time::Duration;

use crate::cluster::error::Error;
use crate::cluster::state::Cluster;
use crate::cluster::watermark::Watermark;
use crate::control::agree::change_state;
use crate::control::sync::await_delivery;
use crate::coordinator::gather::ask_all;
use crate::coordinator::under_latest_state;
use crate::document::clock::MAX_SKEW_MICROS;
use crate::document::version::{Micros, NEVER, NodeId, micros};
use crate::ports::host::{Host, Instant};
use crate::protocol::message::{Reply, Request};

const POLL: Duration = Duration::from_millis(100);
/// How many timeouts to wait for a round to end. Even a healthy outbox needs several turns to
/// drain.
const TIMEOUTS_OF_PATIENCE: u32 = 4;
/// How far a round advances the GC watermark while that is ahead of the clocks. Each write to a
/// document then moves its timestamp a microsecond further past the watermark. This step passes
/// such writes, and still leaves the watermark slower than real time, so the clocks catch up.
const STEP_WHILE_AHEAD: Micros = 100_000;

/// All members' wall clocks, read between two instants.
#[derive(Clone, Debug)]
pub struct Clocks {
    ascending: Vec<Micros>,
    asked: Instant,
    answered: Instant,
}

impl Clocks {
    /// Fails unless every member answers.
    pub async fn read(host: &impl Host) -> Result<Clocks, Error> {
        Ok(survey(host).await?.clocks)
    }

    /// A time that every member has passed.
    pub fn earliest(&self) -> Micros {
        self.ascending[0]
    }

    /// Whether even the fastest clock is far behind the GC watermark, which means that all clocks
    /// were set back after the watermark had followed them.
    pub fn are_behind(&self, watermark: Watermark) -> bool {
        watermark.time.saturating_sub(self.ascending[self.ascending.len() - 1]) > MAX_SKEW_MICROS
    }

    /// A time that the round after `watermark` will have passed.
    pub fn reach(&self, watermark: Watermark) -> Micros {
        if self.are_behind(watermark) {
            watermark.time.saturating_add(STEP_WHILE_AHEAD).min(NEVER)
        } else {
            self.earliest()
        }
    }

    /// A lower bound on the median clock at `now`. Using the median here and in [`Self::at_most`]
    /// keeps a few wrong clocks from shortening a wait.
    pub fn at_least(&self, now: Instant) -> Micros {
        self.ascending[(self.ascending.len() - 1) / 2].saturating_add(micros(now - self.answered))
    }

    /// An upper bound on the median clock at `now`.
    pub fn at_most(&self, now: Instant) -> Micros {
        self.ascending[self.ascending.len() / 2].saturating_add(micros(now - self.asked))
    }
}

/// Begins and ends `rounds` rounds, and returns the watermark of the first with the latest clocks.
/// On return, every commit that began before the call is over and delivered, and so is every write
/// at or below that watermark's time.
pub async fn advance(host: &impl Host, rounds: u32) -> Result<(Watermark, Clocks), Error> {
    let mut ended = await_end_of_round(host).await?;
    let mut first = None;
    for _ in 0..rounds {
        let RoundSurvey { cluster, clocks, .. } = &ended;
        let Watermark { round, time } = cluster.watermark;
        let next = Watermark { round: round + 1, time: time.max(clocks.reach(cluster.watermark)) };
        change_state(host, |state| {
            if state.watermark.round > round {
                // Another process began the round after our survey, which serves as well.
                return Ok(None);
            }
            if state.placement_epoch != cluster.placement_epoch {
                return Err(Error::WatermarkHeld("the cluster's members are changing".into()));
            }
            Ok(Some(state.next(|state| state.watermark = next)))
        })
        .await?;
        ended = await_end_of_round(host).await?;
        first.get_or_insert(ended.cluster.watermark);
    }
    Ok((first.unwrap_or(ended.cluster.watermark), ended.clocks))
}

struct RoundSurvey {
    /// The cluster state that every member had installed.
    cluster: Rc<Cluster>,
    clocks: Clocks,
    still_writing: Vec<NodeId>,
}

async fn survey(host: &impl Host) -> Result<RoundSurvey, Error> {
    under_latest_state(host, async |cluster| {
        let watermark_status =
            |reply| if let Reply::WatermarkStatus(its) = reply { Some(its) } else { None };
        let (purpose, asked) = ("purge or sweep, which takes every node", host.now());
        let statuses =
            ask_all(host, cluster, purpose, &Request::WatermarkStatus, watermark_status).await?;
        let mut ascending: Vec<Micros> = statuses.values().map(|its| its.clock).collect();
        ascending.sort();
        let writing = statuses.iter().filter(|(_, its)| its.has_earlier_writes);
        let installed = Some(host.cluster()).filter(|it| std::ptr::eq(&**it, cluster));
        Ok(RoundSurvey {
            cluster: installed.unwrap_or_else(|| Cluster::new(cluster.me, cluster.state.clone())),
            clocks: Clocks { ascending, asked, answered: host.now() },
            still_writing: writing.map(|(&node, _)| node).collect(),
        })
    })
    .await
}

async fn await_end_of_round(host: &impl Host) -> Result<RoundSurvey, Error> {
    let patience = host.timeout() * TIMEOUTS_OF_PATIENCE;
    let deadline = host.now() + patience;
    let held = |cluster: &Cluster, what: &str, nodes: &[NodeId]| {
        Error::WatermarkHeld(format!("{what} {}", cluster.list(nodes)))
    };
    loop {
        let survey = survey(host).await?;
        if survey.still_writing.is_empty() {
            return match await_delivery(host, patience).await {
                Ok(()) => Ok(survey),
                Err(nodes) => Err(held(&survey.cluster, "writes are undelivered on", &nodes)),
            };
        }
        if host.now() >= deadline {
            return Err(held(&survey.cluster, "a commit is under way on", &survey.still_writing));
        }
        host.sleep(POLL).await;
    }
}
