//! Checks that a write leaves an outbox only if its replica has it, or a hint or a record of
//! dropped hints takes its place.
//!
//! Repair would make up for such a loss in the end, so this looks at the moment of the drain. What
//! replicas have is noted where they commit it, independently of the link's receipts.

use std::collections::BTreeMap;

use ring_core::document::merge::Versions;
use ring_core::document::version::NodeId;
use ring_core::protocol::copies::Write;
use ring_core::protocol::message::Request;
use ring_core::protocol::outbox::{OutboxEntry, Receipt};

use crate::extension::server::Server;
use crate::history::{CoveragePoint, DocumentId, Promise};

type Written = (DocumentId, Versions);

#[derive(Default)]
pub struct Deliveries {
    /// What each node has merged or staged, and answered that it has.
    merged: BTreeMap<(NodeId, DocumentId), Vec<Versions>>,
    /// The writes of each request that could earn this receipt.
    sent: BTreeMap<Receipt, Vec<Vec<Written>>>,
}

impl Deliveries {
    pub fn note_sent(&mut self, receipt: Receipt, request: &Request) {
        self.sent.entry(receipt).or_default().push(versions_in(request));
    }

    pub fn note_merged(&mut self, node: NodeId, writes: Vec<Written>) {
        for (id, versions) in writes {
            self.merged.entry((node, id)).or_default().push(versions);
        }
    }

    fn count_merged(&self, node: NodeId, writes: &[Written]) -> usize {
        let is_merged = |(id, versions): &&Written| {
            let mut merged = self.merged.get(&(node, *id)).into_iter().flatten().rev();
            merged.any(|it| it == versions || it.covers(versions))
        };
        writes.iter().filter(is_merged).count()
    }

    /// An entry that had no room for its writes is judged by the requests that were sent for it.
    fn merged_of(&self, entry: &OutboxEntry, node: NodeId) -> usize {
        if !entry.writes.is_empty() {
            return self.count_merged(node, &Vec::from_iter(entry.writes.iter().map(written)));
        }
        let requests = self.sent.get(&Receipt { entry: entry.id, node }).into_iter().flatten();
        requests.map(|writes| self.count_merged(node, writes)).max().unwrap_or(0)
    }
}

pub fn versions_in(request: &Request) -> Vec<Written> {
    let parts = if let Request::Stage(stage) = request { &stage.parts[..] } else { &[] };
    request.writes().iter().chain(parts.iter().flat_map(|it| &it.writes)).map(written).collect()
}

fn written(write: &Write) -> Written {
    ((write.collection, write.key), write.document.versions.clone())
}

/// `removed` has the entries that a transaction took out, each with the number of its commit.
pub fn drained(server: &Server, removed: &[(u64, OutboxEntry)]) {
    let (world, disk) = (&server.world, server.node().disk.borrow());
    for (number, entry) in removed {
        for &(node, count) in &entry.owed {
            let is_kept = if entry.writes.is_empty() {
                disk.owes_repair(node, *number)
            } else {
                disk.hints.contains_key(&(node, (*number, entry.id)))
            };
            if is_kept {
                continue;
            }
            let merged = world.history().deliveries.merged_of(entry, node);
            if merged >= count as usize {
                world.history().count(CoveragePoint::ReceiptSparedHint);
            } else {
                let (name, to) = (&server.node().name, disk.cluster.name_of(node));
                let what = format!("{name} forgets {entry:?}, of which {to} has merged {merged}");
                world.broke(Promise::OwedWritesAreKept, None, what);
            }
        }
    }
}
