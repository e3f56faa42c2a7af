//! How gossip grows with the cluster, on the real protocol over a network that loses nothing.
//! `cargo test --profile simulator -p ring-core --test gossip -- --nocapture` prints the figures.

mod seed;

use std::collections::BTreeSet;
use std::time::Duration;

use ring_core::document::codec;
use ring_core::document::version::NodeId;
use ring_core::transport::gossip::{Gossip, INTERVAL};

const PHI_THRESHOLD: f64 = 8.0;
const WALL_CLOCK: u64 = 1_700_000_000_000_000;
const WARM_UP_ROUNDS: u32 = 10;
const CHANGES: u64 = 3;

struct Network {
    ids: Vec<NodeId>,
    nodes: Vec<Gossip>,
    random: fastrand::Rng,
    rounds: u32,
    bytes: usize,
    /// Who has dialled whom. The link keeps such a connection open.
    connections: BTreeSet<(usize, usize)>,
}

impl Network {
    fn new(size: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed::mixed_with(size as u64));
        let mut ids: Vec<NodeId> = (0..size).map(|_| NodeId(random.u64(..))).collect();
        ids.sort();
        let node = |&id| {
            let mut gossip = Gossip::new(id, "0.1.0", PHI_THRESHOLD, Duration::ZERO);
            gossip.set_members(id, 1, &ids, Duration::ZERO);
            gossip
        };
        let nodes = ids.iter().map(node).collect();
        Network { ids, nodes, random, rounds: 0, bytes: 0, connections: BTreeSet::new() }
    }

    /// Each node has its turn at its own moment of the interval.
    fn round(&mut self) {
        for from in 0..self.nodes.len() {
            let now = INTERVAL * self.rounds + INTERVAL * from as u32 / self.nodes.len() as u32;
            for peer in self.nodes[from].round(now, |_| false, || self.random.u64(..)) {
                let to = self.ids.binary_search(&peer).unwrap();
                let told = self.nodes[from].rumours(WALL_CLOCK);
                self.bytes += codec::encode(&told).len();
                self.nodes[to].hear(told, now);
                let answer = self.nodes[to].rumours(WALL_CLOCK);
                self.bytes += codec::encode(&answer).len();
                self.nodes[from].hear_answer(answer, now, now);
                self.connections.insert((from, to));
            }
        }
        self.rounds += 1;
    }

    fn rounds_to_spread(&mut self, epoch: u64) -> u32 {
        let (origin, began) = (self.random.usize(..self.ids.len()), self.rounds);
        let (id, now) = (self.ids[origin], INTERVAL * began);
        self.nodes[origin].set_members(id, epoch, &self.ids, now);
        let is_behind = |node: &Gossip| {
            node.statuses(now, |_| None).iter().any(|peer| peer.node == id && peer.epoch < epoch)
        };
        while self.nodes.iter().any(is_behind) {
            assert!(self.rounds < began + 100, "the news never reaches everybody");
            self.round();
        }
        self.rounds - began
    }

    fn taken_for_down(&self) -> usize {
        let statuses =
            self.nodes.iter().flat_map(|node| node.statuses(INTERVAL * self.rounds, |_| None));
        statuses.filter(|peer| !peer.alive).count()
    }
}

#[test]
fn news_reaches_every_node_in_a_logarithmic_number_of_rounds() {
    assert_news_spreads_quickly(&[10, 100]);
}

mod long {
    #[test]
    fn news_reaches_five_hundred_nodes_as_quickly() {
        super::assert_news_spreads_quickly(&[500]);
    }
}

fn assert_news_spreads_quickly(sizes: &[usize]) {
    println!("nodes  rounds  bytes sent by a node a second  connections that it has dialled");
    for &size in sizes {
        let mut network = Network::new(size);
        (0..WARM_UP_ROUNDS).for_each(|_| network.round());
        let (bytes_before, rounds_before) = (network.bytes, network.rounds);
        let slowest = (2..2 + CHANGES).map(|epoch| network.rounds_to_spread(epoch)).max().unwrap();
        let rate =
            (network.bytes - bytes_before) / size / (network.rounds - rounds_before) as usize;
        let dialled = network.connections.len() / size;
        println!("{size:>5}{slowest:>8}{rate:>31}  {dialled} after {} s", network.rounds);

        assert!(
            f64::from(slowest) <= (size as f64).log2() + 1.0,
            "{size} nodes took {slowest} rounds"
        );
        assert!(rate <= 64 * size, "{size} nodes send {rate} bytes a second each");
        assert_eq!(network.taken_for_down(), 0, "among {size} nodes that are all up");
    }
}

#[test]
fn a_peer_lags_while_it_answers_much_more_slowly_than_another() {
    let mut network = Network::new(3);
    let mut lagging_after = |round_trips: [u64; 2]| {
        let mut now = Duration::ZERO;
        for _ in 0..WARM_UP_ROUNDS {
            network.rounds += 1;
            now = INTERVAL * network.rounds;
            for (peer, millis) in (1..).zip(round_trips) {
                network.nodes[peer].round(now, |_| false, || 0);
                let answer = network.nodes[peer].rumours(WALL_CLOCK);
                network.nodes[0].hear_answer(answer, now - Duration::from_millis(millis), now);
            }
        }
        Vec::from_iter(network.nodes[0].statuses(now, |_| None).iter().map(|peer| peer.lags))
    };
    assert_eq!(lagging_after([1, 5]), [false, false]);
    assert_eq!(lagging_after([1, 100]), [false, true]);
    assert_eq!(lagging_after([100, 1]), [true, false]);
}
