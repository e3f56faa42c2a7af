//! Rows that are written without the executor leave a table and its indexes as SQL would.

use std::thread;

use pgrx_tests::{Sql, sql_id, sqlstate};

use crate::support::{await_sync, three_nodes};

const WRITES_PER_CLIENT: usize = 200;

#[test]
fn racing_writes_of_every_kind_and_size_leave_each_row_in_its_indexes() {
    let cluster = three_nodes();
    thread::scope(|scope| {
        for (seed, name) in (0..).zip(["a", "a", "b", "b", "c", "c"]) {
            let (mut client, mut rng) = (cluster.client(name), fastrand::Rng::with_seed(seed));
            client.run("SET ring.timeout = '1min'");
            scope.spawn(move || {
                for _ in 0..WRITES_PER_CLIENT {
                    let id = sql_id(&rng.u8(..8).to_string());
                    // From a row that stays on its page to one that is stored out of line.
                    let text = format!(
                        "(SELECT string_agg(md5(n::text), '') FROM generate_series(0, {}) n)",
                        rng.choice([0, 40, 400]).unwrap()
                    );
                    let doc = format!("jsonb_build_object('f{}', {text})", rng.u8(..3));
                    let result = client.batch_execute(&match rng.u8(..10) {
                        0..3 => format!("SELECT ring.put('docs', {id}, {doc})"),
                        3..7 => format!("SELECT ring.patch('docs', {id}, {doc})"),
                        7 => format!("SELECT ring.put('docs', {id}, {doc}, '1 day')"),
                        8 => format!("SELECT ring.increment('docs', {id}, 'n')"),
                        _ => format!("SELECT ring.delete('docs', {id})"),
                    });
                    assert!(result.is_ok() || sqlstate(&result) == Some("P0002"), "{result:?}");
                }
            });
        }
    });
    await_sync(&cluster);

    let check = "SELECT count(bt_index_check(indexrelid, heapallindexed => true)::text) > 0
                 FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid JOIN pg_am ON pg_am.oid = relam
                 WHERE relname LIKE 'copies%' AND amname = 'btree'";
    for name in cluster.names() {
        let mut client = cluster.client(name);
        client.run("CREATE EXTENSION amcheck");
        assert_eq!(client.show(check), "t");
        assert_eq!(
            client.show("SELECT count(*), count(DISTINCT id) FROM ring.local('docs')"),
            "8|8"
        );
    }
}
