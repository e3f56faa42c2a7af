//! Requests, and the values that they leave on a disk.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::state::{CollectionId, State};
use ring_core::cluster::transaction::Record;
use ring_core::document::codec;
use ring_core::document::token::SLOTS;
use ring_core::document::version::NodeId;
use ring_core::protocol::copies::Select;
use ring_core::protocol::copies::Write;
use ring_core::protocol::frame;
use ring_core::protocol::gossip::Rumours;
use ring_core::protocol::message::{Envelope, Request};
use ring_core::protocol::paxos::Proposal;
use ring_core::query::Question;
use ring_core::query::excerpt::Wanted;
use ring_core::stored::{OwedWrite, Stored};
use ring_core::transport::queue::{TrafficClass, open_batch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mutate::{Tokens, each_case};
use crate::samples::{self, documents, gossip};
use crate::transactions;
use crate::uses::{self, ME, Tally};

/// Fails when the enum has a variant that no sample has.
#[track_caller]
pub fn assert_every_kind<T: Serialize + DeserializeOwned>(samples: impl IntoIterator<Item = T>) {
    let kinds: BTreeSet<u8> = samples.into_iter().map(|it| codec::encode(&it)[0]).collect();
    // Any variant that exists would go on to look for its fields.
    let is_kind = |kind: &u8| {
        !matches!(postcard::from_bytes::<T>(&[*kind]), Err(postcard::Error::SerdeDeCustom))
    };
    assert_eq!(kinds, (0..128).filter(is_kind).collect());
}

fn envelopes(state: &State) -> Vec<Envelope> {
    let requests = samples::requests(state, CollectionId(1));
    assert_every_kind(requests.clone());
    requests.into_iter().map(|request| Envelope::new(state, ME, request)).collect()
}

#[test]
fn a_damaged_request_is_refused_or_can_be_acted_on() {
    let (state, documents) = (uses::states().remove(0), documents());
    let samples: Vec<Tokens> = envelopes(&state).iter().map(Tokens::of).collect();
    let mut tally = Tally::default();
    each_case(20_000, |rng| {
        let batch = frame::encode(
            FeatureLevel::NEWEST,
            0,
            &[rng.choice(&samples).unwrap().damaged(rng).into()],
        );
        let Some(Envelope { request, .. }) = tally.count(open_batch(&batch).ok()).map(only) else {
            return;
        };
        // A peer's session encodes it again for the link, which must be able to read that.
        let again = codec::encode(&request);
        TrafficClass::of(&codec::decode(&again).unwrap(), again.len());
        for write in request.writes() {
            uses::document(&write.document, rng.choice(&documents).unwrap());
        }
        match request {
            Request::Gossip(rumours) => keeps_gossiping_after(&state, rumours),
            Request::Digests(_, parts) => {
                assert!(parts.iter().map(|part| part.span()).all(|it| it.first <= it.last));
            }
            Request::Read(read) => {
                if let Select::Spans { scan_filter: Some(scan_filter), .. } = read.select {
                    uses::filter(&scan_filter.filter);
                }
            }
            Request::Query(query) => match query.question {
                Question::TopN(it) => it.conditions.iter().for_each(uses::filter),
                Question::Summary(it, _) => it.groups.iter().for_each(uses::filter),
                Question::Excerpt(it) => match it.wanted {
                    Wanted::Rows(it) => it.conditions.iter().for_each(uses::filter),
                    Wanted::Groups(it) => it.groups.iter().for_each(uses::filter),
                },
            },
            Request::Stage(stage) => {
                for write in stage.parts.iter().flat_map(|part| &part.writes) {
                    uses::document(&write.document, rng.choice(&documents).unwrap());
                }
            }
            Request::Agree(proposal) => {
                if let Proposal::Accept(_, next) = *proposal {
                    state.is_followed_by(&next);
                }
            }
            _ => {}
        }
    });
    tally.assert_mixed();
}

fn only(mut envelopes: Vec<Envelope>) -> Envelope {
    assert_eq!(envelopes.len(), 1);
    envelopes.remove(0)
}

/// Whatever it was told of another node, it believes that node's own news again, and soon.
fn keeps_gossiping_after(state: &State, rumours: Rumours) {
    let other = NodeId(2);
    let (mut own, mut others) = (gossip(state, ME), gossip(state, other));
    own.hear(rumours, Duration::ZERO);
    others.set_members(other, state.epoch + 1, &state.member_ids(), Duration::ZERO);
    for now in (1..=3).map(Duration::from_secs) {
        own.round(now, |_| false, || 0);
        others.round(now, |_| false, || 0);
        others.hear(own.rumours(0), now);
        own.hear_answer(others.rumours(0), now, now);
    }
    let statuses = own.statuses(Duration::from_secs(3), |_| None);
    assert!(statuses.iter().any(|it| it.node == other && it.epoch == state.epoch + 1));
}

#[test]
fn no_request_can_be_cut_short_and_still_pass() {
    for envelope in envelopes(&uses::states()[0]) {
        let whole = codec::encode(&envelope);
        let batch = frame::encode(FeatureLevel::NEWEST, 0, std::slice::from_ref(&whole));
        assert!(open_batch(&batch).is_ok());
        for length in 0..whole.len() {
            assert!(open_batch(&batch[..length]).is_err());
            assert!(codec::decode::<Envelope>(&whole[..length]).is_err());
        }
    }
}

#[test]
fn a_batch_cannot_ask_for_the_state_more_often_than_a_queue_would() {
    let hello = codec::encode(&Envelope::new(&uses::states()[0], ME, Request::Hello));
    let opens = |count| {
        open_batch(&frame::encode(FeatureLevel::NEWEST, 0, &vec![hello.clone(); count])).is_ok()
    };
    assert_eq!([opens(128), opens(129)], [true, false]);
}

#[test]
fn a_damaged_state_is_refused_or_can_be_worked_under() {
    let of_each_level = |it: State| [State { level: FeatureLevel::V1, ..it.clone() }, it];
    let states = uses::states().into_iter().flat_map(of_each_level);
    let samples: Vec<Tokens> = states.map(|state| Tokens::of(&state)).collect();
    let mut tally = Tally::default();
    each_case(1500, |rng| {
        let state = codec::decode::<State>(&rng.choice(&samples).unwrap().damaged(rng));
        if let Some(state) = tally.count(state.ok().filter(State::is_well_formed)) {
            uses::state(&state);
            assert_eq!(State::from_stored(&state.to_stored()).unwrap(), state);
        }
    });
    tally.assert_mixed();
}

#[test]
fn a_damaged_stored_document_is_refused_or_can_be_merged() {
    let documents = documents();
    let hint = |document| {
        let (collection, key) = (CollectionId(1), samples::key(1));
        let (document, needs_base) = (Cow::Borrowed(document), None);
        Tokens::of(&(1u8, vec![OwedWrite { collection, key, document, needs_base, round: 0 }]))
    };
    let samples: Vec<Tokens> = documents.iter().map(hint).collect();
    let mut tally = Tally::default();
    each_case(20_000, |rng| {
        let stored = Write::from_stored(&rng.choice(&samples).unwrap().damaged(rng));
        for Write { document, .. } in tally.count(stored.ok()).into_iter().flatten() {
            uses::document(&document, rng.choice(&documents).unwrap());
        }
    });
    tally.assert_mixed();
}

#[test]
fn a_damaged_record_is_refused_or_can_be_judged() {
    let state = uses::states().remove(0);
    let (sample, mut tally) = (Tokens::of(&(1u8, transactions::record(&state))), Tally::default());
    each_case(5000, |rng| {
        let Some(record) = tally.count(Record::from_stored(&sample.damaged(rng)).ok()) else {
            return;
        };
        assert!(!record.marks_keys() || !record.is_finished());
        for (set, share) in &record.shares {
            let quorum = set.quorum(&state);
            assert!(quorum.is_met_by(|_| true) && quorum.nodes.len() <= state.members.len());
            assert!(share.seal.iter().flat_map(|seal| &seal.locks).all(|it| it.slot() < SLOTS));
        }
        assert_eq!(Record::from_stored(&record.to_stored()).unwrap(), record);
    });
    tally.assert_mixed();
}
