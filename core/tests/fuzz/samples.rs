//! Valid values of every kind that one node sends another, with every optional part filled in.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::layout::Copies;
use ring_core::cluster::lock::{Lock, LockMode, LockScope};
use ring_core::cluster::migration::{Migration, Status};
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{Action, ParentLink, Reference};
use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::state::{
    Collection, CollectionId, CollectionName, Definition, Grant, HiddenKind, Index,
    IndexDefinition, State,
};
use ring_core::cluster::transaction::{Decision, RecoveryBallot, Seal, TxnId};
use ring_core::document::codec;
use ring_core::document::identity::{Identity, Path};
use ring_core::document::json::Json;
use ring_core::document::key::{Key, SlotSet, Span};
use ring_core::document::merge::Document;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::path;
use ring_core::document::version::{NEVER, NodeId, Stamp, Version};
use ring_core::protocol::copies::{Depth, Read, ScanFilter, Select, Write};
use ring_core::protocol::gossip::Rumours;
use ring_core::protocol::incarnation::{CatchUp, IncarnationCounter};
use ring_core::protocol::jobs::Assignment;
use ring_core::protocol::leasing::LeaseRequest;
use ring_core::protocol::locking::{self, ALL_NUMBERS, Acquire, LockRequest};
use ring_core::protocol::maintenance::{Search, SearchOrder};
use ring_core::protocol::message::Request;
use ring_core::protocol::paxos::{Ballot, Proposal};
use ring_core::protocol::staging::{
    self, Decided, Learn, LedgerRequest, Part, ReadOrQuery, Stage, StrongRead,
};
use ring_core::query::excerpt::{ExcerptQuery, Selection, Wanted};
use ring_core::query::filter::{Filter, Step, Value, ValueContent};
use ring_core::query::{Aggregation, Content, Function, Order, Query, Question, TopN};
use ring_core::transport::gossip::Gossip;
use uuid::Uuid;

pub const BALLOT: Ballot = Ballot { round: 1, attempt: 2 };
pub const TERM: Term = Term { number: 1, manager: NodeId(1), nonce: 2 };
pub const CONTENT: &str =
    r#"{"a": {"b": "x", "n": 1.50}, "items": [{"p": "u/1"}, {"p": 2}], "n": 5, "s": [1, "é\""]}"#;

pub fn json(text: &str) -> Json {
    Json::try_from(Arc::from(text)).unwrap()
}

pub fn stamp(time: u64) -> Stamp {
    Stamp { time, node: NodeId(7), serial: 3 }
}

pub fn key(number: usize) -> Key {
    Key::of(Uuid::from_u128(number as u128))
}

