//! Forms a new cluster from the survivors when a majority is gone for good.
//!
//! This bypasses Paxos, so the new cluster must have a new id: otherwise lost members that came
//! back could choose a different state for the same epoch. Only an operator's SQL call leads here.

use std::rc::Rc;

use super::membership::hello;
use crate::cluster::error::{Error, MembershipError};
use crate::cluster::state::{Cluster, State};
use crate::coordinator::gather::{ask_all, done};
use crate::coordinator::own_node::install_here;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::protocol::message::Request;

/// Makes a new cluster of `survivors`, without a majority's consent. The cluster gets a new id, so
/// the other members can never mix with it again.
pub async fn force_new_cluster(host: &impl Host, survivors: &[String]) -> Result<(), Error> {
    let own = host.cluster();
    let (me, mut states) = (own.unfenced_me(), vec![own.state.clone()]);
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
            states.push(state);
        }
    }
    if !ids.contains(&me) {
        return Err(MembershipError::MustSurvive.into());
    }
    let latest = states.iter().max_by_key(|state| state.epoch).expect("this node has a state");
    // An earlier call may have been interrupted after it reached only some of the survivors.
    let is_resumed = states.iter().any(|state| Some(state.id) == latest.former_id);
    let forced = if is_resumed { latest.clone() } else { forced(host, &states, latest, &ids)? };
    let cluster = Cluster::new(me, forced);
    install_here(host, &cluster).await.map_err(Error::in_doubt)?;
    announce(host, cluster).await.map_err(Error::in_doubt)
}

fn forced(
    host: &impl Host,
    states: &[State],
    latest: &State,
    survivors: &[NodeId],
) -> Result<State, Error> {
    if !survivors.iter().all(|&node| latest.member(node).is_some()) {
        return Err(MembershipError::MustSurvive.into());
    }
    if !latest.outlives(|node| !survivors.contains(&node)) {
        return Err(MembershipError::NoShare.into());
    }
    Ok(latest.next(|next| {
        next.former_id = Some(std::mem::replace(
            &mut next.id,
            uuid::Uuid::from_u64_pair(host.random(), host.random()),
        ));
        // Restored nodes may be several rounds of the GC watermark apart. With the earliest round,
        // the writes in each one's outbox are still accepted.
        next.watermark.round = states.iter().map(|state| state.watermark.round).min().unwrap_or(0);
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
