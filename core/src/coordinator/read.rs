//! Reads at a consistency level, with read repair, for `documents`, `scan` and commits.
//!
//! A first round takes each document's content from one replica and only versions from the others.
//! Where they differ, a second round fetches the content of each, merges, and writes the result
//! back to as many replicas as the level needs before it is returned. So a later read at a level
//! that overlaps cannot go back in time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gather::{Fanout, Gather, Holders, Reliance, SLOW_AFTER, Unmet};
use super::replicate::replicate;
use crate::cluster::error::Error;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::{Level, Need};
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::{Key, SlotSet};
use crate::document::merge::{Document, Versions};
use crate::document::version::{Micros, NodeId};
use crate::ports::host::Host;
use crate::ports::stats::{self, StatsKind};
use crate::protocol::copies::{Copy, Depth, Read, Select, Write};
use crate::protocol::message::Reply;
use crate::protocol::staging::ReadOrQuery;
use crate::query::Content;

/// A page is much more work than a point read, so a replica gets longer before another is asked.
pub(crate) const SLOW_PAGE_AFTER: Duration = Duration::from_millis(500);

/// How many chunks of archived increments each try at settling a dispute asks for. The last few
/// tries are for a copy that changed while it was read.
const CHUNKS_TRIED: [u64; 6] = [2, 16, 256, u64::MAX, u64::MAX, u64::MAX];

/// A replica that lacks more increments than this is lagging, not just waiting for some in flight.
const FAR_BEHIND: u64 = 500;

/// Which replicas are asked for content, as well as for versions.
#[derive(Clone, Copy, PartialEq)]
pub enum Sources {
    Nobody,
    /// For each document, the first of its replicas to be asked.
    Nearest,
    Everybody,
}

/// What enough replicas said about a run of keys.
struct ReplicaAnswers {
    answered: Vec<NodeId>,
    copies: BTreeMap<Key, BTreeMap<NodeId, Copy>>,
    /// The last key covered, if a full page cut the run short.
    cut_at: Option<Key>,
    /// None at a weak level.
    holders: Option<Holders>,
}

type Repair = (Write, Vec<Need>);
type Reconciled = (BTreeMap<Key, Document>, Vec<Repair>);

/// The result of reading a run of keys.
pub struct KeyRun {
    /// The documents on which the replicas agreed, visible or not. With [`Sources::Nobody`] their
    /// content is empty.
    pub agreed: BTreeMap<Key, Document>,
    /// The keys that need the second round, in ascending order.
    pub disputed: Vec<Key>,
    pub cut_at: Option<Key>,
}

pub struct Reader<'a, H> {
    pub host: &'a H,
    pub cluster: &'a Cluster,
    pub collection: CollectionId,
    pub level: Level,
    /// Replicas that count as having answered without being asked, so that the others can be
    /// repaired while these are down.
    pub absent: &'a [NodeId],
    pub depth: Depth,
    /// A replica that is not asked, so that the others must meet the level.
    pub bypassed: Option<NodeId>,
    /// A replica that must be among those that answer.
    pub required: Option<NodeId>,
}

impl<'a, H: Host> Reader<'a, H> {
    pub fn new(host: &'a H, cluster: &'a Cluster, collection: CollectionId, level: Level) -> Self {
        let (absent, depth, bypassed, required) = (&[], Depth::NONE, None, None);
        Reader { host, cluster, collection, level, absent, depth, bypassed, required }
    }

    /// Reads one document, even if it is deleted or expired.
    pub async fn one(&self, key: Key) -> Result<Option<Document>, Error> {
        let mut run = self.run(Select::Keys(vec![key]), Sources::Nearest).await?;
        if !run.disputed.is_empty() {
            let repaired;
            (run.agreed, repaired) = self.settle(&mut run.disputed).await?;
            stats::count_repairs(self.host, StatsKind::Read, repaired);
        }
        Ok(run.agreed.remove(&key))
    }

