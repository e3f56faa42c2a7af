//! The answering side: turns requests into outcomes, in the same way for a peer and for this node.
//!
//! A request is answered only if the sender shares as much of the cluster state as it relies on,
//! and a write commits durably, so that an answer can count towards a quorum. The extension calls
//! this for each batch, and commits call [`merge`]. This layer may use `transport` and the layers
//! below that.

mod admission;
pub mod archive;
mod copies;
pub mod fencing;
mod install;
pub mod leases;
mod older_peers;
mod peers;
pub mod staging;
mod voting;

use self::admission::admit;
use self::copies::drop_unowned;
pub use self::copies::{merge, read};
use self::fencing::{fence, trust_for, vouch};
use self::install::install;
use self::leases::LeasedRead;
pub use self::peers::serve_peer;
use crate::cluster::state::{Cluster, CollectionId, State};
use crate::cluster::transaction::Record;
use crate::document::key::{Key, Span};
use crate::document::version::{MAX_COUNT, Version};
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::copies::{Depth, Read, Select, Write};
use crate::protocol::leasing::Standing;
use crate::protocol::maintenance::{MOST_COPIES_DIGESTED, Part};
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::paxos::Proposal;
use crate::protocol::properties::Access;
use crate::protocol::staging::LedgerReply;

/// Once one batch's pages exceed this size, its further reads are told to try again.
const BATCH_REPLY_BYTES: usize = 16 << 20;

/// Answers a batch from this node in one transaction. The batch's merges are pooled, so that rows
/// are locked in one order and all share one flush.
pub fn serve(store: &impl Store, envelopes: Vec<Envelope>) -> Vec<Outcome> {
    serve_trusted(store, envelopes, Trust::FOR_OWN_CLIENTS)
}

/// The work that a batch's requests leave to be done together. An index is a request's position.
#[derive(Default)]
struct Pooled {
    writes: Vec<Write>,
    /// Committed writes that are on disk as staged parts, so that merging them needs no flush.
    staged_writes: Vec<Write>,
    bases_needed: Vec<(usize, (CollectionId, Key), Version)>,
    /// Reads that must see the merged writes.
    to_show: Vec<(usize, Read)>,
    /// The reads that a lease has covered.
    alone: Vec<usize>,
    reply_bytes: usize,
}

/// Answers a batch, but refuses requests that rely on the disk until this node's trust is `needed`.
fn serve_trusted(store: &impl Store, envelopes: Vec<Envelope>, needed: Trust) -> Vec<Outcome> {
    let holds_placement = |envelope: &Envelope| match envelope.request.properties().access {
        Access::MergesCopies(_) | Access::DropsCopies(_) | Access::Stages(_) => true,
        Access::ReadsOther | Access::ReadsCopies(..) | Access::ReadsLedger => false,
        Access::PurgesCopies(_) | Access::ChangesOther => false,
    };
    let cluster = if envelopes.iter().any(holds_placement) {
        store.pin_watermark();
        store.hold_cluster()
    } else {
        store.cluster()
    };
    staging::lock_in_order(store, &envelopes);
    let trust = store.trust();
    let mut pooled = Pooled::default();
    let (mut reads, mut naming) = (Vec::new(), Vec::new());
    let mut outcomes = Vec::with_capacity(envelopes.len());
    for (index, envelope) in envelopes.into_iter().enumerate() {
        reads.extend(envelope.request.reads().map(|_| index));
        naming.push(envelope.request.names_holders());
        outcomes.push(admit(&cluster, &envelope).and_then(|()| {
            if !trust.reaches(trust_for(&envelope.request, needed), &cluster) {
                return Err(fencing::not_yet(trust));
            }
            answer(store, &cluster, envelope.request, index, &mut pooled)
        }));
    }
    // Reads hold no lock on the placement. If it changed while they ran, this node may have dropped
    // the slots that they read, so their answers are discarded.
    if !reads.is_empty()
        && let latest = store.cluster()
        && !latest.is_placed_like(&cluster)
    {
        let overtaken = Failure::Ahead(Box::new(latest.state.clone()));
        reads.into_iter().for_each(|index| outcomes[index] = Err(overtaken.clone()));
    }
    let Pooled { mut writes, staged_writes, bases_needed, to_show, alone, mut reply_bytes } =
        pooled;
    if !writes.is_empty() {
        store.commit_durably();
        leases::mark(store, cluster.me, &writes);
    }
    writes.extend(staged_writes);
    let bases = merge(store, writes);
    for (index, document, needed) in bases_needed {
        if bases[&document] < Some(needed) {
            outcomes[index] = Ok(Reply::LacksBase);
        }
    }
    for (index, request) in to_show {
        outcomes[index] = if reply_bytes > BATCH_REPLY_BYTES {
            Err(Failure::Failed("it is overloaded".into()))
        } else {
            Ok(Reply::Page(read(store, &request, &mut reply_bytes)))
        };
    }
    if !naming.contains(&true) {
        return outcomes;
    }
    let holders = leases::holders(store, &cluster);
    let with_standing = |(index, outcome): (usize, Outcome)| {
        let standing = || Standing { holders: holders.clone(), is_alone: alone.contains(&index) };
        outcome.map(|reply| if naming[index] { reply.with_standing(standing()) } else { reply })
    };
    outcomes.into_iter().enumerate().map(with_standing).collect()
}

