//! Clients that make random calls through random nodes, and record them.
//!
//! They move on to new documents as time passes, so that one write in doubt excuses little, and come
//! back to old ones now and then.

pub mod banks;
pub mod families;
pub mod lists;
pub mod registers;
pub mod tallies;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use postgres::error::Severity;
use postgres::{SimpleQueryMessage, SimpleQueryRow};
use uuid::Uuid;

use crate::check::calls::HANG;
use crate::fleet::Fleet;
use crate::history::{Act, Call, Outcome, Recorder, Subject};

pub const COLLECTIONS: [&str; 7] =
    ["registers", "tallies", "entries", "parents", "children", "lists", "accounts"];
pub const CLIENTS: u64 = 16;

/// All clients start their calls on one beat. So they race, and still leave the servers time to recover.
const BEAT: Duration = Duration::from_millis(250);
const CALLS_PER_BEAT: usize = 4;
const CALLS_PER_SESSION: usize = 1000;

pub type Acts = Vec<(Subject, Act)>;

pub struct Workload<'a> {
    fleet: &'a Fleet,
    recorder: &'a Recorder,
    next_number: AtomicU64,
    tallies: tallies::Book,
    families: AtomicU64,
}

impl<'a> Workload<'a> {
    /// Creates the collections, with room for about `length` of calls.
    pub fn prepare(fleet: &'a Fleet, recorder: &'a Recorder, length: Duration) -> Self {
        let tallies = tallies::Book::new(length);
        let node = fleet.nodes()[0].name;
        let create = COLLECTIONS.map(|name| format!("SELECT ring.create_collection('{name}');"));
        let (tally_rows, accounts) = (tallies.set_up(), banks::set_up());
        for sql in [&create.concat(), registers::SET_UP, families::SET_UP, &tally_rows, &accounts] {
            fleet.ask(node, sql).expect("set up the collections");
        }
        fleet.await_true(node, "SELECT ring.await_sync()");
        Self { fleet, recorder, next_number: 1.into(), tallies, families: 0.into() }
    }

    /// None if the node is down, or has no collections since it is no member yet.
    pub fn connect(&self, node: char, timeout: &str, seed: u64) -> Option<Client<'_>> {
        let mut session = self.fleet.node(node).connect().ok()?;
        let tables = COLLECTIONS.map(|name| format!("'{name}'::regclass")).join(", ");
        // Transactions lock rows in any order, and the usual second for each deadlock would idle them.
        let settings = format!("SET ring.timeout = '{timeout}'; SET deadlock_timeout = '100ms'");
        session.batch_execute(&format!("{settings}; SELECT {tables}")).ok()?;
        Some(Client { workload: self, node, session, rng: Rng::with_seed(seed), is_spent: false })
    }

    /// Finds out when writes below a quorum have arrived, after which they too must be seen.
    pub fn watch_deliveries(&self, stop: &AtomicBool) {
        for node in self.fleet.nodes().iter().cycle().take_while(|_| !stop.load(SeqCst)) {
            thread::sleep(Duration::from_secs(2));
            if let Some(mut client) = self.connect(node.name, "5s", 0) {
                client.await_sync(Duration::from_secs(15));
            }
        }
    }

    pub fn run_client(&self, seed: u64, stop: &AtomicBool) {
        let mut rng = Rng::with_seed(seed);
        let await_beat = || {
            let past = self.recorder.now().as_nanos() % BEAT.as_nanos();
            thread::sleep(BEAT - Duration::from_nanos(past as u64));
        };
        while !stop.load(SeqCst) {
            await_beat();
            let node = rng.choice(self.fleet.nodes()).unwrap().name;
            // The shorter ones end many writes in doubt.
            let timeout = rng.choice(["100ms", "300ms", "1s", "5s"]).unwrap();
            let Some(mut client) = self.connect(node, timeout, rng.u64(..)) else { continue };
            for call in 1..=CALLS_PER_SESSION {
                match rng.u8(..100) {
                    0..48 => client.use_register(),
                    48..72 => client.use_tally(),
                    72..89 => client.use_lists(),
                    89..96 => client.use_bank(),
                    _ => client.use_family(),
                }
                if client.is_spent || stop.load(SeqCst) {
                    break;
                }
                if call % CALLS_PER_BEAT == 0 {
                    await_beat();
                }
            }
        }
    }
}

pub struct Client<'a> {
    workload: &'a Workload<'a>,
    node: char,
    session: postgres::Client,
    rng: Rng,
    /// Its session has ended, or its node has said that it does not serve.
    is_spent: bool,
}

