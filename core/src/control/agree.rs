//! Changes the cluster state: epoch n + 1 is chosen by Paxos among the members of epoch n.
//!
//! An acceptor votes only on the epoch after the one that it has installed. So a majority of empty
//! promises also proves that the proposer's state is the latest, and only then is a change judged,
//! never against a stale state. The rest of `control` and the maintenance tasks call this.

use std::rc::Rc;
use std::time::Duration;

use super::sync::peer_statuses;
use crate::cluster::error::Error;
use crate::cluster::lease::GRANT_TIME;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, State};
use crate::coordinator::gather::{Fanout, Gather, Unmet, ask_each, revoke};
use crate::coordinator::own_node::{await_right_to_write, install_here};
use crate::coordinator::terms::{self, ask_unless_dead};
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::protocol::message::{Failure, Reply, Request};
use crate::protocol::paxos::{AttemptStatus, Ballot, Proposal, Proposer};

/// A proposer that was outbid pauses for up to this long, or for up to this many times what its
/// attempt took. With a fixed pause, rivals on slow disks or lines would keep outbidding each other.
const BACKOFF: Duration = Duration::from_millis(200);
const BACKOFF_IN_ATTEMPTS: u32 = 4;
/// How long to wait for a node to install a new state. A slower node gets the state by gossip.
const ANNOUNCE_PATIENCE: Duration = Duration::from_secs(2);

/// Applies `change` to the latest state, and returns the result once it is chosen. `change` returns
/// `None` if there is nothing to do. It may be called again with a state that already includes its
/// change, and must then return `None` too.
pub async fn agree(
    host: &impl Host,
    from: Rc<Cluster>,
    mut change: impl FnMut(&State) -> Result<Option<State>, Error>,
) -> Result<Rc<Cluster>, Error> {
    agree_from(ProposerPlace::Home, host, from, &mut change).await
}

type StateEdit<'a> = dyn FnMut(&State) -> Result<Option<State>, Error> + 'a;

/// Whether the proposer must be reachable at its own address.
#[derive(Clone, Copy, PartialEq)]
enum ProposerPlace {
    /// It must be. A proposer counts its own vote, and one that is not at its address may be a
    /// clone whose original votes too.
    Home,
    Anywhere,
}

async fn agree_from(
    place: ProposerPlace,
    host: &impl Host,
    from: Rc<Cluster>,
    change: &mut StateEdit<'_>,
) -> Result<Rc<Cluster>, Error> {
    let mut agreement = Agreement { host, place, cluster: from.clone(), round: 1, proposed: false };
    let mut deadline = host.now() + host.timeout();
    let error = loop {
        let epoch = agreement.cluster.epoch;
        match agreement.attempt(change).await {
            Ok(true) => {
                end_outdated_leases(host, &from, &agreement.cluster).await;
                return Ok(agreement.cluster);
            }
            Ok(false) => {}
            Err(Error::Stale(later)) => {
                agreement.cluster = Cluster::new(agreement.cluster.me, *later)
            }
            Err(error) => break error,
        }
        if agreement.cluster.epoch == epoch + 1 {
            // Another proposer's change went through. That is progress, so the timeout restarts.
            deadline = host.now() + host.timeout();
        } else if host.now() >= deadline {
            break Error::Contended;
        }
    };
    let undecided = agreement.proposed && matches!(error, Error::Unavailable(_) | Error::Contended);
    Err(if undecided { error.in_doubt() } else { error })
}

/// A node that has missed a drop or a truncation would go on reading the old documents under its lease.
/// No node that has the new state renews its grant, so this waits for those that run.
async fn end_outdated_leases(host: &impl Host, before: &Cluster, after: &Cluster) {
    if !after.has_locks() || before.collections.iter().all(|it| after.collection(it.id).is_ok()) {
        return;
    }
    let (members, install) = (after.member_ids(), Request::Install(Box::new(after.state.clone())));
    let outcomes =
        ask_unless_dead(host, after, &members, |_| install.clone(), terms::patience(host)).await;
    let (mut told, mut untold) = (Vec::new(), Vec::new());
    for (node, outcome) in members.into_iter().zip(outcomes) {
        if matches!(outcome, Ok(_) | Err(Failure::Ahead(_))) { &mut told } else { &mut untold }
            .push(node);
    }
    // The change is made either way, and a grant that could not be revoked runs out by itself.
    if revoke(host, after, &told, &untold).await.is_err() {
        host.sleep(GRANT_TIME).await;
    }
}

struct Agreement<'a, H> {
    host: &'a H,
    place: ProposerPlace,
    cluster: Rc<Cluster>,
    round: u64,
    /// Whether some acceptor may hold our own proposal, which could then still be chosen.
    proposed: bool,
}

