//! The load during an upgrade: a client for each node, and what they know that the cluster must hold.
//!
//! Clients take their registers from one pool, so a document passes between nodes of both releases.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use pgrx_tests::{Cluster, Id, Session, Sql, StopOnDrop, eventually, random};
use serde_json::{Value, json};

use super::register::{Register, Request};
use super::{NAMES, client};

/// The document with the counter that all clients share. The registers follow it.
pub const COUNTER: Id = 0;
/// So many registers are in use at any time.
pub const REGISTERS: Id = 12;

fn first_content(id: Id) -> Value {
    json!({"register": id, "n": 0, "hits": 0, "log": []})
}

/// Under the earlier release. The collection `spare` is for `maintenance.rs`.
pub fn prepare(node: &mut Session) {
    node.run("SELECT ring.create_collection('load'), ring.create_collection('spare')");
    let index = "ring.create_index('load', 'i', '(((doc->>''register'')::int))')";
    assert_eq!(node.show(&format!("SELECT ring.await_job({index})")), "t");
    for id in COUNTER..=REGISTERS {
        let doc = first_content(id);
        node.run(&format!("SELECT ring.put('load', '{id:032x}'::uuid, '{doc}')"));
    }
    // The cluster's state then has a purge behind it.
    node.run("SELECT ring.delete('spare', ring.new_id())");
    node.comes_to_show("SELECT ring.purge('spare')", "1");
}

#[derive(Default)]
pub struct Load(Mutex<State>);

pub struct State {
    /// The registers that no client holds.
    pub free: Vec<Register>,
    /// Those that get no more requests: some that were deleted, and all with a write in doubt.
    pub retired: Vec<Register>,
    /// A number that has been used neither as an id nor in a write.
    next_number: u64,
    /// Increments of the counter.
    pub acknowledged: u64,
    pub in_doubt: u64,
    /// The nodes through which no request may fail that began after this moment.
    pub must_serve_since: BTreeMap<&'static str, Instant>,
    /// When the last request of each kind began that succeeded through each node.
    pub successes: BTreeMap<(&'static str, Request), Instant>,
    /// How many requests each node has refused with a hint to update.
    pub refusals: BTreeMap<&'static str, u64>,
    pub has_failed: bool,
}

impl Default for State {
    fn default() -> Self {
        Self {
            free: (1..=REGISTERS).map(|id| Register::new(id, Some(first_content(id)))).collect(),
            retired: Vec::new(),
            next_number: 100,
            acknowledged: 0,
            in_doubt: 0,
            must_serve_since: BTreeMap::new(),
            successes: BTreeMap::new(),
            refusals: BTreeMap::new(),
            has_failed: false,
        }
    }
}

impl State {
    pub fn new_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    /// A new register, with no document yet, takes its place.
    pub fn retire(&mut self, register: Register) {
        let id = 2 * Id::from(self.new_number()) + register.id % 2;
        self.free.push(Register::new(id, None));
        self.retired.push(register);
    }
}

impl Load {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn run_during(&self, cluster: &Cluster, meanwhile: impl FnOnce()) {
        let stop = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = StopOnDrop(stop);
            for name in NAMES {
                let choices = random();
                scope.spawn(move || client::run(cluster, name, self, choices, stop));
            }
            meanwhile();
        });
    }

    /// From now on, a request that fails through one of these nodes fails the test.
    pub fn require_service_of(&self, nodes: &[&'static str]) {
        let since = &mut self.state().must_serve_since;
        since.retain(|name, _| nodes.contains(name));
        for name in nodes {
            since.entry(name).or_insert_with(Instant::now);
        }
    }

    /// Waits until a new request of each kind has succeeded through each of these nodes.
    pub fn await_each_request(&self, nodes: &[&'static str]) {
        let now = Instant::now();
        for (name, request) in nodes.iter().flat_map(|&name| Request::ALL.map(|it| (name, it))) {
            self.await_state(&format!("{request:?} succeeds through {name}"), |state| {
                state.successes.get(&(name, request)).is_some_and(|&began| began > now)
            });
        }
    }

    /// Waits until the node's client has been told to update, in a round of requests.
    pub fn await_refusals(&self, name: &str) {
        let count = |state: &State| state.refusals.get(name).copied().unwrap_or(0);
        let enough = count(&self.state()) + Request::ALL.len() as u64;
        self.await_state(&format!("{name} refuses its client"), |state| count(state) >= enough);
    }

    fn await_state(&self, what: &str, condition: impl Fn(&State) -> bool) {
        eventually(what, || {
            let state = self.state();
            assert!(!state.has_failed, "a client has failed");
            condition(&state)
        });
    }

    /// In each node's own copies, since a read at a quorum would repair them. The clients must have ended.
    pub fn check_every_replica(&self, cluster: &Cluster) {
        let state = self.state();
        assert!(state.retired.iter().any(|it| it.doc.is_none() && it.attempted.is_none()));
        for name in NAMES {
            let mut own = cluster.session(name).on("load").local();
            let count = own.remove(&COUNTER).unwrap()["hits"].as_u64().unwrap();
            let possible = state.acknowledged..=state.acknowledged + state.in_doubt;
            assert!(possible.contains(&count), "{name} counts {count}, and not {possible:?}");
            for register in state.free.iter().chain(&state.retired) {
                let found = own.remove(&register.id);
                let is_right = found == register.doc || found == register.attempted;
                assert!(is_right, "{name} has {found:?} for {register:?}");
            }
            assert!(own.is_empty(), "{name} has documents that nobody wrote: {own:?}");
        }
    }
}
