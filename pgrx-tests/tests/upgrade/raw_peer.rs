//! Asks a node what a peer would, in a protocol version of the test's choice.

use pgrx_tests::Cluster;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::state::State;
use ring_core::document::codec;
use ring_core::document::version::NodeId;
use ring_core::protocol::frame;
use ring_core::protocol::message::{Envelope, Outcome, Request};
use ring_core::stored::Stored;

pub fn ask(
    cluster: &Cluster,
    name: &str,
    version: FeatureLevel,
    request: impl FnOnce(&State) -> Request,
) -> Outcome {
    let mut client = cluster.client(name);
    let node = client.query_one("SELECT id, state FROM ring_store.node", &[]).unwrap();
    let state = State::from_stored(node.get(1)).unwrap();
    let envelope = Envelope::new(&state, NodeId(node.get::<_, i64>(0) as u64), request(&state));
    let batch = frame::encode(version, 0, &[codec::encode(&envelope)]);
    let reply = client.query_one("SELECT ring.serve($1)", &[&&batch[..]]).unwrap();
    codec::decode(frame::items(reply.get(0)).unwrap()[0]).unwrap()
}
