//! Asks replicas for the top N of an order, and for aggregates, so that fewer rows have to travel.
//!
//! One replica's aggregate of a slot is used only if all replicas that answered hold the same
//! versions there, and the transaction has not written to it. Other slots are left to be read as
//! rows. The extension's pushdown of `ORDER BY … LIMIT` and of aggregates calls this.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gather::{Fanout, Gather, Holders, Reliance};
use super::read::{SLOW_PAGE_AFTER, claim};
use super::under_latest_state;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::Span;
use crate::document::token::SLOTS;
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::ports::stats::{StatsKind, Timer};
use crate::protocol::message::Reply;
use crate::protocol::staging::ReadOrQuery;
use crate::query::{Aggregation, Content, Partial, Query, Question, Summary, TopN};

/// After this long on one statement, a replica answers with what it has, or gives up.
pub const WORK_TIME: Duration = Duration::from_millis(250);

const FIRST_RUN_SLOTS: usize = 16;
/// Runs of slots are sized to make one replica look at about this many copies.
const COPIES_PER_RUN: u64 = 50_000;

/// The sort values of documents that come early in the order: one for each document, unsorted.
pub async fn top_n(
    host: &impl Host,
    collection: CollectionId,
    span: Span,
    top_n: &TopN,
) -> Result<Vec<String>, Error> {
    under_latest_state(host, async |cluster| {
        let values = |reply| if let Reply::TopN(values) = reply { Some(values) } else { None };
        let asking = Asking { cluster, collection, span, level: Level::One };
        let (answers, _) = asking.run(host, |_| Question::TopN(top_n.clone()), values).await?;
        Ok(answers.into_values().flatten().collect::<BTreeMap<_, _>>().into_values().collect())
    })
    .await
}

/// Aggregates a collection by going round the ring in runs of slots. Where the replicas that a
/// level needs hold the same versions in a slot, one of them can aggregate it for all.
pub struct Summaries {
    collection: CollectionId,
    level: Level,
    next_slot: usize,
    run_slots: usize,
    /// The longest run to ask for. It drops when a replica runs out of time, and recovers
    /// gradually.
    most_run_slots: usize,
    /// How many slots to read as rows when even one slot is too slow to aggregate. The number
    /// doubles each time that happens in a row.
    slots_to_give_up: usize,
}

pub struct SummaryRun {
    pub partials: Vec<Partial>,
    /// The spans that the partials leave out, in ascending order. They must be read as rows.
    pub disputed: Vec<Span>,
}

impl Summaries {
    pub fn new(collection: CollectionId, level: Level) -> Self {
        Summaries {
            collection,
            level,
            next_slot: 0,
            run_slots: FIRST_RUN_SLOTS,
            most_run_slots: SLOTS,
            slots_to_give_up: 1,
        }
    }

