//! The state of the network between nodes: which traffic is held, and which connections are open.
//! `Cluster` changes it, and the proxies obey it.
//!
//! Held traffic is a black hole to both ends: no byte, no error and no close gets through. When it
//! is let go it arrives late and in order, as TCP would deliver it, unless it was lost first.

use std::collections::{HashMap, HashSet};
use std::net::{Shutdown, TcpStream};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

/// The connections that one node dials to another.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub from: String,
    pub to: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Flow {
    Requests,
    Replies,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ConnectionId(u64);

#[derive(Default)]
pub(crate) struct Network {
    state: Mutex<State>,
    changed: Condvar,
    /// How long traffic takes in each direction. A network that has one knows no faults.
    pub delay: Option<Duration>,
}

#[derive(Default)]
struct State {
    held: HashSet<(Route, Flow)>,
    refused: HashSet<Route>,
    request_bytes_per_second: HashMap<Route, u32>,
    /// Routes on which each new connection is closed as its Prepare is answered.
    hang_ups: HashSet<Route>,
    open: HashMap<ConnectionId, Connection>,
    opened: u64,
    bytes_carried: u64,
}

struct Connection {
    route: Route,
    sockets: Vec<TcpStream>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Wakes the threads that are blocked on other handles to these sockets.
        for socket in &self.sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Network {
    pub fn with_delay(delay: Option<Duration>) -> Self {
        Self { delay, ..Self::default() }
    }

    pub fn hold(&self, route: Route, flow: Flow) {
        self.state().held.insert((route, flow));
    }

    pub fn heal(&self) {
        let mut state = self.state();
        state.held.clear();
        state.refused.clear();
        state.hang_ups.clear();
        state.request_bytes_per_second.clear();
        self.changed.notify_all();
    }

    pub fn refuse(&self, route: &Route) {
        self.state().refused.insert(route.clone());
        self.close_where(|open| open == route);
    }

    pub fn throttle(&self, route: Route, bytes_per_second: u32) {
        self.state().request_bytes_per_second.insert(route, bytes_per_second);
    }

    /// How long this many bytes of requests take to cross.
    pub fn transit_time(&self, id: ConnectionId, bytes: usize) -> Duration {
        let state = self.state();
        (state.open.get(&id))
            .and_then(|open| state.request_bytes_per_second.get(&open.route))
            .map_or(Duration::ZERO, |&rate| Duration::from_secs(bytes as u64) / rate)
    }

    pub fn count(&self, bytes: usize) {
        self.state().bytes_carried += bytes as u64;
    }

    pub fn bytes_carried(&self) -> u64 {
        self.state().bytes_carried
    }

    pub fn plan_hang_up(&self, route: Route) {
        self.state().hang_ups.insert(route);
    }

    pub fn hangs_up(&self, id: ConnectionId) -> bool {
        let state = self.state();
        state.open.get(&id).is_some_and(|open| state.hang_ups.contains(&open.route))
    }

    /// Breaks the connections on routes that hold traffic, which is then never delivered.
    pub fn lose_held_traffic(&self) {
        let held = self.state().held.clone();
        self.close_where(|route| held.iter().any(|(held, _)| held == route));
    }

    pub fn close_where(&self, doomed: impl Fn(&Route) -> bool) {
        self.state().open.retain(|_, connection| !doomed(&connection.route));
        self.changed.notify_all();
    }

    /// Registers a new connection. Returns `None` if the route is refused.
    pub fn open(&self, route: Route, dialler: TcpStream) -> Option<ConnectionId> {
        let mut state = self.state();
        if state.refused.contains(&route) {
            return None;
        }
        state.opened += 1;
        let id = ConnectionId(state.opened);
        state.open.insert(id, Connection { route, sockets: vec![dialler] });
        Some(id)
    }

    /// Adds a socket to those that close with the connection.
    pub fn attach(&self, id: ConnectionId, socket: TcpStream) {
        if let Some(connection) = self.state().open.get_mut(&id) {
            connection.sockets.push(socket);
        }
    }

    pub fn close(&self, id: ConnectionId) {
        self.state().open.remove(&id);
        self.changed.notify_all();
    }

    /// Waits for as long as this flow is held. False if the connection was closed instead.
    pub fn wait_for_passage(&self, id: ConnectionId, flow: Flow) -> bool {
        let is_held = |state: &mut State| {
            (state.open.get(&id))
                .is_some_and(|open| state.held.contains(&(open.route.clone(), flow)))
        };
        let state = self.changed.wait_while(self.state(), is_held);
        state.expect("the network's lock").open.contains_key(&id)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the network's lock")
    }
}
