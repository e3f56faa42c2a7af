//! Clients race with `put_if`, and what they were told must be explained by one order of their calls
//! that respects real time.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use pgrx_tests::{Cluster, Fault, Session, Sql, eventually, has_lost_locks, random, sqlstate};
use postgres::Error;
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

use crate::support::*;

/// The tester's search is exponential, so the calls make many short histories.
const CALLS_PER_DOCUMENT: u32 = 10;
const WINS_PER_PHASE: u32 = 8;

/// The number of the call that wrote it, or none for a document that is absent.
type Value = Option<u32>;

#[derive(Clone, Default)]
struct Register(Value);

#[derive(Clone, Copy, Debug)]
struct Swap {
    expected: Value,
    new: Value,
}

impl SequentialSpec for Register {
    type Op = Swap;
    /// Whether it won.
    type Ret = bool;

    fn invoke(&mut self, swap: &Swap) -> bool {
        let wins = self.0 == swap.expected;
        if wins {
            self.0 = swap.new;
        }
        wins
    }
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Began(Swap),
    /// A call in doubt never ends, since it may take effect at any later time.
    Ended(bool),
}

#[derive(Default)]
struct History {
    calls: AtomicU32,
    wins: AtomicU32,
    losses: AtomicU32,
    /// For each document, in the order of real time, and with the number of their call.
    events: Mutex<BTreeMap<u32, Vec<(u32, Event)>>>,
}

/// The value, and the version as SQL.
fn read(session: &mut Session, id: u32) -> Result<(Value, String), Error> {
    let row = session.query_one(
        "SELECT (doc->>'call')::oid, quote_nullable(version) FROM ring.get_versioned('docs', u($1))",
        &[&i64::from(id)],
    )?;
    Ok((row.get(0), row.get(1)))
}

impl History {
    fn note(&self, id: u32, call: u32, event: Event) {
        self.events.lock().unwrap().entry(id).or_default().push((call, event));
    }

    fn swap(&self, session: &mut Session) -> Result<(), Error> {
        let call = self.calls.fetch_add(1, SeqCst);
        let id = call / CALLS_PER_DOCUMENT;
        let (expected, version) = read(session, id)?;
        let new = (expected.is_none() || random().u8(..4) > 0).then_some(call);
        let mut sql = put_if(id, &format!(r#"{{"call": {call}}}"#), &version);
        if new.is_none() {
            sql += &format!("; SELECT ring.delete('docs', u({id}))");
        }

        self.note(id, call, Event::Began(Swap { expected, new }));
        let result = session.batch_execute(&sql);
        match sqlstate(&result) {
            state if state == Some("53000") || has_lost_locks(&result) => {
                let mut events = self.events.lock().unwrap();
                events.entry(id).or_default().retain(|&(other, _)| other != call);
            }
            state if result.is_ok() || state == Some("40001") => {
                self.note(id, call, Event::Ended(result.is_ok()));
                if result.is_ok() { &self.wins } else { &self.losses }.fetch_add(1, SeqCst);
                return Ok(());
            }
            _ => {}
        }
        result
    }

    fn await_progress(&self) {
        let goal = self.wins.load(SeqCst) + WINS_PER_PHASE;
        eventually("more calls win", || self.wins.load(SeqCst) >= goal);
    }

    /// What each document holds in the end counts as one more call, which changes nothing.
    fn assert_linearizable(self, session: &mut Session) {
        assert!(self.losses.into_inner() > 0, "no calls raced");
        for (id, mut events) in self.events.into_inner().unwrap() {
            let (last, _) = read(session, id).unwrap();
            let look = Swap { expected: last, new: last };
            events.extend([Event::Began(look), Event::Ended(true)].map(|it| (u32::MAX, it)));
            assert!(is_linearizable(&events), "document {id}: {events:?}");
        }
    }
}

fn is_linearizable(events: &[(u32, Event)]) -> bool {
    let mut tester = LinearizabilityTester::new(Register::default());
    for &(call, event) in events {
        match event {
            Event::Began(swap) => tester.on_invoke(call, swap),
            Event::Ended(won) => tester.on_return(call, won),
        }
        .unwrap();
    }
    tester.is_consistent()
}

/// Has clients on `nodes` race while `meanwhile` runs. Node a must be a member afterwards.
fn check(cluster: &Cluster, nodes: &[&str], meanwhile: impl FnOnce(&History)) {
    let history = History::default();
    cluster.with_clients(nodes, |_, session| history.swap(session), || meanwhile(&history));

    let mut a = cluster.session("a");
    let members: Vec<String> = a.value("SELECT array_agg(name) FROM ring.nodes");
    cluster.await_contact(&Vec::from_iter(members.iter().map(String::as_str)));
    let votes = votes(&mut a);
    members.iter().for_each(|name| cluster.session(name).comes_to_show(&votes, "0"));
    history.assert_linearizable(a.at("all"));
}

fn check_under_rolling_faults(cluster: &Cluster) {
    check(cluster, &cluster.names().repeat(2), |history| {
        for fault in Fault::EACH {
            for name in cluster.names() {
                cluster.with_fault(fault, name, || history.await_progress());
            }
        }
    });
}

#[test]
fn calls_under_rolling_faults_are_linearizable() {
    check_under_rolling_faults(&start(tended(3), &["docs"]));
}

#[test]
fn calls_at_feature_level_1_under_rolling_faults_are_linearizable_and_leave_no_votes() {
    let cluster = start(tended(3), &["docs"]);
    let _level = hold_at_feature_level_1(&cluster);
    check_under_rolling_faults(&cluster);
}

#[test]
fn calls_during_a_join_and_a_leave_are_linearizable() {
    let cluster = start(tended(4).joined(3), &["docs"]);
    check(&cluster, &["a", "b"].repeat(2), |history| {
        history.await_progress();
        cluster.join("d", "a").unwrap();
        history.await_progress();
        cluster.session("c").run("SELECT ring.leave()");
        history.await_progress();
    });
}

#[test]
fn the_check_rejects_two_winners_of_one_version() {
    let claim = |call| (call, Event::Began(Swap { expected: None, new: Some(call) }));
    let ending = |won| [claim(1), claim(2), (1, Event::Ended(true)), (2, Event::Ended(won))];
    assert!(is_linearizable(&ending(false)) && !is_linearizable(&ending(true)));
}
