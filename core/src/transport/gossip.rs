//! Gossip: who is alive, at which epoch, and whether this node's clock can be trusted.
//!
//! In each round a node raises its heartbeat and swaps all that it knows with a few peers. News is
//! ordered by heartbeat alone, so a wrong clock cannot make old news win. A restarted node begins
//! at zero and jumps above whatever it hears about itself. `gossiper` drives the rounds.

use std::collections::BTreeMap;
use std::time::Duration;

use super::phi::Detector;
use crate::document::clock::MAX_SKEW_MICROS;
use crate::document::version::{Micros, NodeId};
use crate::ports::host::Instant;
use crate::protocol::gossip::{News, PeerStatus, Rumours};
use crate::protocol::message::Failure;

pub const INTERVAL: Duration = Duration::from_secs(1);
/// A slower exchange says too little about when the peer read its clock.
const LONGEST_TIMED_EXCHANGE: Duration = Duration::from_secs(5);
/// Round trips differ by this much for no lasting reason.
const JITTER: Duration = Duration::from_millis(10);
/// Longer release names are cut short: news is kept and passed on, so they would swell every
/// message.
const LONGEST_RELEASE: usize = 64;

#[derive(Debug)]
struct PeerState {
    news: Option<News>,
    /// Whether anything has shown the peer to be alive since this node started.
    heard: bool,
    detector: Detector,
    /// The peer's wall clock, paired with this node's monotonic time when it came, so that a jump
    /// of this node's wall clock shows at once.
    clock: Option<(Micros, Instant)>,
    /// A moving average of the time that an exchange takes.
    round_trip: Option<Duration>,
}

impl PeerState {
    /// Whether the peer's clock is close to `wall_clock`. `None` if it has not been read yet.
    fn agrees(&self, wall_clock: Micros, now: Instant) -> Option<bool> {
        let (theirs, then) = self.clock?;
        let elapsed = now.saturating_sub(then).as_micros() as Micros;
        Some(theirs.saturating_add(elapsed).abs_diff(wall_clock) <= MAX_SKEW_MICROS)
    }
}

#[derive(Debug)]
pub struct Gossip {
    me: NodeId,
    own: News,
    peers: BTreeMap<NodeId, PeerState>,
    last_round: Instant,
    pub phi_threshold: f64,
}

impl Gossip {
    pub fn new(me: NodeId, release: &str, phi_threshold: f64, now: Instant) -> Self {
        let own = News { release: release.into(), ..News::default() };
        Gossip { me, own, peers: BTreeMap::new(), last_round: now, phi_threshold }
    }

    /// Updates the peers and the epoch to match the installed state.
    pub fn set_members(&mut self, me: NodeId, epoch: u64, members: &[NodeId], now: Instant) {
        // A member that is added while this node runs has just answered as part of its join.
        let heard = self.own.epoch != 0;
        (self.me, self.own.epoch) = (me, epoch);
        self.own.heartbeat = self.own.heartbeat.wrapping_add(1);
        self.peers.retain(|node, _| members.contains(node));
        for &node in members.iter().filter(|&&node| node != me) {
            let new = || PeerState {
                news: None,
                heard,
                detector: Detector::new(now),
                clock: None,
                round_trip: None,
            };
            self.peers.entry(node).or_insert_with(new);
        }
    }

    /// Starts a round, and returns whom to gossip with: a live peer, one in trouble, and now and
    /// then the seed. The seed is the peer with the least id, and keeps groups from gossiping only
    /// among themselves.
    pub fn round(
        &mut self,
        now: Instant,
        in_trouble: impl Fn(NodeId) -> bool,
        mut random: impl FnMut() -> u64,
    ) -> Vec<NodeId> {
        let pause = now.saturating_sub(self.last_round + INTERVAL);
        self.peers.values_mut().for_each(|peer| peer.detector.excuse(pause, now));
        self.last_round = now;
        self.own.heartbeat = self.own.heartbeat.wrapping_add(1);

        let all: Vec<NodeId> = self.peers.keys().copied().collect();
        let (well, unwell): (Vec<_>, Vec<_>) =
            all.iter().partition(|&&node| self.is_alive(node, now) && !in_trouble(node));
        let mut pick =
            |nodes: &[NodeId]| nodes.get(random() as usize % nodes.len().max(1)).copied();
        let seed = pick(&all).filter(|&node| node == all[0]);
        let mut targets: Vec<_> =
            [pick(&well), pick(&unwell), seed].into_iter().flatten().collect();
        targets.sort();
        targets.dedup();
        targets
    }

