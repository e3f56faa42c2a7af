//! The ways in which programs use a table, from several nodes at once. Each would lose writes if
//! statements took no locks.

use std::collections::BTreeSet;
use std::sync::Barrier;
use std::thread;

use pgrx_tests::{Cluster, Session, Sql, sqlstate};

use crate::support::*;

const CLIENTS: usize = 6;

struct Crowd(Vec<Session>);

impl Crowd {
    fn on(cluster: &Cluster, nodes: &[&str]) -> Self {
        Self(nodes.iter().cycle().take(CLIENTS).map(|node| cluster.session(node)).collect())
    }

    /// All clients begin at once. Each is given its number.
    fn race<T: Send>(&mut self, work: impl Fn(usize, &mut Session) -> T + Sync) -> Vec<T> {
        let (start, work) = (&Barrier::new(CLIENTS), &work);
        thread::scope(|scope| {
            let spawn = |(number, session)| {
                scope.spawn(move || {
                    start.wait();
                    work(number, session)
                })
            };
            let clients = Vec::from_iter(self.0.iter_mut().enumerate().map(spawn));
            clients.into_iter().map(|client| client.join().unwrap()).collect()
        })
    }

    /// Shares out `times` runs of a statement, and returns the rows of those that gave any, sorted.
    fn repeat(&mut self, times: usize, statement: &str) -> Vec<u32> {
        let results = self.race(|_, session| {
            Vec::from_iter((0..times / CLIENTS).map(|_| retrying(session, statement).unwrap()))
        });
        let results = results.into_iter().flatten().filter(|row| !row.is_empty());
        let mut numbers = Vec::from_iter(results.map(|row| row.parse().unwrap()));
        numbers.sort_unstable();
        numbers
    }

    fn put(&mut self, id: u32, doc: &str) {
        retrying(&mut self.0[0], &format!("SELECT ring.put('docs', u({id}), '{doc}')")).unwrap();
    }

    #[track_caller]
    fn assert_all_read(&mut self, id: u32, doc: &str) {
        for session in &mut self.0 {
            assert_eq!(session.show(&format!("SELECT doc FROM docs WHERE id = u({id})")), doc);
        }
    }
}

fn every_update_counts(crowd: &mut Crowd) {
    crowd.put(1, r#"{"n": 0}"#);
    let returned = crowd.repeat(240, &format!("{} RETURNING n(doc)", add(1, 1)));
    assert_eq!(returned, Vec::from_iter(1..=240));
    crowd.assert_all_read(1, r#"{"n": 240}"#);
}

fn no_more_is_sold_than_is_in_stock(crowd: &mut Crowd) {
    crowd.put(1, r#"{"n": 10}"#);
    let left = crowd.repeat(30, &format!("{} AND n(doc) > 0 RETURNING n(doc)", add(1, -1)));
    assert_eq!(left, Vec::from_iter(0..10));
    crowd.assert_all_read(1, r#"{"n": 0}"#);
}

fn one_insert_of_an_id_wins(crowd: &mut Crowd) {
    for id in 100..105 {
        let results = crowd.race(|client, session| {
            let insert =
                format!(r#"INSERT INTO docs (id, doc) VALUES (u({id}), '{{"n": {client}}}')"#);
            retrying(session, &insert)
        });
        let losers = results.iter().filter(|result| sqlstate(result) == Some("23505"));
        assert_eq!(losers.count(), CLIENTS - 1, "{results:?}");
        let winner = results.iter().position(Result::is_ok).expect("a winner");
        crowd.assert_all_read(id, &format!(r#"{{"n": {winner}}}"#));
    }
}

fn edits_of_different_paths_all_stay(crowd: &mut Crowd) {
    crowd.put(1, r#"{"addr": {}}"#);
    crowd.race(|client, session| {
        let edit = format!("UPDATE docs SET doc['addr']['f{client}'] = '{client}' WHERE id = u(1)");
        retrying(session, &edit).unwrap()
    });
    let fields = Vec::from_iter((0..CLIENTS).map(|client| format!(r#""f{client}": {client}"#)));
    crowd.assert_all_read(1, &format!(r#"{{"addr": {{{}}}}}"#, fields.join(", ")));
}

fn put_if_overwrites_no_increment(crowd: &mut Crowd) {
    const SWAP: &str =
        "SELECT ring.put_if('docs', u(1), doc || jsonb_build_object('n', n(doc) + 1), version)
                        FROM ring.get_versioned('docs', u(1))";
    crowd.put(1, r#"{"n": 0, "views": 0}"#);
    let swaps = crowd.race(|client, session| match client {
        // Among so many increments most conditions fail, which is as it should be.
        0 => (0..30).filter(|_| has_swapped(session, SWAP)).count(),
        _ => {
            let increment = "SELECT ring.increment('docs', u(1), 'views')";
            (0..200 / (CLIENTS - 1)).for_each(|_| drop(retrying(session, increment).unwrap()));
            0
        }
    });
    retrying(&mut crowd.0[0], SWAP).unwrap();
    crowd.assert_all_read(1, &format!(r#"{{"n": {}, "views": 200}}"#, swaps[0] + 1));
}

fn has_swapped(session: &mut Session, swap: &str) -> bool {
    let result = session.batch_execute(swap);
    assert!(result.is_ok() || sqlstate(&result) == Some("40001"), "{result:?}");
    result.is_ok()
}

fn a_queue_hands_out_each_job_once(crowd: &mut Crowd) {
    const JOBS: u32 = 60;
    const TAKE: &str = r#"UPDATE jobs SET doc['state'] = '"taken"'
        WHERE id = (SELECT id FROM jobs WHERE doc->>'state' = 'new'
                    ORDER BY n(doc) LIMIT 1 FOR UPDATE SKIP LOCKED)
        RETURNING n(doc)"#;
    crowd.0[0].run(&format!(
        "INSERT INTO jobs (doc) SELECT jsonb_build_object('n', n, 'state', 'new') FROM generate_series(1, {JOBS}) n"
    ));
    let taken = crowd.race(|_, session| {
        let takes = std::iter::repeat_with(|| retrying(session, TAKE).unwrap());
        Vec::from_iter(takes.map_while(|job| job.parse::<u32>().ok()))
    });
    let taken = taken.concat();
    assert_eq!(taken.len(), JOBS as usize, "{taken:?}");
    assert_eq!(BTreeSet::from_iter(taken), BTreeSet::from_iter(1..=JOBS));
}

fn assert_nothing_is_lost(mut crowd: Crowd) {
    every_update_counts(&mut crowd);
    no_more_is_sold_than_is_in_stock(&mut crowd);
    one_insert_of_an_id_wins(&mut crowd);
    edits_of_different_paths_all_stay(&mut crowd);
    put_if_overwrites_no_increment(&mut crowd);
    a_queue_hands_out_each_job_once(&mut crowd);
}

#[test]
fn nothing_is_lost_with_all_nodes_up() {
    let cluster = with_rows(untended(3).without_proxies(), &["docs", "jobs"]);
    assert_nothing_is_lost(Crowd::on(&cluster, &cluster.names()));
}

#[test]
fn nothing_is_lost_with_the_node_down_that_kept_the_locks() {
    let cluster = with_rows(untended(3).without_proxies(), &["docs", "jobs"]);
    let [manager, others @ ..] = manager_and_others(&cluster);
    cluster.kill(manager);
    assert_nothing_is_lost(Crowd::on(&cluster, &others));
}
