//! A test's cluster: servers named a, b, c and so on, and the network between them. Most tests
//! begin with [`Cluster::start`].
//!
//! Only connections between nodes go through the proxies, so a test can still query a node that it
//! has cut off.

use std::path::Path;
use std::sync::Arc;
use std::thread;

use postgres::Client;
use tempfile::TempDir;

use crate::builder::ClusterBuilder;
use crate::clock::Clock;
use crate::formed::Formed;
use crate::installation::INSTALLATION;
use crate::network::{Flow, Network, Route};
use crate::password::cheap_verifier;
use crate::port::Port;
use crate::proxy::Proxy;
use crate::server::{Server, ServerOptions};
use crate::session::Session;
use crate::sql::Sql;
use crate::wait::eventually;

/// A running cluster. Every method takes `&self`, so that one thread can cause faults while others
/// work.
pub struct Cluster {
    nodes: Vec<Node>,
    network: Arc<Network>,
    _passfile_folder: TempDir,
}

struct Node {
    server: Server,
    proxy: Option<Proxy>,
    /// The arguments of `init` and `join` that give the node's name and site.
    description: String,
}

impl Cluster {
    /// Starts a cluster of this many nodes. It returns once all joins have ended, and each node
    /// gets answers from the others.
    pub fn start(nodes: usize) -> Self {
        Self::builder(nodes).start()
    }

    pub fn builder(nodes: usize) -> ClusterBuilder {
        ClusterBuilder::new(nodes)
    }

    /// Creates the nodes without starting them. `originals`, if given, holds a data directory to
    /// copy for each.
    fn create(plan: &ClusterBuilder, ports: Vec<Port>, originals: Option<&Path>) -> Self {
        let passfile_folder = INSTALLATION.new_home("peers");
        let passfile = passfile_folder.path().join("passfile");
        INSTALLATION
            .write(&passfile, &format!("127.0.0.1:*:*:ring_peer:{}\n", INSTALLATION.password));

        let network = Arc::new(Network::with_delay(plan.delay));
        let nodes = ('a'..='z')
            .zip(ports)
            .enumerate()
            .map(|(at, (name, port))| {
                let name = name.to_string();
                let mut options = plan.options_of(&name, &passfile);
                options.original = originals.map(|folder| folder.join(&name));
                let network = plan.proxies.then_some(&network);
                Node::create(&name, plan.sites.get(at), options, port, network)
            })
            .collect();
        Self { nodes, network, _passfile_folder: passfile_folder }
    }

    fn on_each_node_at_once(&self, work: impl Fn(&str) + Sync) {
        thread::scope(|scope| {
            for name in self.names() {
                scope.spawn(|| work(name));
            }
        });
    }

    pub(crate) fn copy(plan: &ClusterBuilder, formed: Formed) -> Self {
        let cluster = Self::create(plan, formed.ports, Some(&formed.folder));
        cluster.on_each_node_at_once(|name| cluster.start_node(name));
        let members = &cluster.names()[..plan.joined];
        for name in members {
            cluster.client(name).comes_to_show("SELECT ring.ready()", "t");
        }
        cluster.await_contact(members);
        cluster
    }

    pub(crate) fn into_servers(self) -> impl Iterator<Item = Server> {
        self.nodes.into_iter().map(|node| node.server)
    }

    pub(crate) fn form(plan: &ClusterBuilder) -> Self {
        let cluster = Self::create(plan, (0..plan.nodes).map(|_| Port::reserve()).collect(), None);
        cluster.on_each_node_at_once(|name| {
            cluster.start_node(name);
            if plan.extension {
                cluster.create_extension(name);
            }
        });
        if let members @ [first, others @ ..] = &cluster.names()[..plan.joined] {
            cluster.init(first).expect("ring.init");
            for name in others {
                cluster.join(name, first).expect("ring.join");
            }
            // A join returns once the new placement takes effect, but its job goes on to drop old
            // copies and change the state. Wait for that, so that it disturbs no test.
            for name in members {
                let running = "SELECT detail FROM ring.jobs WHERE state = 'running'";
                cluster.client(name).comes_to_show(running, "");
            }
            cluster.await_contact(members);
        }
        cluster
    }

