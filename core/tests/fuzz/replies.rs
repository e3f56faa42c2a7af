//! Work that a maintenance worker or a session does, while its peers answer with damaged replies.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use fastrand::Rng;
use ring_core::admin::health;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::quorum::Level;
use ring_core::cluster::state::{Cluster, Collection, CollectionId, HiddenKind, State};
use ring_core::control::{agree, indexes, membership, migrations, sync};
use ring_core::coordinator::read::Sources;
use ring_core::coordinator::scan::Cursor;
use ring_core::coordinator::{excerpts, query};
use ring_core::document::codec;
use ring_core::document::key::Span;
use ring_core::document::version::{Micros, NodeId, Stamp};
use ring_core::maintenance::{self, Pace};
use ring_core::ports::host::{Destination, Host, Instant, Ticket};
use ring_core::ports::task_store::Policy;
use ring_core::ports::trust::Trust;
use ring_core::protocol::copies::{Copy, Page};
use ring_core::protocol::frame::{self, Offer};
use ring_core::protocol::incarnation::IncarnationCounter;
use ring_core::protocol::jobs::{IndexProgress, MigrationProgress};
use ring_core::protocol::leasing::Standing;
use ring_core::protocol::maintenance::WatermarkStatus;
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::outbox::{Backlog, EntryId, Receipt};
use ring_core::protocol::paxos::{Ballot, Proposal, Vote};
use ring_core::protocol::report::{
    BlockedJob, MoveProgress, NodeReport, OutboxBacklog, Table, TaskKind, Trouble,
};
use ring_core::query::excerpt::{Excerpt, ExcerptRow, Wanted};
use ring_core::query::{Question, Summary};
use ring_core::transport::queue::{BatchQueue, Item, TrafficClass, batch_reply, open_batch};

use crate::messages::assert_every_kind;
use crate::mutate::{Tokens, each_case};
use crate::samples::{self, BALLOT, key};
use crate::transactions;
use crate::uses::{self, ME, Tally};

pub const USERS: CollectionId = CollectionId(1);
const WALL_CLOCK: Micros = 1_000_000_000;
/// These peers never learn, so some work would go on for ever.
const MOST_WAITS: u32 = 40;
const POLICY: Policy = Policy {
    interval: Duration::ZERO,
    tombstone_min_age: Duration::ZERO,
    log_retention: Duration::from_secs(1),
    stream_bytes_per_second: 1 << 20,
};

/// What a sound peer might say. `turn` makes replicas differ.
fn reply_to(request: &Request, state: &State, turn: usize) -> Reply {
    let counter = Some(IncarnationCounter { incarnation: 1, count: 2 });
    match request {
        Request::Read(_) | Request::Exchange(..) => {
            let it = samples::documents().into_iter().cycle().nth(turn % 16).unwrap();
            let copy = Copy { key: key(1), versions: it.versions, content: Some(it.content) };
            Reply::Page(Page { copies: vec![copy], cut_at: turn.is_multiple_of(4).then(|| key(1)) })
        }
        Request::Merge(_) if turn.is_multiple_of(8) => Reply::LacksBase,
        Request::Gossip(_) => Reply::Gossip(samples::rumours(state)),
        Request::Hello => Reply::Hello { node: ME, state: Box::new(state.clone()) },
        Request::Probe(_) => Reply::NoHello("no".into()),
        Request::Agree(proposal) => Reply::Vote(Box::new(match **proposal {
            _ if turn.is_multiple_of(4) => Vote::Outbid(Ballot { round: 9, ..BALLOT }),
            Proposal::Prepare(ballot) => Vote::Promised { ballot, accepted: None },
            Proposal::Accept(ballot, _) => Vote::Accepted(ballot),
        })),
        Request::DropUnowned(..) => Reply::Tidied(Some(1)),
        Request::Backlog => {
            Reply::Backlog(turn.is_multiple_of(4).then_some(Backlog { oldest: 1, newest: 2 }))
        }
        Request::Peers => {
            Reply::Peers(samples::gossip(state, ME).statuses(Instant::ZERO, |_| None))
        }
        Request::Receipts => Reply::Receipts(vec![Receipt { entry: EntryId(1), node: ME }]),
        Request::Indexes => {
            let failure = Some("no".into());
            Reply::Indexes(vec![IndexProgress {
                job: 2,
                is_ready: true,
                unindexed_rows: 1,
                failure,
            }])
        }
        Request::Query(query) if matches!(query.question, Question::TopN(_)) => {
            Reply::TopN(vec![(key(1), "1".into())])
        }
        Request::Query(query) if matches!(query.question, Question::Excerpt(_)) => {
            let rows = vec![ExcerptRow {
                id: key(1).id,
                content: Some(Default::default()),
                expires_at: Some(1),
            }];
            let (partials, unsettled) = (vec![vec![None]], vec![key(1), key(2)]);
            Reply::Excerpt(Some(Box::new(Excerpt { rows, partials, unsettled })))
        }
        Request::Query(_) => Reply::Summary(Some(Summary {
            digests: [(0, (1, 2)), (1, (3, 4))].into(),
            partials: vec![(0, vec![Some("1".into()), None])],
        })),
        Request::WatermarkStatus => {
            Reply::WatermarkStatus(WatermarkStatus { clock: WALL_CLOCK, has_earlier_writes: false })
        }
        Request::Report => Reply::Report(Box::new(NodeReport {
            clock: WALL_CLOCK,
            dropped_hints: vec![ME],
            troubles: vec![(TaskKind::Purge, Trouble { cause: "no".into(), is_watermark: true })],
            last_repair: Some(1),
            job_failures: vec!["no".into()],
            moved: Some(MoveProgress { job: 1, done: 2, total: 3 }),
            owed: vec![OutboxBacklog { node: ME, writes: 1, age: WALL_CLOCK }],
            unindexed_rows: vec![(USERS, 1)],
            blocked_jobs: vec![BlockedJob { waited: WALL_CLOCK, blockers: vec![1] }],
            tables: [(USERS, Table { grant_epoch: 1, privileges: None })].into(),
            ..NodeReport::default()
        })),
        Request::Digests(_, parts) => {
            Reply::Digests(vec![(turn as u64 % 3 * 8, turn as u64); parts.len().min(4)])
        }
        Request::Find(..) => Reply::Found(Some(vec![(1, key(1))])),
        Request::Migrations => {
            Reply::Migrations(vec![(6, MigrationProgress::new(&samples::assignment()))])
        }
        Request::Vouch(..) => Reply::Vouch { own: counter, askers: counter },
        Request::StrongRead(read) if !turn.is_multiple_of(5) => {
            let holders = state.member_ids().into_iter().skip(turn % 7).collect();
            let standing = Standing { holders, is_alone: turn.is_multiple_of(3) };
            reply_to(&read.of.clone().into_request(), state, turn).with_standing(standing)
        }
        _ => transactions::reply_to(request, state, turn),
    }
}

