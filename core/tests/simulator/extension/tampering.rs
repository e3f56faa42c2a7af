//! Sabotage of the requests of a transaction, each of which takes one safeguard out of the protocol.

use ring_core::cluster::replica_set::ReplicaSet;
use ring_core::cluster::transaction::TxnId;
use ring_core::protocol::locking::LockRequest;
use ring_core::protocol::message::{Envelope, Request};
use ring_core::protocol::staging::LedgerRequest;

use crate::world::World;
use crate::world::plan::Sabotage;

pub fn tamper(world: &World, Envelope { to, request, .. }: &mut Envelope) {
    let Some(sabotage) = world.plan.sabotage else { return };
    let parts_there = |txn: TxnId, set: &ReplicaSet| {
        let disk = world.node_of(*to)?.disk.borrow();
        Some(disk.ledger.record(txn)?.shares.get(set)?.parts)
    };
    match (sabotage, request) {
        (Sabotage::ManifestsAreCut, Request::Stage(stage)) => {
            stage.manifest.retain(|set| set.contains(*to));
        }
        (Sabotage::DeadlinesAreDropped, Request::Stage(stage)) => stage.deadline = None,
        (Sabotage::VotesNeedNoParts, Request::Stage(stage)) => {
            for (set, seal) in &mut stage.seals {
                let sent = stage.parts.iter().filter(|part| part.set == *set).count();
                seal.parts = parts_there(stage.txn, set).unwrap_or(0) + sent as u32;
            }
        }
        (Sabotage::SurvivorsLoseTheirLocks, Request::Locking(request)) => {
            if let LockRequest::Manage(_, _, survivors) = &mut **request {
                survivors.clear();
            }
        }
        (_, Request::Ledger(request)) => match (sabotage, &mut **request) {
            (Sabotage::OpeningsSpareNobody, LedgerRequest::Open(_, opening)) => {
                opening.survivors.clear();
            }
            (Sabotage::RecoveryCopiesNoParts, LedgerRequest::Fetch(_, _, first)) => {
                *first = u32::MAX
            }
            (Sabotage::RecoveryCopiesNoParts, LedgerRequest::Verdict(set, txn, _, Some(yes))) => {
                yes.seal.parts = parts_there(*txn, set).unwrap_or(0);
            }
            _ => {}
        },
        _ => {}
    }
}
