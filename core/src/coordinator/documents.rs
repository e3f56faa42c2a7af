//! What a statement does with one document, given the transaction's pending change to it.

use std::collections::BTreeSet;

use super::gather::{Gather, SLOW_AFTER, Spread};
use super::read::{Reader, Sources};
use super::scan::Cursor;
use super::under_latest_state;
use crate::error::Error;
use crate::host::Host;
use crate::json::{Json, MAX_DOCUMENT_BYTES};
use crate::merge::{Document, MAX_VERSIONS_BYTES, Versions};
use crate::message::{Content, Read, Reply, Request, Select};
use crate::placement::{Key, Span};
use crate::quorum::Level;
use crate::state::CollectionId;
use crate::version::Micros;
use crate::write_set::{Change, Floor};

pub struct Target<'a, H> {
    pub host: &'a H,
    pub collection: CollectionId,
    pub key: Key,
    pub level: Level,
    pub pending: Option<Change>,
}

/// What one replica holds, or why it could not say.
pub struct Holding {
    pub node: String,
    pub copy: Result<Option<Document>, String>,
}

impl<H: Host> Target<'_, H> {
    pub async fn get(self) -> Result<Option<Json>, Error> {
        let committed = self.committed().await?.map(|document| document.content);
        Ok(match self.pending {
            Some(change) => change.over(committed.as_ref()),
            None => committed,
        })
    }

    /// When the document, or one of its fields, was last written. A pending write has no stamp
    /// yet, and counts as made `now`.
    pub async fn write_time(
        self,
        field: Option<&str>,
        now: Micros,
    ) -> Result<Option<Micros>, Error> {
        let committed = self.committed().await?;
        let stamped = committed.as_ref().and_then(|document| match field {
            Some(name) => Some(document.versions.of_field(name)?.user.time),
            None => Some(document.versions.latest_time()),
        });
        let content = committed.map(|document| document.content);
        let (time, content) = match self.pending {
            None => (stamped, content),
            Some(change) => {
                let untouched = matches!((&change, field), (Change::Patch { names, .. }, Some(name)) if !names.contains(name));
                (if untouched { stamped } else { Some(now) }, change.over(content.as_ref()))
            }
        };
        let exists =
            |content: Json| field.is_none_or(|name| content.field_names().any(|n| n == name));
        Ok(time.filter(|_| content.is_some_and(exists)))
    }

    /// The transaction's whole change once the `written` fields are as `values` has them: set if
    /// they are there, and removed if not.
    pub async fn patch(
        self,
        written: BTreeSet<String>,
        values: &Json,
    ) -> Result<(Change, Floor), Error> {
        let committed = self.committed().await?;
        self.patch_over(committed, written, values)
    }

    /// [`Self::patch`], for a statement that has just read the committed document at its own level.
    pub fn patch_over(
        self,
        committed: Option<Document>,
        written: BTreeSet<String>,
        values: &Json,
    ) -> Result<(Change, Floor), Error> {
        let cluster = self.host.cluster();
        let collection = cluster.collection(self.collection)?;
        let identity = &collection.definition.identity;
        let absent = || Error::NoDocument { collection: collection.name.clone(), id: self.key.id };
        let (mut names, earlier, seen_earlier) = match self.pending {
            Some(Change::Put(content)) => {
                identity.check_patch(&content, &written, values)?;
                let patched = within_limit(content.graft(values, &written), &content)?;
                return Ok((Change::Put(patched), None));
            }
            Some(Change::Delete) => return Err(absent()),
            Some(Change::Patch { names, values, seen }) => (names, values, seen),
            None => Default::default(),
        };
        // This read may be at a weaker level, and miss what an earlier patch has to beat.
        let seen = committed.ok_or_else(absent)?.merge(seen_earlier);
        identity.check_patch(&seen.content, &written, values)?;
        let values = earlier.graft(values, &written);
        names.extend(written);
        let added = names.iter().filter(|name| !seen.versions.fields.contains_key(*name));
        let added_bytes: usize = added.map(|name| Versions::field_bytes(name)).sum();
        if added_bytes > 0 && seen.versions.bytes() + added_bytes > MAX_VERSIONS_BYTES {
            return Err(Error::TooManyFields);
        }
        if seen.content.bytes() + values.bytes() > MAX_DOCUMENT_BYTES {
            within_limit(seen.content.graft(&values, &names), &seen.content)?;
        }
        let floor = Some(seen.versions.latest_time());
        Ok((Change::Patch { names, values, seen }, floor))
    }

    /// Each replica's own copy, merging and repairing nothing.
    pub async fn holdings(&self) -> Result<Vec<Holding>, Error> {
        under_latest_state(self.host, async |cluster| {
            let select = Select::Keys(vec![self.key]);
            let read =
                Request::Read(Read { collection: self.collection, select, content: Content::All });
            let page = |reply| if let Reply::Page(page) = reply { Some(page) } else { None };
            let mut holdings = Vec::new();
            for &node in cluster.placement(self.collection)?.replicas(&self.key) {
                let needs = &[Level::One.of(&[node])];
                let gather = Gather {
                    cluster,
                    needs,
                    purpose: &String::new,
                    spread: Spread::Fewest(SLOW_AFTER),
                };
                let copy = match gather
                    .run(self.host, |_| read.clone(), page)
                    .await
                    .map_err(Error::from)
                {
                    Ok(pages) => Ok(pages
                        .into_values()
                        .flat_map(|page| page.copies)
                        .find_map(|c| c.into_document())),
                    Err(Error::Unavailable(shortfall)) => {
                        Err(shortfall.failures.into_iter().map(|f| f.1).collect())
                    }
                    Err(error) => return Err(error),
                };
                holdings.push(Holding { node: cluster.name_of(node).into(), copy });
            }
            Ok(holdings)
        })
        .await
    }

    /// The visible committed document. It is not read if the pending change hides it.
    async fn committed(&self) -> Result<Option<Document>, Error> {
        if matches!(self.pending, Some(Change::Put(_) | Change::Delete)) {
            return Ok(None);
        }
        let (host, collection, level) = (self.host, self.collection, self.level.max(Level::One));
        under_latest_state(host, async |cluster| {
            Reader { host, cluster, collection, level }.one(self.key).await
        })
        .await
    }
}

/// Those of `keys` that have a committed, visible document.
pub async fn existing(
    host: &impl Host,
    collection: CollectionId,
    level: Level,
    keys: &BTreeSet<Key>,
) -> Result<BTreeSet<Key>, Error> {
    let spans = keys.iter().map(|&key| Span { first: key, last: key }).collect();
    let mut cursor = Cursor::new(collection, level.max(Level::One), Sources::Nearest, spans);
    let mut found = BTreeSet::new();
    while let Some((key, _)) = cursor.next(host).await? {
        found.insert(key);
    }
    Ok(found)
}

/// Concurrent patches can merge into more than the limit. Such a document may still shrink.
fn within_limit(patched: Json, before: &Json) -> Result<Json, Error> {
    if patched.bytes() > MAX_DOCUMENT_BYTES.max(before.bytes()) {
        return Err(Error::TooLarge { bytes: patched.bytes(), limit: MAX_DOCUMENT_BYTES });
    }
    Ok(patched)
}