fn failures(state: &State) -> Vec<Failure> {
    use Failure::{Ahead, Behind, Busy, Failed, NotDone, Restored, Starting, Stranger};
    let (later, cause) = (Box::new(state.next(|_| {})), || "no".to_owned());
    vec![
        Behind,
        Ahead(later),
        Stranger,
        Busy,
        NotDone(cause()),
        Failed(cause()),
        Restored,
        Starting,
        Failure::CatchingUp,
    ]
}

struct Liars<'a> {
    cluster: Rc<Cluster>,
    rng: RefCell<&'a mut Rng>,
    tally: RefCell<&'a mut Tally>,
    now: Cell<Instant>,
    waits: Cell<u32>,
    outcomes: RefCell<BTreeMap<Ticket, Outcome>>,
}

impl Liars<'_> {
    fn outcome(&self, request: &Request) -> Outcome {
        let rng = &mut **self.rng.borrow_mut();
        let outcome = match rng.u8(..24) {
            0 => Err(rng.choice(failures(&self.cluster)).unwrap()),
            _ => Ok(reply_to(request, &self.cluster, rng.usize(..))),
        };
        if rng.bool() {
            return outcome;
        }
        // Most work ends at its first failure, so a reply that does not decode mostly gets another try.
        let tokens = Tokens::of(&outcome);
        let decode = |_| self.tally.borrow_mut().count(codec::decode(&tokens.damaged(rng)).ok());
        (0..3).find_map(decode).unwrap_or(Err(Failure::unexpected_reply()))
    }
}

impl Host for Liars<'_> {
    fn cluster(&self) -> Rc<Cluster> {
        self.cluster.clone()
    }

    fn timeout(&self) -> Duration {
        Duration::from_secs(5)
    }

    fn now(&self) -> Instant {
        self.now.get()
    }

    fn wall_clock(&self) -> Micros {
        WALL_CLOCK
    }

    fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    fn stamp(&self, _: NodeId, floor: Micros) -> Stamp {
        samples::stamp(floor.saturating_add(1))
    }

    fn suspects(&self, _: NodeId) -> bool {
        false
    }

    fn lags(&self, _: NodeId) -> bool {
        false
    }

    fn clock_is_disputed(&self) -> bool {
        self.clock_is_skewed()
    }

    fn clock_is_skewed(&self) -> bool {
        false
    }

    fn trust(&self) -> Trust {
        Trust::AtHome
    }

    fn send(&self, _: Destination, envelope: Envelope, _: Option<Receipt>, _: Duration) -> Ticket {
        let ticket = Ticket(self.random());
        self.outcomes.borrow_mut().insert(ticket, self.outcome(&envelope.request));
        ticket
    }

    async fn receive(&self, tickets: &[Ticket], until: Instant) -> Option<(Ticket, Outcome)> {
        if self.waits.replace(self.waits.get() + 1) >= MOST_WAITS {
            std::future::pending::<()>().await;
        }
        let arrived = tickets.iter().find_map(|it| self.outcomes.borrow_mut().remove_entry(it));
        if arrived.is_none() {
            self.now.update(|now| now.max(until));
        }
        arrived
    }

    fn forget(&self, _: Ticket) {}
}

