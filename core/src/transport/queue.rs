//! One queue of requests to one node, sent in batches.
//!
//! Whatever arrives while a batch is in flight forms the next one, so batches grow with load and
//! no timer delays a lone request. A batch is one remote statement and one flush. If it fails, its
//! items go again one by one, so that a locked row or a bad item holds up no other.

use std::collections::VecDeque;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::document::codec::{self, DecodeError, PROTOCOL};
use crate::ports::host::Instant;
use crate::protocol::message::{Envelope, Failure, Outcome, Request};
use crate::protocol::properties::Traffic;

const BATCH_ITEMS: usize = 128;
const BATCH_BYTES: usize = 1 << 20;
const MOST_IN_FLIGHT: usize = 4;
/// Past this, requests are refused as busy. A larger one is admitted only into an empty queue.
const WAITING_BYTES: usize = 32 << 20;
/// A larger write is bulk work.
const POINT_BYTES: usize = 64 << 10;

/// Each kind has a connection of its own, so that slow work never queues before quick work.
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
    pub envelope: Bytes,
    pub deadline: Instant,
}

/// An item's owner, and its encoded [`Outcome`].
pub type Finished<T> = (T, Bytes);

pub fn failed(failure: Failure) -> Bytes {
    codec::encode(&Outcome::Err(failure))
}

pub struct BatchQueue<T> {
    kind: TrafficClass,
    waiting: VecDeque<Item<T>>,
    waiting_bytes: usize,
    /// From a failed batch, which is known to have changed nothing.
    singles: VecDeque<Item<T>>,
    in_flight: VecDeque<Vec<Item<T>>>,
    /// When the oldest batch in flight got to be the oldest.
    working_since: Instant,
    /// How many batches have been sent. A reply repeats its batch's number, because one that was
    /// taken for another's would acknowledge writes that nobody made.
    sent: u64,
}

