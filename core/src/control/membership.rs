//! Gives a node its address, and admits it to a cluster. Its documents follow afterwards: see
//! [`crate::cluster::change`].
//!
//! A node joins under a fresh id, and only if every member can dial it, because writes wait for it
//! from then on. An interrupted call can be repeated. The SQL functions for membership call this.

use std::rc::Rc;
use std::time::Duration;

use siphasher::sip::SipHasher24;
use uuid::Uuid;

use super::agree::{agree, change_state, change_state_from_elsewhere};
use super::changes::{check_all_up, dead_member};
use crate::cluster::error::{Error, MembershipError};
use crate::cluster::layout::{Layout, Site};
use crate::cluster::quorum::Level;
use crate::cluster::state::{Address, Cluster, Grant, MAX_MEMBERS, Member, State};
use crate::coordinator::following;
use crate::coordinator::gather::{Fanout, Gather, done};
use crate::coordinator::own_node::{ask_self, install_here};
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host};
use crate::protocol::message::{Envelope, Failure, Reply, Request};

/// How long to wait for this node's maintenance worker, which after a removal may have thousands of
/// collections to set aside.
const SETTING_ASIDE: Duration = Duration::from_secs(600);

/// The name, address and site with which a node asks to become a member.
#[derive(Clone)]
pub struct Candidate {
    pub name: String,
    pub address: Address,
    pub site: Site,
}

impl Candidate {
    fn as_member(&self, id: NodeId) -> Member {
        Member {
            id,
            name: self.name.clone(),
            address: Some(self.address.clone()),
            site: self.site.clone(),
        }
    }

    fn is_in(&self, cluster: &Cluster) -> bool {
        cluster.members.contains(&self.as_member(cluster.me))
    }
}

/// Gives a lone node its name and address, so that others can join it.
pub async fn init(host: &impl Host, candidate: &Candidate) -> Result<(), Error> {
    let cluster = host.cluster();
    cluster.check_member()?;
    if candidate.is_in(&cluster) {
        return Ok(());
    }
    let me = take_new_identity(host, &cluster, &candidate.address).await?.me;
    check_own_address(host, me, &candidate.address).await?;
    let named = candidate.as_member(me);
    change_state(host, |state| match state.members.as_slice() {
        [member] if *member == named => Ok(None),
        [_] => Ok(Some(state.next(|next| {
            (next.members, next.layout) =
                (vec![named.clone()], Layout::of_one(me, named.site.clone()));
        }))),
        _ => Err(MembershipError::AlreadyMember(state.name_of(me).into()).into()),
    })
    .await
}

/// Records the new address of a node that has moved. The node proposes this itself, since it can
/// still dial the others, though they cannot find it.
pub async fn set_address(host: &impl Host, address: &Address) -> Result<(), Error> {
    let me = host.cluster().me;
    check_own_address(host, me, address).await?;
    change_state_from_elsewhere(host, |state| {
        if state.first_member().address.is_none() {
            return Err(MembershipError::SeedUninitialized.into());
        }
        match state.members.iter().find(|member| member.address.as_ref() == Some(address)) {
            Some(member) if member.id == me => Ok(None),
            Some(member) => Err(MembershipError::AddressTaken(member.name.clone()).into()),
            None => Ok(Some(state.next(|next| {
                let own = next.members.iter_mut().filter(|member| member.id == me);
                own.for_each(|member| member.address = Some(address.clone()));
            }))),
        }
    })
    .await
}

async fn check_own_address(host: &impl Host, me: NodeId, address: &Address) -> Result<(), Error> {
    if hello(host, address).await?.0 == me {
        Ok(())
    } else {
        Err(Error::NotThisNode(address.clone()))
    }
}

/// Joins the cluster of the first of `seeds` that answers, in the place of the member that
/// `replace` names, if any. Returns the job that brings this node its documents, unless that job
/// has ended.
pub async fn join(
    host: &impl Host,
    seeds: &[Address],
    candidate: &Candidate,
    replace: Option<&str>,
) -> Result<Option<u64>, Error> {
    join_through(host, hello_any(host, seeds).await?, candidate, replace).await
}

