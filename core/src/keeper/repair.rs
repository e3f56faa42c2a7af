//! Mends what no outbox knows of.
//!
//! A commit that fails or crashes after sending leaves its writes on some replicas and in no
//! outbox. So after such a commit, and after every start, this node compares the versions of all
//! documents on all their replicas, which repairs those that differ.

use std::time::Duration;

use super::Chores;
use crate::coordinator::read::Sources;
use crate::coordinator::scan::Cursor;
use crate::error::Error;
use crate::host::Host;
use crate::placement::Span;
use crate::quorum::Level;
use crate::state::CollectionId;

/// A send can outlive its sender in a socket's buffer, and land behind a pass. This catches it.
const INTERVALS_BETWEEN_PASSES: u32 = 360;
/// A pass rests this many times as long as it works.
const REST_FACTOR: u32 = 9;
const POLL: Duration = Duration::from_secs(1);

pub async fn run(host: &impl Host, chores: &impl Chores) {
    let mut mended_doubts = None;
    let mut intervals = 0;
    loop {
        let doubts = chores.doubts();
        // Hints are the cheaper way to catch up, so they get a head start.
        await_interval(host, chores).await;
        intervals += 1;
        if mended_doubts != Some(doubts) || intervals >= INTERVALS_BETWEEN_PASSES {
            for collection in &host.cluster().collections {
                pass(host, chores, collection.id).await;
            }
            (mended_doubts, intervals) = (Some(doubts), 0);
        }
    }
}

async fn pass(host: &impl Host, chores: &impl Chores, collection: CollectionId) {
    let mut cursor = Cursor::new(collection, Level::All, Sources::Nobody, vec![Span::ALL]);
    while !host.cluster().is_alone() {
        let began = host.now();
        if host.cluster().peers().any(|peer| host.suspects(peer.id)) {
            await_interval(host, chores).await;
            continue;
        }
        match cursor.advance(host).await {
            Ok(true) => host.sleep((host.now() - began) * REST_FACTOR).await,
            Ok(false) | Err(Error::CollectionDropped) => return,
            Err(_) => await_interval(host, chores).await,
        }
    }
}

/// In steps, so that a changed setting takes effect at once.
async fn await_interval(host: &impl Host, chores: &impl Chores) {
    let began = host.now();
    while let Some(left) = (began + chores.maintenance_interval()).checked_sub(host.now())
        && !left.is_zero()
    {
        host.sleep(left.min(POLL)).await;
    }
}