impl<T> BatchQueue<T> {
    pub fn new(kind: TrafficClass) -> Self {
        let (waiting, singles, in_flight) = Default::default();
        BatchQueue {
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

    /// When the last asker in the oldest batch in flight gives up.
    pub fn awaited_until(&self) -> Option<Instant> {
        self.in_flight.front()?.iter().map(|item| item.deadline).max()
    }

    /// The next batch, if one should go now. Only a batch that cannot grow any more joins others
    /// in flight.
    pub fn next_batch(&mut self, now: Instant) -> Option<Bytes> {
        let most_items = if self.kind.batches() { BATCH_ITEMS } else { 1 };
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
        if self.in_flight.is_empty() {
            self.working_since = now;
        }
        let envelopes: Vec<_> = batch.iter().map(|item| &item.envelope).collect();
        let encoded = PROTOCOL.encode(&(self.sent, envelopes));
        self.sent += 1;
        self.in_flight.push_back(batch);
        Some(encoded)
    }

    /// Takes the result of the oldest batch in flight.
    pub fn complete(&mut self, result: Result<Bytes, Failure>, now: Instant) -> Vec<Finished<T>> {
        let number = self.sent - self.in_flight.len() as u64;
        let batch = self.in_flight.pop_front().unwrap_or_default();
        self.working_since = now;
        let outcomes = result.and_then(|reply| {
            let malformed = |error: DecodeError| Failure::Failed(error.to_string());
            // The count comes first, since an empty outcome takes many times its one byte in memory.
            if PROTOCOL.decode::<(u64, usize)>(&reply).map_err(malformed)? != (number, batch.len())
            {
                return Err(Failure::unexpected_reply());
            }
            Ok(PROTOCOL.decode::<(u64, Vec<Bytes>)>(&reply).map_err(malformed)?.1)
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

    /// Whoever served the queue has gone. `failure` says whether it may have done what was in flight.
    pub fn fail_in_flight(&mut self, failure: Failure) -> Vec<Finished<T>> {
        finish(self.in_flight.drain(..).flatten(), failure)
    }

    /// No connection could be made.
    pub fn fail_waiting(&mut self, cause: &str) -> Vec<Finished<T>> {
        self.waiting_bytes = 0;
        finish(self.singles.drain(..).chain(self.waiting.drain(..)), Failure::NotDone(cause.into()))
    }

    /// Drops waiting items whose askers have given up.
    pub fn expire(&mut self, now: Instant) -> Vec<Finished<T>> {
        let mut expired = Vec::new();
        for queue in [&mut self.singles, &mut self.waiting] {
            let (late, kept): (VecDeque<_>, _) =
                queue.drain(..).partition(|item| item.deadline <= now);
            expired.extend(late);
            *queue = kept;
        }
        self.waiting_bytes = self.waiting.iter().map(|item| item.envelope.len()).sum();
        finish(expired, Failure::NotDone("it did not answer in time".into()))
    }
}

fn finish<T>(items: impl IntoIterator<Item = Item<T>>, failure: Failure) -> Vec<Finished<T>> {
    let outcome = failed(failure);
    items.into_iter().map(|item| (item.owner, outcome.clone())).collect()
}

/// The receiving end of [`BatchQueue::next_batch`].
pub fn open_batch(batch: &[u8]) -> Result<Vec<Envelope>, DecodeError> {
    // A few bytes can ask for the whole state, so the count comes first: it bounds the reply.
    let (_, count): (u64, usize) = PROTOCOL.decode(batch)?;
    if count > BATCH_ITEMS {
        return Err(postcard::Error::DeserializeBadEncoding.into());
    }
    PROTOCOL.decode::<(u64, Vec<&[u8]>)>(batch)?.1.into_iter().map(codec::decode).collect()
}

/// What [`BatchQueue::complete`] takes.
pub fn batch_reply(batch: &[u8], outcomes: &[Outcome]) -> Bytes {
    let number: u64 = PROTOCOL.decode(batch).expect("the batch was opened");
    PROTOCOL.encode(&(number, outcomes.iter().map(codec::encode).collect::<Vec<_>>()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::message::Reply;

    const NOW: Instant = Instant::ZERO;

    fn push(queue: &mut BatchQueue<u32>, owner: u32, bytes: usize) -> bool {
        queue
            .push(Item { owner, envelope: vec![0; bytes].into(), deadline: Instant::from_secs(5) })
            .is_ok()
    }

    fn next_size(queue: &mut BatchQueue<u32>) -> Option<usize> {
        Some(PROTOCOL.decode::<(u64, Vec<Bytes>)>(&queue.next_batch(NOW)?).unwrap().1.len())
    }

    fn done(batch_number: u64) -> Result<Bytes, Failure> {
        Ok(batch_reply(&PROTOCOL.encode(&batch_number), &[Ok(Reply::Done)]))
    }

    fn owners(finished: Vec<Finished<u32>>) -> Vec<u32> {
        finished.into_iter().map(|(owner, _)| owner).collect()
    }

    #[test]
    fn requests_that_arrive_during_a_batch_form_the_next() {
        let mut queue = BatchQueue::new(TrafficClass::Write);
        push(&mut queue, 1, 10);
        assert_eq!(next_size(&mut queue), Some(1));
        (2..=4).for_each(|owner| assert!(push(&mut queue, owner, 10)));
        assert_eq!(next_size(&mut queue), None);

        assert_eq!(owners(queue.complete(done(0), NOW)), [1]);
        assert_eq!(next_size(&mut queue), Some(3));
    }

    #[test]
    fn a_rolled_back_batch_goes_again_one_by_one() {
        let mut queue = BatchQueue::new(TrafficClass::Write);
        (1..=2).for_each(|owner| assert!(push(&mut queue, owner, 10)));
        assert_eq!(next_size(&mut queue), Some(2));
        assert!(queue.complete(Err(Failure::Busy), NOW).is_empty());

        assert_eq!([next_size(&mut queue), next_size(&mut queue)], [Some(1), Some(1)]);
        assert_eq!(owners(queue.complete(Err(Failure::Busy), NOW)), [1]);
        assert_eq!(owners(queue.complete(done(2), NOW)), [2]);
    }

    #[test]
    fn the_reply_to_another_batch_acknowledges_nothing() {
        let mut queue = BatchQueue::new(TrafficClass::Write);
        push(&mut queue, 1, 10);
        queue.next_batch(NOW);
        assert_eq!(queue.complete(done(1), NOW), [(1, failed(Failure::unexpected_reply()))]);
    }

    #[test]
    fn the_queue_is_bounded_in_bytes_and_in_time() {
        let mut queue = BatchQueue::new(TrafficClass::Bulk);
        assert!(push(&mut queue, 1, WAITING_BYTES + 1));
        assert!(!push(&mut queue, 2, 1));

        assert_eq!(owners(queue.expire(Instant::from_secs(5))), [1]);
        assert!(push(&mut queue, 3, 1));
    }
}
