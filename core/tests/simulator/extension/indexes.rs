//! Stands in for the SQL that the extension runs for maintenance, by looking at every copy.

use std::hash::{DefaultHasher, Hash, Hasher};

use ring_core::cluster::state::CollectionId;
use ring_core::document::key::{Key, Span};
use ring_core::document::merge::Document;
use ring_core::protocol::maintenance::{Place, Search, SearchOrder};
use ring_core::query::Digest;

use super::disk::Disk;

/// `copies` are in key order.
pub fn digest(copies: &[(Key, &Document)], span: Span, most_copies: u32) -> Digest {
    let add = |(count, sum): Digest, (key, copy): &(Key, &Document)| {
        let mut hasher = DefaultHasher::new();
        (key, &copy.versions).hash(&mut hasher);
        (count + 1, sum.wrapping_add(hasher.finish()))
    };
    let from = copies[copies.partition_point(|(key, _)| *key < span.first)..].iter();
    from.take_while(|(key, _)| *key <= span.last).take(most_copies as usize).fold((0, 0), add)
}

pub fn find(disk: &Disk, collection: CollectionId, search: &Search) -> Option<Vec<Place>> {
    let copies = disk.copies_in(collection, Span::ALL);
    match search {
        Search::Timeline { order, after, until, limit } => {
            let place = |(key, copy): (Key, &Document)| match order {
                SearchOrder::Death => (copy.versions.dead_at(), key),
                SearchOrder::Operation => (copy.versions.operated_at(), key),
                SearchOrder::Writing => (copy.versions.written_at(), key),
            };
            let mut places: Vec<Place> =
                copies.map(place).filter(|place| place > after && place.0 <= *until).collect();
            places.sort();
            places.truncate(*limit as usize);
            Some(places)
        }
        Search::Children { reference, parents, limit } => {
            let references = &disk.cluster.collection(collection).ok()?.references;
            let link = &references.iter().find(|each| each.id == *reference)?.link;
            let is_child = |(_, copy): &(Key, &Document)| {
                let mentions = link.mentions(&copy.content);
                mentions.iter().flat_map(|mention| &mention.ids).any(|id| parents.contains(id))
            };
            Some(copies.filter(is_child).map(|(key, _)| (0, key)).take(*limit as usize).collect())
        }
    }
}
