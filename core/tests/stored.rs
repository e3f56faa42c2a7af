//! Stored bytes are frozen.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ring_core::cluster::acceptor::{Acceptor, Ballot};
use ring_core::cluster::change::{ChangeKind, PlacementChange};
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::layout::{Copies, Site};
use ring_core::cluster::lock::{Lock, LockMode, LockScope};
use ring_core::cluster::migration::{Assignment, MigrationProgress};
use ring_core::cluster::migration::{Migration, Status};
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::cluster::reference::{Action, ParentLink, Reference};
use ring_core::cluster::replica_set::{Opening, ReplicaSet, Term};
use ring_core::cluster::state::{
    Address, Collection, CollectionId, CollectionName, Definition, Grant, HiddenKind, Index,
    IndexDefinition, Member, OnDuplicate, State,
};
use ring_core::cluster::transaction::{Decision, Record, RecoveryBallot, Seal, Share, TxnId, Vote};
use ring_core::cluster::watermark::Watermark;
use ring_core::document::codec::{self, DecodeError};
use ring_core::document::identity::{Identity, Path};
use ring_core::document::json::Json;
use ring_core::document::key::Key;
use ring_core::document::merge::{Document, Versions};
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::path;
use ring_core::document::token::SLOTS;
use ring_core::document::version::{NodeId, Stamp, Version};
use ring_core::protocol::copies::{Copy, Page, Write};
use ring_core::protocol::message::{Reply, Request};
use ring_core::protocol::paxos::Proposal;
use ring_core::protocol::properties::level_of_outcome;
use ring_core::stored::{Register, Stored, in_trial_format};
use serde::Serialize;
use uuid::Uuid;

fn stamp(time: u64, node: u64, serial: u32) -> Stamp {
    Stamp { time, node: NodeId(node), serial }
}

