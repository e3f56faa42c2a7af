//! One queue of requests to one node, sent in batches. The router keeps one for each destination
//! and traffic class.
//!
//! Whatever arrives while a batch is in flight forms the next one, so batches grow with load and
//! no timer delays a lone request. A batch is one remote statement and one flush. If it fails, its
//! items go again one by one, so that a locked row or a bad item holds up no other.
//!
//! A queue to a peer begins each connection with a greeting, and sends no request that the peer's
//! release cannot read.

use std::collections::VecDeque;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cluster::feature_level::FeatureLevel;
use crate::document::codec::{self, DecodeError};
use crate::ports::host::Instant;
use crate::protocol::frame::{self, Header, MOST_ITEMS, Offer};
use crate::protocol::message::{Envelope, Failure, Outcome, Request};
use crate::protocol::properties::Traffic;

const BATCH_BYTES: usize = 1 << 20;
const MOST_IN_FLIGHT: usize = 4;
/// Past this many queued bytes, requests are refused as busy. A larger request is admitted only
/// into an empty queue.
const WAITING_BYTES: usize = 32 << 20;
/// A larger write is bulk work.
const POINT_BYTES: usize = 64 << 10;

/// Each class has a connection of its own, so that quick work never queues behind slow work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TrafficClass {
    /// Answered by a link, without a table being opened.
    Gossip,
    Control,
    Read,
    Write,
    Bulk,
}

impl TrafficClass {
    pub const EACH: [TrafficClass; 5] = [
        TrafficClass::Gossip,
        TrafficClass::Control,
        TrafficClass::Read,
        TrafficClass::Write,
        TrafficClass::Bulk,
    ];

    pub fn name(self) -> &'static str {
        match self {
            TrafficClass::Gossip => "gossip",
            TrafficClass::Control => "control",
            TrafficClass::Read => "reads",
            TrafficClass::Write => "writes",
            TrafficClass::Bulk => "bulk work",
        }
    }

    pub fn of(request: &Request, encoded_bytes: usize) -> TrafficClass {
        match request.properties().traffic {
            Traffic::Gossip => TrafficClass::Gossip,
            Traffic::Control => TrafficClass::Control,
            Traffic::PointRead => TrafficClass::Read,
            Traffic::Write if encoded_bytes <= POINT_BYTES => TrafficClass::Write,
            Traffic::Write | Traffic::Bulk => TrafficClass::Bulk,
        }
    }

    pub fn batches(self) -> bool {
        matches!(self, TrafficClass::Read | TrafficClass::Write)
    }
}

pub struct Item<T> {
    /// Tells the caller whom the outcome is for.
    pub owner: T,
    /// The feature level that the receiver must be able to run.
    pub level: FeatureLevel,
    pub envelope: Bytes,
    pub deadline: Instant,
}

/// An item's owner, and its encoded [`Outcome`].
pub type Finished<T> = (T, Bytes);

pub fn failed(failure: Failure) -> Bytes {
    codec::encode(&Outcome::Err(failure))
}

/// How far the two ends have got in choosing a protocol version.
#[derive(Clone, Copy, PartialEq)]
enum Greeting {
    /// Both ends are processes of this server.
    NotNeeded,
    Due,
    /// The greeting is the one batch in flight, and has no items. It is awaited until the latest
    /// deadline among the requests that were waiting when it was sent.
    Sent(Instant),
    /// The greeting is sent again when a request comes.
    Failed,
    Agreed(FeatureLevel),
}

pub struct BatchQueue<T> {
    greeting: Greeting,
    kind: TrafficClass,
    waiting: VecDeque<Item<T>>,
    waiting_bytes: usize,
    /// The items of a batch that failed and changed nothing. Each is sent again alone.
    singles: VecDeque<Item<T>>,
    in_flight: VecDeque<Vec<Item<T>>>,
    /// When the oldest batch in flight became the oldest.
    working_since: Instant,
    /// How many batches have been sent. A reply repeats its batch's number, because a reply that
    /// was matched to the wrong batch would acknowledge writes that nobody made.
    sent: u64,
}

impl<T> BatchQueue<T> {
    pub fn to_peer(kind: TrafficClass) -> Self {
        BatchQueue { greeting: Greeting::Due, ..BatchQueue::new(kind) }
    }

