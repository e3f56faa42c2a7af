//! Waits for outboxes to be delivered.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gather::ask_each;
use crate::host::Host;
use crate::message::{Reply, Request};
use crate::version::NodeId;

const POLL: Duration = Duration::from_millis(100);
/// Even with no time to wait, the nodes get this long to say that they are in sync.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);

/// Whether, within `timeout`, every member has the same state and has delivered all that it owed
/// when it first answered. Later writes do not prolong the wait.
pub async fn await_sync(host: &impl Host, timeout: Duration) -> bool {
    let deadline = host.now().saturating_add(timeout);
    let mut waiting: BTreeMap<NodeId, Option<u64>> =
        host.cluster().members.iter().map(|m| (m.id, None)).collect();
    loop {
        let nodes: Vec<NodeId> = waiting.keys().copied().collect();
        let patience = deadline.saturating_sub(host.now()).max(LEAST_PATIENCE).min(host.timeout());
        let cluster = host.cluster();
        for (node, outcome) in
            nodes.iter().zip(ask_each(host, &cluster, &nodes, &Request::Backlog, patience).await)
        {
            let (Ok(Reply::Backlog(backlog)), Some(newest_then)) = (outcome, waiting.get_mut(node))
            else {
                continue;
            };
            if backlog
                .is_none_or(|backlog| backlog.oldest > *newest_then.get_or_insert(backlog.newest))
            {
                waiting.remove(node);
            }
        }
        if waiting.is_empty() || host.now() >= deadline {
            return waiting.is_empty();
        }
        host.sleep(POLL).await;
    }
}
