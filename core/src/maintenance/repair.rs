//! Anti-entropy: finds and repairs differences between replicas. The maintenance worker uses it for
//! repairs, changes of placement and catching up, and `ring.repair` calls [`now`].
//!
//! It compares digests of parts of the ring, splits the parts that differ until each has few
//! copies, and reads those from all replicas, which repairs them. A replica that has little of a
//! part gets it streamed first. A pass begins by listing each replica's first few copies, which for
//! a small collection rules out nearly every slot in one request.
//!
//! Digests are computed from the rows each time. Digests that writes kept up to date would miss
//! exactly the damage that repair exists to find.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::Pace;
use super::stream::Stream;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::coordinator::gather::{Fanout, Gather};
use crate::coordinator::read::{SLOW_PAGE_AFTER, Sources};
use crate::coordinator::scan::Cursor;
use crate::coordinator::under_latest_state;
use crate::document::key::Span;
use crate::document::token::SLOTS;
use crate::document::version::NodeId;
use crate::ports::host::Host;
use crate::ports::task_store::Policy;
use crate::protocol::copies::{Depth, Read, Select};
use crate::protocol::maintenance::{MOST_COPIES_DIGESTED, Part};
use crate::protocol::message::{Reply, Request};
use crate::query::{Content, Digest};

/// Batches of parts are sized so that one replica digests about this many copies in a step.
const COPIES_PER_STEP: u64 = 10_000;
const FIRST_BATCH: usize = 4;
const LARGEST_BATCH: usize = 1024;
/// Listing this many copies takes fewer bytes than splitting their part.
const FEW_COPIES: u64 = 8;
const COPIES_SAMPLED: u32 = 64;

/// A pass over some of a collection's slots. A step that fails can be tried again.
pub struct Comparison {
    collection: CollectionId,
    /// A stack, so that the pieces of a split part are checked next and the list stays short.
    unchecked: Vec<Part>,
    has_sampled: bool,
    batch: usize,
    /// Pending streams, which all run before the next digests are taken.
    streams: Vec<Stream>,
    listing: Option<Cursor>,
    /// The parts that were streamed, and are yet to be compared again.
    streamed: BTreeSet<Part>,
    bytes_per_second: u64,
    /// How many documents this pass has repaired.
    pub repaired: u64,
}

impl Comparison {
    pub fn new(
        collection: CollectionId,
        slots: impl Iterator<Item = usize>,
        policy: Policy,
    ) -> Self {
        let unchecked = slots.map(Part::of_slot).collect();
        Comparison {
            collection,
            unchecked,
            has_sampled: false,
            batch: FIRST_BATCH,
            streams: Vec::new(),
            listing: None,
            streamed: BTreeSet::new(),
            bytes_per_second: policy.stream_bytes_per_second,
            repaired: 0,
        }
    }

    /// Adopts the current streaming limit, which may be changed during a pass that takes hours.
    pub fn follow(&mut self, policy: Policy) {
        self.bytes_per_second = policy.stream_bytes_per_second;
    }

    pub fn slots_left(&self) -> usize {
        self.unchecked.iter().filter(|&&part| part < Part::of_slot(SLOTS)).count()
    }

    /// Does the next step, leaving out the replicas that are `absent`. False at the end of the
    /// pass.
    pub async fn step(
        &mut self,
        host: &impl Host,
        absent: &[NodeId],
        pace: Pace,
    ) -> Result<bool, Error> {
        if let Some(stream) = self.streams.last_mut() {
            let step =
                pace.at_least_brisk().step(host, stream.step(host, self.bytes_per_second)).await;
            if !matches!(step, Ok(true)) {
                // What a failed stream left out shows in the next digests, and is then listed.
                self.streams.pop();
            }
            return step.map(|_| true);
        }
        if let Some(cursor) = &mut self.listing {
            cursor.absent = absent.into();
            if !pace.at_least_brisk().step(host, cursor.advance(host)).await? {
                self.repaired += self.listing.take().map_or(0, |cursor| cursor.repaired);
            }
            return Ok(true);
        }
        if self.unchecked.is_empty() {
            return Ok(false);
        }
        if !self.has_sampled {
            let (collection, parts) = (self.collection, &self.unchecked);
            let ask =
                async |it: &Cluster| occupied_slots(host, it, collection, parts, absent).await;
            if let Some(occupied) = pace.step(host, under_latest_state(host, ask)).await? {
                self.unchecked.retain(|part| occupied.contains(part));
                self.batch = LARGEST_BATCH;
            }
            self.has_sampled = true;
            return Ok(true);
        }
        let rest = self.unchecked.len().saturating_sub(self.batch);
        let (collection, parts) = (self.collection, &self.unchecked[rest..]);
        let ask = async |cluster: &Cluster| digests(host, cluster, collection, parts, absent).await;
        let answers = pace.step(host, under_latest_state(host, ask)).await?;
        self.unchecked.truncate(rest);

        let copies =
            answers.values().filter_map(|each| each.iter().map(|(_, (count, _))| count).max());
        let fitting = self.batch as u64 * COPIES_PER_STEP / copies.sum::<u64>().max(1);
        self.batch = (fitting as usize).clamp(1, LARGEST_BATCH.min(16 * self.batch));
        self.plan(answers, host.cluster().me);
        Ok(true)
    }

