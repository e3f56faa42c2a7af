//! The grants that a node has given: whom it names in its answers, and until when it has promised to.
//!
//! It goes on naming a holder after its promise has run out, until somebody has the grant revoked. So
//! a holder that only stalled has missed nothing, and need not catch up again. `replica::leases` calls
//! this.

use std::time::Duration;

use arrayvec::ArrayVec;

use super::{GRANT_TIME, LeaseTime};
use crate::cluster::state::{Cluster, MAX_MEMBERS};
use crate::document::version::NodeId;

/// How long a holder is named after its last renewal, if nobody minds.
const NAMED_FOR: Duration = Duration::from_secs(10);
/// How long a holder is refused after a revocation. That doubles each time, up to the longest, unless
/// the grant had lasted that long.
const SHORTEST_REFUSAL: Duration = Duration::from_secs(1);
const LONGEST_REFUSAL: Duration = Duration::from_secs(300);

pub struct Grants {
    all: ArrayVec<Given, MAX_MEMBERS>,
    /// Until when grants from before this server's start may run.
    forgotten_until: LeaseTime,
    last_generation: u64,
}

struct Given {
    me: NodeId,
    holder: NodeId,
    /// None once the grant has ended.
    generation: Option<u64>,
    since: LeaseTime,
    until: LeaseTime,
    refused_until: LeaseTime,
    last_refusal: Duration,
}

impl Given {
    fn is_named(&self, now: LeaseTime) -> bool {
        self.generation.is_some() && now < self.until + NAMED_FOR
    }
}

impl Grants {
    pub(super) fn new(now: LeaseTime, random: u64) -> Grants {
        Grants { all: ArrayVec::new(), forgotten_until: now + GRANT_TIME, last_generation: random }
    }

    /// Gives or renews a grant, and returns its generation. Writes would wait for a holder that is not
    /// prompt, so it gets none.
    pub fn give(
        &mut self,
        me: NodeId,
        holder: NodeId,
        is_prompt: bool,
        now: LeaseTime,
    ) -> Option<u64> {
        self.all.retain(|it| now < it.until.max(it.refused_until) + LONGEST_REFUSAL);
        let at = match self.all.iter().position(|it| (it.me, it.holder) == (me, holder)) {
            Some(at) => at,
            None => {
                let (generation, since, refused_until, last_refusal) = Default::default();
                let blank = Given {
                    me,
                    holder,
                    generation,
                    since,
                    until: now,
                    refused_until,
                    last_refusal,
                };
                self.all.try_push(blank).ok()?;
                self.all.len() - 1
            }
        };
        let given = &mut self.all[at];
        if !given.is_named(now) || (!is_prompt && now >= given.until) {
            given.generation = None;
        }
        if !is_prompt || now < given.refused_until {
            return None;
        }
        if given.generation.is_none() {
            self.last_generation = self.last_generation.wrapping_add(1);
            (given.generation, given.since) = (Some(self.last_generation), now);
        }
        given.until = now + GRANT_TIME;
        given.generation
    }

    /// Ends the grant if its promise has run out. Otherwise it is not renewed for a while, and this
    /// returns when to ask again.
    pub fn revoke(&mut self, me: NodeId, holder: NodeId, now: LeaseTime) -> Option<Duration> {
        let mut until = self.forgotten_until;
        let is_meant =
            |it: &&mut Given| (it.me, it.holder) == (me, holder) && it.generation.is_some();
        match self.all.iter_mut().find(is_meant) {
            Some(given) if now < given.until => {
                until = until.max(given.until);
                given.refused_until = given.until + GRANT_TIME / 2;
            }
            Some(given) => {
                let was_steady = now >= given.since + LONGEST_REFUSAL;
                let refusal = if was_steady { Duration::ZERO } else { 2 * given.last_refusal };
                given.last_refusal = refusal.clamp(SHORTEST_REFUSAL, LONGEST_REFUSAL);
                (given.generation, given.refused_until) = (None, now + given.last_refusal);
            }
            None => {}
        }
        (now < until).then(|| until - now)
    }

    /// The nodes that may be reading alone by this node's leave.
    pub fn holders(&self, cluster: &Cluster, now: LeaseTime) -> Vec<NodeId> {
        let named = self.all.iter().filter(|it| it.me == cluster.me && it.is_named(now));
        let mut holders = Vec::from_iter(named.map(|it| it.holder));
        if self.may_have_forgotten(now) && cluster.has_locks() {
            holders.extend(cluster.all_node_ids().into_iter().filter(|&node| node != cluster.me));
        }
        holders
    }

    /// Whether a promise may be running to a node that is no member any more.
    pub fn may_bind_to_stranger(&self, cluster: &Cluster, now: LeaseTime) -> bool {
        let is_stranger = |node| cluster.member(node).is_none();
        self.all.iter().any(|it| it.me == cluster.me && now < it.until && is_stranger(it.holder))
            || (self.may_have_forgotten(now) && cluster.all_node_ids().into_iter().any(is_stranger))
    }

    fn may_have_forgotten(&self, now: LeaseTime) -> bool {
        now < self.forgotten_until
    }
}