/// Its errors are the right answer to such peers. Only a panic is wrong.
async fn some_work(host: &Liars<'_>) {
    let all = || Cursor::new(USERS, Level::All, Sources::Nearest, vec![Span::ALL]);
    let address = host.cluster.first_member().address.clone().unwrap();
    match host.random() % 17 {
        0 | 1 => drop(all().collect(host).await),
        2 | 3 => drop(maintenance::repair::now(host, &[USERS], POLICY).await),
        4 => drop(maintenance::fold::run(host, &[USERS], Pace::AT_ONCE).await),
        5 => drop(maintenance::purge::run(host, &[USERS], POLICY, Pace::AT_ONCE).await),
        6 => drop(maintenance::sweep::now(host, &[USERS], POLICY).await),
        7 => drop(health::HealthSurvey::take(host, || true).await.checks()),
        8 => drop(agree::change_state(host, |state| Ok(Some(state.next(|_| {})))).await),
        9 => {
            let mut summaries = query::Summaries::new(USERS, Level::All);
            while let Ok(Some(_)) = summaries.next(host, &samples::aggregation(), |_| false).await {
            }
        }
        10 => drop(membership::set_address(host, &address).await),
        11..=14 => transactions::some_work(host).await,
        15 => drop(
            excerpts::read(host, USERS, Level::One, &Wanted::Groups(samples::aggregation())).await,
        ),
        _ => {
            indexes::jobs(host).await;
            let jobs = migrations::jobs(host).await;
            jobs.iter().flat_map(|job| &job.progress).for_each(|it| _ = it.total());
            sync::await_sync(host, Duration::from_secs(1)).await;
        }
    }
}

#[test]
fn no_work_panics_on_damaged_replies() {
    let mut state = uses::states().remove(0);
    // Without these, the sweeper would pass the collection over.
    for (id, kind) in [(3, HiddenKind::Notes), (4, HiddenKind::Log)] {
        let (id, hidden) = (CollectionId(id), Some((kind, USERS)));
        let votes = state.collections[1].clone();
        state.collections.push(Collection { id, origin: id, hidden, ..votes });
    }
    let requests = samples::requests(&state, USERS);
    assert_every_kind(requests.iter().flat_map(|it| [0, 1].map(|turn| reply_to(it, &state, turn))));
    assert_every_kind(failures(&state));

    let (cluster, mut tally) = (Cluster::new(ME, state), Tally::default());
    each_case(1500, |rng| {
        let (now, waits, outcomes) = Default::default();
        let (cluster, rng, tally) = (cluster.clone(), rng.into(), (&mut tally).into());
        let host = Liars { cluster, rng, tally, now, waits, outcomes };
        let _ = pin!(some_work(&host)).poll(&mut Context::from_waker(Waker::noop()));
    });
    tally.assert_mixed();
}

#[test]
fn a_damaged_batch_of_replies_still_gives_each_asker_one_outcome() {
    let done = codec::encode(&Outcome::Ok(Reply::Done));
    let (sample, mut tally) = (Tokens::of(&(1u8, 0u64, vec![&done; 2])), Tally::default());
    each_case(5000, |rng| {
        let mut queue = BatchQueue::new(TrafficClass::Write);
        for owner in [1, 2] {
            queue.push(item(owner, FeatureLevel::V1)).unwrap();
        }
        queue.next_batch(Instant::ZERO);
        let reply = sample.damaged(rng);
        tally.count(frame::items(&reply).ok());
        let finished = queue.complete(Ok(reply.into()), Instant::ZERO);
        assert_eq!(Vec::from_iter(finished.iter().map(|(owner, _)| *owner)), [1, 2]);
    });
    tally.assert_mixed();
}

fn item(owner: u32, level: FeatureLevel) -> Item<u32> {
    Item { owner, level, envelope: Default::default(), deadline: Instant::MAX }
}

#[test]
fn after_a_damaged_greeting_each_request_is_refused_or_goes_in_a_version_that_carries_it() {
    let (sample, mut tally) = (Tokens::of(&(1u8, 0u64, 0usize, 1u8, 2u8)), Tally::default());
    each_case(5000, |rng| {
        let greeting = sample.damaged(rng);
        if open_batch(&greeting).is_ok() && Offer::in_greeting(&greeting).is_some() {
            let answer = batch_reply(&greeting, &[]);
            assert_eq!(Offer::in_greeting(&answer), Some(Offer::of_this_release()));
        }
        let mut queue = BatchQueue::to_peer(TrafficClass::Write);
        queue.push(item(1, FeatureLevel::V2)).unwrap();
        queue.next_batch(Instant::ZERO);
        let refused = queue.complete(Ok(greeting.into()), Instant::ZERO);
        let sent = tally.count(queue.next_batch(Instant::ZERO));
        assert_eq!(refused.len(), usize::from(sent.is_none()));
        assert!(sent.is_none_or(|batch| batch[0] >= 2));
    });
    tally.assert_mixed();
}