    pub fn names(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.server.name()).collect()
    }

    /// A node's server, for access to its log, its files, or a session as another role.
    #[track_caller]
    pub fn server(&self, name: &str) -> &Server {
        &self.node(name).server
    }

    /// A new session as the superuser. No cut affects it.
    #[track_caller]
    pub fn client(&self, name: &str) -> Client {
        self.server(name).client()
    }

    /// As [`Cluster::client`], with calls for the documents of the collection `docs`.
    #[track_caller]
    pub fn session(&self, name: &str) -> Session {
        Session::new(self.client(name)).expect("set up a session")
    }

    /// Returns once every node has the collection's table.
    #[track_caller]
    pub fn create_collection(&self, collection: &str, replicas: usize) {
        let create = format!("SELECT ring.create_collection('{collection}', {replicas})");
        self.session(self.names()[0]).run(&create);
        let exists = format!("SELECT to_regclass('{collection}') IS NOT NULL");
        for name in self.names() {
            let mut session = self.session(name);
            eventually(&format!("{name} has {collection}"), || session.value(&exists));
        }
    }

    /// Where peers reach this node.
    pub fn address(&self, name: &str) -> String {
        let node = self.node(name);
        let port = node.proxy.as_ref().map_or(node.server.port(), |proxy| proxy.port.number);
        format!("host=127.0.0.1 port={port}")
    }

    /// How many bytes the nodes have sent each other so far, in requests and replies, without TCP's
    /// headers.
    #[track_caller]
    pub fn bytes_between_nodes(&self) -> u64 {
        assert!(self.nodes.iter().all(|node| node.proxy.is_some()), "only proxies count bytes");
        self.network.bytes_carried()
    }

    #[track_caller]
    fn node(&self, name: &str) -> &Node {
        let node = self.nodes.iter().find(|node| node.server.name() == name);
        node.unwrap_or_else(|| panic!("there is no node {name}"))
    }
}

/// Membership.
impl Cluster {
    /// Creates the extension, and lets peers log in.
    pub fn create_extension(&self, name: &str) {
        let mut client = self.client(name);
        client.batch_execute("CREATE EXTENSION pg_ring").expect("create the extension");
        let verifier = cheap_verifier(&INSTALLATION.password);
        let login = format!(
            "ALTER ROLE ring_peer LOGIN PASSWORD '{verifier}'; ALTER ROLE postgres PASSWORD '{verifier}'"
        );
        client.batch_execute(&login).expect("let peers log in");
    }

    pub fn init(&self, name: &str) -> Result<(), postgres::Error> {
        let (address, description) = (self.address(name), &self.node(name).description);
        self.client(name).batch_execute(&format!("SELECT ring.init('{address}', {description})"))
    }

    pub fn join(&self, name: &str, seed: &str) -> Result<(), postgres::Error> {
        self.client(name).batch_execute(&self.join_call(name, seed, None))
    }

    /// The statement by which `name` joins, in the place of the member `replace` if there is one.
    pub fn join_call(&self, name: &str, seed: &str, replace: Option<&str>) -> String {
        let (seed, address) = (self.address(seed), self.address(name));
        let description = &self.node(name).description;
        let replace = replace.map(|old| format!(", replace => '{old}'")).unwrap_or_default();
        format!("SELECT ring.join('{seed}', '{address}', {description}{replace})")
    }

    /// Waits until each of these nodes considers all of them alive.
    #[track_caller]
    pub fn await_alive(&self, names: &[&str]) {
        for observer in names {
            self.await_opinion(observer, names, true);
        }
    }

    /// Waits until each of these nodes gets answers from all of them. A node that is back from a
    /// short outage was never taken to be down, so [`Cluster::await_alive`] would not wait for it.
    #[track_caller]
    pub fn await_contact(&self, names: &[&str]) {
        let query = "SELECT FROM ring.nodes WHERE name = ANY($1) AND alive AND error IS NULL";
        for observer in names {
            let mut client = self.client(observer);
            eventually(&format!("{observer} gets answers from {names:?}"), || {
                client.query(query, &[&names]).is_ok_and(|rows| rows.len() == names.len())
            });
        }
    }

    /// Waits until `observer` considers `name` down.
    #[track_caller]
    pub fn await_down(&self, observer: &str, name: &str) {
        self.await_opinion(observer, &[name], false);
    }

    #[track_caller]
    fn await_opinion(&self, observer: &str, names: &[&str], alive: bool) {
        let mut client = self.client(observer);
        let query = "SELECT FROM ring.nodes WHERE name::text = ANY($1) AND alive = $2";
        eventually(&format!("{observer} sees {names:?} with alive = {alive}"), || {
            client.query(query, &[&names, &alive]).expect("read ring.nodes").len() == names.len()
        });
    }
}