fn bytes(hex: &[&str]) -> Vec<u8> {
    let digits = hex.concat().replace(' ', "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

/// Disks hold these bytes. If this fails, the stored format needs a new version, not new bytes here.
#[track_caller]
fn assert_frozen<T: Stored + Debug>(value: &T, hex: &[&str]) {
    assert_eq!(value.to_stored(), bytes(hex));
    assert_eq!(format!("{:?}", T::from_stored(&bytes(hex)).unwrap()), format!("{value:?}"));
}

/// For values that are stored only inside others.
#[track_caller]
fn assert_part_is_frozen(value: &impl Serialize, hex: &[&str]) {
    assert_eq!(codec::encode(value), bytes(hex));
}

/// Digests hash the canonical bytes, and users keep tokens, so both are those of the first release.
#[track_caller]
fn assert_versions_are_frozen(versions: &Versions, hex: &[&str]) {
    assert_frozen(versions, hex);
    let hash = siphasher::sip::SipHasher24::new().hash(&bytes(hex)[1..]);
    let token = format!("{}-{hash:016x}", versions.latest_time());
    let other_bytes = in_trial_format(versions);
    assert_ne!(other_bytes[1..], bytes(hex)[1..]);
    for read in [versions, &Versions::from_stored(&other_bytes).unwrap()] {
        assert_eq!(
            (read, read.canonical(), &read.to_string()),
            (versions, bytes(hex).into(), &token)
        );
    }
}

#[test]
fn stored_versions_are_frozen() {
    let put = Version::from(stamp(1_700_000_000_000_000, 0x0102, 3));
    let patch = Version { background: Some(stamp(4, 5, 6)), ..put };
    let patch = Document::patch(patch, ["a".into()], Json::default());
    let mut document = Document::put(put, Json::default()).expiring(put, Some(7)).merge(patch);
    document.versions.migrated_by = 9;
    let user = "8080f9c0c1c48203 8202 03";
    let hex = [
        "01",                                    // format
        &format!("01 00 {user} 00"),             // base: a put
        &format!("01 0161 00 {user} 01 040506"), // one field, "a", assigned
        &format!("01 {user} 00 01 07"),          // expiry
        &format!("01 {user} 00"),                // removal: of this base,
        &format!("01 0161 {user} 01 {user} 08"), // the field and the expiry that it saw, and when
        "09",                                    // migration mark
        "00",                                    // no operations
    ];
    assert_versions_are_frozen(&document.removed(8).versions, &hex);
}

#[test]
fn stored_versions_with_nested_paths_are_frozen() {
    let set = Json::parse(r#"{"a": {"b": 1}}"#.into()).unwrap();
    let step = Operation::Increment("1".to_string().try_into().unwrap());
    let document = Document::patch(stamp(1, 2, 3).into(), [path::of(&["a", "b"])], set)
        .merge(Document::operation(stamp(4, 2, 3), [(path::of(&["a", "n"]), step)].into()));
    let hex = [
        "02",                                    // format
        "00",                                    // no base
        "02 026100 00 040203 00",                // the object mark of "a"
        "0461002e62 00 010203 00",               // "b" in "a", assigned
        "00 00 00",                              // no expiry, removal or migration
        "01 0461002e6e 00 00 01 040203 00 0131", // "n" in "a", with one increment
    ];
    assert_versions_are_frozen(&document.versions, &hex);

    let key = Key { token: 1, id: Uuid::nil() };
    let write = Write { collection: CollectionId(1), key, document, needs_base: None, round: 0 };
    let owed = Write::to_stored(std::slice::from_ref(&write));
    assert_eq!((owed[0], &Write::from_stored(&owed).unwrap()[0].document), (2, &write.document));
    // Neither a request nor a reply takes them to a node that knows only format 1.
    let copy = Copy { key, versions: write.document.versions.clone(), content: None };
    let page = Reply::Page(Page { copies: vec![copy], cut_at: None });
    let levels = [Request::Merge(vec![write]).properties().level, level_of_outcome(&Ok(page))];
    assert_eq!(levels, [FeatureLevel::V2; 2]);
}

fn operation(time: u64, operation: Operation) -> Document {
    Document::operation(stamp(time, 2, 3), [("n".into(), operation)].into())
}

fn increment(time: u64, step: &str) -> Document {
    operation(time, Operation::Increment(step.to_string().try_into().unwrap()))
}

#[test]
fn stored_journals_are_frozen() {
    let content = Json::try_from(Arc::from(r#"{"n":7}"#)).unwrap();
    let changes = [ElementChange::Add, ElementChange::Remove, ElementChange::Append];
    let changes = changes.map(|change| change("[]".into()));
    let document = Document::put(stamp(1, 2, 3).into(), content)
        .merge(increment(4, "-0.50"))
        .merge(operation(5, Operation::Elements(changes.into())));
    let hex = [
        "01 01 00 01020300 00 00 00 00", // format, a put, and no fields, expiry, removal or mark
        "01 016e",                       // one journal, of "n"
        "01 0137 00",                    // 7 is under it, and it has no tally
        "02 040203 00 052d302e3530",     // two operations: an increment,
        "050203 01 03",                  // and three changes to elements:
        "00 025b5d 01 025b5d 02 025b5d", // add, remove and append
    ];
    assert_versions_are_frozen(&document.versions, &hex);
}

/// Replicas compare tallies, so where chunks end and how stamps are hashed is frozen too.
#[test]
fn stored_tallies_and_chunks_are_frozen() {
    let mut versions =
        Document::merge_all((1..=72).map(|at| increment(at, "1")).collect()).versions;
    let chunks = versions.shorten().remove("n").unwrap();
    let each = |times: RangeInclusive<u8>, step: &str| -> String {
        times.map(|time| format!("{time:02x}0203 {step}")).collect()
    };
    let hex = [
        "01 00 00 00 00 00 01 016e 00", // format, and only a journal, with nothing under it
        "01 40 a084b7e09ef2c6f5cc01",   // a tally: count, hash,
        "023634 010203 400203",         // sum, first and last
        "08",                           // those that are listed
        &each(65..=72, "00 0131"),
    ];
    assert_versions_are_frozen(&versions, &hex);
    // The first follows no tally, and the second does.
    assert_frozen(&chunks[0], &["01 00 20", &each(1..=32, "0131")]);
    let tally = "01 20 fbc5b5d8ecc2ee999101 023332 010203 200203";
    assert_frozen(&chunks[1], &["01", tally, "20", &each(33..=64, "0131")]);
    assert_eq!(chunks.len(), 2);
}

#[test]
fn stored_writes_are_frozen() {
    let (earlier, later) = (stamp(1, 2, 3).into(), stamp(4, 5, 6).into());
    let (collection, key) = (CollectionId(7), Key { token: -2, id: Uuid::from_u128(0xff) });
    let write = |document, needs_base| Write { collection, key, document, needs_base, round: 9 };
    let values = Json::try_from(Arc::from(r#"{"a":1}"#)).unwrap();
    let patch = Document::patch(later, ["a".into()], values).expiring(later, None);
    let writes = vec![write(Document::tombstone(earlier), None), write(patch, Some(earlier))];
    let collection_and_key = "07 03 10 000000000000000000000000000000ff";
    let hex = [
        "01 02", // format, count
        collection_and_key,
        "01 01 01020300 00 00 00 00 00", // a delete, and no fields, expiry, removal, mark or operations
        "027b7d 00 09",                  // {}, needs no base, round
        collection_and_key,
        "00 01 0161 00 04050600",  // no base, one field
        "01 04050600 00 00 00 00", // never expires, and no removal, mark or operations
        "07 7b2261223a317d",       // {"a":1}
        "01 01020300 09",          // the base that it needs, round
    ];
    assert_eq!(Write::to_stored(&writes), bytes(&hex));
    assert_eq!(format!("{:?}", Write::from_stored(&bytes(&hex)).unwrap()), format!("{writes:?}"));
}

#[test]
fn a_stored_state_and_a_vote_on_it_are_frozen_in_both_formats() {
    let address = Address { host: "h".into(), port: 5432, dbname: "d".into() };
    let name = CollectionName { schema: "s".into(), table: "t".into() };
    let identity = Identity::new(Some(&["k.l".into(), "m".into()]), Some(&["m".into()])).unwrap();
    let on_duplicate = OnDuplicate::Replace;
    let collection = Collection {
        id: CollectionId(7),
        origin: CollectionId(6),
        name,
        owner: "o".into(),
        definition: Definition {
            copies: Copies::Anywhere(3),
            identity,
            on_duplicate,
            ttl: Some(5),
        },
        declared: Definition::plain(2),
        indexes: vec![Index {
            job: 2,
            name: "i".into(),
            definition: IndexDefinition { columns: "c".into(), predicate: Some("p".into()) },
        }],
        grants: vec![Grant { role: "r".into(), privilege: "S".into(), is_granted: true, epoch: 3 }],
        references: vec![Reference {
            id: 4,
            parent: CollectionId(5),
            link: ParentLink {
                json_path: JsonPath::parse("a[].b").unwrap(),
                prefix: Some("p".into()),
                parent: Identity::new(Some(&["k".into()]), None).unwrap(),
            },
            action: Action::Pull,
            grace: 6,
            missing_grace: Some(7),
            copy: [("c".into(), Path::parse("d").unwrap())].into(),
        }],
        is_sweep_paused: true,
        migrations: vec![Migration {
            job: 3,
            text: Uuid::from_u128(0xee),
            dry_run: true,
            runner: NodeId(8),
            ticket: 9,
            status: Status::Cancelled,
        }],
        hidden: Some((HiddenKind::Log, CollectionId(4))),
    };
    let state = State::of_one(Uuid::from_u128(0xff), NodeId(8))
        .next(|next| {
            let site = Site { dc: "e".into(), zone: "z".into(), weight: 10 };
            let target = next.layout.replacing(NodeId(8), NodeId(9), &site);
            next.members.push(Member {
                id: NodeId(9),
                name: "b".into(),
                address: Some(address),
                site,
            });
            next.begin_change(ChangeKind::Join(NodeId(9)), "j".into(), target);
            let (kind, description) = (ChangeKind::Removal, "r".into());
            next.past_changes.push(PlacementChange {
                job: 1,
                kind,
                description,
                target: None,
                is_cancelled: true,
            });
            next.former_id = Some(Uuid::from_u128(0xdd));
            next.watermark = Watermark { round: 1, time: 2 };
        })
        .next(|next| next.collections.push(collection));
    let usual_site = "0764656661756c74 0764656661756c74 64";
    let ring = &format!("8020 {}", "00".repeat(SLOTS));
    let hex = [
        "10 000000000000000000000000000000ff",    // id
        "01 10 000000000000000000000000000000dd", // former id
        "03 02",                                  // epoch, placement epoch
        "02 08 056c6f63616c 00",                  // two members: "local", with no address,
        usual_site,
        "09 0162 01 0168 b82a 0164 0165 017a 0a", // and the joiner
        "01 08",                                  // the layout
        usual_site,
        ring,
        "01 02 00 09 016a",      // the change: job, kind, description,
        "01 01 09 0165 017a 0a", // and target
        ring,
        "00",                                        // it is not cancelled
        "01 01 02 0172 00 01",                       // one past change, which was
        "01 07 06 0173 0174 016f",                   // one collection
        "00 03 02 02016b016c 01016d 01 01016d",      // its copies, key and partition
        "01 01 05",                                  // on_duplicate, ttl
        "00 02 00 00 00 00",                         // the same, as declared
        "01 02 0169 0163 01 0170",                   // one index
        "01 0172 0153 01 03",                        // one grant
        "01 04 05 03 000161 01 000162",              // one reference: id, parent, JSON path,
        "01 0170 01 01016b 00",                      // prefix, the parent's identity,
        "02 06 01 07 01 0163 010164",                // action, graces and copy
        "01",                                        // the sweep is paused
        "01 03 10 000000000000000000000000000000ee", // one migration: job, text,
        "01 08 09 02",                               // dry run, runner, ticket and status
        "01 01 04",                                  // it is a log
        "01 02",                                     // GC watermark
    ];
    let ballot = Ballot { round: 4, attempt: 5 };
    assert_frozen(&Acceptor::<State>::default(), &["01 00 00"]);
    for (level, format) in [(FeatureLevel::V1, "01"), (FeatureLevel::V2, "02 02")] {
        let state = State { level, ..state.clone() };
        assert_frozen(&state, &[format, &hex.concat()]);
        let mut acceptor = Acceptor::default();
        acceptor.vote(Proposal::Accept(ballot, state));
        assert_frozen(&acceptor, &[format, "01 0405 01 0405", &hex.concat()]);
    }
    let of_later_release = State::from_stored(&bytes(&["02 63", &hex.concat()])).unwrap_err();
    assert!(of_later_release.to_string().starts_with("feature level 99 is unknown"));

    let collection = &state.collections[0];
    assert_frozen(&collection.definition.identity, &["01 02 02016b016c 01016d 01 01016d"]);
    let link = &collection.references[0].link;
    assert_frozen(link, &["01 03 000161 01 000162 01 0170 01 01016b 00"]);
}

#[test]
fn stored_kinds_of_change_are_frozen() {
    let per_dc = ChangeKind::Copies(CollectionId(7), Copies::PerDc([("e".into(), 2)].into()));
    let kinds =
        [ChangeKind::Join(NodeId(5)), ChangeKind::Leave(NodeId(6)), ChangeKind::Removal, per_dc];
    assert_part_is_frozen(&kinds, &["00 05", "01 06", "02", "03 07 01 01 0165 02"]);
}

#[test]
fn stored_ledgers_actions_and_statuses_are_frozen() {
    assert_part_is_frozen(&[HiddenKind::Notes, HiddenKind::Log, HiddenKind::Votes], &["00 01 02"]);
    let actions = [Action::Delete, Action::Unset, Action::Pull, Action::Report];
    assert_part_is_frozen(&actions, &["00 01 02 03"]);
    let statuses = [Status::Running, Status::Done, Status::Cancelled, Status::Failed];
    assert_part_is_frozen(&statuses, &["00 01 02 03"]);
}

#[test]
fn a_stored_migration_is_frozen() {
    let assignment = Assignment {
        ticket: 1,
        origin: CollectionId(2),
        expression: "e".into(),
        filter: Some("f".into()),
        dry_run: true,
        role: 3,
        settings: vec![("s".into(), "v".into())],
    };
    assert_frozen(&assignment, &["01 01 02 0165 01 0166 01 03 01 0173 0176"]);
    let key = Key { token: 1, id: Uuid::from_u128(0xff) };
    let progress = MigrationProgress {
        expression: "e".into(),
        unread: Some(ring_core::document::key::Span::of(key)),
        done: 1,
        changed: 2,
        errors: 3,
        first_error: Some((key.id, "f".into())),
        trouble: Some("t".into()),
        folds_until: Some(4),
    };
    let id = "10 000000000000000000000000000000ff";
    assert_frozen(
        &progress,
        &["01 0165 01 02", id, "02", id, "010203 01", id, "0166 01 0174 01 04"],
    );
}

#[test]
fn stored_terms_and_records_of_transactions_are_frozen() {
    let set = ReplicaSet::new([NodeId(9), NodeId(8)]);
    let term = Term { number: 1, manager: NodeId(8), nonce: 2 };
    let txn = TxnId { node: NodeId(9), process: 3, nonce: 4 };
    assert_frozen(&set, &["01 02 08 09"]);
    assert_frozen(&term, &["01 010802"]);
    let key = Key { token: -2, id: Uuid::from_u128(0xff) };
    assert_frozen(&vec![key], &["01 01 03 10 000000000000000000000000000000ff"]);
    assert_frozen(&Opening { term, survivors: [txn].into() }, &["01 010802 01 090304"]);

    let lock = |scope, mode| Lock { collection: CollectionId(7), scope, mode };
    let row = LockScope::Row(key);
    let locks = vec![lock(row, LockMode::Exclusive), lock(LockScope::Slot(5), LockMode::Share)];
    let ballot = Some(RecoveryBallot { term, number: 5, nonce: 6 });
    let (seal, vote) = (Some(Seal { term, parts: 3, locks }), Some(Vote { ballot, is_yes: true }));
    let record = Record {
        round: Some(6),
        manifest: vec![set.clone()],
        shares: [(set.clone(), Share { parts: 2, seal, fence: ballot, vote })].into(),
        parts: 4,
        decision: Some(Decision::Abort),
        unconfirmed: [set].into(),
        has_copied_parts: true,
    };
    let hex = [
        "01 01 06 01 020809",                              // format, round, manifest
        "01 020809 02",                                    // one share: its set and parts,
        "01 010802 03 02", // a seal with its term, its parts and two locks:
        "07 00 03 10 000000000000000000000000000000ff 04", // on a row,
        "07 01 05 01",     // and on a slot,
        "01 010802 0506",  // the fence,
        "01 01 010802 0506 01", // and a yes at that ballot
        "04 01 01 01 020809 01", // parts, decision, unconfirmed sets, copied parts
    ];
    assert_frozen(&record, &hex);
    assert_part_is_frozen(&LockMode::EACH, &["00 01 02 03 04"]);
    assert_part_is_frozen(&[Decision::Commit, Decision::Abort], &["00 01"]);
}

#[test]
fn a_stored_register_is_frozen() {
    let text = concat!(
        r#"{"winners":[{"time":4,"node":5,"serial":6}],"forgotten":{"time":1,"node":2,"serial":3},"#,
        r#""is_helped":true,"doc":{"a":1},"expires_at":7}"#
    );
    let register: Register = serde_json::from_str(text).unwrap();
    assert_eq!(register.winners, [stamp(4, 5, 6)]);
    assert_eq!(Json::of_record(&register).as_str(), text);
}

#[test]
fn an_unknown_format_and_cut_off_bytes_are_refused() {
    let versions = Document::tombstone(stamp(1, 2, 3).into()).versions;
    let mut bytes = versions.to_stored().to_vec();
    for length in 0..bytes.len() {
        let decoded = Versions::from_stored(&bytes[..length]);
        assert!(matches!(decoded, Err(DecodeError::Malformed(_))));
    }
    bytes[0] = 3;
    let decoded = Versions::from_stored(&bytes);
    assert!(matches!(decoded, Err(DecodeError::Unknown { found: 3, known: 2, .. })));
}
