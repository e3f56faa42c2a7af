//! Declares indexes, and follows the jobs that build them. Each node builds its own.
//!
//! A transaction may wait for its index, so the build begins before the commit, under a temporary
//! name that identifies the transaction. Nobody else can rely on the index until the commit renames
//! it, so it is safe to drop if the transaction is gone. The SQL functions for indexes and jobs
//! call this, and the maintenance worker calls [`drop_abandoned`].

use std::time::Duration;

use super::agree::change_state;
use super::collections::alter;
use crate::cluster::error::Error;
use crate::cluster::state::{Collection, CollectionId, Index, IndexDefinition, State};
use crate::coordinator::gather::ask_each;
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::protocol::jobs::IndexProgress;
use crate::protocol::message::{Reply, Request};

const MAX_INDEXES: usize = 64;
const POLL: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(1);

/// Marks a temporary name. With the node and ticket after it, the name is longer than any that a
/// user can give, so the two cannot collide.
const UNCOMMITTED: &str = " (not committed yet, by node and ticket) ";

/// The parts of the temporary name that an index has until its transaction commits.
pub struct Uncommitted<'a> {
    pub name: &'a str,
    pub node: NodeId,
    /// Names a lock that the transaction holds, by which `node` can tell whether it is still open.
    pub ticket: u32,
}

impl Uncommitted<'_> {
    pub fn of(index: &Index) -> Option<Uncommitted<'_>> {
        let (name, numbers) = index.name.rsplit_once(UNCOMMITTED)?;
        let (node, ticket) = numbers.split_at_checked(16).filter(|it| it.1.len() == 8)?;
        let node = NodeId(u64::from_str_radix(node, 16).ok()?);
        Some(Uncommitted { name, node, ticket: u32::from_str_radix(ticket, 16).ok()? })
    }

    fn full_name(&self) -> String {
        format!("{}{UNCOMMITTED}{:016x}{:08x}", self.name, self.node.0, self.ticket)
    }
}

/// Begins the build, and returns its job. Transactions that declare the same index share one job.
pub async fn begin(
    host: &impl Host,
    origin: CollectionId,
    own: &Uncommitted<'_>,
    definition: &IndexDefinition,
) -> Result<u64, Error> {
    let mut job = 0;
    alter(host, origin, |collection, epoch| {
        let is_same = |index: &&Index| {
            Uncommitted::of(index).is_some_and(|it| it.name == own.name)
                && index.definition == *definition
        };
        job = collection.indexes.iter().find(is_same).map_or(epoch, |index| index.job);
        if job == epoch {
            let name = own.full_name();
            collection.indexes.push(Index { job, name, definition: definition.clone() });
        }
        Ok(())
    })
    .await?;
    Ok(job)
}

/// Adds a committed index in place of the uncommitted one with the same job. If an index with the
/// same name and definition is already declared, that one stays.
pub(super) fn add(collection: &mut Collection, new: &Index) -> Result<(), Error> {
    let indexes = &mut collection.indexes;
    indexes.retain(|index| index.job != new.job || index.name == new.name);
    let committed = indexes.iter().filter(|index| Uncommitted::of(index).is_none()).count();
    match indexes.iter().find(|index| index.name == new.name) {
        Some(existing) if existing.definition == new.definition => {}
        Some(_) => return Err(Error::IndexDefinedDifferently(new.name.clone())),
        None if committed >= MAX_INDEXES => return Err(Error::TooManyIndexes(MAX_INDEXES)),
        None => indexes.push(new.clone()),
    }
    Ok(())
}

pub fn has_uncommitted(state: &State) -> bool {
    state.collections.iter().flat_map(|it| &it.indexes).any(|it| Uncommitted::of(it).is_some())
}

/// Drops each uncommitted index whose transaction on this node has ended, or whose node is no
/// longer a member. `is_open` says whether the transaction with a given ticket is still open.
pub async fn drop_abandoned(host: &impl Host, is_open: impl Fn(u32) -> bool) -> Result<(), Error> {
    let cluster = host.cluster();
    let is_abandoned = |index: &&Index| {
        Uncommitted::of(index).is_some_and(|Uncommitted { node, ticket, .. }| {
            if node == cluster.me { !is_open(ticket) } else { cluster.member(node).is_none() }
        })
    };
    let all = cluster.collections.iter().flat_map(|collection| &collection.indexes);
    let abandoned: Vec<&Index> = all.filter(is_abandoned).collect();
    if abandoned.is_empty() {
        return Ok(());
    }
    // An index that was committed meanwhile has another name, so it no longer matches and stays.
    change_state(host, |state| {
        let next = state.next(|next| {
            for collection in &mut next.collections {
                collection.indexes.retain(|index| !abandoned.contains(&index));
            }
        });
        Ok((next.collections != state.collections).then_some(next))
    })
    .await
}

pub struct IndexJob {
    pub collection: Collection,
    pub index: Index,
    /// Each member by name, with its progress if it reported any.
    pub nodes: Vec<(String, Option<IndexProgress>)>,
}

impl IndexJob {
    pub fn nodes_ready(&self) -> usize {
        self.nodes
            .iter()
            .filter(|(_, progress)| progress.as_ref().is_some_and(|progress| progress.is_ready))
            .count()
    }

    pub fn is_done(&self) -> bool {
        self.nodes_ready() == self.nodes.len()
    }
}

/// Every declared index, with each member's progress in building it.
pub async fn jobs(host: &impl Host) -> Vec<IndexJob> {
    let cluster = host.cluster();
    let declared: Vec<_> = cluster
        .collections
        .iter()
        .flat_map(|c| c.indexes.iter().map(move |index| (c, index)))
        .collect();
    let members = if declared.is_empty() { Vec::new() } else { cluster.member_ids() };
    let outcomes = ask_each(
        host,
        &cluster,
        &members,
        &Request::Indexes,
        host.scaled(TimerKind::Patience, PATIENCE),
    )
    .await;
    let job = |(collection, index): (&Collection, &Index)| {
        let nodes = members.iter().zip(&outcomes).map(|(&node, outcome)| {
            let reported = if let Ok(Reply::Indexes(all)) = outcome { all.as_slice() } else { &[] };
            (
                cluster.name_of(node).into(),
                reported.iter().find(|progress| progress.job == index.job).cloned(),
            )
        });
        IndexJob { collection: collection.clone(), index: index.clone(), nodes: nodes.collect() }
    };
    declared.into_iter().map(job).collect()
}

/// Waits up to `timeout` for every node to build the index, and returns whether all have.
pub async fn await_job(host: &impl Host, id: u64, timeout: Duration) -> Result<bool, Error> {
    let deadline = host.now().saturating_add(timeout);
    loop {
        let job =
            jobs(host).await.into_iter().find(|job| job.index.job == id).ok_or(Error::NoJob(id))?;
        if job.is_done() || host.now() >= deadline {
            return Ok(job.is_done());
        }
        host.sleep(POLL).await;
    }
}
