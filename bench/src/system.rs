//! What the benchmark needs of a replicated store, and the settings that all of them get.

use postgres::Client;
use serde_json::Value;
use uuid::Uuid;

pub const COPIES: usize = 3;

/// Inserts a document in a transaction of its own, and returns its id.
pub type Insert = Box<dyn FnMut(&Value) -> Result<Uuid, postgres::Error> + Send>;

pub trait System {
    /// Opens the connection of the client with this number, and prepares its statement.
    fn connect(&self, client: usize) -> Insert;

    /// Waits until every copy claims to have every acknowledged write.
    fn await_copies(&self);

    /// The ids that one server holds itself.
    fn stored_ids(&self, copy: usize) -> Vec<Uuid>;
}

pub fn settings(clients: usize) -> Vec<(&'static str, String)> {
    vec![
        ("fsync", "on".to_owned()),
        ("synchronous_commit", "on".to_owned()),
        ("shared_buffers", "512MB".to_owned()),
        // A checkpoint in one round and not in another would only be noise.
        ("max_wal_size", "8GB".to_owned()),
        ("max_connections", (clients + 100).to_string()),
    ]
}

pub fn query_ids(mut client: Client, query: &str) -> Vec<Uuid> {
    let rows = client.query(query, &[]).expect("list the stored ids");
    rows.iter().map(|row| row.get(0)).collect()
}
