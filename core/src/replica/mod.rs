//! The answering side: turns requests into outcomes, in the same way for a peer and for this node.
//!
//! A request is answered only if the sender shares as much of the cluster state as it relies on,
//! and a write commits durably, so that an answer can count towards a quorum. The extension calls
//! this for each batch, and commits call [`merge`]. This layer may use `transport` and the layers
//! below that.

pub mod archive;
pub mod fencing;
mod older_peers;
pub mod staging;
mod voting;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Duration;

use self::fencing::{fence, trust_for, vouch};
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::{Address, Cluster, CollectionId, State};
use crate::cluster::transaction::{Record, TxnId};
use crate::document::key::{Key, Span};
use crate::document::merge::Document;
use crate::document::token::SLOTS;
use crate::document::version::{MAX_COUNT, NodeId, Version};
use crate::ports::host::{Destination, Host, TimerKind};
use crate::ports::store::Store;
use crate::ports::trust::Trust;
use crate::protocol::copies::{Copy, Depth, Page, Read, Select, Write};
use crate::protocol::maintenance::{MOST_COPIES_DIGESTED, Part};
use crate::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use crate::protocol::paxos::Proposal;
use crate::protocol::properties::{Access, Admission, Properties, ServedBy};
use crate::protocol::staging::LedgerReply;
use crate::query::Content;

/// A page ends with the copy that takes it past this size.
const PAGE_BYTES: usize = 1 << 20;
/// How long a node waits for one that it asks on a peer's behalf.
const RELAY_PATIENCE: Duration = Duration::from_millis(200);
const COPIES_PER_TIDYING: u32 = 5000;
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
    let mut reads = Vec::new();
    let mut outcomes = Vec::with_capacity(envelopes.len());
    for (index, envelope) in envelopes.into_iter().enumerate() {
        reads.extend(envelope.request.reads().map(|_| index));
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
    let Pooled { mut writes, staged_writes, bases_needed, to_show, mut reply_bytes } = pooled;
    if !writes.is_empty() {
        store.commit_durably();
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
    outcomes
}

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
    let patience = host.scaled(TimerKind::Patience, RELAY_PATIENCE);
    // Passed on as it is, a failure would seem to be about this node.
    let outcome = host.call(Destination::of(&cluster, node), question, patience).await;
    outcome.map_err(|failure| Failure::NotDone(failure.to_string()))
}

/// Checks that the sender and this node agree on as much of the state as the request relies on.
fn admit(cluster: &Cluster, envelope: &Envelope) -> Result<(), Failure> {
    let Properties { admission, access, .. } = envelope.request.properties();
    if admission != Admission::Anyone && (envelope.cluster, envelope.to) != (cluster.id, cluster.me)
    {
        let is_fenced = (envelope.cluster, envelope.to) == (cluster.id, cluster.unfenced_me());
        return Err(if is_fenced { Failure::Restored } else { Failure::Stranger });
    }
    let agreed = match admission {
        Admission::Anyone | Admission::Addressee | Admission::AnyRelease => true,
        Admission::SamePlacement | Admission::NoLaterPlacement => {
            let may_differ = admission == Admission::NoLaterPlacement;
            // Members are never two rounds of the GC watermark apart, unless one has lost data.
            (envelope.placement_epoch == cluster.placement_epoch
                || (may_differ && envelope.placement_epoch < cluster.placement_epoch))
                && envelope.round.abs_diff(cluster.watermark.round) <= 1
                && allows(cluster, envelope.epoch, access)
        }
        Admission::SameEpoch => envelope.epoch == cluster.epoch,
    };
    match envelope.epoch.cmp(&cluster.epoch) {
        _ if agreed => Ok(()),
        std::cmp::Ordering::Greater => Err(Failure::Behind),
        std::cmp::Ordering::Less => Err(Failure::Ahead(Box::new(cluster.state.clone()))),
        std::cmp::Ordering::Equal => Err(Failure::not_served()),
    }
}

