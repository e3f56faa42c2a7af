//! Checks what all other code assumes about a state, before one from a peer or a dump is accepted.
//!
//! An installed state survives restarts. So a state that made the maintenance worker panic, or that
//! no later state could follow, would stop its node for good.

use std::collections::BTreeSet;

use super::{
    Address, Collection, Definition, Grant, Index, MAX_MEMBERS, MAX_REPLICAS, Member, State,
};
use crate::cluster::change::ChangeKind;
use crate::cluster::layout::{Copies, Layout};
use crate::cluster::reference::Reference;
use crate::document::identity::Path;
use crate::document::token::SLOTS;
use crate::document::version::{MAX_COUNT, NEVER};

/// Postgres would cut a longer name short, and two could then become one.
const LONGEST_NAME: usize = 63;

impl State {
    pub fn is_well_formed(&self) -> bool {
        let collections = || self.collections.iter();
        self.epoch.max(self.watermark.round) <= MAX_COUNT
            && self.watermark.time <= NEVER
            && self.texts().all(|text| !text.contains('\0'))
            && self.has_sound_members()
            && self.target().into_iter().chain([&self.layout]).all(|it| self.can_be_placed_by(it))
            && self.can_end_change()
            && collections().all(Collection::is_well_formed)
            && are_distinct(collections().map(|collection| collection.id))
            && are_distinct(collections().map(|collection| collection.origin))
    }

    /// The strings that become SQL values. Those cannot hold a NUL, which would also cut a name
    /// short, perhaps to a reserved one.
    fn texts(&self) -> impl Iterator<Item = String> {
        let changes = self.past_changes.iter().chain(&self.change);
        let sites = self.members.iter().flat_map(|it| [&it.site.dc, &it.site.zone]);
        let own = sites.chain(changes.map(|change| &change.description)).cloned();
        own.chain(self.collections.iter().flat_map(Collection::texts))
    }

    fn has_sound_members(&self) -> bool {
        let is_sound = |Member { name, address, .. }: &Member| {
            !name.contains(char::is_control)
                && address.as_ref().map_or(self.is_alone(), Address::is_well_formed)
        };
        self.members.len() <= MAX_MEMBERS
            && self.members.iter().all(is_sound)
            && are_distinct(self.members.iter().map(|member| member.id))
    }

    fn can_be_placed_by(&self, layout: &Layout) -> bool {
        let nodes = || layout.nodes.iter().map(|(node, _)| *node);
        layout.is_well_formed()
            && layout.nodes.len() < SLOTS
            && are_distinct(nodes())
            && nodes().any(|node| self.member(node).is_some())
    }

    /// Whether finishing the change would leave a valid state. A joining or departing node may stop
    /// being a member at any step, so neither may have a share in the current layout.
    fn can_end_change(&self) -> bool {
        let kind = self.change.as_ref().map(|change| &change.kind);
        !matches!(kind, Some(ChangeKind::Copies(_, new)) if !is_allowed(new))
            && !self.joiner().into_iter().chain(self.departing()).any(|it| self.layout.holds(it))
    }
}

impl Address {
    /// Refuses a comma among other things: libpq would take the host for a list, and block the link
    /// while it resolves the other names.
    pub fn is_well_formed(&self) -> bool {
        !self.host.is_empty() && !self.host.contains([',', '\0']) && !self.dbname.contains('\0')
    }
}

impl Collection {
    fn is_well_formed(&self) -> bool {
        let Collection { name, definition, indexes, references, .. } = self;
        let is_sound = |Grant { role, privilege, .. }: &Grant| {
            is_name(role) && Grant::PRIVILEGES.contains(&privilege.as_str())
        };
        // Each of these ids names an index on this node, so they must be distinct.
        let jobs = indexes.iter().map(|index| index.job).chain(references.iter().map(|it| it.id));
        is_name(&name.schema)
            && !name.is_reserved()
            // A hidden collection's name has a suffix and may be too long, but it names no table.
            && (is_name(&name.table) || self.hidden.is_some())
            && is_name(&self.owner)
            && is_allowed(&definition.copies)
            && definition.identity.is_well_formed()
            && self.grants.iter().all(is_sound)
            && references.iter().all(|reference| reference.is_well_formed())
            && are_distinct(jobs)
    }

    fn texts(&self) -> Vec<String> {
        let Definition { copies, identity, .. } = &self.definition;
        let mut texts = vec![self.name.to_string(), self.owner.clone()];
        if let Copies::PerDc(counts) = copies {
            texts.extend(counts.keys().cloned());
        }
        texts.extend(identity.fields().iter().map(Path::to_string));
        texts.extend(self.grants.iter().map(|grant| grant.role.clone()));
        for Index { name, definition, .. } in &self.indexes {
            let parts = [name, &definition.columns].into_iter().chain(&definition.predicate);
            texts.extend(parts.cloned());
        }
        for Reference { link, copy, .. } in &self.references {
            texts.extend(link.prefix.clone().into_iter().chain([link.json_path.to_string()]));
            texts.extend(copy.iter().flat_map(|(name, path)| [name.clone(), path.to_string()]));
        }
        texts
    }
}

fn is_name(text: &str) -> bool {
    (1..=LONGEST_NAME).contains(&text.len())
}

fn is_allowed(copies: &Copies) -> bool {
    ((1..=MAX_REPLICAS).contains(&copies.total()) || *copies == Copies::EVERYWHERE)
        && !matches!(copies, Copies::PerDc(counts) if counts.values().any(|&count| count == 0))
}

fn are_distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> bool {
    let mut seen = BTreeSet::new();
    items.into_iter().all(|item| seen.insert(item))
}
