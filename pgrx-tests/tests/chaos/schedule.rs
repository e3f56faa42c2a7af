//! Which faults come when. The seed alone decides that, though not how clients' calls fall among them.
//!
//! Faults are dealt from a shuffled deck, so every deck has each kind. No episode does what the
//! promises exclude: a disk is lost only when the last loss is made up for, and most clocks are right.

use std::time::Duration;

use fastrand::Rng;

const MOST_FAULTS_AT_ONCE: usize = 3;
const YEAR_SECONDS: i64 = 365 * 24 * 3600;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Process {
    Postmaster,
    Link,
    MaintenanceWorker,
    IndexJob,
    Migration,
    /// A session that serves a peer.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Two groups, with nothing between them.
    Partition,
    /// One group's packets do not reach the other.
    OneWayPackets,
    /// One group cannot dial the other, which can dial it.
    OneWayDialling,
    /// Two groups are cut apart, but one node reaches both.
    Bridge,
    /// Each node reaches only its two neighbours in a circle, so all majorities overlap.
    Circle,
    KillServer,
    Kill(Process),
    Pause,
    /// Within the minute that nodes tolerate.
    ClockSkew,
    ClockJump,
    FullDisk,
}

const DECK: [Kind; 16] = [
    Kind::Partition,
    Kind::OneWayPackets,
    Kind::OneWayDialling,
    Kind::Bridge,
    Kind::Circle,
    Kind::KillServer,
    Kind::Kill(Process::Postmaster),
    Kind::Kill(Process::Link),
    Kind::Kill(Process::MaintenanceWorker),
    Kind::Kill(Process::IndexJob),
    Kind::Kill(Process::Migration),
    Kind::Kill(Process::Peer),
    Kind::Pause,
    Kind::ClockSkew,
    Kind::ClockJump,
    Kind::FullDisk,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub kind: Kind,
    /// From the start of its episode.
    pub after: Duration,
    pub lasts: Duration,
    /// The node that it strikes, unless it strikes the network.
    pub node: char,
    /// The first of each pair no longer gets through to the second.
    pub cuts: Vec<(char, char)>,
    pub clock_offset_seconds: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Join(char),
    Leave(char),
    /// A node comes back with an empty disk, and takes its own place.
    LoseAndReplace(char),
    /// The same, but it is removed first, and joins as a new node.
    LoseAndRemove(char),
}

/// Faults that overlap, around at most one change of members.
#[derive(Debug, PartialEq, Eq)]
pub struct Episode {
    pub change: Option<Change>,
    pub faults: Vec<Fault>,
    /// Once the change is over.
    pub members: Vec<char>,
    /// A rest after it, without which there would be few purges and sweeps: they need every node.
    pub calm: Duration,
}

pub struct Schedule {
    rng: Rng,
    members: Vec<char>,
    /// The node that is no member at present.
    spare: Option<char>,
    longest_fault: Duration,
    decks_dealt: usize,
}

impl Schedule {
    /// The last of `names` starts as the spare.
    pub fn new(seed: u64, names: &[char], longest_fault: Duration) -> Self {
        let (&spare, members) = names.split_last().expect("some nodes");
        Self {
            rng: Rng::with_seed(seed),
            members: members.to_vec(),
            spare: Some(spare),
            longest_fault,
            decks_dealt: 0,
        }
    }

    /// Every kind of fault once. Every other deck has a join, a leave and a lost disk too, which
    /// take longer than all the rest.
    pub fn deal(&mut self) -> Vec<Episode> {
        let mut deck = DECK.to_vec();
        self.rng.shuffle(&mut deck);
        let mut hands = Vec::new();
        while !deck.is_empty() {
            // Each fault gets a node of its own, and one node may be coming or going.
            let most = MOST_FAULTS_AT_ONCE.min(self.members.len() - 1).min(deck.len());
            let mut hand = deck.split_off(deck.len() - self.rng.usize(1..=most));
            if hand.contains(&Kind::ClockSkew) && hand.contains(&Kind::ClockJump) {
                hand.retain(|&kind| kind != Kind::ClockJump);
                hands.push(vec![Kind::ClockJump]);
            }
            hands.push(hand);
        }
        let mut turns: Vec<usize> = (0..hands.len()).collect();
        self.rng.shuffle(&mut turns);
        self.decks_dealt += 1;
        let with_change = |(hand, turn): (Vec<Kind>, usize)| {
            let change = match turn {
                _ if self.decks_dealt.is_multiple_of(2) => None,
                0 | 1 => Some(self.resize()),
                2 if self.rng.bool() => Some(Change::LoseAndReplace(self.any_member())),
                2 => Some(Change::LoseAndRemove(self.any_member())),
                _ => None,
            };
            self.episode(change, hand)
        };
        hands.into_iter().zip(turns).map(with_change).collect()
    }