    /// A queue to this node's own maintenance worker.
    pub fn new(kind: TrafficClass) -> Self {
        let (waiting, singles, in_flight) = Default::default();
        BatchQueue {
            greeting: Greeting::NotNeeded,
            kind,
            waiting,
            waiting_bytes: 0,
            singles,
            in_flight,
            working_since: Instant::ZERO,
            sent: 0,
        }
    }

    pub fn push(&mut self, item: Item<T>) -> Result<(), Finished<T>> {
        if !self.waiting.is_empty() && self.waiting_bytes + item.envelope.len() > WAITING_BYTES {
            return Err((item.owner, failed(Failure::Busy)));
        }
        // Only a fresh answer refuses a request: the peer may have been upgraded behind a dead
        // socket.
        self.greeting = match self.greeting {
            Greeting::Agreed(version) if version < item.level => Greeting::Due,
            Greeting::Failed => Greeting::Due,
            unchanged => unchanged,
        };
        self.waiting_bytes += item.envelope.len();
        self.waiting.push_back(item);
        Ok(())
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || !self.singles.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        !self.has_waiting() && self.in_flight.is_empty()
    }

    /// Since when an answer has been awaited.
    pub fn working_since(&self) -> Option<Instant> {
        self.in_flight.front().map(|_| self.working_since)
    }

    /// The latest deadline in the oldest batch in flight, or the greeting's own. Requests that come
    /// later do not extend it, or a steady stream of them would keep a dead connection open.
    pub fn awaited_until(&self) -> Option<Instant> {
        if let Greeting::Sent(deadline) = self.greeting {
            return Some(deadline);
        }
        self.in_flight.front()?.iter().map(|item| item.deadline).max()
    }

    /// The next batch, if one should go now. While others are in flight, a batch goes only if it
    /// cannot grow any more.
    pub fn next_batch(&mut self, now: Instant) -> Option<Bytes> {
        let version = match self.greeting {
            Greeting::NotNeeded => FeatureLevel::NEWEST,
            Greeting::Agreed(version) => version,
            Greeting::Due if self.in_flight.is_empty() => {
                let deadlines = self.waiting.iter().map(|item| item.deadline);
                self.greeting = Greeting::Sent(deadlines.fold(now, Instant::max));
                return Some(Offer::of_this_release().greeting(self.begin(Vec::new(), now)));
            }
            Greeting::Due | Greeting::Sent(_) | Greeting::Failed => return None,
        };
        let most_items = if self.kind.batches() { MOST_ITEMS } else { 1 };
        let full = self.waiting.len() >= most_items || self.waiting_bytes >= BATCH_BYTES;
        let may_go = self.in_flight.is_empty()
            || (self.in_flight.len() < MOST_IN_FLIGHT && (full || !self.singles.is_empty()));
        if !may_go || !self.has_waiting() {
            return None;
        }
        let mut batch = Vec::from_iter(self.singles.pop_front());
        if batch.is_empty() {
            let mut bytes = 0;
            while batch.len() < most_items
                && bytes < BATCH_BYTES
                && let Some(item) = self.waiting.pop_front()
            {
                bytes += item.envelope.len();
                batch.push(item);
            }
            self.waiting_bytes -= bytes;
        }
        let envelopes: Vec<_> = batch.iter().map(|item| item.envelope.clone()).collect();
        Some(frame::encode(version, self.begin(batch, now), &envelopes))
    }

    /// Returns the batch's number.
    fn begin(&mut self, batch: Vec<Item<T>>, now: Instant) -> u64 {
        if self.in_flight.is_empty() {
            self.working_since = now;
        }
        self.in_flight.push_back(batch);
        self.sent += 1;
        self.sent - 1
    }

    /// Takes the result of the oldest batch in flight.
    pub fn complete(&mut self, result: Result<Bytes, Failure>, now: Instant) -> Vec<Finished<T>> {
        let number = self.sent - self.in_flight.len() as u64;
        let batch = self.in_flight.pop_front().unwrap_or_default();
        self.working_since = now;
        let reply = result.and_then(|reply| {
            let header = Header::of(&reply).map_err(malformed)?;
            let fits = (header.number, header.count) == (number, batch.len());
            fits.then_some(reply).ok_or_else(Failure::unexpected_reply)
        });
        if matches!(self.greeting, Greeting::Sent(_)) {
            return self.end_greeting(reply);
        }
        let outcomes = reply.and_then(|reply| {
            let outcomes = frame::items(&reply).map_err(malformed)?;
            Ok(Vec::from_iter(outcomes.into_iter().map(|outcome| reply.slice_ref(outcome))))
        });
        match outcomes {
            Ok(outcomes) => batch.into_iter().map(|item| item.owner).zip(outcomes).collect(),
            Err(Failure::Busy | Failure::NotDone(_)) if batch.len() > 1 => {
                self.singles.extend(batch);
                Vec::new()
            }
            Err(failure) => finish(batch, failure),
        }
    }