/// Like [`join`], in the place of the member `name`. The new node inherits that member's site, as
/// changed by `amend`.
pub async fn replace(
    host: &impl Host,
    seeds: &[Address],
    candidate: &Candidate,
    name: &str,
    amend: impl Fn(Site) -> Site,
) -> Result<Option<u64>, Error> {
    let (seed, theirs) = hello_any(host, seeds).await?;
    // Once this node is admitted the old member is gone, so a repeated call takes the site from
    // this node's own entry.
    let admitted =
        theirs.members.iter().find(|member| member.address.as_ref() == Some(&candidate.address));
    let inherited = theirs.member_named(name).ok().or(admitted).map(|member| member.site.clone());
    let heir = Candidate { site: amend(inherited.unwrap_or_default()), ..candidate.clone() };
    join_through(host, (seed, theirs), &heir, Some(name)).await
}

async fn join_through(
    host: &impl Host,
    (seed, theirs): (NodeId, State),
    candidate: &Candidate,
    replace: Option<&str>,
) -> Result<Option<u64>, Error> {
    let own = host.cluster();
    let is_removed = own.check_member().is_err();
    if seed == own.me && (own.is_alone() || is_removed) {
        return Err(MembershipError::SeedIsSelf.into());
    }
    // A seed with an older state may still list this node, which knows that it was removed.
    let is_seed_behind = is_removed && theirs.is_followed_by(&own);
    let mut target = if is_seed_behind { own.clone() } else { Cluster::new(own.me, theirs) };
    if !is_removed && own.is_followed_by(&target) && target.check_member().is_err() {
        // This node is only now learning that it was removed.
        install_here(host, &target).await?;
        return Box::pin(join_through(host, (seed, target.state.clone()), candidate, replace))
            .await;
    }
    let is_left_out = target.former_id == Some(own.id) && target.check_member().is_err();
    if !is_removed && is_left_out && !own.is_alone() {
        // The others forced a new cluster without this node, which amounts to a removal. `Fence`
        // returns a failure even when it works, so the state shows whether it did.
        let fenced = ask_self(host, &own, &Request::Fence).await;
        if host.cluster().check_member().is_ok() {
            fenced?;
        }
        return Box::pin(join_through(host, (seed, target.state.clone()), candidate, replace))
            .await;
    }
    if target.id == own.id && candidate.is_in(&own) {
        return Ok(job_of(&own));
    }
    if own.is_alone() && !is_removed && !own.collections.is_empty() {
        return Err(MembershipError::HasCollections.into());
    }
    if target.members.iter().any(|member| member.address.is_none()) {
        return Err(MembershipError::SeedUninitialized.into());
    }
    // An earlier call may have been admitted, and then interrupted.
    if !candidate.is_in(&target) {
        check_grants(host, &target, candidate, replace).await?;
        if is_removed {
            // Checked first, because taking a new identity sets the old copies aside for good, and
            // a join that is refused must not do that.
            check_admission(host, &mut target, candidate, replace).await?;
        }
        // An earlier call's admission may still take effect, so a retry keeps that call's identity.
        // A node that has joined before, and was left alone by the founder, only looks like a
        // retry.
        let is_retry = !is_removed
            && own.is_alone()
            && own.me == identity(own.id, &candidate.address)
            && target.join_of(own.me).is_none();
        let me = if is_retry {
            own.me
        } else {
            take_new_identity(host, &own, &candidate.address).await?.me
        };
        // Writes wait for this node once it is admitted, so first wait until its maintenance worker
        // is free. If the worker has failed, the next steps report that.
        let ping = Envelope::new(&host.cluster(), me, Request::Ping);
        let _ = host.call(Destination::Local, ping, SETTING_ASIDE).await;
        target = seek_admission(host, Cluster::new(me, target.state.clone()), candidate, replace)
            .await?;
    }
    install_here(host, &target).await.map_err(Error::in_doubt)?;
    Ok(job_of(&target))
}

