//! A session that speaks to a node as a peer does, and can say anything.

use pgrx_tests::{Cluster, Sql, eventually};
use postgres::{Client, Error, NoTls};
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::state::State;
use ring_core::document::codec;
use ring_core::document::version::NodeId;
use ring_core::protocol::frame;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use uuid::Uuid;

pub struct Peer(Client);

impl Peer {
    pub fn of(cluster: &Cluster, name: &str) -> Peer {
        Peer(cluster.server(name).config().user("ring_peer").connect(NoTls).unwrap())
    }

    pub fn serve(&mut self, batch: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.0.query_one("SELECT ring.serve($1)", &[&batch])?.get(0))
    }

    pub fn send_bytes(&mut self, envelope: &[u8]) -> Result<Outcome, Error> {
        let reply =
            self.serve(&frame::encode(FeatureLevel::NEWEST, 0, &[envelope.to_vec().into()]))?;
        let outcomes = frame::items(&reply).unwrap();
        assert_eq!(outcomes.len(), 1);
        Ok(codec::decode(outcomes[0]).unwrap())
    }

    pub fn send(&mut self, envelope: &Envelope) -> Outcome {
        self.send_bytes(&codec::encode(envelope)).unwrap()
    }

    /// The node's id, and its state.
    pub fn hello(&mut self) -> (NodeId, State) {
        let stranger = State::of_one(Uuid::nil(), NodeId(0));
        match self.send(&Envelope::new(&stranger, NodeId(0), Request::Hello)) {
            Ok(Reply::Hello { node, state }) => (node, *state),
            other => panic!("{other:?}"),
        }
    }

    /// Offers the node its next state, with `change` made, and returns whether it took that.
    pub fn install(&mut self, change: impl Fn(&mut State)) -> bool {
        let mut is_installed = false;
        eventually("the node is not busy", || {
            let (node, state) = self.hello();
            let install = Request::Install(Box::new(state.next(&change)));
            let outcome = self.send(&Envelope::new(&state, node, install));
            is_installed = outcome.is_ok();
            is_installed || matches!(outcome, Err(Failure::Failed(_)))
        });
        is_installed
    }
}

/// The processes of each node's link and maintenance worker, which are others once either has failed.
pub fn workers(cluster: &Cluster) -> Vec<String> {
    let running = "FROM pg_stat_activity WHERE backend_type = 'pg_ring link'
                   OR (backend_type, datname) = ('pg_ring keeper', current_database())";
    let of_node = |name| {
        let mut client = cluster.client(name);
        client.comes_to_show(&format!("SELECT count(*) {running}"), "2");
        client.show(&format!("SELECT pid {running} ORDER BY 1"))
    };
    cluster.names().into_iter().map(of_node).collect()
}
