//! Has each slot's share of a query answered by one replica, on as few nodes as possible and all at once.
//!
//! A replica may answer alone under a lease, or if the level needs no other. If any does not, nothing is
//! returned, and the caller scans as usual. That also gets the replicas their leases.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::gather::{Fanout, Gather, Reliance};
use super::own_copies::settle_on;
use super::read::SLOW_PAGE_AFTER;
use super::under_latest_state;
use crate::cluster::error::Error;
use crate::cluster::placement::Placement;
use crate::cluster::quorum::Level;
use crate::cluster::state::{Cluster, CollectionId};
use crate::document::key::{SlotSet, Span};
use crate::document::version::NodeId;
use crate::ports::host::{Host, TimerKind};
use crate::ports::stats::{StatsKind, Timer};
use crate::ports::trust::Trust;
use crate::protocol::message::Reply;
use crate::protocol::staging::ReadOrQuery;
use crate::query::excerpt::{Excerpt, ExcerptQuery, Wanted};
use crate::query::{Query, Question};

/// The replicas' excerpts in one, in no order. A limit holds for each by itself.
pub async fn read(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    wanted: &Wanted,
) -> Result<Option<Excerpt>, Error> {
    let timer = Timer::start(host, StatsKind::Scan);
    let read = under_latest_state(host, async |cluster| {
        let placement = cluster.placement(collection)?;
        // A node that is not found at its address may be a clone, whose copies are stale.
        let is_fit = cluster.has_locks()
            && host.trust().reaches(Trust::AtHome, cluster)
            && !host.clock_is_disputed();
        let Some(sources) =
            is_fit.then(|| Sources::choose(host, cluster, &placement, level)).flatten()
        else {
            return Ok(None);
        };
        let source_of = |slot: usize| sources.of_list[placement.list_of_slot()[slot]];
        let nodes = BTreeSet::from_iter(sources.of_list.iter().copied());
        let needs = Vec::from_iter(nodes.iter().map(|&node| Level::One.of(&[node])));
        let patience = host.scaled(TimerKind::Patience, SLOW_PAGE_AFTER).min(host.timeout() / 4);
        let gather = Gather {
            cluster,
            needs: &needs,
            purpose: &String::new,
            fanout: Fanout::Patiently(patience),
        };
        let now = host.wall_clock();
        let request = |node| {
            let slots = SlotSet::of(|slot| source_of(slot) == node);
            let question = Question::Excerpt(ExcerptQuery { slots, now, wanted: wanted.clone() });
            ReadOrQuery::Query(Query { collection, span: Span::ALL, question })
                .at_strength(sources.is_strong)
        };
        let reliance =
            if sources.needs_leases { Reliance::Enough(collection) } else { Reliance::Nothing };
        let excerpt = |_, reply| if let Reply::Excerpt(it) = reply { it } else { None };
        let excerpts = match gather
            .run_heeding(host, None, reliance, request, excerpt)
            .await
            .map_err(Error::from)
        {
            Err(Error::Unavailable(_)) => return Ok(None),
            excerpts => excerpts?,
        };
        let mut all = Excerpt::default();
        for (node, excerpt) in excerpts {
            let Excerpt { rows, partials, unsettled } = *excerpt;
            let unsettled = BTreeSet::from_iter(
                unsettled.into_iter().filter(|key| source_of(key.slot()) == node),
            );
            if !unsettled.is_empty() && settle_on(host, node, collection, unsettled).await.is_err()
            {
                return Ok(None);
            }
            all.rows.extend(rows);
            all.partials.extend(partials);
        }
        Ok(Some(all))
    });
    let read = read.await;
    match read {
        Ok(Some(_)) => timer.succeed(),
        _ => timer.discard(),
    }
    read
}

struct Sources {
    /// The replica that is asked, for each of the placement's lists.
    of_list: Vec<NodeId>,
    is_strong: bool,
    needs_leases: bool,
}

impl Sources {
    /// None if some slot has no replica that could answer alone.
    fn choose(
        host: &impl Host,
        cluster: &Cluster,
        placement: &Placement,
        level: Level,
    ) -> Option<Sources> {
        // Lists that differ only in their order are alike here.
        let lists = 0..placement.lists().len();
        let distinct =
            BTreeMap::from_iter(lists.clone().map(|list| (placement.replica_sets(list), list)));
        let (mut is_strong, mut needs_leases, mut open) = (false, false, BTreeMap::new());
        for (sets, list) in distinct {
            let by_lease = Reliance::allows_lease(cluster, placement, list, level);
            let needs = placement.needs(list, level);
            let is_enough = |node| match by_lease {
                true => host.relies_on_leases(),
                false => needs.iter().all(|need| need.is_met_by(|it| it == node)),
            };
            let fit = placement.lists()[list]
                .iter()
                .copied()
                .filter(|&it| !host.suspects(it) && is_enough(it));
            open.insert(sets, Vec::from_iter(fit));
            is_strong |= cluster.is_strong(placement, list, level);
            needs_leases |= by_lease;
        }
        let mut chosen = BTreeMap::new();
        while !open.is_empty() {
            let mut counts = BTreeMap::<NodeId, usize>::new();
            open.values().flatten().for_each(|&node| *counts.entry(node).or_default() += 1);
            // Ties go to the next id after our own, so that nodes differ in whom they ask.
            let (best, _) = counts.into_iter().min_by_key(|&(node, count)| {
                let turn = node.0.wrapping_sub(cluster.me.0);
                (node != cluster.me, cluster.distance(node), host.lags(node), Reverse(count), turn)
            })?;
            chosen.extend(
                open.extract_if(.., |_, fit| fit.contains(&best)).map(|(sets, _)| (sets, best)),
            );
        }
        let of_list = lists.map(|list| chosen[placement.replica_sets(list)]).collect();
        Some(Sources { of_list, is_strong, needs_leases })
    }
}
