//! What an undo brings back, and what it leaves.

use pgrx_tests::Sql;

use super::{DOCS, SWEEP, UNDO, delete_user, node, put_docs, refer};
use crate::support::{skip_to_hour, tally, visible};

#[test]
fn undo_keeps_what_users_wrote_since_and_follows_its_transaction() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, "'docs', 'editor', 'users', 'unset'");
    refer(&mut a, "'docs', 'tags[]', 'users', 'pull'");
    let (owned, edited) = (r#"{"owner": 1}"#, r#"{"editor": 1}"#);
    put_docs(&mut a, &[owned, owned, edited, edited, r#"{"tags": [1, 2]}"#, owned]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 6);

    a.run(
        r#"SELECT ring.put('docs', u(1), '{"anew": 1}'), ring.delete('docs', u(2)),
                  ring.patch('docs', u(3), '{"editor": 2}'), ring.patch('docs', u(4), '{"n": 1}'),
                  ring.patch('docs', u(5), '{"tags": [2, 3]}')"#,
    );
    let swept = a.show(DOCS);
    a.run(&format!("BEGIN; {UNDO}; ROLLBACK"));
    assert_eq!(a.show(DOCS), swept);
    assert_eq!(a.show("SELECT count(undone_at) FROM ring.sweep_log"), "0");

    assert_eq!(a.show(&format!("BEGIN; {UNDO}; {UNDO}; COMMIT")), "3, 0");
    assert_eq!(
        a.show(DOCS),
        r#"1|{"anew": 1}, 3|{"editor": 2}, 4|{"n": 1, "editor": 1}, 5|{"tags": [1, 2, 3]}, 6|{"owner": 1}"#
    );
}

#[test]
fn undo_does_not_bring_back_what_a_user_deleted_since_even_after_a_purge() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#; 3]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 3);
    a.run("SELECT ring.put('docs', u(1), '{}')");
    a.run("SELECT ring.delete('docs', u(1)), ring.delete('docs', u(2))");
    tally(&mut a, "ring.purge('docs')", 3);

    assert_eq!(a.show(UNDO), "1");
    assert_eq!(a.show(&visible("docs")), "3");
}

#[test]
fn an_undo_that_is_rolled_back_spares_nothing() {
    let (cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show(&format!("BEGIN; {UNDO}; ROLLBACK")), "1");

    skip_to_hour(&cluster, 1);
    let mut a = cluster.session("a");
    put_docs(&mut a, &[r#"{"owner": 1}"#]);
    tally(&mut a, SWEEP, 1);
}

#[test]
fn an_entry_that_cannot_be_read_is_not_taken_for_absent() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    put_docs(&mut a, &[r#"{"owner": 1}"#; 2]);
    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 2);
    a.run(
        "DO $$ DECLARE heap text; BEGIN
             FOR heap IN SELECT tablename FROM pg_tables WHERE tablename LIKE 'copies%' LOOP
                 EXECUTE format('UPDATE ring_store.%I SET doc = doc - ''action''
                                 WHERE doc->>''id'' = u(1)::text', heap);
             END LOOP;
         END $$",
    );

    a.refuses("TABLE ring.sweep_log", "XX001", "sweep log");
    a.refuses(UNDO, "XX001", "sweep log");
    assert_eq!(a.show("SELECT ring.undo_sweep('docs', '-infinity', u(2))"), "1");
}