    /// Aggregates the next run of slots, or returns `None` at the end. `has_own_writes` says
    /// whether the transaction has pending writes in a span, which the replicas cannot see.
    pub async fn next(
        &mut self,
        host: &impl Host,
        aggregation: &Aggregation,
        has_own_writes: impl Fn(Span) -> bool,
    ) -> Result<Option<SummaryRun>, Error> {
        let slots = self.next_slot..SLOTS.min(self.next_slot + self.run_slots);
        if slots.is_empty() {
            return Ok(None);
        }
        let span = Span { last: Span::of_slot(slots.end - 1).last, ..Span::of_slot(slots.start) };
        let began = host.now();
        let (run, most_copies, was_declined) = under_latest_state(host, async |cluster| {
            let summary =
                |reply| if let Reply::Summary(summary) = reply { Some(summary) } else { None };
            let asking = Asking { cluster, collection: self.collection, span, level: self.level };
            let (answers, sources) = asking
                .run(host, |content| Question::Summary(aggregation.clone(), content), summary)
                .await?;
            let placement = cluster.placement(self.collection)?;

            // Pairs a slot with the replica that aggregated it, if all that answered agree on it.
            let settled = |slot: usize| {
                let list = placement.list_of_slot()[slot];
                let digest =
                    |answer: &Option<Summary>| Some(answer.as_ref()?.digests.get(&slot).copied());
                let source = sources[&list]?;
                let expected = digest(answers.get(&source)?)?;
                let mut asked = placement.lists()[list].iter().filter_map(|node| answers.get(node));
                (asked.all(|answer| digest(answer) == Some(expected))
                    && !has_own_writes(Span::of_slot(slot)))
                .then_some((slot, source))
            };
            let settled: BTreeMap<usize, NodeId> = slots.clone().filter_map(settled).collect();
            let disputed = slots
                .clone()
                .filter(|slot| !settled.contains_key(slot))
                .map(Span::of_slot)
                .collect();
            let copies = |summary: &Summary| {
                summary.digests.values().map(|(count, _)| *count).fold(0, u64::saturating_add)
            };
            let most_copies =
                answers.values().map(|answer| answer.as_ref().map_or(COPIES_PER_RUN, copies)).max();

            let was_declined = answers.values().any(Option::is_none);
            let mut partials = Vec::new();
            for (node, summary) in answers {
                let own = summary.into_iter().flat_map(|summary| summary.partials);
                partials.extend(
                    own.filter(|(slot, _)| settled.get(slot) == Some(&node))
                        .map(|(_, partial)| partial),
                );
            }
            Ok((SummaryRun { partials, disputed }, most_copies.unwrap_or(0), was_declined))
        })
        .await?;
        if was_declined && host.now() >= began + host.scaled(TimerKind::Patience, WORK_TIME) {
            return Ok(Some(self.back_off(slots.len())));
        }
        (self.next_slot, self.slots_to_give_up) = (slots.end, 1);
        self.most_run_slots = SLOTS.min(self.most_run_slots + self.most_run_slots.div_ceil(8));
        let fitting = self.run_slots as u64 * COPIES_PER_RUN / most_copies.max(1);
        self.run_slots = (fitting as usize).clamp(1, self.most_run_slots.min(16 * self.run_slots));
        Ok(Some(run))
    }

    /// Shortens the next run after one of `tried` slots took too long. If that was a single slot,
    /// gives up on aggregating it, and returns it to be read as rows.
    fn back_off(&mut self, tried: usize) -> SummaryRun {
        self.run_slots = tried.div_ceil(4);
        self.most_run_slots = self.run_slots;
        let first = self.next_slot;
        if tried == 1 {
            self.next_slot = SLOTS.min(first + self.slots_to_give_up);
            self.slots_to_give_up *= 2;
        }
        SummaryRun {
            partials: Vec::new(),
            disputed: (first..self.next_slot).map(Span::of_slot).collect(),
        }
    }
}

struct Asking<'a> {
    cluster: &'a Cluster,
    collection: CollectionId,
    span: Span,
    level: Level,
}

/// For each list of replicas, the replica that was asked for more than a digest.
type SummarySources = BTreeMap<usize, Option<NodeId>>;

impl Asking<'_> {
    async fn run<T>(
        &self,
        host: &impl Host,
        question: impl Fn(Content) -> Question,
        accept: impl Fn(Reply) -> Option<T>,
    ) -> Result<(BTreeMap<NodeId, T>, SummarySources), Error> {
        let Asking { cluster, collection, span, level } = *self;
        let placement = cluster.placement(collection)?;
        let mut sources: SummarySources = placement
            .lists_holding([span].into_iter())
            .into_iter()
            .map(|list| (list, None))
            .collect();
        let needs: Vec<_> = sources.keys().flat_map(|&list| placement.needs(list, level)).collect();
        let purpose = &|| format!("read {}", cluster.describe(collection));
        let gather =
            Gather { cluster, needs: &needs, purpose, fanout: Fanout::Fewest(SLOW_PAGE_AFTER) };
        let is_strong = sources.keys().any(|&list| cluster.is_strong(&placement, list, level));
        let holders = is_strong.then(Holders::default);
        let reliance = Reliance::of_read(
            host,
            cluster,
            collection,
            &placement,
            sources.keys().copied(),
            level,
        );
        let request = |node| {
            let question = question(claim(node, &mut sources, &placement));
            ReadOrQuery::Query(Query { collection, span, question }).at_strength(is_strong)
        };
        let timer = Timer::start(host, StatsKind::Scan);
        let answers =
            gather.run_heeding(host, holders.as_ref(), reliance, request, |_, it| accept(it));
        let answers = timer.stop(answers.await.map_err(Error::from))?;
        Ok((answers, sources))
    }
}
