//! Gives a node its address, and joins it to a cluster.
//!
//! A join moves no data, so it is allowed only while the cluster holds none. To be sure of that,
//! one epoch pauses commits, every member installs it and reports that it is empty, and the next
//! epoch admits the node. If the joiner dies in between, a member's keeper cancels the join.

use std::rc::Rc;
use std::time::Duration;

use siphasher::sip::SipHasher24;
use uuid::Uuid;

use super::agree::{agree, ask_self, change_state, install_here};
use super::following;
use super::gather::ask_all;
use crate::error::{Error, MembershipError};
use crate::host::{Destination, Host};
use crate::message::{Envelope, Failure, Reply, Request};
use crate::state::{Address, Cluster, MAX_MEMBERS, Member, State};
use crate::version::NodeId;

/// A join that has paused commits for this long is cancelled.
pub const LONGEST_JOIN: Duration = Duration::from_secs(10);
/// How long a join waits for others that are ahead of it.
const LONGEST_QUEUE: Duration = Duration::from_secs(60);
const JOIN: &str = "join the cluster";
const QUEUE_POLL: Duration = Duration::from_millis(100);

/// Names a cluster of one, so that others can join it.
pub async fn init(host: &impl Host, name: &str, address: &Address) -> Result<(), Error> {
    let cluster = host.cluster();
    if is_me(&cluster, name, address) {
        return Ok(());
    }
    let me = take_new_identity(host, &cluster, address).await?.me;
    if hello(host, address).await?.0 != me {
        return Err(Error::NotThisNode(address.clone()));
    }
    let named = Member { id: me, name: name.into(), address: Some(address.clone()) };
    change_state(host, |state| match state.members.as_slice() {
        [member] if *member == named => Ok(None),
        [_] => Ok(Some(state.next(|next| next.members = vec![named.clone()]))),
        _ => Err(MembershipError::AlreadyMember(state.name_of(me).into()).into()),
    })
    .await
}

/// Joins the cluster of the first of `seeds` that answers.
pub async fn join(
    host: &impl Host,
    seeds: &[Address],
    name: &str,
    address: &Address,
) -> Result<(), Error> {
    let own = host.cluster();
    let (seed, theirs) = hello_any(host, seeds, own.me).await?;
    let mut target = Cluster::new(own.me, theirs);
    if seed == own.me && own.is_alone() {
        return Err(MembershipError::SeedIsSelf.into());
    }
    if target.id == own.id && is_me(&own, name, address) {
        return Ok(());
    }
    if own.is_alone() && !own.collections.is_empty() {
        return Err(MembershipError::HasCollections.into());
    }
    if target.members.iter().any(|member| member.address.is_none()) {
        return Err(MembershipError::SeedUninitialized.into());
    }
    // An earlier call may have been admitted, and then interrupted.
    if !is_me(&target, name, address) {
        // Its admission may also still take effect, so the identity that it took must stay.
        let is_retry = own.is_alone() && own.me == identity(own.id, address);
        let me = if is_retry { own.me } else { take_new_identity(host, &own, address).await?.me };
        let joiner = Member { id: me, name: name.into(), address: Some(address.clone()) };
        target =
            seek_admission(host, Cluster::new(me, target.state.clone()), &joiner, address).await?;
    }
    install_here(host, &target).await.map_err(Error::in_doubt)
}

async fn seek_admission(
    host: &impl Host,
    mut target: Rc<Cluster>,
    joiner: &Member,
    address: &Address,
) -> Result<Rc<Cluster>, Error> {
    let deadline = host.now() + LONGEST_QUEUE;
    let is_admitted = |state: &State| state.members.contains(joiner);
    while target.joining.as_ref() != Some(joiner) {
        if host.now() >= deadline {
            return Err(Error::Contended);
        }
        // Whatever can be found out without pausing commits is found out first.
        following(&mut target, async |cluster| {
            if is_admitted(cluster) {
                return Ok(());
            }
            check_room(cluster, joiner)?;
            check_empty(host, cluster).await?;
            check_dialable(host, cluster, address).await
        })
        .await?;
        if is_admitted(&target) {
            return Ok(target);
        }
        let checked = target.members.clone();
        let pause = |state: &State| {
            let our_turn = state.joining.is_none() && state.members == checked;
            Ok(our_turn.then(|| state.next(|next| next.joining = Some(joiner.clone()))))
        };
        target = agree(host, target, pause).await?;
        if target.joining.as_ref().is_some_and(|other| other != joiner) {
            host.sleep(QUEUE_POLL).await;
        }
    }

    if let Err(error) =
        following(&mut target, async |cluster| check_empty(host, cluster).await).await
        && !is_admitted(&target)
    {
        // If this fails too, a keeper cancels the join.
        let _ = cancel_join(host, target, joiner.id).await;
        return Err(error);
    }
    // An empty cluster is known to stay empty only for as long as this very pause lasts.
    let checked = target.placement_epoch;
    let admit = |state: &State| match &state.joining {
        _ if state.member(joiner.id).is_some() => Ok(None),
        Some(joining) if joining == joiner && state.placement_epoch == checked => {
            Ok(Some(state.next(|next| {
                next.joining = None;
                next.members.push(joiner.clone());
                next.ring = next.ring.with_node_added();
            })))
        }
        _ => Err(MembershipError::Cancelled.into()),
    };
    agree(host, target, admit).await
}