    /// Fails the waiting requests that the peer cannot be sent. None of them has left this node.
    fn end_greeting(&mut self, reply: Result<Bytes, Failure>) -> Vec<Finished<T>> {
        let agreed = reply.and_then(|reply| {
            let offer = Offer::in_greeting(&reply).ok_or_else(Failure::unexpected_reply)?;
            offer.agree().map_err(Failure::NotDone)
        });
        self.greeting = agreed.clone().map_or(Greeting::Failed, Greeting::Agreed);
        self.fail_waiting_if(|item| match &agreed {
            Ok(version) if *version >= item.level => None,
            Ok(_) => Some(Failure::NotDone(format!(
                "it runs an earlier release of pg_ring, and feature level {} needs {} or later",
                item.level,
                item.level.release()
            ))),
            Err(Failure::Busy) => Some(Failure::Busy),
            Err(failure) => Some(Failure::NotDone(failure.to_string())),
        })
    }

    /// Fails the batches in flight, because their server has gone. `failure` says whether they may
    /// have been carried out.
    pub fn fail_in_flight(&mut self, failure: Failure) -> Vec<Finished<T>> {
        let mut finished = Vec::new();
        // Otherwise a peer that hangs up on every greeting would keep requests waiting until they
        // expire.
        if matches!(self.greeting, Greeting::Sent(_)) {
            finished = self.fail_waiting(&failure.to_string());
        }
        if self.greeting != Greeting::NotNeeded {
            self.greeting = Greeting::Due;
        }
        finished.extend(finish(self.in_flight.drain(..).flatten(), failure));
        finished
    }

    /// Fails the unsent items as not done, because no connection could be made.
    pub fn fail_waiting(&mut self, cause: &str) -> Vec<Finished<T>> {
        self.fail_waiting_if(|_| Some(Failure::NotDone(cause.into())))
    }

    /// Fails the unsent items whose deadlines have passed.
    pub fn expire(&mut self, now: Instant) -> Vec<Finished<T>> {
        let late = || Failure::NotDone("it did not answer in time".into());
        self.fail_waiting_if(|item| (item.deadline <= now).then(late))
    }

    fn fail_waiting_if(&mut self, judge: impl Fn(&Item<T>) -> Option<Failure>) -> Vec<Finished<T>> {
        let mut finished = Vec::new();
        for queue in [&mut self.singles, &mut self.waiting] {
            for item in std::mem::take(queue) {
                match judge(&item) {
                    Some(failure) => finished.push((item.owner, failed(failure))),
                    None => queue.push_back(item),
                }
            }
        }
        self.waiting_bytes = self.waiting.iter().map(|item| item.envelope.len()).sum();
        finished
    }
}

fn malformed(error: DecodeError) -> Failure {
    Failure::Failed(error.to_string())
}

fn finish<T>(items: impl IntoIterator<Item = Item<T>>, failure: Failure) -> Vec<Finished<T>> {
    let outcome = failed(failure);
    items.into_iter().map(|item| (item.owner, outcome.clone())).collect()
}

/// Decodes a batch that [`BatchQueue::next_batch`] made.
pub fn open_batch(batch: &[u8]) -> Result<Vec<Envelope>, DecodeError> {
    frame::items(batch)?.into_iter().map(codec::decode).collect()
}

/// Encodes the reply to a batch, for [`BatchQueue::complete`].
pub fn batch_reply(batch: &[u8], outcomes: &[Outcome]) -> Bytes {
    let Header { version, number, .. } = Header::of(batch).expect("the batch was opened");
    if Offer::in_greeting(batch).is_some() {
        return Offer::of_this_release().greeting(number);
    }
    frame::encode(version, number, &Vec::from_iter(outcomes.iter().map(codec::encode)))
}

#[cfg(test)]
mod tests;