impl<H: Host> Agreement<'_, H> {
    /// Tries one ballot. Returns whether the change is made, or was not needed.
    async fn attempt(&mut self, change: &mut StateEdit<'_>) -> Result<bool, Error> {
        let began = self.host.now();
        let ballot = Ballot { round: self.round, attempt: self.host.random() };
        let mut proposer = Proposer::new(ballot, self.cluster.voters().len());
        self.poll(proposer.prepare(), &mut proposer).await?;
        // Checked after the poll, since an isolated node may have met its peers during it.
        if self.place == ProposerPlace::Home {
            await_right_to_write(self.host).await?;
            // A node that was fenced meanwhile may have taken a new id already. The right that it
            // has under that id says nothing for the old one.
            if self.host.cluster().me != self.cluster.me {
                return Err(Error::Removed);
            }
        }
        let mut is_own = false;
        loop {
            let value = match proposer.progress() {
                AttemptStatus::Bound(value) => value,
                AttemptStatus::Free => {
                    is_own = true;
                    let Some(value) = change(&self.cluster)? else {
                        // Whoever made the change first may still be announcing it.
                        self.announce(self.cluster.state.clone()).await;
                        return Ok(true);
                    };
                    value
                }
                AttemptStatus::Chosen(state) => {
                    self.cluster = self.announce(state).await;
                    return Ok(is_own);
                }
                AttemptStatus::Outbid(higher) => {
                    self.round = self.round.max(higher.round);
                    break;
                }
                AttemptStatus::Waiting => break,
            };
            let polled = self.poll(proposer.propose(value), &mut proposer).await;
            if is_own && polled.as_ref().err().is_none_or(|unmet| unmet.reached_any) {
                self.proposed = true;
            }
            polled?;
        }
        self.round = self.round.saturating_add(1);
        let longest = (self.host.now() - began) * BACKOFF_IN_ATTEMPTS;
        let longest = longest.min(self.host.timeout() / 2).max(BACKOFF);
        self.host.sleep(longest * (self.host.random() % 200) as u32 / 200).await;
        Ok(false)
    }

    async fn poll(
        &self,
        proposal: Proposal<State>,
        proposer: &mut Proposer<State>,
    ) -> Result<(), Unmet> {
        let needs = &[Level::Quorum.of(&self.cluster.voters())];
        let purpose = &|| "change the cluster's state".into();
        let gather =
            Gather { cluster: &self.cluster, needs, purpose, fanout: Fanout::Everyone(None) };
        let vote = |reply| if let Reply::Vote(vote) = reply { Some(*vote) } else { None };
        let votes =
            gather.run(self.host, |_| Request::Agree(Box::new(proposal.clone())), vote).await?;
        votes.into_iter().for_each(|(node, vote)| proposer.hear(node, vote));
        Ok(())
    }

    /// Sends the chosen state to the nodes that are up and waits for them, so that the change is
    /// usable on any of them on return.
    async fn announce(&self, chosen: State) -> Rc<Cluster> {
        let cluster = Cluster::new(self.cluster.me, chosen);
        let install = Request::Install(Box::new(cluster.state.clone()));
        let patience =
            self.host.scaled(TimerKind::Patience, ANNOUNCE_PATIENCE).min(self.host.timeout());
        let down = self.down().await;
        let is_up = |node: &NodeId| !down.contains(node);
        let members: Vec<_> = cluster.member_ids().into_iter().filter(is_up).collect();
        ask_each(self.host, &cluster, &members, &install, patience).await;
        // Only the earlier state has the address of a node that has just left.
        let mut gone = self.cluster.member_ids();
        gone.retain(|node| is_up(node) && cluster.member(*node).is_none());
        ask_each(self.host, &self.cluster, &gone, &install, patience).await;
        cluster
    }

    /// The suspected members, except those that gossip finds alive and able to take a state. A node
    /// that has just joined may be suspected only because it did not know the cluster yet.
    async fn down(&self) -> Vec<NodeId> {
        let mut down = self.cluster.member_ids();
        down.retain(|&node| self.host.suspects(node));
        if !down.is_empty() {
            let peers = peer_statuses(self.host).await.unwrap_or_default();
            let answering = peers.iter().filter(|peer| peer.alive && peer.takes_a_state());
            down.retain(|&node| answering.clone().all(|peer| peer.node != node));
        }
        down
    }
}

/// Runs [`agree`] from the installed state, and installs the result on this node.
pub async fn change_state(
    host: &impl Host,
    mut change: impl FnMut(&State) -> Result<Option<State>, Error>,
) -> Result<(), Error> {
    change_state_from(ProposerPlace::Home, host, &mut change).await
}

/// Like [`change_state`], for a node that has moved, and whose operator says that it is no clone.
pub(super) async fn change_state_from_elsewhere(
    host: &impl Host,
    mut change: impl FnMut(&State) -> Result<Option<State>, Error>,
) -> Result<(), Error> {
    change_state_from(ProposerPlace::Anywhere, host, &mut change).await
}

async fn change_state_from(
    place: ProposerPlace,
    host: &impl Host,
    change: &mut StateEdit<'_>,
) -> Result<(), Error> {
    let from = host.cluster();
    from.check_member()?;
    let me = from.me;
    let agreed = agree_from(place, host, from, &mut |state| {
        let next = change(state)?;
        // Our removal matters only if there is still something to do. The change may already have
        // been made, perhaps by our own earlier proposal.
        if next.is_some() && state.member(me).is_none() {
            return Err(Error::Removed);
        }
        Ok(next)
    })
    .await?;
    if host.cluster().epoch < agreed.epoch {
        install_here(host, &agreed).await.map_err(Error::in_doubt)?;
    }
    Ok(())
}