    /// The time of the latest write to each of `keys` that has one. `keys` must be in ascending
    /// order.
    pub async fn latest_times(&self, mut keys: Vec<Key>) -> Result<BTreeMap<Key, Micros>, Error> {
        let mut times = BTreeMap::new();
        while !keys.is_empty() {
            for (key, copies) in self.survey_first(&mut keys, Sources::Nobody).await?.copies {
                let latest = copies.values().map(|copy| copy.versions.latest_time()).max();
                times.extend(latest.map(|time| (key, time)));
            }
        }
        Ok(times)
    }

    /// The first round: reads one page, and sorts its keys into agreed and disputed.
    pub async fn run(&self, select: Select, sources: Sources) -> Result<KeyRun, Error> {
        let placement = self.cluster.placement(self.collection)?;
        let ReplicaAnswers { answered, copies, cut_at, .. } = self.survey(&select, sources).await?;
        let mut run = KeyRun { agreed: BTreeMap::new(), disputed: Vec::new(), cut_at };
        for (key, copies) in copies {
            let Some(versions) = copies.values().next().map(|copy| &copy.versions) else {
                continue;
            };
            let mut asked = placement.replicas(&key).iter().filter(|node| answered.contains(node));
            if !asked.all(|node| holds(&copies, *node, versions)) {
                run.disputed.push(key);
            } else if sources == Sources::Nobody {
                run.agreed
                    .insert(key, Document { versions: versions.clone(), ..Document::default() });
            } else {
                match copies.into_values().find_map(Copy::into_document) {
                    Some(document) => drop(run.agreed.insert(key, document)),
                    // The replica that was asked for the content did not answer.
                    None => run.disputed.push(key),
                }
            }
        }
        Ok(run)
    }

    /// The second round, for as many of the first `keys` as fit a page. Removes those from `keys`,
    /// and returns their documents and how many of them needed repair.
    pub async fn settle(
        &self,
        keys: &mut Vec<Key>,
    ) -> Result<(BTreeMap<Key, Document>, u64), Error> {
        let (mut tries, mut bypassed, mut has_bypassed) = (CHUNKS_TRIED.into_iter(), None, false);
        while let Some(chunks) = tries.next() {
            let depth = Depth { chunks, ..self.depth };
            let reader = Reader { depth, bypassed: bypassed.take(), ..*self };
            let mut rest = keys.clone();
            let mut survey = match reader.survey_first(&mut rest, Sources::Everybody).await {
                Err(Error::Unavailable(_)) if reader.bypassed.is_some() => continue,
                survey => survey?,
            };
            let laggard = self.dispensable_laggard(&survey)?;
            let holders = survey.holders.take();
            let named = || holders.as_ref().map(Holders::nodes);
            let named_before = named();
            // Only now has a replica named it as a holder, which must get all that is shown.
            if reader.bypassed.is_some_and(|it| named_before.iter().any(|all| all.contains(&it))) {
                continue;
            }
            let Some((mut settled, repairs)) = reader.reconcile(survey)? else {
                bypassed = laggard.filter(|_| !has_bypassed);
                has_bypassed |= bypassed.is_some();
                continue;
            };
            let is_partial =
                |(write, _): &Repair| write.document.versions.unlisted_increments() > 0;
            let may_retry = reader.bypassed.is_some() || repairs.iter().any(is_partial);
            let purpose = &|| self.purpose();
            match replicate(self.host, self.cluster, &repairs, None, holders.as_ref(), purpose)
                .await
            {
                // Read again: another replica can take the repair only once we know what it holds.
                Err(Unmet { error: Error::Unavailable(_), .. }) if may_retry && tries.len() > 0 => {
                    continue;
                }
                // The same goes for a node that has just become a holder.
                Ok(_) if may_retry && named() != named_before => continue,
                repaired => repaired?,
            };
            if self.depth == Depth::NONE {
                settled.values_mut().for_each(|document| drop(document.versions.shorten()));
            }
            *keys = rest;
            return Ok((settled, repairs.len() as u64));
        }
        Err(Error::HotDocument)
    }

