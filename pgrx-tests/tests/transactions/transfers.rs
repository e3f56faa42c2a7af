//! Transfers between accounts neither make nor lose money, while nodes fail and slots move.
//!
//! Each also inserts its entry in a journal, under an id that its client knows. So in the end the
//! balances must fit the journal, and the journal must fit what the clients were told.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use pgrx_tests::{Cluster, ClusterBuilder, Fault, Session, Sql, eventually, random, sqlstate};
use postgres::Error;

use crate::support::*;

const ACCOUNTS: u32 = 12;
const OPENING_BALANCE: u32 = 100;
/// How many transfers must commit in each phase of a test.
const PHASE: usize = 10;

struct Bank {
    cluster: Cluster,
    last_number: AtomicU32,
    committed: Mutex<BTreeSet<u32>>,
    refused: Mutex<BTreeSet<u32>>,
}

impl Bank {
    fn open(plan: ClusterBuilder) -> Self {
        let cluster = with_rows(plan.setting("deadlock_timeout", "100ms"), &["docs", "journal"]);
        cluster.session("a").run(&format!(
            r#"SELECT ring.put('docs', u(i), '{{"n": {OPENING_BALANCE}}}') FROM generate_series(1, {ACCOUNTS}) i"#
        ));
        let (last_number, committed, refused) = Default::default();
        Self { cluster, last_number, committed, refused }
    }

    /// Its two rows come in either order, so some transfers form deadlocks.
    fn transfer(&self, session: &mut Session) -> Result<(), Error> {
        let (number, mut random) = (self.last_number.fetch_add(1, SeqCst) + 1, random());
        let [from, to] = [(); 2].map(|()| random.u32(1..=ACCOUNTS));
        let amount = random.i32(1..10);
        let (debit, credit) = (add(from, -amount), add(to, amount));
        let entry = format!(r#"{{"from": {from}, "to": {to}, "n": {amount}}}"#);
        let result = session.batch_execute(&format!(
            "{debit}; {credit}; INSERT INTO journal (id, doc) VALUES (u({number}), '{entry}')"
        ));
        let outcomes = match (&result, sqlstate(&result)) {
            (Ok(()), _) => &self.committed,
            (_, Some("40001" | "40P01" | "53000")) => &self.refused,
            _ => return result,
        };
        outcomes.lock().unwrap().insert(number);
        Ok(())
    }

    fn with_clients(&self, meanwhile: impl FnOnce()) {
        self.cluster.with_clients(&["a", "b", "c"], |_, session| self.transfer(session), meanwhile);
    }

    #[track_caller]
    fn await_progress(&self) {
        let count = || self.committed.lock().unwrap().len();
        let target = count() + PHASE;
        eventually("more transfers commit", || count() >= target);
    }

    fn audit(&self) {
        let mut a = self.cluster.session("a");
        a.comes_to_show("SELECT * FROM ring.locks", "");
        let total = "SELECT count(*), sum(n(doc)) FROM docs";
        assert_eq!(a.show(total), format!("{ACCOUNTS}|{}", ACCOUNTS * OPENING_BALANCE));
        assert_eq!(a.show(&misfits()), "", "these balances do not fit the journal");

        let entries: Vec<i32> = a.value("SELECT array_agg(number(id)) FROM journal");
        let entries = BTreeSet::from_iter(entries.into_iter().map(i32::cast_unsigned));
        assert_eq!(&*self.committed.lock().unwrap() - &entries, BTreeSet::new(), "these are lost");
        assert_eq!(
            &*self.refused.lock().unwrap() & &entries,
            BTreeSet::new(),
            "these were refused"
        );
    }
}

/// The query for the balances that do not fit the journal.
fn misfits() -> String {
    format!(
            "WITH moves AS MATERIALIZED (SELECT (doc->>'to')::int, n(doc) FROM journal
                               UNION ALL SELECT (doc->>'from')::int, -n(doc) FROM journal)
             SELECT number(id), doc FROM docs WHERE n(doc) <> {OPENING_BALANCE}
                 + (SELECT coalesce(sum(n), 0) FROM moves AS move (account, n) WHERE account = number(id))"
        )
}

#[test]
fn the_books_balance_while_each_node_fails_in_turn() {
    let bank = Bank::open(untended(3));
    bank.with_clients(|| {
        bank.await_progress();
        for (fault, node) in [(Fault::Killed, "a"), (Fault::Frozen, "b"), (Fault::Isolated, "c")] {
            bank.cluster.with_fault(fault, node, || bank.await_progress());
            bank.cluster.await_contact(&["a", "b", "c"]);
            bank.await_progress();
        }
    });
    bank.audit();
}

#[test]
fn a_statement_that_must_be_whole_finds_the_same_total_while_transfers_commit() {
    let bank = Bank::open(untended(3));
    let total = (ACCOUNTS * OPENING_BALANCE).to_string();
    let ids = Vec::from_iter((1..=ACCOUNTS).map(|account| format!("u({account})"))).join(", ");
    let queries = [
        "EXECUTE total".to_owned(),
        "BEGIN; DECLARE total CURSOR FOR SELECT sum(n(doc)) FROM docs; FETCH total; COMMIT".to_owned(),
        "SELECT sum(n(doc)) FROM docs".to_owned(),
        format!("SELECT sum(n(doc)) FROM docs WHERE id IN ({ids})"),
        "SELECT (SELECT n(doc) FROM docs WHERE id = u(1)) + (SELECT sum(n(doc)) FROM docs WHERE id > u(1))".into(),
    ];
    let mut auditors = Vec::from_iter(everywhere(&bank.cluster));
    auditors.iter_mut().for_each(|it| {
        it.run("SET ring.require_whole_reads = on; PREPARE total AS SELECT sum(n(doc)) FROM docs")
    });
    bank.with_clients(|| {
        eventually("many transfers commit", || {
            for auditor in &mut auditors {
                for query in queries.iter().cycle().take(30) {
                    assert_eq!(auditor.show(query), total, "{query}");
                }
                assert_eq!(auditor.value::<i64>("SELECT sum(n(doc)) FROM docs").to_string(), total);
                auditor.run("BEGIN ISOLATION LEVEL REPEATABLE READ");
                auditor.run("SELECT FROM docs, journal LIMIT 1");
                let balance = |it| format!("SELECT n(doc)::bigint FROM docs WHERE id = u({it})");
                let each = (1..=ACCOUNTS).map(|it| auditor.value::<i64>(&balance(it)));
                assert_eq!(each.sum::<i64>().to_string(), total);
                assert_eq!(auditor.show(&misfits()), "");
                auditor.run("COMMIT");
            }
            bank.committed.lock().unwrap().len() >= 10 * PHASE
        });
    });
    bank.audit();
}

/// With two copies on three nodes, a transfer spans several sets of replicas.
#[test]
fn the_books_balance_while_the_number_of_copies_changes() {
    let bank = Bank::open(untended(3));
    bank.with_clients(|| {
        for copies in [2, 3] {
            change_copies(&bank.cluster, copies, || ());
            bank.await_progress();
        }
    });
    bank.audit();
}

#[test]
fn the_books_balance_while_a_node_leaves_and_joins() {
    let bank = Bank::open(untended(4));
    bank.with_clients(|| {
        bank.await_progress();
        bank.cluster.session("d").run("SELECT ring.leave()");
        bank.await_progress();
        await_no_job(&mut bank.cluster.session("a"));
        bank.cluster.join("d", "a").unwrap();
        bank.await_progress();
    });
    bank.audit();
}
