//! Step 3 of a commit: merges this node's copies, and puts what other replicas lack in the outbox.
//!
//! Both happen in the caller's transaction, so a write is never kept here without being owed to the
//! others. Only `commit` calls this.

use std::collections::{BTreeMap, BTreeSet};

use super::{Commit, Form, WriteBatch, is_only_in_outbox};
use crate::cluster::error::Error;
use crate::cluster::quorum::Need;
use crate::cluster::state::Cluster;
use crate::coordinator::replicate::share;
use crate::coordinator::write_set::Spill;
use crate::document::version::NodeId;
use crate::ports::host::{Destination, Host};
use crate::ports::store::Store;
use crate::protocol::message::{Envelope, Request};
use crate::protocol::outbox::{OutboxEntry, Receipt};
use crate::replica;

/// The most that waits in memory to be sent after the commit. The outbox delivers the rest.
const AFTER_COMMIT_BYTES: usize = 16 << 20;

/// Requests to send once the transaction has committed. The outbox covers any that are lost.
#[derive(Default)]
pub struct AfterCommit {
    requests: Vec<(Destination, Envelope, Option<Receipt>)>,
    bytes: usize,
}

impl AfterCommit {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn add(
        &mut self,
        cluster: &Cluster,
        node: NodeId,
        request: Request,
        receipt: Option<Receipt>,
    ) {
        if cluster.member(node).is_some() {
            let envelope = Envelope::new(cluster, node, request);
            self.requests.push((Destination::of(cluster, node), envelope, receipt));
        }
    }

    pub fn send(self, host: &impl Host) {
        for (to, envelope, receipt) in self.requests {
            host.forget(host.send(to, envelope, receipt, host.timeout()));
        }
    }
}

impl<H: Host, S: Spill> Commit<'_, H, S> {
    /// Step 3. `sent` says whether step 2 has run. If not, its requests are returned for later.
    /// `is_settled` says whether a quorum and its lease holders have the writes, once this node has.
    pub(super) fn write_here(
        &self,
        store: &impl Store,
        cluster: &Cluster,
        write_batches: &[WriteBatch],
        sent: bool,
        is_settled: bool,
    ) -> Result<AfterCommit, Error> {
        store.commit_durably();
        let mut after = AfterCommit::default();
        for write_batch in write_batches {
            if !write_batch.acknowledged.contains(&cluster.me) {
                let own = self.own_writes(cluster, write_batch)?;
                if !is_settled {
                    replica::leases::mark(store, cluster.me, &own);
                }
                replica::merge(store, own);
            }

            let is_owed = |needs: &[Need]| needs.iter().any(|need| !need.nodes.is_empty());
            let undelivered = self.writes(cluster, write_batch, Form::FieldsOnly, is_owed)?;
            let mut owed = BTreeMap::<NodeId, u32>::new();
            for (_, needs) in &undelivered {
                let nodes: BTreeSet<NodeId> =
                    needs.iter().flat_map(|need| &need.nodes).copied().collect();
                nodes.into_iter().for_each(|node| *owed.entry(node).or_default() += 1);
            }
            for &node in owed.keys().filter(|&&node| !sent && !self.host.suspects(node)) {
                let share = share(&undelivered, node);
                after.bytes += share.iter().map(|write| write.document.bytes()).sum::<usize>();
                if after.bytes <= AFTER_COMMIT_BYTES {
                    let receipt = Receipt { entry: write_batch.entry, node };
                    after.add(cluster, node, Request::Merge(share), Some(receipt));
                }
            }
            if !owed.is_empty() {
                let mut writes: Vec<_> = undelivered.into_iter().map(|(write, _)| write).collect();
                let bytes: usize = writes.iter().map(|write| write.document.bytes()).sum();
                if !store.outbox_has_room(bytes)
                    && !self.records_of(write_batch).any(|it| is_only_in_outbox(cluster, &it))
                {
                    writes.clear();
                }
                store.append_to_outbox(&OutboxEntry {
                    id: write_batch.entry,
                    writes,
                    owed: owed.into_iter().collect(),
                });
            }
        }
        Ok(after)
    }
}
