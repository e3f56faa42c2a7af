//! The sessions on one of the two tables. It plays one step at a time, and returns only once every
//! session is idle or waits for a lock, so that a transcript does not depend on timing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use pgrx_tests::{Cluster, Session, Sql, eventually};
use postgres::{Error, SimpleQueryMessage};

use super::script::{Kind, SESSIONS, Step};
use crate::support::FILL;

/// Ordinary locks are contended only on `a`, the one node with two sessions.
const ORDINARY_WAITS: &str = "SELECT 'a', pid FROM pg_locks WHERE NOT granted";
const ROW_WAITS: &str = "SELECT node, pid FROM ring.locks WHERE NOT granted";
const ROWS: &str = "SELECT number(id), doc FROM docs ORDER BY id";
/// How long a session may still be shown as waiting, once the other side has let it go on.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);
/// Most steps end within this, and so cost no look at the locks.
const USUAL_STEP: Duration = Duration::from_millis(2);

pub type Names = BTreeSet<&'static str>;

/// What followed from one step.
#[derive(Debug, Default, PartialEq)]
pub struct Turn {
    /// The result of each step that has ended since the last turn.
    pub ended: BTreeMap<&'static str, String>,
    pub waiting: Names,
}

struct Player {
    /// As the views of locks show it: the node and the process.
    process: String,
    steps: Sender<String>,
}

pub struct Side<'a> {
    cluster: &'a Cluster,
    players: BTreeMap<&'static str, Player>,
    results: Receiver<(&'static str, String)>,
    busy: Names,
    used: Names,
    watcher: Session,
    waits: String,
    first_rows: String,
}

impl<'a> Side<'a> {
    /// All sessions are on `a`, where `docs` is then an ordinary table.
    pub fn heap(cluster: &'a Cluster) -> Self {
        cluster.session("a").run(&format!(
            "CREATE SCHEMA heap; SET search_path = heap, public;
             CREATE TABLE docs (id uuid PRIMARY KEY, doc jsonb, expires_at timestamptz); {FILL}"
        ));
        Self::new(cluster, |_| "a", "heap, public", ORDINARY_WAITS.to_owned())
    }

    pub fn ring(cluster: &'a Cluster) -> Self {
        let waits = format!("{ORDINARY_WAITS} UNION {ROW_WAITS}");
        Self::new(cluster, |name| &name[..1], "public", waits)
    }

    fn new(cluster: &'a Cluster, node_of: fn(&str) -> &str, path: &str, waits: String) -> Self {
        // A scenario picks the victim of a deadlock by giving that session a short time-out.
        let connect = |node| {
            let mut session = cluster.session(node);
            session.run(&format!("SET search_path = {path}; SET deadlock_timeout = '1h'"));
            session
        };
        let (report, results) = mpsc::channel();
        let player = |name: &'static str| {
            let (mut session, report) = (connect(node_of(name)), report.clone());
            let process = session.show(&format!("SELECT '{}', pg_backend_pid()", node_of(name)));
            let (steps, queue) = mpsc::channel::<String>();
            thread::spawn(move || {
                queue.iter().try_for_each(|sql| {
                    let result = session.simple_query(&sql);
                    // An error comes before the abort that frees the transaction's locks.
                    if result.is_err() {
                        session.run("");
                    }
                    report.send((name, describe(&sql, result)))
                })
            });
            (name, Player { process, steps })
        };
        let (players, mut watcher) = (SESSIONS.map(player).into(), connect("a"));
        let (first_rows, (busy, used)) = (watcher.show(ROWS), Default::default());
        Self { cluster, players, results, busy, used, watcher, waits, first_rows }
    }

    pub fn can_play(&self, step: &Step) -> bool {
        self.busy.contains(step.session) == (step.kind == Kind::Cancel)
    }

    /// A commit returns before other nodes have freed its locks. So where the other side has shown
    /// who is `still_waiting` after this step, the rest are given time to end.
    pub fn play(&mut self, step: &Step, still_waiting: Option<&Names>) -> Turn {
        match step.kind {
            Kind::Cancel => self.cancel(step.session),
            Kind::MayWait | Kind::EndsByItself => self.send(step.session, &step.sql),
        }
        let mut due = still_waiting.map(|waiting| &self.busy - waiting).unwrap_or_default();
        due.extend((step.kind != Kind::MayWait).then_some(step.session));

        let (mut turn, deadline) = (Turn::default(), Instant::now() + RELEASE_PATIENCE);
        while !self.busy.is_disjoint(&due) && self.collect(&mut turn, deadline) {}
        eventually(&format!("each session ends or waits after {step}"), || {
            while !self.busy.is_empty() && self.collect(&mut turn, Instant::now() + USUAL_STEP) {}
            self.busy.is_empty() || self.all_wait()
        });
        Turn { waiting: self.busy.clone(), ..turn }
    }

    /// Ends all transactions, and returns the rows that they left. It then puts back the first ones.
    pub fn finish(&mut self) -> String {
        eventually("the sessions that wait are cancelled", || {
            self.busy.clone().into_iter().for_each(|name| self.cancel(name));
            while !self.busy.is_empty() && self.collect(&mut Turn::default(), Instant::now()) {}
            self.busy.is_empty()
        });
        for session in self.used.clone() {
            self.play(&Step { session, kind: Kind::EndsByItself, sql: "ROLLBACK".into() }, None);
        }
        self.used.clear();
        let rows = self.watcher.show(ROWS);
        if rows != self.first_rows {
            self.watcher.run(&format!("DELETE FROM docs; {FILL}"));
        }
        rows
    }

    fn send(&mut self, name: &'static str, sql: &str) {
        self.players[name].steps.send(sql.to_owned()).expect("the session's thread runs");
        self.busy.insert(name);
        self.used.insert(name);
    }

    fn cancel(&self, name: &str) {
        let (node, pid) = self.players[name].process.split_once('|').expect("two columns");
        self.cluster.client(node).run(&format!("SELECT pg_cancel_backend({pid})"));
    }

    /// Whether a step ended before the deadline.
    fn collect(&mut self, turn: &mut Turn, deadline: Instant) -> bool {
        let patience = deadline.saturating_duration_since(Instant::now());
        let Ok((name, result)) = self.results.recv_timeout(patience) else { return false };
        self.busy.remove(name);
        turn.ended.insert(name, result);
        true
    }

    fn all_wait(&mut self) -> bool {
        let waiters = self.watcher.show(&self.waits);
        self.busy.iter().all(|name| waiters.split(", ").any(|it| it == self.players[name].process))
    }
}

/// Each statement's rows and count, or the SQLSTATE. Rows are sorted unless the step orders them.
fn describe(sql: &str, result: Result<Vec<SimpleQueryMessage>, Error>) -> String {
    let messages = match result {
        Ok(messages) => messages,
        Err(error) => return format!("error {}", error.code().map_or("none", |it| it.code())),
    };
    let (mut statements, mut rows) = (Vec::new(), Vec::new());
    for message in messages {
        match message {
            SimpleQueryMessage::Row(row) => {
                let columns = (0..row.len()).map(|at| row.get(at).unwrap_or("null"));
                rows.push(Vec::from_iter(columns).join("|"));
            }
            SimpleQueryMessage::CommandComplete(count) => {
                if !sql.contains("ORDER BY") {
                    rows.sort();
                }
                statements.push(format!("{count} [{}]", std::mem::take(&mut rows).join(", ")));
            }
            _ => {}
        }
    }
    statements.join("; ")
}