impl Client<'_> {
    pub fn await_sync(&mut self, timeout: Duration) -> bool {
        let recorder = self.workload.recorder;
        let began = recorder.now();
        let row = self
            .session
            .query_one(&format!("SELECT ring.await_sync('{} s')", timeout.as_secs()), &[]);
        let is_synced = row.is_ok_and(|row| row.get(0));
        if is_synced {
            recorder.with(|history| history.syncs.push((began, recorder.now())));
        }
        is_synced
    }

    /// Reads all that was written, once the faults are over.
    pub fn read_everything(&mut self) {
        self.read_all_registers();
        self.read_all_tallies();
        self.read_all_families();
        self.read_all_lists();
        self.audit_all_banks();
    }

    /// A number that no other call gets.
    fn number(&self) -> u64 {
        self.workload.next_number.fetch_add(1, SeqCst)
    }

    /// How many whole `period`s have passed.
    fn current(&self, period: Duration) -> u64 {
        (self.workload.recorder.now().as_millis() / period.as_millis()) as u64
    }

    /// Mostly `latest`, and sometimes anything up to it.
    fn mostly(&mut self, latest: u64) -> u64 {
        if self.rng.u8(..8) == 0 { self.rng.u64(..=latest) } else { latest }
    }

    /// Makes and records one call, and returns whether it succeeded. `describe` gets its outcome and rows.
    fn call(
        &mut self,
        kind: &'static str,
        sql: &str,
        is_weak: bool,
        describe: impl FnOnce(&Outcome, Vec<SimpleQueryRow>) -> Acts,
    ) -> bool {
        self.call_in_parts(kind, &[], sql, is_weak, describe)
    }

    /// As [`Self::call`], for a transaction that stays open while the client gets the result of each
    /// of its `earlier` parts.
    fn call_in_parts(
        &mut self,
        kind: &'static str,
        earlier: &[String],
        last: &str,
        is_weak: bool,
        describe: impl FnOnce(&Outcome, Vec<SimpleQueryRow>) -> Acts,
    ) -> bool {
        let recorder = self.workload.recorder;
        let (began, mut end_sent) = (recorder.now(), None);
        let result = self.workload.fleet.node(self.node).unless_hung(HANG, || {
            let mut messages = Vec::new();
            for part in earlier {
                messages.extend(self.session.simple_query(part)?);
            }
            end_sent = Some(recorder.now());
            messages.extend(self.session.simple_query(last)?);
            Ok(messages)
        });
        let ended = recorder.now();

        let outcome = result.as_ref().map_or_else(outcome_of, |_| Outcome::Done);
        let rows = result.into_iter().flatten().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        let acts = describe(&outcome, rows.collect());
        self.is_spent |= match &outcome {
            Outcome::Done => false,
            Outcome::Failed(code, _) if code == "55000" => true,
            Outcome::Failed(..) => {
                let first = earlier.first().map_or(last, String::as_str);
                first.starts_with("BEGIN") && self.session.batch_execute("ROLLBACK").is_err()
            }
            Outcome::CutOff(_) => true,
        };
        let is_done = outcome == Outcome::Done;
        let call = Call { kind, node: self.node, began, end_sent, ended, is_weak, outcome, acts };
        recorder.with(|history| history.calls.push(call));
        is_done
    }

    fn write(&mut self, kind: &'static str, sql: &str, acts: Acts) -> bool {
        self.call(kind, sql, false, |_, _| acts)
    }

    /// A read that fails has seen nothing.
    fn read(
        &mut self,
        kind: &'static str,
        sql: &str,
        describe: impl FnOnce(Vec<SimpleQueryRow>) -> Acts,
    ) -> bool {
        self.call(kind, sql, false, |outcome, rows| {
            if *outcome == Outcome::Done { describe(rows) } else { Vec::new() }
        })
    }
}

fn outcome_of(error: &postgres::Error) -> Outcome {
    match error.as_db_error() {
        Some(error) if error.parsed_severity() == Some(Severity::Error) => {
            Outcome::Failed(error.code().code().to_owned(), error.message().to_owned())
        }
        fatal => Outcome::CutOff(fatal.map(|error| error.code().code().to_owned())),
    }
}

/// As SQL.
fn id(number: u64) -> String {
    format!("'{}'::uuid", Uuid::from_u128(number.into()))
}

fn number_in(row: &SimpleQueryRow, column: usize) -> u64 {
    row.get(column).and_then(|text| text.parse().ok()).expect("a number that a client wrote")
}