/// Whether this node knows the collections, and the GC watermark has not passed the writes.
fn allows(cluster: &Cluster, senders_epoch: u64, access: Access) -> bool {
    let known = |collection| cluster.collection(collection).is_ok();
    match access {
        Access::ReadsOther | Access::ReadsLedger | Access::ChangesOther | Access::Stages(None) => {
            true
        }
        Access::Stages(Some(stage)) => {
            let writes = || stage.parts.iter().flat_map(|part| &part.writes);
            let are_known = writes().all(|write| known(write.collection));
            writes().all(|write| cluster.watermark.admits(write.round))
                && if stage.seals.is_empty() {
                    // A recovery must be able to copy writes to a collection that has been dropped.
                    are_known || senders_epoch <= cluster.epoch
                } else {
                    are_known
                        && cluster.watermark.admits(stage.round)
                        && cluster.member(stage.txn.node).is_some()
                }
        }
        Access::ReadsCopies(collection, _)
        | Access::DropsCopies(collection)
        | Access::PurgesCopies(collection) => known(collection),
        Access::MergesCopies(writes) => writes
            .iter()
            .all(|write| known(write.collection) && cluster.watermark.admits(write.round)),
    }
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
            let marks = staging::marks(store, &strong);
            match marks.is_empty() {
                true => answer(store, cluster, strong.of.into_request(), index, pooled),
                false => Ok(Reply::Ledger(LedgerReply::Marked(marks))),
            }
        }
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

/// Installs a later state, or fences this node if that state shows that its disk was restored.
fn install(store: &impl Store, state: &State) -> Outcome {
    let cluster = store.cluster();
    let same_cluster = state.id == cluster.id;
    // Only this node's own join can have put its id into another cluster's state.
    let is_joiner =
        cluster.is_alone() && cluster.collections.is_empty() && cluster.former_id.is_none();
    let is_forced = state.former_id == Some(cluster.id);
    // An operator who names a fenced node as a survivor chooses to trust its disk again.
    let me = if is_forced { cluster.unfenced_me() } else { cluster.me };
    let admitted = state.member(me).is_some() && (is_joiner || is_forced);
    if !same_cluster && !admitted {
        return Err(Failure::Stranger);
    }
    if same_cluster && state.epoch < cluster.epoch {
        return Err(Failure::Ahead(Box::new(cluster.state.clone())));
    }
    if same_cluster && !state.descends_from(&cluster) {
        return Err(Failure::Stranger);
    }
    // No round of the GC watermark begins before every member has installed the previous one. So a
    // member that is further behind must have been restored from a backup.
    if (same_cluster || is_forced)
        && state.member(me).is_some()
        && !state.watermark.admits(cluster.watermark.round)
    {
        return fence(store, &cluster);
    }
    // A lone node trusts its disk unchecked. But nobody can join it without its vote, so if it has
    // no record of voting, its disk is from before the join.
    if same_cluster
        && state.epoch > cluster.epoch
        && cluster.member_ids() == [me]
        && !state.is_alone()
        && store.acceptor().accepted().is_none()
    {
        return fence(store, &cluster);
    }
    if !same_cluster || state.epoch > cluster.epoch {
        store.install(me, state);
    }
    Ok(Reply::Done)
}

/// Drops a batch of copies that this node is not a replica for, from slot `from` on, and returns
/// the slot at which to resume, if any. It goes by this node's own placement, so a request that
/// arrives late can do no harm.
fn drop_unowned(
    store: &impl Store,
    cluster: &Cluster,
    collection: CollectionId,
    from: usize,
) -> Option<usize> {
    let placement = cluster.placement(collection).ok()?;
    let foreign = (from..SLOTS)
        .map(Span::of_slot)
        .filter(|span| !placement.replicas(&span.first).contains(&cluster.me));
    store
        .drop_copies(collection, &foreign.collect::<Vec<_>>(), COPIES_PER_TIDYING)
        .map(|key| key.slot())
}

