//! Holds a change of placement still in one of its steps, by a lock on one node's copies of the
//! collection `ballast`. Nothing holds up `docs`.

use pgrx_tests::{Cluster, Session, Sql};

use crate::support::settle;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    BeforeCopying,
    /// `docs` is copied, and the change has not taken effect.
    Copying,
    DroppingOldCopies,
}

pub fn add_ballast(cluster: &Cluster) {
    let mut a = cluster.session("a");
    // With two copies, every member has slots that are not its own, and so something to tidy.
    a.run("SELECT ring.create_collection('ballast', replicas => 2)");
    settle(&mut a);
}

/// A transaction that has locked this node's copies, until it is dropped.
pub fn lock_copies(cluster: &Cluster, name: &str, collection: &str, mode: &str) -> Session {
    let mut node = cluster.session(name);
    let id = format!("SELECT to_hex(id) FROM ring_store.collections WHERE name = '{collection}'");
    let id = node.show(&id);
    let copies = format!("ring_store.copies_{id:0>16}");
    // The maintenance worker makes it after it has installed the state.
    node.comes_to_show(&format!("SELECT to_regclass('{copies}') IS NOT NULL"), "t");
    node.run(&format!("BEGIN; LOCK {copies} IN {mode} MODE"));
    node
}

/// Dropping it lets the change go on. Nodes b and c must stay up.
pub struct Hold {
    step: Step,
    observer: Session,
    _lock: Session,
}

impl Hold {
    /// For the next change to begin.
    pub fn at(cluster: &Cluster, step: Step) -> Self {
        let mut observer = cluster.session("b");
        if matches!(step, Step::DroppingOldCopies) {
            // An empty table is passed over without a lock, and one that gains a copy would hold up
            // the copying. So there is one document, which c has already.
            observer.run("TRUNCATE ballast");
            observer.run(
                "SELECT ring.put('ballast', id, '{}')
                 FROM (SELECT ring.new_id() FROM generate_series(1, 200)) AS ids (id)
                 WHERE 'c' = ANY (ring.replicas('ballast', id)) LIMIT 1",
            );
            let tables = "SELECT count(*) FROM ring_store.collections WHERE name = 'ballast'";
            settle(&mut observer);
            cluster.session("c").comes_to_show(tables, "1");
        }
        settle(&mut observer);
        let mode = if matches!(step, Step::Copying) { "ACCESS EXCLUSIVE" } else { "SHARE" };
        let lock = lock_copies(cluster, "c", "ballast", mode);
        if matches!(step, Step::BeforeCopying) {
            // Copying waits for all earlier writes to be delivered, and c cannot take these.
            observer.at("any").run("SELECT ring.put('ballast', '{}') FROM generate_series(1, 60)");
        }
        Self { step, observer, _lock: lock }
    }

    /// Waits until the change has got to the step, and returns its job.
    #[track_caller]
    pub fn await_arrival(&mut self) -> i64 {
        let condition = match self.step {
            Step::BeforeCopying => "detail LIKE '%: copying' AND coalesce(done, 0) = 0",
            Step::Copying => "detail LIKE '%: copying' AND done > 0 AND done < total",
            Step::DroppingOldCopies => "detail LIKE '%: dropping old copies'",
        };
        let running = "FROM ring.jobs WHERE state = 'running'";
        let arrived =
            format!("SELECT CASE WHEN {condition} THEN 'there' ELSE jobs::text END {running}");
        self.observer.comes_to_show(&arrived, "there");
        self.observer.value(&format!("SELECT id {running}"))
    }
}
