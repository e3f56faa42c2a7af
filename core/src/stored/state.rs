//! The stored bytes of the cluster's state, and of this node's vote on the next one.
//!
//! Format 1 has no feature level, and stands for level 1. Format 2 has the level first.

use bytes::Bytes;
use serde::Serialize;
use uuid::Uuid;

use super::{Sealed, Stored, encode, format_of, unknown};
use crate::cluster::acceptor::{Acceptor, Ballot};
use crate::cluster::change::PlacementChange;
use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::layout::Layout;
use crate::cluster::state::{Collection, Member, State};
use crate::cluster::watermark::Watermark;
use crate::document::codec::{self, DecodeError};
use crate::document::frozen::Format1;

type Fields = (
    (Uuid, Option<Uuid>, u64, u64),
    (Format1<Vec<Member>>, Layout, Option<PlacementChange>, Vec<PlacementChange>),
    (Format1<Vec<Collection>>, Watermark),
);

fn fields_of(state: &State) -> impl Serialize {
    (
        (state.id, state.former_id, state.epoch, state.placement_epoch),
        (Format1(&state.members), &state.layout, &state.change, &state.past_changes),
        (Format1(&state.collections), state.watermark),
    )
}

fn state_of(level: FeatureLevel, fields: Fields) -> State {
    let (id, former_id, epoch, placement_epoch) = fields.0;
    let (Format1(members), layout, change, past_changes) = fields.1;
    let (Format1(collections), watermark) = fields.2;
    State {
        level,
        id,
        former_id,
        epoch,
        placement_epoch,
        members,
        layout,
        change,
        past_changes,
        collections,
        watermark,
    }
}

fn encode_at(level: FeatureLevel, value: &impl Serialize) -> Bytes {
    if level == FeatureLevel::V1 { encode(1, value) } else { encode(2, &(level, value)) }
}

fn level_of(bytes: &[u8]) -> Result<(FeatureLevel, &[u8]), DecodeError> {
    match format_of(bytes)? {
        (1, rest) => Ok((FeatureLevel::V1, rest)),
        (2, rest) => {
            let (level, rest) = postcard::take_from_bytes::<u8>(rest)?;
            Ok((level.try_into()?, rest))
        }
        (found, _) => Err(unknown(found, 2)),
    }
}

impl Sealed for State {}

impl Stored for State {
    fn to_stored(&self) -> Bytes {
        encode_at(self.level, &fields_of(self))
    }

    fn from_stored(bytes: &[u8]) -> Result<State, DecodeError> {
        let (level, rest) = level_of(bytes)?;
        Ok(state_of(level, codec::decode(rest)?))
    }
}

impl Sealed for Acceptor<State> {}

impl Stored for Acceptor<State> {
    fn to_stored(&self) -> Bytes {
        let Acceptor { promised, accepted } = self;
        let level = accepted.as_ref().map_or(FeatureLevel::V1, |(_, state)| state.level);
        let accepted = accepted.as_ref().map(|(ballot, state)| (ballot, fields_of(state)));
        encode_at(level, &(promised, accepted))
    }

    fn from_stored(bytes: &[u8]) -> Result<Acceptor<State>, DecodeError> {
        let (level, rest) = level_of(bytes)?;
        let (promised, accepted): (_, Option<(Ballot, Fields)>) = codec::decode(rest)?;
        let accepted = accepted.map(|(ballot, fields)| (ballot, state_of(level, fields)));
        Ok(Acceptor { promised, accepted })
    }
}
