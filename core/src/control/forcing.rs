//! Forms a new cluster from the survivors when a majority is gone for good.
//!
//! This bypasses Paxos, so the new cluster must have a new id: otherwise lost members that came
//! back could choose a different state for the same epoch. Only an operator's SQL call leads here.

use std::rc::Rc;
use std::time::Duration;

use super::membership::hello;
use crate::cluster::error::{Error, MembershipError};
use crate::cluster::state::{Cluster, State};
use crate::coordinator::gather::{ask_all, ask_each, done};
use crate::coordinator::own_node::install_here;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::ports::trust::Trust;
use crate::protocol::message::{Failure, Outcome, Request};

const POLL: Duration = Duration::from_millis(50);

/// Makes a new cluster of `survivors`, without a majority's consent. The cluster gets a new id, so
/// the other members can never mix with it again. Survivors that could bring purged documents back
/// are refused, unless `may_resurrect`.
pub async fn force_new_cluster(
    host: &impl Host,
    survivors: &[String],
    may_resurrect: bool,
) -> Result<(), Error> {
    let own = host.cluster();
    let me = own.unfenced_me();
    let mut states = vec![(me, own.state.clone())];
    let mut ids = Vec::new();
    for name in survivors {
        let member = own.member_named(name)?;
        ids.push(member.id);
        if let Some(address) = member.address.as_ref().filter(|_| member.id != me) {
            let (node, state) = hello(host, address).await?;
            if ![node, node.fenced()].contains(&member.id)
                || !(state.id == own.id
                    || own.former_id == Some(state.id)
                    || state.former_id == Some(own.id) && state.member(me).is_some())
            {
                return Err(MembershipError::NotSurvivor(name.clone()).into());
            }
            states.push((member.id, state));
        }
    }
    if !ids.contains(&me) {
        return Err(MembershipError::MustSurvive.into());
    }
    let (_, latest) =
        states.iter().max_by_key(|(_, state)| state.epoch).expect("this node has a state");
    // An earlier call may have been interrupted after it reached only some of the survivors.
    let is_resumed = states.iter().any(|(_, state)| Some(state.id) == latest.former_id);
    let forced = if is_resumed {
        latest.clone()
    } else {
        let forced = forced(host, &states, latest, &ids, may_resurrect)?;
        check_others_are_down(host, &Cluster::new(me, latest.clone()), &ids).await?;
        forced
    };
    let cluster = Cluster::new(me, forced);
    install_here(host, &cluster).await.map_err(Error::in_doubt)?;
    announce(host, cluster).await.map_err(Error::in_doubt)
}

/// Waits while survivors that run on restored backups are catching up, so that the caller's next
/// statement finds them serving. A member that is down would hold the others back for good, so that
/// ends the wait after one timeout.
pub async fn await_catching_up(host: &impl Host) {
    let mut deadline = host.now() + host.timeout();
    while host.now() < deadline && !host.cluster().is_alone() {
        let cluster = host.cluster();
        let peers: Vec<NodeId> = cluster.peers().map(|peer| peer.id).collect();
        let outcomes = ask_each(host, &cluster, &peers, &Request::Ping, host.timeout()).await;
        let mut is_catching_up = host.trust() == Trust::CatchingUp;
        // A node that has just started does not know yet whether it has to catch up.
        let mut is_unsettled = host.trust() < Trust::CatchingUp;
        let mut is_any_down = false;
        for failure in outcomes.into_iter().filter_map(Result::err) {
            match failure {
                Failure::CatchingUp => is_catching_up = true,
                Failure::Starting | Failure::Behind | Failure::Ahead(_) => is_unsettled = true,
                _ => is_any_down = true,
            }
        }
        if !(is_catching_up || is_unsettled || is_any_down) {
            return;
        }
        if is_catching_up && !is_any_down {
            deadline = host.now() + host.timeout();
        }
        host.sleep(POLL).await;
    }
}

/// A member that is left out while it works would go on taking writes that the new cluster never sees.
async fn check_others_are_down(
    host: &impl Host,
    latest: &Cluster,
    survivors: &[NodeId],
) -> Result<(), Error> {
    let mut others = latest.member_ids();
    others.retain(|node| !survivors.contains(node));
    let outcomes = ask_each(host, latest, &others, &Request::Ping, host.timeout() / 2).await;
    let is_up = |(_, outcome): &(NodeId, Outcome)| match outcome {
        Ok(_) | Err(Failure::Behind | Failure::Starting) => true,
        Err(Failure::Ahead(later)) => later.id == latest.id,
        Err(_) => false,
    };
    match others.into_iter().zip(outcomes).find(is_up) {
        Some((node, _)) => Err(MembershipError::LeftOutIsUp(latest.name_of(node).into()).into()),
        None => Ok(()),
    }
}

fn forced(
    host: &impl Host,
    states: &[(NodeId, State)],
    latest: &State,
    survivors: &[NodeId],
    may_resurrect: bool,
) -> Result<State, Error> {
    if !survivors.iter().all(|&node| latest.member(node).is_some()) {
        return Err(MembershipError::MustSurvive.into());
    }
    if !latest.outlives(|node| !survivors.contains(&node)) {
        return Err(MembershipError::NoShare.into());
    }
    // A tombstone is purged two rounds of the GC watermark after every replica had it. A survivor
    // that is so far behind may hold a document of whose deletion the others have no trace.
    let earliest = states.iter().map(|(_, state)| state.watermark.round).min().unwrap_or(0);
    let newest = states.iter().map(|(_, state)| state.watermark).max_by_key(|it| it.round);
    let is_behind = |state: &State| newest.is_some_and(|it| !it.admits(state.watermark.round));
    let behind = Vec::from_iter(states.iter().filter(|(_, it)| is_behind(it)).map(|(id, _)| *id));
    if !behind.is_empty() && !may_resurrect {
        return Err(MembershipError::SurvivorsApart(latest.list(&behind)).into());
    }
    Ok(latest.next(|next| {
        next.former_id = Some(std::mem::replace(
            &mut next.id,
            uuid::Uuid::from_u64_pair(host.random(), host.random()),
        ));
        // With the earliest round, the writes in each survivor's outbox are still accepted.
        next.watermark.round = earliest;
        next.remove_members(|node| !survivors.contains(&node));
    }))
}

async fn announce(host: &impl Host, mut cluster: Rc<Cluster>) -> Result<(), Error> {
    crate::coordinator::following(&mut cluster, async |cluster| {
        let install = Request::Install(Box::new(cluster.state.clone()));
        ask_all(host, cluster, "form the new cluster", &install, done).await.map(drop)
    })
    .await
}
