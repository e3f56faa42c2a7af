//! The lines to one address, and what they show of whoever is there.

use std::collections::BTreeMap;
use std::time::Duration;

use ring_core::cluster::state::Address;
use ring_core::ports::host::Instant;
use ring_core::protocol::message::Failure;
use ring_core::transport::lane::{Finished, LaneKind};

use super::line::{Line, Sign, Turn};

/// A peer that takes this long over a point request is asked last, before phi has a verdict.
const STALLED_AFTER: Duration = Duration::from_secs(1);

pub struct Peer<T> {
    pub lines: BTreeMap<LaneKind, Line<T>>,
    /// From when a connection or gossip fails, until the peer answers again.
    pub trouble: Option<Failure>,
    keeps_lines_open: bool,
}

impl<T> Default for Peer<T> {
    fn default() -> Self {
        Peer { lines: BTreeMap::new(), trouble: None, keeps_lines_open: false }
    }
}

impl<T> Peer<T> {
    pub fn line(&mut self, kind: LaneKind) -> &mut Line<T> {
        self.lines.entry(kind).or_insert_with(|| Line::new(kind))
    }

    /// A line that was opened only for its first request could find the peer full by then, and nobody
    /// would have been warned.
    pub fn keep_lines_open(&mut self) {
        self.keeps_lines_open = true;
        for kind in LaneKind::EACH {
            self.line(kind);
        }
    }

    pub fn trouble(&self, now: Instant) -> Option<Failure> {
        let point_lines =
            self.lines.range(..LaneKind::Bulk).filter(|(kind, _)| **kind != LaneKind::Control);
        let mut waits = point_lines.filter_map(|(_, line)| line.lane.working_since());
        self.trouble
            .clone()
            .or_else(|| waits.any(|since| now > since + STALLED_AFTER).then(Failure::timed_out))
    }

    /// Answers on its other lines do not clear this.
    pub fn missing_connection(&self) -> Option<String> {
        self.lines.iter().find_map(|(kind, line)| {
            Some(format!(
                "there is no connection to it for {}: {}",
                kind.name(),
                line.refusal.as_ref()?
            ))
        })
    }

    pub fn exchange(&mut self, address: &Address, turn: Turn, finished: &mut Vec<Finished<T>>) {
        // While it is in trouble, only gossip and requests dial it.
        let stays_open = turn.ticking && self.keeps_lines_open && self.trouble.is_none();
        let mut is_back = false;
        for (&kind, line) in &mut self.lines {
            match line.exchange(address, stays_open, turn, finished) {
                Some(Sign::Broken(cause)) => self.trouble = Some(Failure::Failed(cause)),
                // A stranger answers too, and only gossip can tell when it stops being one.
                Some(Sign::Answered) => {
                    drop(self.trouble.take_if(|trouble| !matches!(trouble, Failure::Stranger)))
                }
                Some(Sign::Opened) => is_back |= kind == LaneKind::Gossip,
                None => {}
            }
        }
        // What it refused while it was away says nothing about it now.
        if is_back {
            self.lines.values_mut().for_each(|line| line.refusal = None);
        }
    }
}
