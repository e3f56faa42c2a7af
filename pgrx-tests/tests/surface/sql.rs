//! What most tests here start from.

use pgrx_tests::Cluster;
pub use pgrx_tests::Sql;
use postgres::Client;

pub const ID: &str = "00000000-0000-0000-0000-000000000001";

/// A cluster of one, straight from `CREATE EXTENSION`, with the collection `docs`.
pub fn single_node() -> (Cluster, Client) {
    let cluster = Cluster::builder(1).without_extension().start();
    let mut client = cluster.client("a");
    client.run("CREATE EXTENSION pg_ring");
    client.run("SELECT ring.create_collection('docs')");
    (cluster, client)
}