    /// Decides for each part that differs whether to stream it, split it or list it.
    fn plan(&mut self, answers: Answers, me: NodeId) {
        let (mut to_list, mut to_stream) = (Vec::new(), BTreeMap::<_, Vec<Span>>::new());
        for (part, digests) in answers {
            let was_streamed = self.streamed.remove(&part);
            let fullest = digests.iter().max_by_key(|(node, (count, _))| (*count, *node == me));
            let Some(&(source, digest @ (most, _))) = fullest else { continue };
            if most < MOST_COPIES_DIGESTED.into() && digests.iter().all(|(_, its)| *its == digest) {
                continue;
            }
            let lacking: Vec<_> =
                digests.iter().filter(|(_, (count, _))| 2 * count <= most).collect();
            match (lacking.iter().map(|(_, (count, _))| count).min(), part.split()) {
                (Some(&least), _) if (most > FEW_COPIES || least == 0) && !was_streamed => {
                    for (target, _) in lacking {
                        to_stream.entry((source, *target)).or_default().push(part.span());
                    }
                    self.repaired += most - least;
                    self.streamed.insert(part);
                    self.unchecked.push(part);
                }
                (None, Some(finer)) if most > FEW_COPIES => self.unchecked.extend(finer),
                _ => to_list.push(part.span()),
            }
        }
        for ((source, target), mut spans) in to_stream {
            spans.sort();
            self.streams.push(Stream::new(self.collection, source, target, spans));
        }
        to_list.sort();
        self.listing = (!to_list.is_empty())
            .then(|| Cursor::new(self.collection, Level::All, Sources::Nobody, to_list));
    }
}

type Answers = BTreeMap<Part, Vec<(NodeId, Digest)>>;

/// For each node that is not `absent`, the `parts` that it shares with another such node.
fn shares(
    cluster: &Cluster,
    collection: CollectionId,
    parts: &[Part],
    absent: &[NodeId],
) -> Result<BTreeMap<NodeId, Vec<Part>>, Error> {
    let placement = cluster.placement(collection)?;
    let mut shares = BTreeMap::<NodeId, Vec<Part>>::new();
    for &part in parts {
        let replicas = placement.replicas(&part.span().first);
        let present = || replicas.iter().filter(|node| !absent.contains(node));
        if present().count() > 1 {
            present().for_each(|&node| shares.entry(node).or_default().push(part));
        }
    }
    Ok(shares)
}

async fn ask_sharers<T>(
    host: &impl Host,
    cluster: &Cluster,
    collection: CollectionId,
    shares: &BTreeMap<NodeId, Vec<Part>>,
    request: impl Fn(NodeId) -> Request,
    accept: impl Fn(Reply) -> Option<T>,
) -> Result<BTreeMap<NodeId, T>, Error> {
    let needs = &[Level::All.of(&Vec::from_iter(shares.keys().copied()))];
    let purpose = &|| format!("repair {}", cluster.describe(collection));
    let gather = Gather { cluster, needs, purpose, fanout: Fanout::Fewest(SLOW_PAGE_AFTER) };
    Ok(gather.run(host, request, accept).await?)
}

/// The slots in which some replica of `parts` has a copy. `None` if a replica has too many copies
/// to list.
async fn occupied_slots(
    host: &impl Host,
    cluster: &Cluster,
    collection: CollectionId,
    parts: &[Part],
    absent: &[NodeId],
) -> Result<Option<BTreeSet<Part>>, Error> {
    // The parts only decide which nodes to ask, so one part for each list of replicas is enough.
    let placement = cluster.placement(collection)?;
    let mut is_new = vec![true; placement.lists().len()];
    let is_first = |part: &Part| mem::take(&mut is_new[placement.list_of(&part.span().first)]);
    let samples: Vec<Part> = parts.iter().copied().filter(is_first).collect();
    let shares = shares(cluster, collection, &samples, absent)?;
    let request = |_| {
        let select =
            Select::Spans { spans: vec![Span::ALL], limit: COPIES_SAMPLED, scan_filter: None };
        Request::Read(Read { collection, select, content: Content::None, depth: Depth::NONE })
    };
    let accept = |reply| if let Reply::Page(page) = reply { Some(page) } else { None };
    let pages = ask_sharers(host, cluster, collection, &shares, request, accept).await?;
    let copies = pages.values().flat_map(|page| &page.copies);
    let is_whole = pages.values().all(|page| page.cut_at.is_none());
    Ok(is_whole.then(|| copies.map(|copy| Part::of_slot(copy.key.slot())).collect()))
}

/// Each replica's digest of each part that has at least two replicas present.
async fn digests(
    host: &impl Host,
    cluster: &Cluster,
    collection: CollectionId,
    parts: &[Part],
    absent: &[NodeId],
) -> Result<Answers, Error> {
    let shares = shares(cluster, collection, parts, absent)?;
    let request = |node| Request::Digests(collection, shares[&node].clone());
    let accept = |reply| if let Reply::Digests(digests) = reply { Some(digests) } else { None };
    let mut by_part = Answers::new();
    for (node, digests) in ask_sharers(host, cluster, collection, &shares, request, accept).await? {
        for (&part, (count, hash)) in shares[&node].iter().zip(digests) {
            // Cap a peer's count at the limit, since counts are added and doubled, and could
            // overflow.
            let digest = (count.min(MOST_COPIES_DIGESTED.into()), hash);
            by_part.entry(part).or_default().push((node, digest));
        }
    }
    Ok(by_part)
}

/// Repairs these collections on all their replicas without resting, and returns how many documents
/// were repaired.
pub async fn now(
    host: &impl Host,
    collections: &[CollectionId],
    policy: Policy,
) -> Result<u64, Error> {
    let mut repaired = 0;
    for &collection in collections {
        let mut comparison = Comparison::new(collection, 0..SLOTS, policy);
        while comparison.step(host, &[], Pace::AT_ONCE).await? {}
        repaired += comparison.repaired;
    }
    Ok(repaired)
}
