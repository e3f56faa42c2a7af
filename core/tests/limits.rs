//! A cluster takes no more collections than its limit.

use ring_core::cluster::error::Error;
use ring_core::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, HiddenKind, MAX_COLLECTIONS, State,
};
use ring_core::document::version::NodeId;
use uuid::Uuid;

#[test]
fn only_users_collections_count_towards_the_limit() {
    let mut state = State::of_one(Uuid::nil(), NodeId(1));
    for number in 0..MAX_COLLECTIONS as u64 {
        state.check_room_for_collection().unwrap();
        let name = CollectionName { schema: "public".into(), table: format!("c{number}") };
        let new = |id| Collection::new(CollectionId(id), name.clone(), "app", Definition::plain(3));
        let users = new(2 * number);
        let votes =
            Collection { hidden: Some((HiddenKind::Votes, users.id)), ..new(2 * number + 1) };
        state.collections.extend([users, votes]);
    }
    let refusal = state.check_room_for_collection();
    assert!(matches!(refusal, Err(Error::TooManyCollections(MAX_COLLECTIONS))));
}