/// Reads one page, and adds its size to `total_bytes`.
pub fn read(store: &impl Store, read: &Read, total_bytes: &mut usize) -> Page {
    let mut page = Page::default();
    let mut bytes = 0;
    let limit = match read.select {
        Select::Spans { limit, .. } => limit as usize,
        Select::Keys(_) => usize::MAX,
    };
    let looked_up_to = store.visit(read.collection, &read.select, &mut |key, versions, content| {
        let wanted = match &read.content {
            Content::None => false,
            Content::All => true,
            Content::Slots(slots) => slots.contains(key.slot()),
        };
        let content = wanted.then(content);
        bytes += versions.bytes() + content.as_ref().map_or(0, |content| content.bytes());
        page.copies.push(Copy { key, versions, content });
        page.cut_at = (bytes >= PAGE_BYTES || page.copies.len() >= limit).then_some(key);
        if page.cut_at.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    page.cut_at = page.cut_at.or(looked_up_to);
    if read.depth != Depth::NONE {
        bytes += deepen(store, read, &mut page);
    }
    *total_bytes += bytes;
    page
}

/// Adds archived increments to the page's copies, and cuts the page short if they fill it. Returns
/// the size of the versions that it deepened.
fn deepen(store: &impl Store, read: &Read, page: &mut Page) -> usize {
    let mut bytes = 0;
    let fills_page = |copy: &mut Copy| {
        if copy.versions.unlisted_increments() > 0 {
            archive::deepen(store, read.collection, copy, read.depth);
            bytes += copy.versions.bytes();
        }
        bytes >= PAGE_BYTES
    };
    if let Some(last) = page.copies.iter_mut().position(fills_page) {
        page.copies.truncate(last + 1);
        page.cut_at = Some(page.copies[last].key);
    }
    bytes
}

/// Merges writes into this node's copies, and returns the base version that each copy then has. The
/// caller asks for a flush if it needs one.
///
/// Every merging transaction locks rows in the order of collection and key, so none can deadlock.
pub fn merge(
    store: &impl Store,
    writes: Vec<Write>,
) -> BTreeMap<(CollectionId, Key), Option<Version>> {
    let mut pooled = BTreeMap::<CollectionId, BTreeMap<Key, Vec<Document>>>::new();
    for Write { collection, key, document, .. } in writes {
        pooled.entry(collection).or_default().entry(key).or_default().push(document.listed_only());
    }
    let mut bases = BTreeMap::new();
    for (collection, pools) in pooled {
        let merged = pools.into_iter().map(|(key, pool)| (key, Document::merge_all(pool)));
        let mut documents: Vec<_> = merged.collect();
        let unlisted: Vec<_> = documents.iter_mut().map(|(_, it)| it.versions.shorten()).collect();
        let inserted = BTreeSet::from_iter(store.insert_or_lock(collection, &documents));
        for ((key, mut document), chunks) in documents.into_iter().zip(unlisted) {
            let base = if inserted.contains(&key) {
                archive::save(store, collection, key, &document, chunks);
                document.versions.base_version()
            } else {
                document.versions.lengthen(chunks);
                merge_locked(store, collection, key, document)
            };
            bases.insert((collection, key), base);
        }
    }
    bases
}

/// Merges `incoming` into an existing, locked copy, and returns the copy's resulting base version.
fn merge_locked(
    store: &impl Store,
    collection: CollectionId,
    key: Key,
    incoming: Document,
) -> Option<Version> {
    let mut base = incoming.versions.base_version();
    let mut changed = None;
    store.visit(collection, &Select::Keys(vec![key]), &mut |_, versions, content| {
        base = base.max(versions.base_version());
        if !versions.covers(&incoming.versions) {
            let matters = !incoming.versions.covers(&versions) || !versions.operations.is_empty();
            changed = Some(if matters {
                Document { versions, content: content() }
            } else {
                Document::default()
            });
        }
        ControlFlow::Break(())
    });
    if let Some(merged) =
        changed.and_then(|it| archive::merge(store, collection, key, it, incoming))
    {
        store.replace(collection, key, &merged);
    }
    base
}
