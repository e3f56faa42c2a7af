//! Carries a schedule out.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use pgrx_tests::Clock;

use crate::fleet::{Fleet, persist};
use crate::history::Recorder;
use crate::node::Node;
use crate::schedule::{Change, Episode, Fault, Kind, Process};

const CREATE_INDEX: &str = "SELECT ring.create_index('registers', 'by_x', '((doc->>''x''))')";
const DROP_INDEX: &str =
    "SELECT ring.drop_index('registers', 'by_x') FROM ring.jobs WHERE detail LIKE 'by_x%'";
/// A build waits for the transactions that are writing, and so is still there to be killed.
const HOLD_UP_BUILDS: &str = "BEGIN; DO $$ BEGIN
    EXECUTE (SELECT format('LOCK ring_store.copies_%s IN ROW EXCLUSIVE MODE', lpad(to_hex(id), 16, '0'))
             FROM ring_store.collections WHERE name = 'registers');
    END $$";
const CANCEL_MIGRATIONS: &str = "SELECT count(ring.cancel_job(id)) FROM ring.jobs WHERE kind = 'migration' AND state = 'running'";

pub struct Nemesis<'a> {
    pub fleet: &'a Fleet,
    pub recorder: &'a Recorder,
    /// How many of each kind have struck.
    pub tally: Mutex<BTreeMap<String, usize>>,
}

impl Nemesis<'_> {
    /// `members` are those before it.
    pub fn play(&self, episode: &Episode, members: &[char]) {
        if episode.change.is_some() {
            self.fleet.await_members(members);
        }
        thread::scope(|scope| {
            for fault in &episode.faults {
                scope.spawn(|| {
                    thread::sleep(fault.after);
                    self.inflict(fault);
                });
            }
            if let Some(change) = episode.change {
                self.change(change, &episode.members);
            }
        });
        thread::sleep(episode.calm);
    }

    fn count(&self, kind: String) {
        *self.tally.lock().unwrap().entry(kind).or_default() += 1;
    }

    /// Called once the fault has struck, and returns when it is due to end.
    fn endure(&self, fault: &Fault) {
        let cuts: Vec<String> =
            fault.cuts.iter().map(|(from, to)| format!("{from}>{to}")).collect();
        let target = match fault.clock_offset_seconds {
            _ if !cuts.is_empty() => cuts.join(" "),
            0 => fault.node.to_string(),
            seconds => format!("{} by {seconds} s", fault.node),
        };
        self.count(format!("{:?}", fault.kind));
        self.recorder.note(format!("{:?} {target}", fault.kind));
        thread::sleep(fault.lasts);
        self.recorder.note(format!("end of {:?} {target}", fault.kind));
    }

    fn inflict(&self, fault: &Fault) {
        let node = self.fleet.node(fault.node);
        match fault.kind {
            Kind::KillServer => node.excusing_deaths(|| {
                node.hold_down();
                self.endure(fault);
                node.release();
            }),
            Kind::Kill(process) => node.excusing_deaths(|| self.kill(process, node, fault)),
            Kind::Pause => {
                node.signal("STOP");
                self.endure(fault);
                node.signal("CONT");
            }
            Kind::ClockSkew | Kind::ClockJump => {
                node.set_clock(Clock::OffsetSeconds(fault.clock_offset_seconds));
                self.endure(fault);
                node.set_clock(Clock::Real);
            }
            Kind::FullDisk => node.excusing_deaths(|| {
                node.fill_disk();
                self.endure(fault);
                node.free_disk();
            }),
            Kind::Partition
            | Kind::OneWayPackets
            | Kind::OneWayDialling
            | Kind::Bridge
            | Kind::Circle => self.cut(fault),
        }
    }

    fn cut(&self, fault: &Fault) {
        let port = if fault.kind == Kind::OneWayDialling { " tcp dport 5432" } else { "" };
        let mut filters = BTreeMap::<char, Vec<String>>::new();
        for &(from, to) in &fault.cuts {
            filters
                .entry(to)
                .or_default()
                .push(format!("ip saddr {}{port}", self.fleet.node(from).ip));
        }
        let name = format!("{:?}", fault.kind);
        filters
            .iter()
            .for_each(|(&node, matches)| self.fleet.node(node).add_filter(&name, matches));
        self.endure(fault);
        filters.keys().for_each(|&node| self.fleet.node(node).remove_filter(&name));
    }

    /// PostgreSQL answers the death of any of these by restarting the server, so nothing is held down.
    fn kill(&self, process: Process, node: &Node, fault: &Fault) {
        persist(&format!("{} has a {process:?} to kill", node.name), || {
            Ok(match process {
                Process::Postmaster => node.kill_process("^postgres -c"),
                Process::Link => node.kill_process("^postgres: pg_ring link"),
                Process::MaintenanceWorker => node.kill_process("^postgres: pg_ring keeper"),
                Process::Peer => node.kill_process("^postgres: ring_peer"),
                Process::IndexJob => {
                    self.fleet.ask(node.name, DROP_INDEX)?;
                    let mut writer = node.connect()?;
                    writer.batch_execute(HOLD_UP_BUILDS)?;
                    self.fleet.ask(node.name, CREATE_INDEX)?;
                    node.kill_process("^postgres: pg_ring index")
                }
                Process::Migration => {
                    self.fleet.ask(node.name, CANCEL_MIGRATIONS)?;
                    self.fleet.ask(node.name, &slow_migration(self.recorder.now().as_millis()))?;
                    node.kill_process("^postgres: pg_ring migration")
                }
            })
        });
        self.endure(fault);
        match process {
            Process::IndexJob => self.fleet.insist(node.name, DROP_INDEX),
            Process::Migration => self.fleet.insist(node.name, CANCEL_MIGRATIONS),
            _ => {}
        }
    }

    fn change(&self, change: Change, members: &[char]) {
        let (Change::Join(name)
        | Change::Leave(name)
        | Change::LoseAndReplace(name)
        | Change::LoseAndRemove(name)) = change;
        let others: Vec<char> = members.iter().copied().filter(|&other| other != name).collect();
        self.count(format!("{change:?}").split('(').take(1).collect());
        self.recorder.note(format!("{change:?}"));
        match change {
            Change::Join(_) => self.fleet.join(name, &others, false),
            Change::Leave(_) => self.fleet.expel(name, name, "SELECT ring.leave()", others[0]),
            Change::LoseAndReplace(_) => {
                self.lose_disk(name);
                self.fleet.join(name, &others, true);
            }
            Change::LoseAndRemove(_) => {
                self.lose_disk(name);
                self.fleet.expel(
                    name,
                    others[0],
                    &format!("SELECT ring.remove_node('{name}')"),
                    others[0],
                );
                self.fleet.join(name, &others, false);
            }
        }
        self.recorder.note(format!("end of {change:?}"));
    }

    fn lose_disk(&self, name: char) {
        let node = self.fleet.node(name);
        node.excusing_deaths(|| {
            node.hold_down();
            node.erase_disk();
            self.recorder.with(|history| history.disk_losses.push(self.recorder.now()));
            node.release();
        });
    }
}

/// It rewrites the documents that clients are writing, and must leave their fields alone.
fn slow_migration(mark: u128) -> String {
    format!(
        r#"SELECT ring.migrate('registers', $$doc || '{{"migrated": {mark}}}'$$, 'pg_sleep(0.01) IS NOT NULL')"#
    )
}