    fn any_member(&mut self) -> char {
        *self.rng.choice(&self.members).expect("some members")
    }

    fn resize(&mut self) -> Change {
        self.spare.map_or_else(|| Change::Leave(self.any_member()), Change::Join)
    }

    fn episode(&mut self, change: Option<Change>, mut hand: Vec<Kind>) -> Episode {
        if let Some(Change::Join(node)) = change {
            self.members.push(node);
            self.spare = None;
        }
        let mut victims = self.members.clone();
        self.rng.shuffle(&mut victims);
        if let Some(Change::LoseAndReplace(node) | Change::LoseAndRemove(node)) = change {
            victims.retain(|&other| other != node);
        }
        // Workers that are killed must be there, which they are not on a node that comes or goes.
        let mover = victims.iter().copied().find(|&node| {
            change == Some(Change::Join(node)) || change == Some(Change::Leave(node))
        });
        hand.sort_by_key(|kind| !matches!(kind, Kind::Kill(_)));
        let mut faults = Vec::new();
        for kind in hand {
            let may_strike = |&node: &char| Some(node) != mover || !matches!(kind, Kind::Kill(_));
            let node =
                victims.remove(victims.iter().position(may_strike).expect("a node to spare"));
            faults.push(self.fault(kind, node));
        }
        if let Some(Change::Leave(node)) = change {
            self.members.retain(|&other| other != node);
            self.spare = Some(node);
        }
        let calm = if self.rng.u8(..3) == 0 { self.longest_fault } else { Duration::ZERO };
        Episode { change, faults, members: self.members.clone(), calm }
    }

    fn fault(&mut self, kind: Kind, node: char) -> Fault {
        let longest = self.longest_fault.as_millis() as u64;
        let seconds = match kind {
            Kind::ClockSkew => self.rng.i64(1..50),
            Kind::ClockJump => *self.rng.choice(&[120, 3600, YEAR_SECONDS]).unwrap(),
            _ => 0,
        };
        Fault {
            kind,
            after: Duration::from_millis(self.rng.u64(..longest / 4)),
            lasts: Duration::from_millis(self.rng.u64(longest / 8..longest)),
            node,
            cuts: self.cuts(kind),
            clock_offset_seconds: if self.rng.bool() { seconds } else { -seconds },
        }
    }

    fn cuts(&mut self, kind: Kind) -> Vec<(char, char)> {
        let mut order = self.members.clone();
        self.rng.shuffle(&mut order);
        let count = order.len();
        let split = self.rng.usize(1..count - usize::from(kind == Kind::Bridge));
        let is_cut = |&(from, to): &(usize, usize)| match kind {
            Kind::Partition => (from < split) != (to < split),
            Kind::OneWayPackets | Kind::OneWayDialling => from < split && to >= split,
            Kind::Bridge => from.min(to) < split && from.max(to) > split,
            // A circle of three would cut nothing, so it is left open.
            Kind::Circle => from.abs_diff(to) > 1 && (count == 3 || from.abs_diff(to) < count - 1),
            _ => false,
        };
        let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
        pairs.filter(is_cut).map(|(from, to)| (order[from], order[to])).collect()
    }
}

#[test]
fn a_seed_gives_one_schedule_with_every_kind_of_fault_in_each_deck() {
    for (seed, names) in
        (0..400).zip([&['a', 'b', 'c', 'd'][..], &['a', 'b', 'c', 'd', 'e', 'f']].iter().cycle())
    {
        let [mut one, mut other] =
            [(); 2].map(|()| Schedule::new(seed, names, Duration::from_secs(8)));
        for changes in [3, 0, 3] {
            let deck = one.deal();
            assert_eq!(deck, other.deal());
            let mut kinds: Vec<Kind> =
                deck.iter().flat_map(|it| &it.faults).map(|it| it.kind).collect();
            kinds.sort();
            assert_eq!(kinds, DECK, "seed {seed}");
            assert_eq!(deck.iter().filter(|episode| episode.change.is_some()).count(), changes);
            for fault in deck.iter().flat_map(|episode| &episode.faults) {
                assert_eq!(fault.cuts.is_empty(), fault.kind > Kind::Circle, "{fault:?}");
            }
        }
    }
}
