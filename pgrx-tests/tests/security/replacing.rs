//! A role that may only add documents can replace none.

use std::io::Write;

use pgrx_tests::tending::{start, untended};
use pgrx_tests::{Sql, assert_sqlstate};

#[test]
fn an_insert_that_may_replace_a_document_needs_update_too() {
    let collections =
        ["docs, on_duplicate => 'replace'", "keyed, key => '{k}', on_duplicate => 'replace'"];
    let cluster = start(untended(1), &collections);
    let mut a = cluster.session("a");
    a.run(
        r#"CREATE ROLE app; CREATE ROLE viewer; GRANT INSERT ON docs, keyed TO app;
           CREATE VIEW apps AS TABLE keyed; ALTER VIEW apps OWNER TO app;
           CREATE VIEW trusted AS TABLE keyed; GRANT INSERT ON trusted TO viewer;
           CREATE TABLE lines AS SELECT 1::bigint AS number, '{"k": 1}' AS line;
           GRANT SELECT ON lines TO app"#,
    );
    let through = |view| format!(r#"INSERT INTO {view} (doc) VALUES ('{{"k": 1}}')"#);
    let replacing = [
        "INSERT INTO docs VALUES (u(1), '{}')",
        &through("keyed"),
        r#"SELECT ring.put('keyed', '{"k": 1}')"#,
        "SELECT ring.put('docs', u(1), '{}')",
        "SELECT ring.import_lines('keyed', 'lines')",
    ];
    let copy = |client: &mut postgres::Client| {
        let mut rows = client.copy_in("COPY keyed (doc) FROM STDIN")?;
        rows.write_all(br#"{"k": 1}"#).unwrap();
        rows.finish()
    };

    // Through a view, the privileges of its owner count.
    a.refuses(&through("apps"), "42501", "keyed");
    a.run(&format!("SET ROLE viewer; {}", through("trusted")));

    a.run("SET ROLE app");
    replacing.iter().for_each(|statement| a.refuses(statement, "42501", "permission denied"));
    assert_sqlstate(copy(&mut a), "42501");
    a.run("INSERT INTO docs (doc) VALUES ('{}')");
    a.run(&format!("{} ON CONFLICT DO NOTHING", through("keyed")));

    a.run("RESET ROLE; GRANT UPDATE ON docs, keyed TO app; SET ROLE app");
    replacing.iter().for_each(|statement| a.run(statement));
    assert_eq!(copy(&mut a).unwrap(), 1);
}
