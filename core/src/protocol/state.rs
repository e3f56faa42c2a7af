//! How the cluster state is encoded inside a message. `stored` has its encoding on disk.
//!
//! A state of feature level 1 is sent exactly as release 0.1.0 sends it. A higher level is appended
//! to the cluster's id as one more byte. Release 0.1.0 fails to decode such an id, as it should. It
//! would ignore a field at the end, and then keep the state without its level.

use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uuid::Uuid;

use crate::cluster::feature_level::FeatureLevel;
use crate::cluster::state::State;

impl Serialize for State {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let level = (self.level > FeatureLevel::V1).then_some(self.level.into());
        let id = Bytes::from_iter(self.id.into_bytes().into_iter().chain(level));
        let placement = (&self.members, &self.layout, &self.change, &self.past_changes);
        let history = (self.former_id, self.epoch, self.placement_epoch);
        (id, history, placement, &self.collections, self.watermark).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for State {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<State, D::Error> {
        let (id, history, placement, collections, watermark): (Bytes, _, _, _, _) =
            Deserialize::deserialize(deserializer)?;
        let (id, level) = match id.split_first_chunk() {
            Some((id, [])) => (id, FeatureLevel::V1),
            Some((id, &[level])) => (id, level.try_into().map_err(D::Error::custom)?),
            _ => return Err(D::Error::custom("a cluster's id has 16 bytes")),
        };
        let (former_id, epoch, placement_epoch) = history;
        let (members, layout, change, past_changes) = placement;
        Ok(State {
            level,
            id: Uuid::from_bytes(*id),
            former_id,
            epoch,
            placement_epoch,
            members,
            layout,
            change,
            past_changes,
            collections,
            watermark,
        })
    }
}
