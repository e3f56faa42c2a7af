//! A cluster whose documents in `docs` each refer to one in `parents`, and the means to look into it.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use pgrx_tests::{Cluster, Session, eventually, eventually_within, sql_id};
use uuid::Uuid;

use crate::bulk::{self, Fillers};
use crate::ring::{PATIENCE, Ring};
use crate::system::{self, COPIES};

/// The most that write at once.
pub const CLIENTS: usize = 32;
/// Of each parent.
pub const CHILDREN: u32 = 1000;
pub const GRACE: Duration = Duration::from_secs(2);
/// The default of `ring.maintenance_interval`.
pub const INTERVAL: Duration = Duration::from_secs(10);
/// Maintenance workers look at their settings once a second.
const RELOAD: Duration = Duration::from_millis(1200);
/// Keeps the outbox from overflowing, which only maintenance would make up for.
const DOCUMENTS_PER_COMMIT: usize = 50_000;

pub struct Collection {
    pub ring: Ring,
    /// As it was loaded.
    pub size: u32,
    /// Of the loaded documents' text, counted once.
    pub bytes: u64,
    /// How many documents it should have now.
    pub expected: i64,
    /// The numbers of the parents that are not deleted.
    pub parents: Range<u32>,
    /// The table with a node's own copies.
    pub copies: String,
    fillers: Fillers,
}

impl Collection {
    /// Leaves maintenance at rest, with no pass under way.
    pub fn load(size: u32) -> Self {
        // The proxies count the bytes between nodes.
        let ring = Ring::start_empty(Cluster::builder(COPIES), &system::settings(CLIENTS));
        let mut docs = Self {
            ring,
            size,
            bytes: 0,
            expected: size.into(),
            parents: 0..size / CHILDREN,
            copies: String::new(),
            fillers: Fillers::new(),
        };
        docs.announce("load");
        docs.get_past_first_repair();
        docs.fill();
        docs.add_reference();
        // Otherwise autovacuum and the checkpointer do this during the measurements.
        docs.ring.run_everywhere("VACUUM ANALYZE");
        docs.ring.run_everywhere("CHECKPOINT");
        docs
    }

    /// A node compares everything after its start, at a pace that is not its usual one. That takes
    /// no time while there is no collection.
    fn get_past_first_repair(&self) {
        self.set("ring.maintenance_interval", "'100ms'");
        let passed = "SELECT detail LIKE 'every node has%' FROM ring.health WHERE name = 'repair'";
        let mut session = self.session(0);
        eventually("every node has finished a repair", || session.value(passed));
        self.rest();
    }

    fn fill(&mut self) {
        for name in ["parents", "docs"] {
            self.ring.cluster().create_collection(name, COPIES);
        }
        let mut session = self.session(0);
        self.copies = session.value(
            "SELECT 'ring_store.copies_' || lpad(to_hex(id), 16, '0')
             FROM ring_store.collections WHERE relation = 'docs'::regclass",
        );
        session.run(&format!(
            "INSERT INTO parents (id, doc) SELECT {}, '{{}}' FROM generate_series(0, {} - 1) AS n",
            sql_id("n"),
            self.parents.end
        ));
        for first in (0..self.expected).step_by(DOCUMENTS_PER_COMMIT) {
            let numbers = (first..self.expected).take(DOCUMENTS_PER_COMMIT);
            self.bytes += bulk::copy_in(&mut session, numbers.map(|number| self.document(number)));
            self.ring.await_copies();
        }
    }

    fn add_reference(&self) {
        self.session(0).run(&format!(
            "SELECT ring.add_reference('docs', 'parent', 'parents', on_dangling => 'delete',
                                       grace => '{} s')",
            GRACE.as_secs()
        ));
        let is_built = format!(
            "SELECT count(*) = 1 FROM pg_index
             WHERE indrelid = '{}'::regclass AND indexprs IS NOT NULL AND indisvalid",
            self.copies
        );
        for mut session in self.sessions() {
            eventually_within(PATIENCE, "the reference has its index", || session.value(&is_built));
        }
    }

    /// Parents take turns, so that the children of one are spread over the whole table.
    pub fn document(&self, number: i64) -> String {
        let parent = self.parents.start + (number % self.parents.len() as i64) as u32;
        self.fillers.document(number, &format!("\"parent\":\"{}\",", parent_id(parent)))
    }

    pub fn announce(&self, news: &str) {
        eprintln!("{} documents: {news}", self.size);
    }

    pub fn session(&self, node: usize) -> Session {
        Session::new(self.ring.client(node)).expect("set up a session")
    }

    /// One on each node.
    pub fn sessions(&self) -> impl Iterator<Item = Session> {
        (0..COPIES).map(|node| self.session(node))
    }

    /// Puts maintenance at its default interval.
    pub fn wake(&self) {
        self.set("ring.maintenance_interval", "DEFAULT");
    }

    /// No new turn begins. A routine pass that is under way goes on, with its long rests.
    pub fn rest(&self) {
        self.set("ring.maintenance_interval", "'1d'");
        thread::sleep(RELOAD);
    }

    /// On every node. `value` is SQL.
    pub fn set(&self, setting: &str, value: &str) {
        self.ring.run_everywhere(&format!("ALTER SYSTEM SET {setting} = {value}"));
        self.ring.run_everywhere("SELECT pg_reload_conf()");
    }

    /// Deleted and swept documents on the session's node. This reads only their index, and involves
    /// neither the extension nor another node.
    pub fn tombstones(&self, session: &mut Session) -> i64 {
        session.value(&format!("SELECT count(*) FROM {} WHERE dead_at < {}", self.copies, i64::MAX))
    }

    /// Every node must have the expected number of documents, and nothing to complain of.
    pub fn check(&self) {
        self.ring.await_copies();
        let count = format!("SELECT count(*) FROM {} WHERE visible_until > 0", self.copies);
        for mut session in self.sessions() {
            assert_eq!(session.value::<i64>(&count), self.expected, "documents on a node");
        }
        let troubles =
            "SELECT string_agg(name || ': ' || detail, '; ') FROM ring.health WHERE NOT ok";
        assert_eq!(self.session(0).value::<Option<String>>(troubles), None, "ring.health");
    }
}

pub fn parent_id(number: u32) -> Uuid {
    Uuid::from_u128(number.into())
}
