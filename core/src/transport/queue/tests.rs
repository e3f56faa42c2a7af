//! Batching, and the greeting, with the test in the place of the far end.

use super::*;
use crate::protocol::message::Reply;

const NOW: Instant = Instant::ZERO;

fn push_at(queue: &mut BatchQueue<u32>, level: FeatureLevel, owner: u32, bytes: usize) -> bool {
    let (envelope, deadline) = (vec![0; bytes].into(), Instant::from_secs(5));
    queue.push(Item { owner, level, envelope, deadline }).is_ok()
}

fn push(queue: &mut BatchQueue<u32>, owner: u32, bytes: usize) -> bool {
    push_at(queue, FeatureLevel::V1, owner, bytes)
}

fn next_size(queue: &mut BatchQueue<u32>) -> Option<usize> {
    Some(Header::of(&queue.next_batch(NOW)?).unwrap().count)
}

fn done(batch_number: u64) -> Result<Bytes, Failure> {
    let outcome = codec::encode(&Outcome::Ok(Reply::Done));
    Ok(frame::encode(FeatureLevel::NEWEST, batch_number, &[outcome]))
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

/// Answers the greeting that is due with this range of versions, or as release 0.1.0 does with
/// none.
fn greet(queue: &mut BatchQueue<u32>, range: &[u8]) -> Vec<(u32, String)> {
    let greeting = queue.next_batch(NOW).unwrap();
    assert_eq!(greeting[..], [1, greeting[1], 0, 1, FeatureLevel::NEWEST.into()]);
    assert_eq!(queue.next_batch(NOW), None);
    let refused = queue.complete(Ok([&greeting[..3], range].concat().into()), NOW);
    let cause = |(owner, outcome): Finished<u32>| match codec::decode::<Outcome>(&outcome) {
        Ok(Err(Failure::NotDone(cause))) => (owner, cause),
        other => panic!("{other:?}"),
    };
    refused.into_iter().map(cause).collect()
}

#[test]
fn peers_speak_the_highest_version_that_both_offer() {
    let newest = FeatureLevel::NEWEST.into();
    for (range, version) in [(&[][..], 1), (&[1, 1], 1), (&[1, 2], 2), (&[2, 200], newest)] {
        let mut queue = BatchQueue::to_peer(TrafficClass::Write);
        push(&mut queue, 1, 10);
        assert_eq!(greet(&mut queue, range), []);
        assert_eq!(queue.next_batch(NOW).unwrap()[0], version);
    }
}

#[test]
fn a_peer_with_no_version_in_common_is_sent_nothing_and_greeted_again_for_the_next_request() {
    let mut queue = BatchQueue::to_peer(TrafficClass::Write);
    for owner in 1..=2 {
        push(&mut queue, owner, 10);
        let [(refused, cause)] = &greet(&mut queue, &[100, 200])[..] else { panic!() };
        assert!(*refused == owner && cause.contains("versions 100 to 200"), "{cause}");
        assert_eq!(queue.next_batch(NOW), None);
    }
}

#[test]
fn a_request_waits_for_a_fresh_greeting_before_it_is_refused_as_too_new() {
    let mut queue = BatchQueue::to_peer(TrafficClass::Write);
    assert_eq!(greet(&mut queue, &[]), []);
    push_at(&mut queue, FeatureLevel::V2, 1, 10);
    push(&mut queue, 2, 10);
    let [(1, cause)] = &greet(&mut queue, &[])[..] else { panic!() };
    assert!(cause.contains("feature level 2 needs 0.2.0"), "{cause}");
    assert_eq!(next_size(&mut queue), Some(1));
    assert_eq!(owners(queue.complete(done(2), NOW)), [2]);

    push_at(&mut queue, FeatureLevel::V2, 3, 10);
    assert_eq!(greet(&mut queue, &[1, 2]), []);
    assert_eq!(next_size(&mut queue), Some(1));
}

#[test]
fn each_connection_has_its_own_greeting_and_one_that_breaks_leaves_nothing_in_doubt() {
    let mut queue = BatchQueue::to_peer(TrafficClass::Write);
    assert_eq!(greet(&mut queue, &[1, 2]), []);
    assert_eq!(queue.fail_in_flight(Failure::timed_out()), []);
    push(&mut queue, 1, 10);
    assert_eq!(next_size(&mut queue), Some(0));
    let not_done = failed(Failure::NotDone("gone".into()));
    assert_eq!(queue.fail_in_flight(Failure::Failed("gone".into())), [(1, not_done)]);
}

#[test]
fn requests_that_arrive_during_a_greeting_do_not_extend_its_deadline() {
    let mut queue = BatchQueue::to_peer(TrafficClass::Write);
    push(&mut queue, 0, 10);
    assert_eq!(next_size(&mut queue), Some(0));
    for second in 1..=10 {
        let (envelope, deadline) = (Bytes::new(), Instant::from_secs(second + 5));
        assert!(queue.push(Item { owner: 1, level: FeatureLevel::V1, envelope, deadline }).is_ok());
        queue.expire(Instant::from_secs(second));
        assert_eq!(queue.awaited_until(), Some(Instant::from_secs(5)));
    }
}