    /// A replica that lacks many increments, if the others can meet the level without it. Its hints
    /// will bring it those batch by batch, whereas read repair would have every reader of a hot
    /// counter send them all at once.
    fn dispensable_laggard(&self, survey: &ReplicaAnswers) -> Result<Option<NodeId>, Error> {
        let placement = self.cluster.placement(self.collection)?;
        let laggard_of = |(key, copies): (&Key, &BTreeMap<NodeId, Copy>)| {
            let count = |node: &NodeId| {
                copies.get(node).map_or(0, |copy| copy.versions.unlisted_increments())
            };
            let most = copies.keys().map(count).max()?;
            let mut asked =
                placement.replicas(key).iter().filter(|it| survey.answered.contains(it));
            let laggard = *asked.find(|node| most - count(node) > FAR_BEHIND)?;
            if survey.holders.as_ref().is_some_and(|it| it.nodes().contains(&laggard)) {
                return None;
            }
            let is_usable = |node| node != laggard && !self.host.suspects(node);
            let mut needs = self.needs(&placement, placement.list_of(key));
            needs.all(|need| need.is_met_by(is_usable)).then_some(laggard)
        };
        Ok(survey.copies.iter().find_map(laggard_of))
    }

    /// Merges each document's copies, and works out the writes that bring it to enough replicas.
    /// `None` if that needs archived increments which the copies do not list.
    fn reconcile(&self, survey: ReplicaAnswers) -> Result<Option<Reconciled>, Error> {
        let placement = self.cluster.placement(self.collection)?;
        let (mut settled, mut repairs) = (BTreeMap::new(), Vec::new());
        for (key, copies) in survey.copies {
            let mut held: BTreeMap<NodeId, Document> = (placement.replicas(&key).iter())
                .filter(|node| survey.answered.contains(node))
                .map(|&node| (node, Document::default()))
                .collect();
            held.extend(copies.into_iter().filter_map(|(at, it)| Some((at, it.into_document()?))));
            let merged = held.values().cloned().try_fold(Document::default(), merged_exactly);
            let Some(document) = merged else { return Ok(None) };
            let whole = document.versions.shortened();
            held.retain(|_, copy| copy.versions.shortened() != whole);
            let has_it = |node| survey.answered.contains(&node) && !held.contains_key(&node);
            let needs = self.needs(&placement, placement.list_of(&key));
            let mut needs: Vec<Need> = needs.map(|need| need.crediting(has_it)).collect();
            if document.versions.unlisted_increments() > 0 {
                // A repair carries only the listed increments, so it helps only a replica that is
                // known to have the rest.
                let listed = document.clone().listed_only();
                let is_repaired = |copy: &Document| {
                    copy.clone().merge(listed.clone()).versions.shortened() == whole
                };
                if !held.values().all(is_repaired) {
                    return Ok(None);
                }
                needs.iter_mut().for_each(|need| need.nodes.retain(|it| held.contains_key(it)));
            }
            if needs.iter().flat_map(|need| &need.nodes).any(|node| held.contains_key(node)) {
                let (collection, round) = (self.collection, self.cluster.watermark.round);
                let document = document.clone();
                repairs.push((Write { collection, key, document, needs_base: None, round }, needs));
            }
            settled.insert(key, document);
        }
        Ok(Some((settled, repairs)))
    }

    /// Asks replicas about as many of the first `keys` as fit a page, and removes those from
    /// `keys`.
    async fn survey_first(
        &self,
        keys: &mut Vec<Key>,
        sources: Sources,
    ) -> Result<ReplicaAnswers, Error> {
        let survey = self.survey(&Select::Keys(keys.clone()), sources).await?;
        keys.retain(|&key| survey.cut_at.is_some_and(|last| key > last));
        Ok(survey)
    }

