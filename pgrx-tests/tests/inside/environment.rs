//! What the server's environment must not change.

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Sql, assert_sqlstate};

#[test]
fn no_backtrace_reaches_a_client() {
    let plan =
        untended(1).environment("RUST_BACKTRACE", "1").environment("RUST_LIB_BACKTRACE", "1");
    let cluster = start(plan, &["docs"]);
    let mut a = cluster.session("a");
    // PostgreSQL's own errors, on their way through Rust.
    for (statement, sqlstate) in [
        ("SELECT ring.create_collection('nowhere.docs')", "3F000"),
        ("SET ROLE ring_monitor; SELECT ring.get('docs', u(1))", "42501"),
    ] {
        assert_eq!(assert_sqlstate(a.batch_execute(statement), sqlstate).detail(), None);
    }

    a.run("CREATE TABLE seen (value text); COPY seen FROM PROGRAM 'echo $RUST_LIB_BACKTRACE'");
    assert_eq!(a.show("TABLE seen"), "1", "the server's own programs must still get it");
}
