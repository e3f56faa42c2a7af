//! Clients on all nodes write and read the same few documents while each fault visits each node in
//! turn. What they saw must be explained by one order of the writes that respects real time.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use pgrx_tests::{Fault, Id, Session, eventually, random, sqlstate};
use postgres::Error;
use serde_json::{Value, json};

use crate::support::{nodes, sessions, with_docs};

const IDS: [Id; 3] = [1, 2, 3];
const CLIENTS_PER_NODE: usize = 2;
const WRITES_PER_PHASE: u64 = 25;

/// A tick of a counter that all clients share. A write's value is the moment that it began.
type Moment = u64;
const NEVER: Moment = Moment::MAX;

/// One write, with the reads that returned it. It was the document's value at some time in each.
#[derive(Debug)]
struct Reign {
    /// It had taken effect by then.
    first_end: Moment,
    /// It was still in effect then.
    last_start: Moment,
}

struct Read {
    id: Id,
    value: Moment,
    began: Moment,
    ended: Moment,
}

#[derive(Default)]
struct History {
    clock: AtomicU64,
    acknowledged: AtomicU64,
    /// When each write that was not refused ended. One in doubt may take effect at any later time.
    writes: Mutex<BTreeMap<(Id, Moment), Moment>>,
    reads: Mutex<Vec<Read>>,
}

impl History {
    fn now(&self) -> Moment {
        self.clock.fetch_add(1, SeqCst)
    }

    fn put(&self, session: &mut Session, id: Id) -> Result<(), Error> {
        let began = self.now();
        let result = session.put(id, json!({"value": began}));
        if !matches!(sqlstate(&result), Some("53000" | "40001")) {
            let ended = if result.is_ok() { self.now() } else { NEVER };
            self.writes.lock().unwrap().insert((id, began), ended);
        }
        result.inspect(|()| _ = self.acknowledged.fetch_add(1, SeqCst))
    }

    fn get(&self, session: &mut Session, id: Id) -> Result<(), Error> {
        let began = self.now();
        self.saw(id, &session.get(id)?.expect("no document is ever deleted"), began);
        Ok(())
    }

    fn scan(&self, session: &mut Session) -> Result<(), Error> {
        let began = self.now();
        let documents = session.scan()?;
        IDS.into_iter().for_each(|id| self.saw(id, &documents[&id], began));
        Ok(())
    }

    fn saw(&self, id: Id, doc: &Value, began: Moment) {
        let read = Read { id, value: doc["value"].as_u64().unwrap(), began, ended: self.now() };
        self.reads.lock().unwrap().push(read);
    }

    /// Since every value is written once, an order exists unless each of two writes has to come
    /// before the other.
    fn assert_linearizable(&self) {
        let writes = self.writes.lock().unwrap();
        let mut reigns: BTreeMap<_, _> = (writes.iter())
            .map(|(&(id, began), &ended)| {
                ((id, began), Reign { first_end: ended, last_start: began })
            })
            .collect();
        for &Read { id, value, began, ended } in self.reads.lock().unwrap().iter() {
            let reign = reigns.get_mut(&(id, value)).expect("a refused write is never read");
            assert!(value < ended, "{value} was read before it was written");
            reign.first_end = reign.first_end.min(ended);
            reign.last_start = reign.last_start.max(began);
        }
        for (&(id, value), one) in &reigns {
            for (&(_, other_value), other) in reigns.range((id, 0)..(id, value)) {
                assert!(
                    one.first_end > other.last_start || other.first_end > one.last_start,
                    "document {id} went back in time: {other_value} {other:?}, {value} {one:?}"
                );
            }
        }
    }

    fn await_progress(&self) {
        let goal = self.acknowledged.load(SeqCst) + WRITES_PER_PHASE;
        eventually("more writes are acknowledged", || self.acknowledged.load(SeqCst) >= goal);
    }
}

#[test]
fn concurrent_clients_under_rolling_faults_see_one_order_of_writes() {
    let cluster = &with_docs(nodes(3).setting("ring.maintenance_interval", "100ms"));
    let history = History::default();
    let mut a = cluster.session("a");
    IDS.into_iter().for_each(|id| history.put(&mut a, id).unwrap());

    let request = |_: &str, session: &mut Session| {
        let id = IDS[random().usize(..IDS.len())];
        match random().u8(..5) {
            0 | 1 => history.put(session, id),
            2 | 3 => history.get(session, id),
            _ => history.scan(session),
        }
    };
    cluster.with_clients(&cluster.names().repeat(CLIENTS_PER_NODE), request, || {
        for fault in Fault::EACH {
            for name in cluster.names() {
                cluster.with_fault(fault, name, || history.await_progress());
            }
        }
    });

    cluster.await_contact(&cluster.names());
    let [mut a, mut b, mut c] = sessions(cluster, ["a", "b", "c"]);
    eventually("the replicas agree", || {
        let on_a = a.local();
        on_a == b.local() && on_a == c.local()
    });
    history.scan(a.at("all")).unwrap();
    history.assert_linearizable();
}