    pub fn rumours(&self, wall_clock: Micros) -> Rumours {
        let of_peers =
            self.peers.iter().filter_map(|(&node, peer)| Some((node, peer.news.clone()?)));
        let news = of_peers.chain([(self.me, self.own.clone())]).collect();
        Rumours { from: self.me, wall_clock, news }
    }

    pub fn hear(&mut self, rumours: Rumours, now: Instant) {
        for (node, mut news) in rumours.news {
            news.release = news.release.chars().take(LONGEST_RELEASE).collect();
            if node == self.me && news.is_later_than(&self.own) {
                self.own.heartbeat = news.heartbeat.wrapping_add(1);
            }
            let was_alive = self.is_alive(node, now);
            let Some(peer) = self.peers.get_mut(&node) else { continue };
            // The first second-hand news of a node is no sign of life: the node may have died
            // since.
            let advanced = peer.news.as_ref().map(|known| news.is_later_than(known));
            if advanced == Some(true) || (node == rumours.from && !was_alive) {
                peer.heard = true;
                peer.detector.heartbeat(now);
            }
            if advanced != Some(false) {
                peer.news = Some(news);
            }
        }
    }

    /// Takes in the answer to rumours that were sent at `asked`, and notes the peer's clock and
    /// round trip.
    pub fn hear_answer(&mut self, rumours: Rumours, asked: Instant, now: Instant) {
        if let Some(peer) = self.peers.get_mut(&rumours.from)
            && now.saturating_sub(asked) <= LONGEST_TIMED_EXCHANGE
        {
            peer.clock = Some((rumours.wall_clock, now));
            let took = now.saturating_sub(asked);
            peer.round_trip = Some((peer.round_trip.unwrap_or(took) + took) / 2);
        }
        self.hear(rumours, now);
    }

    /// Whether a majority of all members disagrees with this node's wall clock.
    pub fn clock_is_skewed(&self, wall_clock: Micros, now: Instant) -> bool {
        let against = self.peers.values().filter(|it| it.agrees(wall_clock, now) == Some(false));
        2 * against.count() > self.peers.len() + 1
    }

    /// Whether this node's wall clock is skewed, or may be: every live peer disagrees with it, and
    /// no peer that is down had a clock that bears it out. Of two such nodes, neither can tell which
    /// is wrong.
    pub fn clock_is_disputed(&self, wall_clock: Micros, now: Instant) -> bool {
        let agrees = |peer: &PeerState| peer.agrees(wall_clock, now);
        let mut alive = self.peers.iter().filter(|(node, _)| self.is_alive(**node, now)).peekable();
        self.clock_is_skewed(wall_clock, now)
            || (self.peers.values().all(|peer| agrees(peer) != Some(true))
                && alive.peek().is_some()
                && alive.all(|(_, peer)| agrees(peer) == Some(false)))
    }

    pub fn statuses(
        &self,
        now: Instant,
        trouble: impl Fn(NodeId) -> Option<Failure>,
    ) -> Vec<PeerStatus> {
        let alive = self.peers.iter().filter(|(node, _)| self.is_alive(**node, now));
        let quickest = alive.filter_map(|(_, peer)| peer.round_trip).min().unwrap_or_default();
        let status = |(&node, peer): (&NodeId, &PeerState)| PeerStatus {
            node,
            alive: self.is_alive(node, now),
            phi: peer.detector.phi(now),
            epoch: peer.news.as_ref().map_or(0, |news| news.epoch),
            release: peer.news.as_ref().map(|news| news.release.clone()),
            trouble: trouble(node),
            is_only_slow: false,
            missing_connection: None,
            lags: peer.round_trip > Some(4 * quickest + JITTER),
        };
        self.peers.iter().map(status).collect()
    }

    fn is_alive(&self, node: NodeId, now: Instant) -> bool {
        self.peers
            .get(&node)
            .is_some_and(|peer| peer.heard && peer.detector.phi(now) < self.phi_threshold)
    }
}
