//! The table `staged_parts`. A part's keys are stored beside its writes, so that a read can tell
//! whether it must wait without decoding any document.
//!
//! Merged parts stay in the index until a vacuum. Scans begin at the record's `first_part`, or a large
//! transaction would take quadratic time.

use std::ops::ControlFlow::{Break, Continue};
use std::ops::RangeInclusive;

use ring_core::cluster::replica_set::ReplicaSet;
use ring_core::cluster::state::CollectionId;
use ring_core::cluster::transaction::TxnId;
use ring_core::document::key::{Key, Span};
use ring_core::protocol::copies::Write;
use ring_core::protocol::staging::Part;
use ring_core::stored::Stored;

use super::records::{Locked, RecordRow};
use super::{id_columns, of_txn};
use crate::pg::indexed::Comparison::{AtLeast, AtMost, Equal};
use crate::pg::indexed::{Scan, Snapshot, with_snapshot};
use crate::pg::spi::Row;
use crate::runtime::error::OrRaise;

pub(super) const TABLE: &str = "staged_parts";
const NUMBER: i16 = 4;
const COLLECTION: i16 = 5;
const FIRST_TOKEN: i16 = 6;
const LAST_TOKEN: i16 = 7;
const KEYS: i32 = 8;
const REPLICA_SET: i32 = 9;
const WRITES: i32 = 10;

pub(super) fn collection_of(part: &Part) -> CollectionId {
    part.writes[0].collection
}

fn number_of(row: &Row) -> u32 {
    row.get::<i64>(NUMBER.into()) as u32
}

pub(super) fn add(locked: &mut Locked, part: &Part) -> bool {
    let (number, collection) = (i64::from(part.number), collection_of(part));
    with_snapshot(|snapshot| {
        let same = &of_txn(locked.txn, &[(NUMBER, Equal, number)]);
        if snapshot.scan(Scan::of(TABLE, same), |_, _| Break(())).is_some() {
            return false;
        }
        let keys = Vec::from_iter(part.writes.iter().map(|write| write.key));
        keys.iter().for_each(|key| locked.added.add(collection, key.token));
        locked.first_part = locked.first_part.min(number);
        let [nonce, node, process] = id_columns(locked.txn);
        snapshot.insert(
            TABLE,
            (
                nonce,
                node,
                process,
                number,
                collection.0 as i64,
                keys[0].token,
                keys[keys.len() - 1].token,
                &keys.to_stored()[..],
                &part.set.to_stored()[..],
                &Write::to_stored(&part.writes)[..],
            ),
        );
        true
    })
}

pub(super) fn read(txn: TxnId, first: i64, most_bytes: usize) -> Vec<Part> {
    let (mut parts, mut bytes) = (Vec::new(), 0);
    let take = |row: &Row, _| {
        let stored: Vec<u8> = row.get(WRITES);
        bytes += stored.len();
        parts.push(Part {
            number: number_of(row),
            set: ReplicaSet::from_stored(&row.get::<Vec<u8>>(REPLICA_SET)).or_raise(),
            writes: Write::from_stored(&stored).or_raise(),
        });
        if bytes < most_bytes { Continue(()) } else { Break(()) }
    };
    let conditions = &of_txn(txn, &[(NUMBER, AtLeast, first)]);
    with_snapshot(|snapshot| snapshot.scan(Scan::of(TABLE, conditions), take));
    parts
}

pub(super) fn remove(locked: &mut Locked, numbers: RangeInclusive<u32>) {
    let (first, last) =
        (locked.first_part.max((*numbers.start()).into()), i64::from(*numbers.end()));
    let conditions = &of_txn(locked.txn, &[(NUMBER, AtLeast, first), (NUMBER, AtMost, last)]);
    with_snapshot(|snapshot| {
        let mut places = Vec::new();
        snapshot.scan::<()>(
            Scan { is_for_delete: true, ..Scan::of(TABLE, conditions) },
            |_, place| {
                places.push(place);
                Continue(())
            },
        );
        snapshot.delete(TABLE, &places);
    });
    if first == locked.first_part {
        locked.first_part = first.max(last + 1);
    }
}

/// The number of the transaction's first part that has a write in these spans, which must ascend.
pub(super) fn first_in(
    snapshot: &Snapshot,
    of: &RecordRow,
    collection: CollectionId,
    spans: &[Span],
) -> Option<u32> {
    let meets = |first: Key, last: Key| {
        spans
            .get(spans.partition_point(|span| span.last < first))
            .is_some_and(|it| it.first <= last)
    };
    let conditions = [
        (NUMBER, AtLeast, of.first_part),
        (COLLECTION, Equal, collection.0 as i64),
        (FIRST_TOKEN, AtMost, spans.last()?.last.token),
        (LAST_TOKEN, AtLeast, spans.first()?.first.token),
    ];
    snapshot.scan(Scan::of(TABLE, &of_txn(of.txn, &conditions)), |row, _| {
        let first = Key { token: row.get(FIRST_TOKEN.into()), ..Key::MIN };
        let last = Key { token: row.get(LAST_TOKEN.into()), ..Key::MAX };
        let keys = || Vec::<Key>::from_stored(&row.get::<Vec<u8>>(KEYS)).or_raise();
        match meets(first, last) && keys().into_iter().any(|key| meets(key, key)) {
            true => Break(number_of(row)),
            false => Continue(()),
        }
    })
}
