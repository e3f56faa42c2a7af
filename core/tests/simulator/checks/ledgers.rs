//! Checks that a transaction has one decision on all nodes, and leaves no record or lock behind.

use ring_core::cluster::transaction::Decision;
use ring_core::coordinator::terms::ask_link;
use ring_core::ports::host::Host;
use ring_core::protocol::locking::{LockReply, LockRequest};
use ring_core::protocol::message::Reply;

use crate::extension::ledger::{LedgerChange, LedgerTables};
use crate::extension::server::{Backend, Server};
use crate::history::{CoveragePoint, Promise};
use crate::world::World;

/// Checks a change as it is committed to `before`.
pub fn changed(server: &Server, before: &LedgerTables, change: &LedgerChange) {
    let world = &server.world;
    match change {
        LedgerChange::Term(set, row) => {
            let (promised, opening) = &**row;
            if before.terms.get(set).is_none_or(|old| old.1.term != opening.term) {
                world.note(server.index, None, format!("has {promised:?}, {opening:?} of {set:?}"));
                if !opening.survivors.is_empty() {
                    world.history().count(CoveragePoint::SurvivedFailover);
                }
            }
        }
        LedgerChange::Record(_, None) => world.history().count(CoveragePoint::LedgerPurged),
        LedgerChange::Record(txn, Some(record)) => {
            let Some(decision) = record.decision else { return };
            let first = world.history().decisions.insert(*txn, decision);
            let is_fenced = before
                .record(*txn)
                .is_some_and(|it| it.shares.values().any(|share| share.fence.is_some()));
            if first.is_some_and(|first| first != decision) {
                let what =
                    format!("{} has {decision:?} for {txn}, after {first:?}", server.node().name);
                world.broke(Promise::OneDecision, None, what);
            } else if first.is_none() && is_fenced {
                world.note(server.index, None, format!("has {decision:?} for {txn}, by recovery"));
                world.history().count(match decision {
                    Decision::Commit => CoveragePoint::RecoveredAsCommit,
                    Decision::Abort => CoveragePoint::RecoveredAsAbort,
                });
            }
        }
        LedgerChange::Part(..) => {}
    }
}

/// What a ledger still has to finish.
pub fn leftover(ledger: &LedgerTables) -> Option<String> {
    let record = ledger.unfinished.iter().next().map(|it| format!("has the record {it:?}"));
    record.or_else(|| ledger.parts.keys().next().map(|it| format!("has the part {it:?}")))
}

/// A lock that some member's link keeps for a transaction, or has it wait for.
pub async fn any_lock(world: &World) -> Option<String> {
    let owners = async |host: Backend| {
        let (cluster, all) = (host.cluster(), LockRequest::Owners(Default::default()));
        ask_link(&host, &cluster, cluster.me, all, host.timeout()).await
    };
    for node in world.members().filter(|node| node.cluster().has_locks()) {
        match world.session(node.index, owners).await {
            Some(Ok(Reply::Locking(LockReply::Owners(owners)))) if owners.is_empty() => {}
            other => return Some(format!("{} has the locks {other:?}", node.name)),
        }
    }
    None
}
