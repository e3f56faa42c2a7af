//! Tries to have one replica answer for each slot, before a scan that compares replicas begins.

use ring_core::coordinator::excerpts;
use ring_core::document::identity::Route;
use ring_core::document::key::Span;
use ring_core::query::excerpt::{Excerpt, Selection, Wanted};

use super::Execution;
use crate::pg::xact;
use crate::runtime::error::OrRaise;
use crate::runtime::settings;
use crate::scan::choice::Choice;
use crate::scan::values::Known;
use crate::txn::host;
use crate::txn::transaction::WRITES;

impl Execution {
    /// None if the scan has to do the work.
    pub(super) fn excerpt(&self, known: &Known) -> Option<Excerpt> {
        let Execution { collection, plan, level, began, .. } = self;
        let has_written =
            || WRITES.with_borrow(|it| it.first_key(collection.id, Span::ALL, *began).is_some());
        // Only the scan can tell that it would read everything.
        let may = settings::enable_local_plans()
            && settings::allow_full_scan()
            && (plan.locking.is_none() && self.images.is_none())
            && !(plan.conditions.is_empty() && plan.limit.is_none() && plan.grouping.is_none())
            && known.iter().all(Option::is_some)
            && xact::can_query()
            && !has_written();
        let wanted = may.then(|| self.wanted(known))??;
        let excerpt =
            host::read(async |host| excerpts::read(host, collection.id, *level, &wanted).await);
        excerpt.or_raise().inspect(|_| self.excerpts.update(|count| count + 1))
    }

    fn wanted(&self, known: &Known) -> Option<Wanted> {
        let (plan, mut values) = (&self.plan, known.iter().cloned());
        let Choice { route, conditions, .. } =
            Choice::without_filter(&self.collection, plan, &mut values);
        if route != Route::Everything {
            return None;
        } else if let Some(grouping) = &plan.grouping {
            return grouping.fill_in(conditions, &mut values).map(Wanted::Groups);
        }
        let limit = plan
            .limit
            .as_ref()
            .and_then(|(first, it)| it.fill_in(&mut known[*first..].iter().cloned()));
        // Bands can bound an order of which replicas know only the first key.
        let helps = limit.is_some() || (plan.top.is_none() && !conditions.is_empty());
        helps.then_some(Wanted::Rows(Selection {
            conditions,
            limit,
            needs_content: plan.needs_doc,
        }))
    }
}
