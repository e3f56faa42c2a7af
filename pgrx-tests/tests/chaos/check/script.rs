//! Short histories of one subject, written out, for the checkers' own tests.

use std::time::Duration;

use super::{Breach, violations};
use crate::history::{Act, Call, History, Outcome, Subject, Time};

pub const REGISTER: Subject = Subject::Register { key: 1, field: 'x' };
const STEP: Duration = Duration::from_millis(10);

pub struct Script {
    subject: Subject,
    now: Time,
    pub history: History,
}

impl Script {
    pub fn on(subject: Subject) -> Self {
        Self { subject, now: Time::ZERO, history: History::default() }
    }

    fn tick(&mut self) -> Time {
        self.now += STEP;
        self.now
    }

    fn with_last(mut self, change: impl FnOnce(&mut Call)) -> Self {
        change(self.history.calls.last_mut().unwrap());
        self
    }

    /// A call that begins after the last has ended, and succeeds.
    pub fn then(mut self, act: Act) -> Self {
        let (began, ended, acts) = (self.tick(), self.tick(), vec![(self.subject, act)]);
        self.history.calls.push(Call {
            kind: "script",
            node: 'a',
            began,
            end_sent: Some(began),
            ended,
            is_weak: false,
            outcome: Outcome::Done,
            acts,
        });
        self
    }

    /// A call that overlaps the last.
    pub fn meanwhile(self, act: Act) -> Self {
        let began = self.now - STEP / 2;
        self.then(act).with_last(|call| call.began = began)
    }

    /// The following calls are on this subject.
    pub fn turn_to(self, subject: Subject) -> Self {
        Self { subject, ..self }
    }

    /// The last call did this too.
    pub fn and(self, subject: Subject, act: Act) -> Self {
        self.with_last(|call| call.acts.push((subject, act)))
    }

    /// The call before the last is still open meanwhile, and only then sends its `COMMIT`.
    pub fn before_its_commit(mut self) -> Self {
        let (end_sent, ended) = (Some(self.tick()), self.tick());
        let open = self.history.calls.iter_mut().nth_back(1).unwrap();
        (open.end_sent, open.ended) = (end_sent, ended);
        self
    }

    pub fn of_kind(self, kind: &'static str) -> Self {
        self.with_last(|call| call.kind = kind)
    }

    pub fn failing(self, sqlstate: &str) -> Self {
        self.with_last(|call| call.outcome = Outcome::Failed(sqlstate.to_owned(), String::new()))
    }

    pub fn below_quorum(self) -> Self {
        self.with_last(|call| call.is_weak = true)
    }

    pub fn taking(mut self, time: Duration) -> Self {
        self.now += time;
        self.with_last(|call| call.ended += time)
    }

    pub fn wait(mut self, time: Duration) -> Self {
        self.now += time;
        self
    }

    pub fn sync(mut self) -> Self {
        let span = (self.tick(), self.tick());
        self.history.syncs.push(span);
        self
    }

    pub fn lose_disk(mut self) -> Self {
        let at = self.tick();
        self.history.disk_losses.push(at);
        self
    }

    /// What follows are the last reads.
    pub fn calm(mut self) -> Self {
        self.history.calm_from = Some(self.now);
        self
    }

    pub fn breaches(self) -> Vec<Breach> {
        violations(&self.history).iter().map(|violation| violation.breach).collect()
    }
}
