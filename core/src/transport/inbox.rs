//! The batches that wait for a node's maintenance worker, and the order in which it serves them.
//!
//! A vote waits behind at most one digest or merge, and those are never starved by votes. Each
//! traffic class must keep its order, because the link pairs results with batches by order alone.
//! The maintenance worker's loop calls this.

use std::collections::VecDeque;

use bytes::Bytes;

use super::queue::TrafficClass;

#[derive(Default)]
pub struct Inbox {
    control: Vec<(TrafficClass, Bytes)>,
    others: VecDeque<(TrafficClass, Bytes)>,
}

impl Inbox {
    pub fn push(&mut self, class: TrafficClass, batch: Bytes) {
        if class == TrafficClass::Control {
            self.control.push((class, batch));
        } else {
            self.others.push_back((class, batch));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.control.is_empty() && self.others.is_empty()
    }

    /// What to serve before looking for new batches: every control request, then one other batch.
    pub fn take_turn(&mut self) -> Vec<(TrafficClass, Bytes)> {
        let mut turn = std::mem::take(&mut self.control);
        turn.extend(self.others.pop_front());
        turn
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn votes_go_before_and_between_digests_without_starving_them() {
        let mut inbox = Inbox::default();
        let turn = |inbox: &mut Inbox| Vec::from_iter(inbox.take_turn().into_iter().map(|it| it.1));
        inbox.push(TrafficClass::Bulk, "digest 1".into());
        inbox.push(TrafficClass::Bulk, "digest 2".into());
        inbox.push(TrafficClass::Control, "vote 1".into());
        inbox.push(TrafficClass::Control, "vote 2".into());
        assert_eq!(turn(&mut inbox), ["vote 1", "vote 2", "digest 1"]);

        inbox.push(TrafficClass::Control, "vote 3".into());
        assert_eq!(turn(&mut inbox), ["vote 3", "digest 2"]);
        assert!(inbox.is_empty());
    }
}