pub async fn cancel_join(
    host: &impl Host,
    cluster: Rc<Cluster>,
    joiner: NodeId,
) -> Result<(), Error> {
    let cancel = |state: &State| {
        let is_joining = state.joining.as_ref().is_some_and(|member| member.id == joiner);
        Ok(is_joining.then(|| state.next(|next| next.joining = None)))
    };
    agree(host, cluster, cancel).await.map(drop)
}

fn is_me(cluster: &Cluster, name: &str, address: &Address) -> bool {
    cluster
        .member(cluster.me)
        .is_some_and(|me| me.name == name && me.address.as_ref() == Some(address))
}

/// Servers made from one image or template start with the same identity, so each takes a new one
/// before it meets others.
async fn take_new_identity(
    host: &impl Host,
    cluster: &Cluster,
    address: &Address,
) -> Result<Rc<Cluster>, Error> {
    if !cluster.is_alone() {
        return Err(MembershipError::AlreadyMember(cluster.name_of(cluster.me).into()).into());
    }
    let refounded = cluster.next(|next| {
        next.id = Uuid::from_u64_pair(host.random(), host.random());
        next.members[0].id = identity(next.id, address);
        next.joining = None;
    });
    ask_self(host, cluster, &Request::Refound(Box::new(refounded))).await?;
    Ok(host.cluster())
}

/// As random as the cluster's id, and shows for which address it was taken.
fn identity(cluster: Uuid, address: &Address) -> NodeId {
    NodeId(SipHasher24::new_with_key(cluster.as_bytes()).hash(address.to_string().as_bytes()))
}

async fn hello(host: &impl Host, address: &Address) -> Result<(NodeId, State), Error> {
    let own = host.cluster();
    let envelope = Envelope::new(&own, own.me, Request::Hello);
    let failure = match host
        .call(Destination::Peer(address.clone()), envelope, host.timeout())
        .await
    {
        Ok(Reply::Hello { node, state }) if state.is_well_formed() => return Ok((node, *state)),
        Ok(_) => Failure::unexpected_reply(),
        Err(failure) => failure,
    };
    Err(Error::Unreachable {
        from: "this node".into(),
        address: address.clone(),
        cause: failure.to_string(),
    })
}

/// One list of seeds serves all nodes, so it may name this one, which then counts last.
async fn hello_any(
    host: &impl Host,
    seeds: &[Address],
    me: NodeId,
) -> Result<(NodeId, State), Error> {
    let mut fallback = None;
    for seed in seeds {
        match hello(host, seed).await {
            Ok((node, state))
                if node != me && (!state.is_alone() || state.members[0].address.is_some()) =>
            {
                return Ok((node, state));
            }
            Err(error) => fallback = Some(Err(error)),
            answer => fallback = fallback.or(Some(answer)),
        }
    }
    fallback.unwrap_or_else(|| Err(MembershipError::SeedUninitialized.into()))
}

fn check_room(state: &State, joiner: &Member) -> Result<(), MembershipError> {
    for member in &state.members {
        if member.name == joiner.name {
            return Err(MembershipError::NameTaken(member.name.clone()));
        }
        if member.address == joiner.address {
            return Err(MembershipError::AddressTaken(member.name.clone()));
        }
    }
    if state.members.len() >= MAX_MEMBERS {
        Err(MembershipError::Full(MAX_MEMBERS))
    } else {
        Ok(())
    }
}

async fn check_empty(host: &impl Host, cluster: &Cluster) -> Result<(), Error> {
    let occupied =
        |reply| if let Reply::Occupied(occupied) = reply { Some(occupied) } else { None };
    let answers = ask_all(host, cluster, JOIN, &Request::Occupied, occupied).await?;
    match answers.into_iter().find(|&(_, occupied)| occupied) {
        Some((node, _)) => {
            Err(MembershipError::HoldsDocuments(cluster.name_of(node).into()).into())
        }
        None => Ok(()),
    }
}

/// Every member must be able to log in at the joiner's address, and find the joiner there.
async fn check_dialable(
    host: &impl Host,
    cluster: &Cluster,
    address: &Address,
) -> Result<(), Error> {
    let found = |reply| match reply {
        Reply::Hello { node, .. } => Some(Ok(node)),
        Reply::NoHello(cause) => Some(Err(cause)),
        _ => None,
    };
    for (member, found) in
        ask_all(host, cluster, JOIN, &Request::Probe(address.clone()), found).await?
    {
        let from = format!("node \"{}\"", cluster.name_of(member));
        if found.map_err(|cause| Error::Unreachable { from, address: address.clone(), cause })?
            != cluster.me
        {
            return Err(Error::NotThisNode(address.clone()));
        }
    }
    Ok(())
}
