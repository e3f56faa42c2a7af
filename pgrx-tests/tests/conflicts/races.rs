//! Of the `put_if` calls that expect one version, exactly one wins.

use std::sync::Barrier;
use std::thread;

use pgrx_tests::{Cluster, Session, Sql, assert_sqlstate};

use crate::support::*;

const NAMES_PER_ROUND: usize = 8;

fn with_users() -> Cluster {
    let cluster = start(untended(3), &["users, key => '{login}'"]);
    for mut session in everywhere(&cluster) {
        session.run("CREATE TABLE welcomed (login text, client int)");
    }
    cluster
}

fn id_of(login: &str) -> String {
    format!(r#"ring.id_for('users', '{{"login": "{login}"}}')"#)
}

/// All clients claim the name at once. Returns the number of the only one that got it.
fn race(clients: &mut [Session], login: &str) -> usize {
    let start = &Barrier::new(clients.len());
    let claim = |number: usize, client: &mut Session| {
        client.run(&format!("BEGIN; INSERT INTO welcomed VALUES ('{login}', {number})"));
        start.wait();
        let result = client.batch_execute(&format!(
            r#"SELECT ring.put_if('users', {}, '{{"login": "{login}", "client": {number}}}', NULL);
               COMMIT"#,
            id_of(login)
        ));
        let has_won = result.is_ok();
        if !has_won {
            assert_sqlstate(result, "40001");
            client.run("ROLLBACK");
        }
        has_won.then_some(number)
    };
    let winners: Vec<usize> = thread::scope(|scope| {
        let spawn = |(number, client)| scope.spawn(move || claim(number, client));
        let threads: Vec<_> = clients.iter_mut().enumerate().map(spawn).collect();
        threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(winners.len(), 1, "{login} went to {winners:?}");
    winners[0]
}

/// Races for several names, with a client on each of `nodes`.
fn assert_one_winner_each(cluster: &Cluster, nodes: &[&str], prefix: &str) {
    let mut clients: Vec<Session> = nodes.iter().map(|name| cluster.session(name)).collect();
    for login in (0..NAMES_PER_ROUND).map(|number| format!("{prefix}{number}")) {
        let winner = race(&mut clients, &login);
        let id = id_of(&login);
        for (client, node) in clients.iter_mut().zip(nodes) {
            let held = format!("SELECT doc->'client' FROM ring.local('users') WHERE id = {id}");
            assert!([String::new(), winner.to_string()].contains(&client.show(&held)), "on {node}");
            let read = client.show(&format!("SELECT ring.get('users', {id})->'client'"));
            assert_eq!(read, winner.to_string());
            let welcomed =
                client.show(&format!("SELECT client FROM welcomed WHERE login = '{login}'"));
            assert_eq!(welcomed, if *node == nodes[winner] { read } else { String::new() });
        }
    }
}

#[test]
fn one_of_many_clients_gets_a_user_name_even_with_a_node_down() {
    let cluster = with_users();
    assert_one_winner_each(&cluster, &["a", "b", "c"].repeat(5), "ada");
    cluster.kill("c");
    assert_one_winner_each(&cluster, &["a", "b"].repeat(7), "grace");
}

#[test]
fn one_of_many_clients_gets_a_user_name_at_feature_level_1() {
    let cluster = with_users();
    let _level = hold_at_feature_level_1(&cluster);
    assert_one_winner_each(&cluster, &["a", "b", "c"].repeat(3), "ada");
}

#[test]
fn of_two_calls_that_split_the_replicas_one_wins_and_the_other_is_never_seen() {
    let cluster = with_users();
    cluster.refuse("a", "c");
    cluster.refuse("c", "a");
    assert_one_winner_each(&cluster, &["a", "c"], "ada");

    let all = "SELECT doc FROM ring.local('users') ORDER BY id";
    let winners = cluster.session("a").show(all);
    cluster.heal();
    let mut b = cluster.session("b");
    await_sync(&mut b);
    b.run("SELECT ring.repair()");
    assert_on_each_node(&cluster, all, &winners);
}

#[test]
fn a_call_whose_coordinator_dies_in_its_commit_is_settled_before_the_next_is_judged() {
    let (cluster, a) = holding(3, "{}");
    let staged = cluster.hold_at("a", "commit-staged");
    let call = a.start(&put_if(2, r#"{"by": "a"}"#, "NULL"));
    staged.await_arrival();
    cluster.kill("a");
    assert!(call.finish().1.is_err());

    // It has won only if both of the others had staged it.
    let mut b = cluster.session("b");
    let result = b.batch_execute(&put_if(2, r#"{"by": "b"}"#, "NULL"));
    let winner = if result.is_ok() { "b" } else { "a" };
    if result.is_err() {
        assert!(assert_sqlstate(result, "40001").message().contains("already exists"));
    }
    staged.release();
    cluster.start_node("a");
    cluster.await_contact(&cluster.names());
    assert_on_each_node(&cluster, &format!("{}->>'by'", get(2)), winner);
}

#[test]
fn on_a_healthy_cluster_every_rival_learns_whether_it_won() {
    const WINS_EACH: usize = 20;
    let (cluster, mut a) = holding(3, r#"{"n": 0}"#);
    let add_one =
        "SELECT ring.put_if('docs', u(1), jsonb_build_object('n', (doc->'n')::int + 1), version)
                   FROM ring.get_versioned('docs', u(1))";
    let nodes = ["a", "b", "c"].repeat(3);
    thread::scope(|scope| {
        for mut client in nodes.iter().map(|name| cluster.session(name)) {
            scope.spawn(move || {
                client.run("SET ring.timeout = '60s'");
                for _ in 0..WINS_EACH {
                    while let lost @ Err(_) = client.batch_execute(add_one) {
                        assert_sqlstate(lost, "40001");
                    }
                }
            });
        }
    });
    assert_eq!(a.show(&format!("{}->'n'", get(1))), (nodes.len() * WINS_EACH).to_string());
}

#[test]
fn a_call_needs_a_quorum_whatever_the_level() {
    let (cluster, mut a) = holding(3, "{}");
    cluster.kill("b");
    cluster.kill("c");
    for level in ["any", "one"] {
        a.at(level).refuses(&put_if(2, "{}", "NULL"), "53000", "docs");
    }
    assert_eq!(a.show(&own_copy(2)), "");

    cluster.start_node("b");
    cluster.await_contact(&["a", "b"]);
    a.at("all").refuses(&put_if(2, r#"{"at": "all"}"#, "NULL"), "53000", "docs");
    a.at("any").run(&put_if(2, r#"{"at": "any"}"#, "NULL"));
    let staged_or_merged =
        format!("SELECT EXISTS (SELECT FROM ring_store.staged_parts) OR EXISTS ({})", own_copy(2));
    let mut b = cluster.session("b");
    assert_eq!(b.show(&staged_or_merged), "t");
    b.comes_to_show(&own_copy(2), r#"{"at": "any"}"#);
}