    async fn survey(&self, select: &Select, sources: Sources) -> Result<ReplicaAnswers, Error> {
        let placement = self.cluster.placement(self.collection)?;
        let lists = placement.lists_holding(select.spans());
        let needs: Vec<Need> =
            lists.iter().flat_map(|&list| self.needs(&placement, list)).collect();
        let is_quick = select.is_narrow() && self.depth.is_shallow();
        let slow_after = if is_quick { SLOW_AFTER } else { SLOW_PAGE_AFTER };
        let is_strong = lists.iter().any(|&it| self.cluster.is_strong(&placement, it, self.level));
        let holders = is_strong.then(Holders::default);
        let reliance = match sources {
            // The second round shows a merge of the copies, which may be more than any one has.
            Sources::Everybody => Reliance::Nothing,
            Sources::Nobody | Sources::Nearest => {
                let Reader { host, cluster, collection, level, .. } = *self;
                Reliance::of_read(
                    host,
                    cluster,
                    collection,
                    &placement,
                    lists.iter().copied(),
                    level,
                )
            }
        };
        let mut source_of_list = lists.into_iter().map(|list| (list, None)).collect();
        let request_for = |node| {
            let content = match sources {
                Sources::Nobody => Content::None,
                Sources::Everybody => Content::All,
                Sources::Nearest => claim(node, &mut source_of_list, &placement),
            };
            let (collection, depth) = (self.collection, self.depth);
            ReadOrQuery::Read(Read { collection, select: select.clone(), content, depth })
                .at_strength(is_strong)
        };
        let page = |_, reply| if let Reply::Page(page) = reply { Some(page) } else { None };
        let purpose = &|| self.purpose();
        let gather = Gather {
            cluster: self.cluster,
            needs: &needs,
            purpose,
            fanout: Fanout::Fewest(slow_after),
        };
        let pages =
            gather.run_heeding(self.host, holders.as_ref(), reliance, request_for, page).await?;

        let cut_at = pages.values().filter_map(|page| page.cut_at).min();
        let mut survey = ReplicaAnswers {
            answered: pages.keys().copied().collect(),
            copies: BTreeMap::new(),
            cut_at,
            holders,
        };
        for (node, page) in pages {
            for copy in page
                .copies
                .into_iter()
                .take_while(|copy| cut_at.is_none_or(|last| copy.key <= last))
                // A node may still hold copies of slots that it has given up, and those go stale.
                .filter(|copy| placement.replicas(&copy.key).contains(&node))
            {
                survey.copies.entry(copy.key).or_default().insert(node, copy);
            }
        }
        Ok(survey)
    }

    fn needs(&self, placement: &Placement, list: usize) -> impl Iterator<Item = Need> {
        let needs = placement.needs(list, self.level).into_iter();
        needs.chain(self.required.map(|node| Level::One.of(&[node]))).map(|mut need| {
            need.nodes.retain(|&node| Some(node) != self.bypassed);
            need.crediting(|node| self.absent.contains(&node))
        })
    }

    fn purpose(&self) -> String {
        format!("read {}", self.cluster.describe(self.collection))
    }
}

/// Merges two copies. `None` if the merge could miss increments that they do not list.
fn merged_exactly(one: Document, other: Document) -> Option<Document> {
    one.versions.inexact_field(&other.versions).is_none().then(|| one.merge(other))
}

fn holds(copies: &BTreeMap<NodeId, Copy>, node: NodeId, versions: &Versions) -> bool {
    copies.get(&node).is_some_and(|copy| copy.versions == *versions)
}

/// Makes `node` the source of content for each of its replica lists that has no source yet, and
/// returns the content to ask it for.
pub(super) fn claim(
    node: NodeId,
    source_of_list: &mut BTreeMap<usize, Option<NodeId>>,
    placement: &Placement,
) -> Content {
    for (&list, source) in source_of_list.iter_mut() {
        if placement.lists()[list].contains(&node) {
            source.get_or_insert(node);
        }
    }
    let supplies = |source: &Option<NodeId>| *source == Some(node);
    if !source_of_list.values().any(supplies) {
        Content::None
    } else if source_of_list.values().all(supplies) {
        Content::All
    } else {
        Content::Slots(SlotSet::of(|slot| {
            source_of_list.get(&placement.list_of_slot()[slot]).is_some_and(supplies)
        }))
    }
}