/// Answers the request at `index` of its batch. Writes are only added to `pooled`, to merge later.
#[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
fn answer(
    store: &impl Store,
    cluster: &Cluster,
    request: Request,
    index: usize,
    pooled: &mut Pooled,
) -> Outcome {
    match request.properties().access {
        // Reads need no flush, and writes ask for theirs if they turn out to need one.
        Access::ReadsOther | Access::ReadsCopies(..) | Access::ReadsLedger => {}
        Access::MergesCopies(_) | Access::Stages(_) => {}
        Access::DropsCopies(_) | Access::PurgesCopies(_) | Access::ChangesOther => {
            store.commit_durably();
        }
    }
    match request {
        Request::Merge(share) => {
            let needed = |w: &Write| Some((index, (w.collection, w.key), w.needs_base?));
            pooled.bases_needed.extend(share.iter().filter_map(needed));
            pooled.writes.extend(share);
            Ok(Reply::Done)
        }
        Request::Exchange(write, content) => {
            let (collection, select) = (write.collection, Select::Keys(vec![write.key]));
            pooled.to_show.push((index, Read { collection, select, content, depth: Depth::NONE }));
            pooled.writes.push(*write);
            Ok(Reply::Done)
        }
        Request::Read(_) if pooled.reply_bytes > BATCH_REPLY_BYTES => Err(Failure::Busy),
        Request::Read(request) => Ok(Reply::Page(read(store, &request, &mut pooled.reply_bytes))),
        Request::StrongRead(strong) => {
            let leased =
                LeasedRead::begin(store, cluster, strong.of.collection(), strong.wants_lease);
            let needs_lease = strong.wants_lease && strong.of.is_for_excerpt();
            if needs_lease && leased.is_none() {
                return Ok(Reply::Excerpt(None));
            }
            let (marks, spans) = (staging::marks(store, &strong), strong.of.spans());
            if !marks.is_empty() {
                return Ok(Reply::Ledger(LedgerReply::Marked(marks)));
            }
            let reply = answer(store, cluster, strong.of.into_request(), index, pooled)?;
            if needs_lease && let Reply::Excerpt(excerpt) = reply {
                let both = leased.zip(excerpt);
                return Ok(Reply::Excerpt(
                    both.and_then(|(leased, it)| leased.vouch_for(store, cluster, it)),
                ));
            }
            pooled.alone.extend(
                leased.is_some_and(|it| it.is_enough(store, cluster, spans)).then_some(index),
            );
            Ok(reply)
        }
        Request::Leasing(request) => Ok(leases::answer(store, cluster, request)),
        Request::Stage(stage) if stage.is_well_formed(cluster.me) => {
            Ok(staging::stage(store, cluster, *stage, pooled))
        }
        Request::Learn(learn) if learn.is_well_formed() => {
            Ok(staging::learn(store, cluster, *learn, pooled))
        }
        Request::Ledger(request) if request.is_well_formed(cluster.me) => {
            Ok(voting::answer(store, cluster, *request))
        }
        Request::AreOpen(txns) => {
            Ok(Reply::AreOpen(txns.into_iter().map(|txn| store.is_open(txn)).collect()))
        }
        Request::Sessions => Ok(Reply::Sessions(store.sessions())),
        Request::Ping | Request::CanRun(_) => Ok(Reply::Done),
        Request::Hello => {
            Ok(Reply::Hello { node: cluster.me, state: Box::new(cluster.state.clone()) })
        }
        Request::Install(state) if state.is_well_formed() => install(store, &state),
        Request::RestartAlone(state) if state.is_alone() => {
            match cluster.check_member() {
                Err(_) => store.set_aside(),
                Ok(()) if cluster.is_alone() => {}
                Ok(()) => return Err(Failure::not_served()),
            }
            store.install(state.first_member().id, &state);
            Ok(Reply::Done)
        }
        Request::Agree(proposal) => {
            let is_next =
                |next: &State| cluster.is_followed_by(next) && next.epoch == cluster.epoch + 1;
            let (Proposal::Prepare(ballot) | Proposal::Accept(ballot, _)) = *proposal;
            if ballot.round > MAX_COUNT
                || matches!(&*proposal, Proposal::Accept(_, next) if !is_next(next))
            {
                return Err(Failure::not_served());
            }
            let mut acceptor = store.acceptor();
            let vote = acceptor.vote(*proposal);
            store.save_acceptor(&acceptor);
            Ok(Reply::Vote(Box::new(vote)))
        }
        Request::DropUnowned(collection, from) => {
            Ok(Reply::Tidied(drop_unowned(store, cluster, collection, from)))
        }
        Request::Query(query) => Ok(store.query(&query)),
        Request::Indexes => Ok(Reply::Indexes(store.index_progress())),
        Request::Backlog => Ok(Reply::Backlog(store.backlog())),
        Request::WatermarkStatus => {
            let mut status = store.watermark_status();
            let is_earlier =
                |it: &Record| it.is_pending() && it.round < Some(cluster.watermark.round);
            if cluster.has_locks() {
                status.has_earlier_writes |=
                    store.unfinished().iter().any(|(_, it)| is_earlier(it));
                // A slot must not move on while a node that was removed still reads it.
                status.has_earlier_writes |=
                    store.leases(|it, now| it.given.may_bind_to_stranger(cluster, now));
                // Otherwise a crash could stage again what this answer says is merged.
                store.flush();
            }
            Ok(Reply::WatermarkStatus(status))
        }
        Request::Report => Ok(Reply::Report(Box::new(store.report()))),
        Request::Digests(collection, parts) => {
            let spans: Vec<Span> = parts.into_iter().map(Part::span).collect();
            Ok(Reply::Digests(store.digests(collection, &spans, MOST_COPIES_DIGESTED)))
        }
        Request::Find(collection, search) => Ok(Reply::Found(store.find(collection, &search))),
        Request::Purge(collection, copies) => {
            store.purge(collection, &copies);
            Ok(Reply::Done)
        }
        Request::Assign(assignment) => {
            store.assign(&assignment);
            Ok(Reply::Done)
        }
        Request::Vouch(asker, remembered) => vouch(store, cluster, asker, remembered),
        Request::Fence => fence(store, cluster),
        Request::CatchUp(request) => answer(store, cluster, request.into_plain(), index, pooled),
        Request::Migrations => Ok(Reply::Migrations(store.migration_progress())),
        // The payload did not pass its check above.
        Request::Install(_)
        | Request::RestartAlone(_)
        | Request::Stage(_)
        | Request::Learn(_)
        | Request::Ledger(_) => Err(Failure::not_served()),
        // These are answered elsewhere: see `ServedBy`.
        Request::Probe(_)
        | Request::AreOpenOn(..)
        | Request::Gossip(_)
        | Request::Peers
        | Request::Receipts
        | Request::Locking(_) => Err(Failure::not_served()),
    }
}