/// Refuses a join that would bring back a revoked privilege. A new node takes its privileges from
/// the cluster state, which a plain `REVOKE` under 0.1.0 did not change. Whether that was meant for
/// all nodes is for the operator to say.
async fn check_grants(
    host: &impl Host,
    target: &Cluster,
    candidate: &Candidate,
    replace: Option<&str>,
) -> Result<(), Error> {
    if target.users_collections().all(|it| it.granted().next().is_none()) {
        return Ok(());
    }
    // A join needs all of these up in any case.
    let staying = target.voters().into_iter().filter_map(|node| target.member(node));
    for member in staying.filter(|member| Some(member.name.as_str()) != replace) {
        let address = member.address.as_ref().filter(|&it| *it != candidate.address);
        let Some(address) = address else { continue };
        let envelope = Envelope::new(target, member.id, Request::Report);
        let peer = Destination::Peer(address.clone());
        let report = match host.call(peer, envelope, host.timeout()).await {
            Ok(Reply::Report(report)) => report,
            Ok(_) => return Err(unreachable(address, &Failure::unexpected_reply())),
            Err(failure) => return Err(unreachable(address, &failure)),
        };
        for collection in target.users_collections() {
            if let Some(Grant { role, privilege, .. }) = report.lacking_grant(collection) {
                let (collection, node) = (collection.name.to_string(), member.name.clone());
                let refusal = MembershipError::RevivesGrant { role, privilege, collection, node };
                return Err(refusal.into());
            }
        }
    }
    Ok(())
}

/// The job of this node's own join, while that is running.
fn job_of(cluster: &Cluster) -> Option<u64> {
    cluster
        .change
        .as_ref()
        .filter(|_| cluster.joiner() == Some(cluster.me))
        .map(|change| change.job)
}

/// Checks that the candidate may join. Returns the member whose place it takes, if any.
async fn check_admission(
    host: &impl Host,
    target: &mut Rc<Cluster>,
    candidate: &Candidate,
    replace: Option<&str>,
) -> Result<Option<NodeId>, Error> {
    following(target, async |cluster| {
        if candidate.is_in(cluster) {
            return Ok(None);
        }
        if cluster.change.is_some() {
            // The running change is worth waiting for only if it can end, which needs every member.
            check_all_up(host, cluster).await?;
            cluster.check_no_change()?;
        }
        let replaced = match replace {
            Some(name) => Some(dead_member(host, cluster, name).await?),
            None => None,
        };
        check_room(cluster, &candidate.as_member(cluster.me), replaced)?;
        if replaced.is_some() && cluster.members.len() <= 2 {
            return Err(MembershipError::NoMajorityLeft.into());
        }
        check_dialable(host, cluster, &candidate.address, replaced).await?;
        Ok(replaced)
    })
    .await
}

async fn seek_admission(
    host: &impl Host,
    mut target: Rc<Cluster>,
    candidate: &Candidate,
    replace: Option<&str>,
) -> Result<Rc<Cluster>, Error> {
    let joiner = candidate.as_member(target.me);
    loop {
        let replaced = check_admission(host, &mut target, candidate, replace).await?;
        let checked = target.placement_epoch;
        target = agree(host, target, |state| {
            if state.member(joiner.id).is_some() {
                return Ok(None);
            }
            // An earlier proposal was chosen without our knowing, and the node has been dropped
            // again since. It may have installed both states, so its id must not be admitted again.
            if let Some(ended) = state.join_of(joiner.id) {
                let cancelled = MembershipError::Cancelled(ended.job).into();
                return Err(if ended.is_cancelled { cancelled } else { Error::Removed });
            }
            state.check_no_change()?;
            // After another change of members, the checks are made again. That change was progress,
            // so it counts against no timeout.
            let is_checked = state.placement_epoch == checked;
            Ok(is_checked.then(|| state.next(|next| next.begin_join(&joiner, replaced))))
        })
        .await?;
        if target.member(joiner.id).is_some() {
            return Ok(target);
        }
    }
}