pub fn documents() -> Vec<Document> {
    let version = |time| Version::from(stamp(time));
    let put = Document::put(version(10), json(CONTENT)).expiring(version(10), Some(NEVER - 1));
    let patch = Document::patch(version(20), ["a".into(), "gone".into()], json(r#"{"a": 2}"#));
    let operation =
        |time, field: &str, it| Document::operation(stamp(time), [(field.into(), it)].into());
    let step =
        |time| operation(time, "n", Operation::Increment("0.5".to_owned().try_into().unwrap()));
    let changes = [ElementChange::Add, ElementChange::Remove, ElementChange::Append];
    let changes = Operation::Elements(changes.map(|change| change("[1.0]".into())).into());
    let operated = put.clone().merge(step(30)).merge(operation(31, "s", changes));
    let mut hot = (100..141).map(step).fold(put.clone(), Document::merge);
    hot.versions.shorten();
    let rewritten = put.clone().rewritten(stamp(50), &["n".into()].into(), &json(r#"{"n": 6}"#));
    let swept = put.clone().merge(patch.clone()).removed(60);
    let inner = Document::patch(version(70), [path::of(&["n", "a"])], json(r#"{"n": {"a": 1}}"#));
    let count = Operation::Increment("1".to_owned().try_into().unwrap());
    let nested = operated.clone().merge(inner).merge(operation(71, &path::of(&["n", "b"]), count));
    let tombstone = Document::tombstone(version(15));
    vec![put, patch, tombstone, step(32), operated, hot, rewritten, swept, nested]
}

pub fn link() -> ParentLink {
    let parent = Identity::new(Some(&["a.b".into()]), None).unwrap();
    ParentLink {
        json_path: JsonPath::parse("items[].p").unwrap(),
        prefix: Some("u/".into()),
        parent,
    }
}

/// A collection with one of everything, and a hidden collection.
pub fn collections() -> Vec<Collection> {
    let new = |id, table: &str| {
        let name = CollectionName { schema: "fuzzed".into(), table: table.into() };
        Collection::new(CollectionId(id), name, "app", Definition::plain(3))
    };
    let (mut users, mut votes) = (new(1, "users"), new(2, "users (votes)"));
    votes.hidden = Some((HiddenKind::Votes, users.origin));
    users.definition.copies = Copies::PerDc([("default".into(), 2), ("west".into(), 1)].into());
    users.definition.identity =
        Identity::new(Some(&["a.b".into(), "n".into()]), Some(&["n".into()])).unwrap();
    users.definition.ttl = Some(1_000_000);
    let definition = IndexDefinition {
        columns: "USING btree (((doc ->> 'n'::text)))".into(),
        predicate: Some("(doc ? 'n'::text)".into()),
    };
    users.indexes.push(Index { job: 2, name: "by_n".into(), definition });
    let privilege = "SELECT".into();
    users.grants.push(Grant { role: "app".into(), privilege, is_granted: true, epoch: 2 });
    let pull = Reference {
        id: 3,
        parent: users.origin,
        link: link(),
        action: Action::Pull,
        grace: 1,
        missing_grace: Some(2),
        copy: BTreeMap::new(),
    };
    let copying = Reference {
        id: 4,
        link: ParentLink { json_path: JsonPath::parse("a.b").unwrap(), ..link() },
        action: Action::Report,
        copy: [("copied".into(), Path::parse("n").unwrap())].into(),
        ..pull.clone()
    };
    users.references = vec![pull, copying];
    let (text, runner, status) = (Uuid::nil(), NodeId(1), Status::Running);
    users.migrations.push(Migration { job: 5, text, dry_run: false, runner, ticket: 6, status });
    vec![users, votes]
}

pub fn assignment() -> Assignment {
    Assignment {
        ticket: 6,
        origin: CollectionId(1),
        expression: "doc".into(),
        filter: Some("true".into()),
        dry_run: false,
        role: 10,
        settings: vec![("search_path".into(), "public".into())],
    }
}

pub fn gossip(state: &State, me: NodeId) -> Gossip {
    let mut gossip = Gossip::new(me, "0.1.0", 8.0, Duration::ZERO);
    gossip.set_members(me, state.epoch, &state.member_ids(), Duration::ZERO);
    gossip
}

/// With news of every member.
pub fn rumours(state: &State) -> Rumours {
    let mut last = gossip(state, state.members.last().unwrap().id);
    for node in state.member_ids() {
        last.hear(gossip(state, node).rumours(1), Duration::ZERO);
    }
    last.rumours(1)
}

pub fn aggregation() -> Aggregation {
    let measures = vec![(Function::Count, None), (Function::Sum, Some(number()))];
    Aggregation { conditions: vec![condition()], groups: vec![number()], measures }
}

fn value(type_name: &str, content: ValueContent) -> Step {
    Step::Value(Value { type_name: type_name.into(), content })
}

fn one(type_name: &str, text: &str) -> Step {
    value(type_name, ValueContent::One(Some(text.into())))
}

fn number() -> Filter {
    let field = [Step::Doc, one("text", "n"), Step::Apply("->>".into())];
    Filter { steps: [&field[..], &[Step::Cast("numeric".into())]].concat(), collation: None }
}

fn condition() -> Filter {
    let numbers = value("numeric", ValueContent::Array(Some(vec![Some("5".into()), None])));
    let steps = [
        number().steps,
        vec![numbers, Step::ApplyAny("=".into()), Step::IsNot(false)],
        vec![Step::Doc, one("jsonb", r#"{"a": 2}"#), Step::Apply("@>".into()), Step::Or],
        vec![Step::Doc, one("jsonpath", r#"$."a""#), Step::Apply("@?".into()), Step::Or],
        vec![Step::Doc, one("text", "s"), Step::Subscript(1), Step::IsNull, Step::Not, Step::Or],
    ];
    Filter { steps: steps.concat(), collation: None }
}

fn excerpt_query(order: Order) -> ExcerptQuery {
    let id = [Step::Id, Step::Cast("text".into()), Step::Call("upper".into()), Step::IsNotNull];
    let conditions = vec![condition(), Filter { steps: id.into(), collation: None }];
    let wanted =
        Wanted::Rows(Selection { conditions, limit: Some((5, vec![order])), needs_content: true });
    ExcerptQuery { slots: SlotSet::of(|slot| slot < 100), now: 1, wanted }
}

pub fn txn(state: &State, number: u32) -> TxnId {
    TxnId { node: state.first_member().id, process: number, nonce: state.epoch }
}

pub fn replica_set(state: &State) -> ReplicaSet {
    ReplicaSet::new(state.member_ids())
}

pub fn seal(collection: CollectionId) -> Seal {
    let row = Lock { collection, scope: LockScope::Row(key(1)), mode: LockMode::Exclusive };
    let slot = Lock { mode: LockMode::Share, ..row.escalated() };
    Seal { term: TERM, parts: 1, locks: vec![row, slot] }
}

pub fn opening(state: &State) -> Opening {
    Opening { term: TERM, survivors: [txn(state, 1)].into() }
}

pub fn lock_requests(state: &State, collection: CollectionId) -> Vec<LockRequest> {
    let (set, term, locks) = (|| replica_set(state), TERM, seal(collection).locks);
    let acquire = |number, queues| {
        let locks = (1..).zip(locks.clone()).collect();
        LockRequest::Acquire(Acquire { set: set(), term, txn: txn(state, number), locks, queues })
    };
    let grant = locking::Grant { txn: txn(state, 2), number: 1, term };
    vec![
        LockRequest::Nominate(set(), Term::FIRST),
        LockRequest::Manage(set(), term, vec![(txn(state, 1), locks.clone())]),
        acquire(2, Some(Duration::from_secs(1))),
        acquire(3, None),
        LockRequest::Release(txn(state, 1), Some(set()), ALL_NUMBERS),
        LockRequest::Release(txn(state, 2), None, 1..2),
        LockRequest::Granted(grant),
        LockRequest::Await(grant),
        LockRequest::Owners(Duration::from_secs(1)),
        LockRequest::Waits,
        LockRequest::Holds,
    ]
}

pub fn ledger_requests(state: &State, collection: CollectionId) -> Vec<LedgerRequest> {
    let (set, txn, round) = (|| replica_set(state), txn(state, 2), state.watermark.round);
    let ballot = RecoveryBallot { term: TERM, number: 1, nonce: 2 };
    let yes = staging::Proposal { round, manifest: vec![set()], seal: seal(collection) };
    vec![
        LedgerRequest::Terms(vec![set()]),
        LedgerRequest::Claim(set(), TERM),
        LedgerRequest::Open(set(), opening(state)),
        LedgerRequest::Inquire(set(), txn),
        LedgerRequest::Fence(set(), txn, ballot, opening(state)),
        LedgerRequest::Fetch(set(), txn, 0),
        LedgerRequest::Verdict(set(), txn, ballot, Some(yes)),
        LedgerRequest::Unfinished,
        LedgerRequest::Ended(vec![txn]),
        LedgerRequest::Purge,
    ]
}

fn transaction_requests(state: &State, write: Write) -> Vec<Request> {
    let (Write { collection, round, .. }, set) = (&write, replica_set(state));
    let (collection, round, txn) = (*collection, *round, txn(state, 1));
    let stage = Stage {
        txn,
        round,
        parts: vec![Part { number: 0, set: set.clone(), writes: vec![write] }],
        seals: vec![(set.clone(), seal(collection))],
        manifest: vec![set],
        deadline: Some(NEVER),
        is_copied: true,
    };
    let decided = Decided { txn, decision: Decision::Commit, round: Some(round) };
    let learn = Learn { known_by: state.member_ids(), ..Learn::of(decided) };
    let ledger = ledger_requests(state, collection).into_iter().map(Box::new).map(Request::Ledger);
    let locking = lock_requests(state, collection).into_iter().map(Box::new).map(Request::Locking);
    let others = [
        Request::Stage(stage.into()),
        Request::Learn(learn.into()),
        Request::AreOpen(vec![txn]),
        Request::Sessions,
        Request::AreOpenOn(txn.node, vec![txn]),
        Request::Leasing(LeaseRequest::Grant(txn.node)),
        Request::Leasing(LeaseRequest::Revoke(txn.node)),
        Request::Leasing(LeaseRequest::Writers),
    ];
    ledger.chain(locking).chain(others).collect()
}

/// Those that are about documents are about `collection`.
pub fn requests(state: &State, collection: CollectionId) -> Vec<Request> {
    let (member, round) = (state.members.last().unwrap(), state.watermark.round);
    let write = |document: Document| {
        let needs_base = document.versions.base.is_none().then(|| stamp(10).into());
        Write { collection, key: key(1), document, needs_base, round }
    };
    let read = |select, content, depth| Request::Read(Read { collection, select, content, depth });
    let query = |question| Request::Query(Query { collection, span: Span::ALL, question });
    let scan_filter = Some(ScanFilter { filter: condition(), index: Some(2) });
    let slots = Content::Slots(SlotSet::of(|slot| slot.is_multiple_of(2)));
    let order = Order { by: number(), descending: true, nulls_first: false };
    let top_n = TopN { order, conditions: vec![condition()], count: 5, index: Some(2) };
    let (order, after) = (SearchOrder::Death, (0, Key::MIN));
    let next = state.next(|_| {});
    let mut requests = vec![
        read(Select::Keys(vec![key(1)]), Content::All, Depth::ALL),
        read(
            Select::Spans { spans: vec![Span::ALL], limit: 9, scan_filter },
            slots.clone(),
            Depth::NONE,
        ),
        Request::Ping,
        Request::Gossip(rumours(state)),
        Request::Hello,
        Request::Probe(member.address.clone().unwrap()),
        Request::Install(Box::new(next.clone())),
        Request::Agree(Box::new(Proposal::Prepare(BALLOT))),
        Request::Agree(Box::new(Proposal::Accept(BALLOT, next.clone()))),
        Request::DropUnowned(collection, 4000),
        Request::Backlog,
        Request::RestartAlone(Box::new(next)),
        Request::Peers,
        Request::Receipts,
        Request::Indexes,
        query(Question::Excerpt(excerpt_query(top_n.order.clone()))),
        query(Question::TopN(top_n)),
        query(Question::Summary(aggregation(), slots)),
        Request::WatermarkStatus,
        Request::Report,
        Request::Digests(collection, vec![codec::decode(&[5]).unwrap()]),
        Request::Find(collection, Search::Timeline { order, after, until: NEVER, limit: 9 }),
        Request::Find(
            collection,
            Search::Children { reference: 3, parents: vec![Uuid::nil()], limit: 9 },
        ),
        Request::Purge(collection, vec![(key(1), documents().remove(2).versions)]),
        Request::Assign(Box::new(assignment())),
        Request::Migrations,
        Request::Vouch(member.id, None),
        Request::Vouch(member.id, Some(IncarnationCounter { incarnation: 1, count: 2 })),
        Request::Fence,
        Request::CanRun(FeatureLevel::V2),
        Request::Exchange(Box::new(write(documents().remove(1))), Content::All),
    ];
    requests.extend(documents().into_iter().map(|document| Request::Merge(vec![write(document)])));
    requests.extend(transaction_requests(state, write(documents().remove(1))));
    for request in requests.clone() {
        let of = match request {
            Request::Read(read) => ReadOrQuery::Read(read),
            Request::Query(query) => ReadOrQuery::Query(query),
            _ => continue,
        };
        let awaited = Some(vec![txn(state, 1)]);
        requests.push(Request::StrongRead(Box::new(StrongRead { of, awaited, wants_lease: true })));
    }
    let wrapped = requests.clone().into_iter().map(CatchUp::wrap);
    let mut wrapped: Vec<_> = wrapped.filter(|it| matches!(it, Request::CatchUp(_))).collect();
    // One of each kind is enough.
    wrapped.dedup_by_key(|it| codec::encode(&*it)[1]);
    requests.extend(wrapped);
    requests
}
