//! What the comparison needs of a store. Any error ends the run.

use serde_json::Value;
use uuid::Uuid;

use super::records::{Records, Summary};

pub trait Store {
    /// The connection of the client with this number.
    fn session(&self, number: usize) -> Box<dyn Session>;
    /// By the store's quickest way. It returns once the records are as durable as any write.
    fn load(&self, records: &Records);
    /// Waits until every copy has every acknowledged write, and leaves no tidying to do.
    fn settle(&self);
    /// On the field that [`Session::query`] goes by. Both return when all copies are done.
    fn create_index(&self);
    fn drop_index(&self);
    /// Reads each server's own documents, and asserts that all copies of this many are there, and alike.
    fn check_copies(&self, documents: u64);
}

/// Each write is a transaction of its own, and each read checks that it got a whole document.
pub trait Session: Send {
    /// Under an id that the store or its driver makes.
    fn insert(&mut self, document: &Value);
    /// Inserts or replaces.
    fn put(&mut self, id: Uuid, document: &Value);
    fn read(&mut self, id: Uuid);
    /// Sets the fields that `fields` has.
    fn update(&mut self, id: Uuid, fields: &Value);
    /// Reads the one record that has this label.
    fn query(&mut self, label: &str);
    fn aggregate(&mut self) -> Summary;
    /// Reads a number in the record, writes it back plus one, and returns that.
    fn count_up(&mut self, _id: Uuid) -> u64 {
        unreachable!("only PostgreSQL runs the hot row")
    }
    /// Only pg_ring has the choice.
    fn read_one_replica(&mut self, _is_wanted: bool) {}
}