/// Gives a lone or removed node a new cluster id and node id. Servers made from one image or
/// template start with the same ids, so each takes new ones before it meets others.
async fn take_new_identity(
    host: &impl Host,
    cluster: &Rc<Cluster>,
    address: &Address,
) -> Result<Rc<Cluster>, Error> {
    // The maintenance worker may have installed a later state since the caller looked.
    following(&mut cluster.clone(), async |cluster| {
        let is_removed = cluster.check_member().is_err();
        if !is_removed && (!cluster.is_alone() || cluster.change.is_some()) {
            return Err(MembershipError::AlreadyMember(cluster.name_of(cluster.me).into()).into());
        }
        let id = Uuid::from_u64_pair(host.random(), host.random());
        let refounded = cluster.next(|next| {
            let fresh = State {
                epoch: next.epoch,
                level: host.newest_level(),
                ..State::of_one(id, identity(id, address))
            };
            let (collections, watermark) = (std::mem::take(&mut next.collections), next.watermark);
            *next = if is_removed { fresh } else { State { collections, watermark, ..fresh } };
        });
        ask_self(host, cluster, &Request::RestartAlone(Box::new(refounded))).await
    })
    .await?;
    Ok(host.cluster())
}

/// Derives a node's id. It is as random as the cluster's id, and lets a retry recognize an id that
/// was taken for the same address.
fn identity(cluster: Uuid, address: &Address) -> NodeId {
    NodeId(SipHasher24::new_with_key(cluster.as_bytes()).hash(address.to_string().as_bytes()))
}

/// Asks the node at `address` for its id and its cluster state.
pub(super) async fn hello(host: &impl Host, address: &Address) -> Result<(NodeId, State), Error> {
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
    Err(unreachable(address, &failure))
}

fn unreachable(address: &Address, failure: &Failure) -> Error {
    Error::Unreachable {
        from: "this node".into(),
        address: address.clone(),
        cause: failure.to_string(),
    }
}

/// Greets the seeds in turn until an initialized one answers. All nodes may share one list of
/// seeds, so the list may name this node, whose own answer is only a last resort.
async fn hello_any(host: &impl Host, seeds: &[Address]) -> Result<(NodeId, State), Error> {
    let (me, mut fallback) = (host.cluster().me, None);
    for seed in seeds {
        match hello(host, seed).await {
            Ok((node, state))
                if node != me && (!state.is_alone() || state.first_member().address.is_some()) =>
            {
                return Ok((node, state));
            }
            Err(error) => fallback = Some(Err(error)),
            answer => fallback = fallback.or(Some(answer)),
        }
    }
    fallback.unwrap_or_else(|| Err(MembershipError::SeedUninitialized.into()))
}

fn check_room(
    state: &State,
    joiner: &Member,
    replaced: Option<NodeId>,
) -> Result<(), MembershipError> {
    for member in state.members.iter().filter(|member| Some(member.id) != replaced) {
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

/// Checks that every member can log in at the joiner's address, and finds the joiner there.
async fn check_dialable(
    host: &impl Host,
    cluster: &Cluster,
    address: &Address,
    replaced: Option<NodeId>,
) -> Result<(), Error> {
    let needs = &[Level::All.of(&cluster.member_ids()).crediting(|node| Some(node) == replaced)];
    let gather = Gather {
        cluster,
        needs,
        purpose: &|| "join the cluster".into(),
        fanout: Fanout::Everyone(None),
    };
    // Ping first, since a fenced node would answer the probe although it cannot vote.
    gather.run(host, |_| Request::Ping, done).await?;
    let found = |reply| match reply {
        Reply::Hello { node, .. } => Some(Ok(node)),
        Reply::NoHello(cause) => Some(Err(cause)),
        _ => None,
    };
    for (member, found) in gather.run(host, |_| Request::Probe(address.clone()), found).await? {
        let from = format!("node \"{}\"", cluster.name_of(member));
        if found.map_err(|cause| Error::Unreachable { from, address: address.clone(), cause })?
            != cluster.me
        {
            return Err(Error::NotThisNode(address.clone()));
        }
    }
    Ok(())
}
