//! Whatever pg_ring is busy with, a database, the extension or the server can go, and no worker stays.
//!
//! The work in each test would never end by itself, so an ending that waited for it would fail.

use pgrx_tests::tending::{copies_table, start, untended};
use pgrx_tests::{Cluster, Session, Sql};
use postgres::NoTls;

const WORKERS: &str = "SELECT backend_type FROM pg_stat_activity
                       WHERE backend_type ~ '^pg_ring (keeper|index|migration)' ORDER BY 1";

/// What node a is doing when the end comes.
#[derive(Clone, Copy)]
enum Work {
    /// It sends a frozen peer more than the sockets hold, and would wait an hour for an answer.
    FrozenPeer,
    Index,
    Migration,
}

fn busy_cluster(work: Work) -> Cluster {
    let cluster = start(untended(3).setting("ring.timeout", "1h"), &["docs"]);
    let mut a = cluster.session("a");
    a.at("all").run(r#"SELECT ring.put('docs', u(1), '{"n": 1}')"#);
    match work {
        Work::FrozenPeer => {
            // Opens the connection for large writes. One that is still opening would time out.
            a.run(
                "SELECT ring.patch('docs', u(1), jsonb_build_object('text', repeat('x', 100000)))",
            );
            cluster.freeze("c");
            a.at("quorum");
            a.run("SELECT ring.put('docs', jsonb_build_object('text', repeat('x', 12000000)))");
            a.comes_to_show("SELECT backlog FROM ring.nodes WHERE name = 'c'", "1");
        }
        Work::Index => begin_endless_build(&mut a),
        Work::Migration => {
            a.run(
                "CREATE FUNCTION spin() RETURNS jsonb LANGUAGE plpgsql AS $$ BEGIN
                     PERFORM pg_advisory_lock(1);
                     LOOP END LOOP;
                 END $$",
            );
            a.run("SELECT ring.migrate('docs', 'spin()')");
            a.comes_to_show("SELECT count(*) FROM pg_locks WHERE objid = 1 AND objsubid = 1", "1");
        }
    }
    cluster
}

/// It computes and never sleeps, as on a very large table. Only a holds the row that it is stuck on.
fn begin_endless_build(a: &mut Session) {
    let copies = copies_table(a, "docs");
    a.run(&format!("UPDATE {copies} SET doc = jsonb_build_object('text', repeat('a', 2001))"));
    // It tries every way to halve an odd length. Unlike a path with many results, that takes no memory.
    let never_true = r#"$.text ? (@ like_regex "^(a*)(a*)(a*)(a*)(a*)\\1\\2\\3\\4\\5\\Z")"#;
    a.run(&format!("SELECT ring.create_index('docs', 'slow', $d$((doc @? '{never_true}'))$d$)"));
    a.comes_to_show(
        "SELECT phase FROM pg_stat_progress_create_index",
        "building index: scanning table",
    );
}

/// Runs a statement that removes pg_ring from a, and checks that a has let go of its peers too.
fn remove(cluster: &Cluster, from_database: &str, statement: &str) {
    let connect = |database| cluster.server("a").config().dbname(database).connect(NoTls).unwrap();
    let session = Session::new(connect(from_database)).unwrap();
    let (mut a, result) = session.start(statement).finish();
    result.unwrap();
    a.comes_to_show(WORKERS, "");
    let from_a = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'a'";
    cluster.client("b").comes_to_show(from_a, "0");
}

fn drop_database(work: Work) {
    remove(&busy_cluster(work), "template1", "DROP DATABASE postgres");
}

fn drop_extension(work: Work) {
    remove(&busy_cluster(work), "postgres", "DROP EXTENSION pg_ring CASCADE");
}

fn fast_stop(work: Work) {
    let cluster = busy_cluster(work);
    // A postmaster exits only after all its children.
    cluster.stop("a");
    assert!(cluster.server("a").log().contains("database system is shut down"));
    assert_resumes(&cluster, work);
}

fn killed_postmaster(work: Work) {
    let cluster = busy_cluster(work);
    cluster.server("a").kill_postmaster();
    assert_resumes(&cluster, work);
}

fn assert_resumes(cluster: &Cluster, work: Work) {
    cluster.start_node("a");
    let mut a = cluster.client("a");
    match work {
        Work::FrozenPeer => {
            cluster.thaw("c");
            cluster.client("c").comes_to_show("SELECT count(*) FROM ring.local('docs')", "2");
        }
        Work::Index => a.comes_to_show(WORKERS, "pg_ring index, pg_ring keeper"),
        Work::Migration => a.comes_to_show(WORKERS, "pg_ring keeper, pg_ring migration"),
    }
}

macro_rules! during_each_work {
    ($($name:ident: $ending:ident),+) => {
        $(mod $name {
            use super::{Work, $ending};

            #[test]
            fn while_a_peer_is_frozen() {
                $ending(Work::FrozenPeer);
            }

            #[test]
            fn while_an_index_is_built() {
                $ending(Work::Index);
            }

            #[test]
            fn while_a_migration_runs() {
                $ending(Work::Migration);
            }
        })+
    };
}

during_each_work!(
    dropping_the_database_leaves_no_worker: drop_database,
    dropping_the_extension_leaves_no_worker: drop_extension,
    a_fast_stop_leaves_no_worker: fast_stop,
    a_killed_postmaster_leaves_no_worker: killed_postmaster
);
