//! Finds out whether the parents that children mention are alive, deleted, expired or missing. The
//! sweeper acts on the answer, and [`Inspection`] lists dangling references for users.
//!
//! A value that may mean several parents dangles only if none of them is alive.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Rule;
use crate::cluster::error::Error;
use crate::cluster::quorum::Level;
use crate::cluster::reference::Mention;
use crate::coordinator::own_node::check_clock;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::document::json::Scalar;
use crate::document::key::{Key, Span};
use crate::document::merge::Document;
use crate::document::version::Micros;
use crate::ports::host::Host;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Deleted,
    Expired,
    /// The parent never existed, or its tombstone has been purged.
    Missing,
    /// The value cannot be a reference.
    Invalid,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Reason::Deleted => "deleted",
            Reason::Expired => "expired",
            Reason::Missing => "missing",
            Reason::Invalid => "invalid",
        }
    }
}

#[derive(Clone)]
pub(super) struct Gone {
    pub parent: Uuid,
    pub reason: Reason,
    /// The parent's versions as text, which differ if the parent has returned and gone again.
    pub version: String,
}

#[derive(Clone)]
pub(super) enum Fate {
    Alive(Key),
    Gone(Gone),
}

pub(super) struct Parents {
    fates: BTreeMap<Uuid, Fate>,
    has_expiries: bool,
}

impl Parents {
    /// Reads the parents of `mentions` at `level`. Parents that have expired by `now` count as
    /// gone.
    pub async fn read<'m>(
        host: &impl Host,
        rule: &Rule,
        level: Level,
        now: Micros,
        mentions: impl Iterator<Item = &'m Mention<'m>>,
    ) -> Result<Parents, Error> {
        let reference = &rule.reference;
        let ids = mentions.flat_map(|mention| &mention.ids);
        let keys: BTreeSet<Key> = ids.map(|&id| reference.link.parent.key_of(id)).collect();
        let mut cursor = Cursor::of_keys(rule.parent, level, Sources::Nobody, keys);
        let mut fates = BTreeMap::new();
        while let Some((key, Document { versions, .. })) = cursor.next(host).await? {
            let gone =
                |reason| Fate::Gone(Gone { parent: key.id, reason, version: versions.to_string() });
            let fate = match versions.visible_until() {
                _ if versions.base.is_none() => continue,
                0 => gone(Reason::Deleted),
                until if until <= now => gone(Reason::Expired),
                _ => Fate::Alive(key),
            };
            fates.insert(key.id, fate);
        }
        Ok(Parents { fates, has_expiries: cursor.has_used_clock })
    }

    /// The fate of a mention's parent. If the value may mean several parents, a live one wins.
    pub fn fate_of(&self, mention: &Mention) -> Fate {
        let known = mention.ids.iter().filter_map(|id| self.fates.get(id));
        known.min_by_key(|fate| matches!(fate, Fate::Gone(_))).cloned().unwrap_or_else(|| {
            let first = mention.ids.first().copied();
            let reason = if first.is_some() { Reason::Missing } else { Reason::Invalid };
            Fate::Gone(Gone { parent: first.unwrap_or_default(), reason, version: String::new() })
        })
    }
}

pub struct Dangling {
    pub id: Uuid,
    pub path: String,
    /// The referring value, as `->>` would give it.
    pub target: String,
    pub reason: Reason,
}

/// Lists one collection's dangling references, a page at a time.
pub struct Inspection {
    rules: Vec<Rule>,
    level: Level,
    children: Option<Cursor>,
}

impl Inspection {
    /// All `rules` must have the same child collection.
    pub fn new(rules: Vec<Rule>, level: Level) -> Self {
        let cursor =
            |rule: &Rule| Cursor::new(rule.child, level, Sources::Nearest, vec![Span::ALL]);
        Inspection { children: rules.first().map(cursor), rules, level }
    }

    /// The dangling references in the next page of children. `None` at the end.
    pub async fn next(&mut self, host: &impl Host) -> Result<Option<Vec<Dangling>>, Error> {
        let Some(cursor) = &mut self.children else { return Ok(None) };
        let children = cursor.next_batch(host).await?;
        check_clock(host, cursor.has_used_clock)?;
        let Some(children) = children else { return Ok(None) };
        let mut found = Vec::new();
        for rule in &self.rules {
            let link = &rule.reference.link;
            let each = children.iter().flat_map(|(key, child)| {
                link.mentions(&child.content).into_iter().map(|mention| (key.id, mention))
            });
            let each: Vec<_> = each.collect();
            let mentions = each.iter().map(|(_, mention)| mention);
            let parents =
                Parents::read(host, rule, self.level, host.wall_clock(), mentions).await?;
            check_clock(host, parents.has_expiries)?;
            for (id, mention) in each {
                if let Fate::Gone(Gone { reason, .. }) = parents.fate_of(&mention) {
                    let target = as_text(mention.value);
                    found.push(Dangling { id, path: link.json_path.to_string(), target, reason });
                }
            }
        }
        Ok(Some(found))
    }
}

pub(super) fn as_text(json: &str) -> String {
    Scalar::at(json, &[]).map_or(json.into(), |scalar| scalar.text().into())
}