/// Faults of one node.
impl Cluster {
    /// Sends SIGKILL to the whole server. Its traffic that a cut is holding is discarded, so that
    /// after [`Cluster::heal`] those writes can only come from its disk.
    pub fn kill(&self, name: &str) {
        self.server(name).kill();
        self.network.close_where(|route| route.from == name);
    }

    /// Does a fast shutdown. As with [`Cluster::kill`], its traffic that a cut is holding is lost.
    pub fn stop(&self, name: &str) {
        self.server(name).stop();
        self.network.close_where(|route| route.from == name);
    }

    /// Starts a node that is down. It then takes connections, though peers may not know yet.
    pub fn start_node(&self, name: &str) {
        self.server(name).start();
    }

    /// SIGSTOP to the whole server.
    pub fn freeze(&self, name: &str) {
        self.server(name).freeze();
    }

    pub fn thaw(&self, name: &str) {
        self.server(name).thaw();
    }

    /// Leaves the node down, with an empty disk at its old address.
    pub fn wipe(&self, name: &str) {
        self.server(name).wipe();
        self.network.close_where(|route| route.from == name);
    }

    /// Needs [`ClusterBuilder::fake_clocks`].
    pub fn set_clock(&self, name: &str, clock: Clock) {
        self.server(name).set_clock(clock);
    }
}

/// Faults of the network.
impl Cluster {
    /// Silently holds all traffic on the connections that `from` dials to `to`.
    /// Those that `to` dials to `from` still work.
    pub fn cut(&self, from: &str, to: &str) {
        self.hold(from, to, Flow::Requests);
        self.hold(from, to, Flow::Replies);
    }

    /// `to` gets the requests of `from` and acts on them, but its replies are held.
    /// That needs a connection which is already open, since a login takes replies.
    pub fn cut_replies(&self, from: &str, to: &str) {
        self.hold(from, to, Flow::Replies);
    }

    /// Cuts a node off from all others, in both directions.
    pub fn isolate(&self, name: &str) {
        for other in self.names().into_iter().filter(|&other| other != name) {
            self.cut(name, other);
            self.cut(other, name);
        }
    }

    /// Breaks the connections that `from` dials to `to`, new ones too. Unlike with a cut, `from`
    /// knows at once, and so turns to another replica without waiting.
    pub fn refuse(&self, from: &str, to: &str) {
        self.network.refuse(&self.route(from, to));
    }

    /// Slows the requests on each connection that `from` dials to `to`.
    pub fn throttle(&self, from: &str, to: &str, bytes_per_second: u32) {
        self.network.throttle(self.route(from, to), bytes_per_second);
    }

    /// Closes each new connection that `from` dials to `to` at the moment when it becomes usable:
    /// as its Prepare is answered.
    pub fn hang_up_after_prepare(&self, from: &str, to: &str) {
        self.network.plan_hang_up(self.route(from, to));
    }

    /// Ends every cut, refusal, hang-up and throttle. What was held arrives late.
    pub fn heal(&self) {
        self.network.heal();
    }

    /// Breaks the connections that cross a cut, so that what they hold never arrives. The cuts
    /// stay.
    pub fn lose_held_traffic(&self) {
        self.network.lose_held_traffic();
    }

    fn hold(&self, from: &str, to: &str, flow: Flow) {
        self.network.hold(self.route(from, to), flow);
    }

    fn route(&self, from: &str, to: &str) -> Route {
        let proxied = |name| self.node(name).proxy.is_some();
        assert!(proxied(from) && proxied(to), "a cluster without proxies cannot be cut");
        Route { from: from.to_owned(), to: to.to_owned() }
    }
}

impl Node {
    /// Peers reach it at `port`, through a proxy if there is a `network`.
    fn create(
        name: &str,
        site: Option<&String>,
        options: ServerOptions,
        port: Port,
        network: Option<&Arc<Network>>,
    ) -> Self {
        let (server, proxy) = match network {
            None => (Server::create_at(port, name, options), None),
            Some(network) => {
                let server = Server::create(name, options);
                let proxy = Proxy::start(network.clone(), name, port, server.port());
                (server, Some(proxy))
            }
        };
        let site = site.map(|site| format!(", {site}")).unwrap_or_default();
        Self { server, proxy, description: format!("name => '{name}'{site}") }
    }
}
