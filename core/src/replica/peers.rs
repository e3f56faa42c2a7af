//! Answers a batch from another node, in the session that received it or by passing its requests on.
//!
//! A peer never reaches what only this node may ask of its own worker or link. The extension calls
//! [`serve_peer`] for each batch.

use super::admission::admit;
use super::fencing::{self, trust_for};
use super::{older_peers, serve_trusted};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::Address;
use crate::cluster::transaction::TxnId;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, GRACE, Host, PATIENCE, TimerKind};
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::properties::ServedBy;

/// Answers a batch from another node, which speaks this version of the protocol.
pub async fn serve_peer(
    host: &impl Host,
    store: &impl Store,
    version: FeatureLevel,
    envelopes: Vec<Envelope>,
) -> Vec<Outcome> {
    // An empty batch is a greeting, which like gossip must not wait for a table lock.
    if envelopes.is_empty() {
        return Vec::new();
    } else if version == FeatureLevel::NEWEST {
        return serve_or_pass_on(host, store, envelopes).await;
    }
    let cluster = store.cluster();
    let admit = |envelope| older_peers::admit(&cluster, version, envelope);
    if let Err(refusal) = envelopes.iter().try_for_each(admit) {
        return vec![Err(refusal); envelopes.len()];
    }
    let is_removed = envelopes.iter().any(|it| older_peers::is_from_removed(&cluster, version, it));
    let mut outcomes = serve_or_pass_on(host, store, envelopes).await;
    if is_removed {
        outcomes.iter_mut().for_each(older_peers::fence_asker);
    }
    outcomes.into_iter().map(|outcome| older_peers::readable_at(version, outcome)).collect()
}

/// Answers a peer's batch in this session, or passes it on. A request that the session cannot serve
/// must come alone in its batch, unless it is for the link. The rest go to the maintenance worker,
/// which takes such requests one at a time.
async fn serve_or_pass_on(
    host: &impl Host,
    store: &impl Store,
    envelopes: Vec<Envelope>,
) -> Vec<Outcome> {
    let [envelope] = envelopes.as_slice() else {
        return serve_shared(host, store, envelopes).await;
    };
    let outcome = match envelope.request.properties().served_by {
        ServedBy::Session => return serve_trusted(store, envelopes, Trust::Vouched),
        ServedBy::Dialling(address) => probe(host, envelope, address).await,
        ServedBy::Relaying(node, txns) => relay(host, envelope, node, txns).await,
        ServedBy::Worker | ServedBy::Link(_) => {
            if host.trust() < trust_for(&envelope.request, Trust::Vouched) {
                admit(&store.cluster(), envelope).and(Err(fencing::not_yet(host.trust())))
            } else {
                host.call(Destination::Local, envelope.clone(), host.timeout()).await
            }
        }
        ServedBy::OwnWorker | ServedBy::OwnLink(_) => Err(Failure::not_served()),
    };
    vec![outcome]
}

/// Answers a batch of several requests. Those for the link go first, so that it works meanwhile.
async fn serve_shared(
    host: &impl Host,
    store: &impl Store,
    envelopes: Vec<Envelope>,
) -> Vec<Outcome> {
    let shares = |it: &Envelope| {
        matches!(it.request.properties().served_by, ServedBy::Session | ServedBy::Link(_))
    };
    if !envelopes.iter().all(shares) {
        return vec![Err(Failure::not_served()); envelopes.len()];
    }
    let (mut tickets, mut own) = (Vec::new(), Vec::new());
    for envelope in envelopes {
        tickets.push(if envelope.request.for_link().is_some() {
            Some(host.send(Destination::Local, envelope, None, host.timeout()))
        } else {
            own.push(envelope);
            None
        });
    }
    let served =
        if own.is_empty() { Vec::new() } else { serve_trusted(store, own, Trust::Vouched) };
    let (mut served, mut outcomes) = (served.into_iter(), Vec::new());
    let deadline = host.now() + host.timeout();
    for ticket in tickets {
        let outcome = match ticket {
            Some(ticket) => host.receive(&[ticket], deadline).await.map(|(_, outcome)| outcome),
            None => served.next(),
        };
        ticket.inspect(|&ticket| host.forget(ticket));
        outcomes.push(outcome.unwrap_or_else(|| Err(Failure::timed_out())));
    }
    outcomes
}

/// Greets `address` for a peer that wants to know whether this node can dial it.
async fn probe(host: &impl Host, envelope: &Envelope, address: &Address) -> Outcome {
    admit(&host.cluster(), envelope)?;
    if !address.is_well_formed() {
        return Err(Failure::not_served());
    }
    let hello = Envelope { request: Request::Hello, ..*envelope };
    // Half the timeout, so that the cause of a failure gets back before the asker gives up.
    let outcome = host.call(Destination::Peer(address.clone()), hello, host.timeout() / 2).await;
    outcome.or_else(|failure| Ok(Reply::NoHello(failure.to_string())))
}

/// Asks `node` whether its transactions are open, for a peer that cannot reach it.
async fn relay(host: &impl Host, envelope: &Envelope, node: NodeId, txns: &[TxnId]) -> Outcome {
    let cluster = host.cluster();
    admit(&cluster, envelope)?;
    cluster.member(node).ok_or_else(Failure::not_served)?;
    let question = Envelope::new(&cluster, node, Request::AreOpen(txns.to_vec()));
    let patience =
        host.scaled(TimerKind::Patience, if host.suspects(node) { GRACE } else { PATIENCE });
    // Passed on as it is, a failure would seem to be about this node.
    let outcome = host.call(Destination::of(&cluster, node), question, patience).await;
    outcome.map_err(|failure| Failure::NotDone(failure.to_string()))
}
