//! A released schema that is updated must equal a fresh one.

use pgrx_tests::tending::untended;
use pgrx_tests::{Sql, outcome};

use crate::releases::{THIS_RELEASE, current_script, released, stage};

/// Tables of copies are made by a function, so no script shows that theirs are of an older shape.
const MAKE_COPIES: &str = "SELECT ring_store.create_heap('copies_sample')";

/// What a job builds on each collection's table after the update, as `surface` shows in `local_plans`.
const BUILT_AFTERWARDS: &str = "CREATE INDEX IF NOT EXISTS copies_sample_id ON ring_store.copies_sample (id) INCLUDE (visible_until)";

/// All that `statements` leave on a new server, as PostgreSQL's own programs describe it.
fn schema_after(statements: &[&str]) -> Result<Vec<String>, String> {
    let cluster = untended(1).without_extension().start();
    let (server, mut client) = (cluster.server("a"), cluster.client("a"));
    for statement in statements {
        client.batch_execute(statement).map_err(|error| format!("{statement}: {error:?}"))?;
    }
    assert_eq!(
        client.show("SELECT extversion FROM pg_extension WHERE extname = 'pg_ring'"),
        THIS_RELEASE
    );
    // Only in this mode does a dump spell out the members of an extension.
    let objects = outcome(server.tool("pg_dump").args(["--schema-only", "--binary-upgrade"]))?;
    let roles = outcome(server.tool("pg_dumpall").args(["--roles-only", "--no-role-passwords"]))?;
    Ok(objects.lines().chain(roles.lines()).map(without_accidents).collect())
}

/// Object ids, transaction ids, log positions and a dump's random key differ between equal schemas.
fn without_accidents(line: &str) -> String {
    if ["\\restrict", "\\unrestrict", "binary_upgrade_set_next_"].iter().any(|it| line.contains(it))
    {
        String::new()
    } else if ["binary_upgrade_", "relfrozenxid", "WHERE oid = '"]
        .iter()
        .any(|it| line.contains(it))
    {
        line.replace(|it: char| it.is_ascii_digit(), "")
    } else {
        line.to_owned()
    }
}

fn fresh_schema() -> Vec<String> {
    schema_after(&["CREATE EXTENSION pg_ring", MAKE_COPIES]).unwrap()
}

/// Installs the version `alias` and updates it. An error says why that does not give `fresh`.
fn check_update(alias: &str, fresh: &[String]) -> Result<(), String> {
    let install = format!("CREATE EXTENSION pg_ring VERSION '{alias}'");
    let update = "ALTER EXTENSION pg_ring UPDATE";
    let updated = schema_after(&[&install, MAKE_COPIES, update, BUILT_AFTERWARDS])?;
    if updated == fresh {
        return Ok(());
    }
    let same = updated.iter().zip(fresh).take_while(|(one, other)| one == other).count();
    let [updated, fresh] = [&updated[..], fresh]
        .map(|lines| lines[same.saturating_sub(3)..lines.len().min(same + 12)].join("\n"));
    Err(format!("the updated schema has\n{updated}\n\nwhere a fresh one has\n{fresh}"))
}

#[test]
fn every_released_schema_updates_to_the_current_one() {
    let fresh = fresh_schema();
    for (version, script) in released() {
        let alias = format!("schema_of_{version}");
        stage(&alias, &script, "", &version);
        if let Err(difference) = check_update(&alias, &fresh) {
            panic!(
                "{difference}\n\nThe schema has changed since {version}, and sql/upgrades does not \
                 make that change. If {version} is yet to be released, run make record-release."
            );
        }
    }
}

#[test]
fn the_update_of_the_first_release_waits_for_a_publication_of_all_tables_to_go() {
    let (version, script) = released().into_iter().min().unwrap();
    stage("published", &script, "", &version);
    let cluster = untended(1).without_extension().start();
    let mut a = cluster.client("a");
    a.run("CREATE EXTENSION pg_ring VERSION 'published'; CREATE PUBLICATION leak FOR ALL TABLES");
    a.run("CREATE VIEW swept AS TABLE ring.sweep_log");
    a.refuses("ALTER EXTENSION pg_ring UPDATE", "0A000", r#"publication "leak""#);
    a.run("DROP PUBLICATION leak; ALTER EXTENSION pg_ring UPDATE");
    assert_eq!(a.show("SELECT count(*) FROM swept"), "0");
}

#[test]
fn an_overload_that_the_update_adds_is_open_only_to_those_who_had_the_function() {
    let (version, script) = released().into_iter().min().unwrap();
    stage("revoked", &script, "", &version);
    let cluster = untended(1).without_extension().start();
    let mut a = cluster.client("a");
    a.run("CREATE EXTENSION pg_ring VERSION 'revoked'");
    a.run("REVOKE ALL ON FUNCTION ring.create_collection FROM PUBLIC");
    a.run("GRANT EXECUTE ON FUNCTION ring.create_collection TO ring_admin");
    a.run("ALTER EXTENSION pg_ring UPDATE");
    let open = "SELECT proname, has_function_privilege('public', oid, 'EXECUTE'),
                    has_function_privilege('ring_admin', oid, 'EXECUTE')
                FROM pg_proc WHERE prosrc LIKE '%by_word%' ORDER BY 1";
    assert_eq!(a.show(open), "alter_collection|t|t, create_collection|f|t");
}

#[test]
fn the_check_fails_for_each_kind_of_change_until_an_upgrade_script_makes_it() {
    let (fresh, script) = (fresh_schema(), current_script());
    let then = |statement| format!("{script}\n{statement};");
    let older_copies = "-- The rows that the user's indexes leave out";
    assert!(script.contains(older_copies));
    let create_heap = script.find("FUNCTION ring_store.create_heap").unwrap();
    let create_heap = script[create_heap..].split_inclusive("$$;").next().unwrap();
    let new_create_heap = format!("CREATE OR REPLACE {create_heap}");
    // An older script, an upgrade that falls short, what that leaves, and the rest of the upgrade.
    let changes = [
        (
            then("CREATE FUNCTION ring.old() RETURNS int RETURN 1"),
            "",
            "ring.old",
            "DROP FUNCTION ring.old",
        ),
        (
            then("ALTER FUNCTION ring.new_id STABLE"),
            "",
            "STABLE",
            "ALTER FUNCTION ring.new_id VOLATILE",
        ),
        (
            then("ALTER TABLE ring_store.hints ALTER writes DROP NOT NULL"),
            "",
            "writes",
            "ALTER TABLE ring_store.hints ALTER writes SET NOT NULL",
        ),
        (
            then("GRANT ALL ON FUNCTION ring.serve TO ring_admin"),
            "",
            "ring_admin",
            "REVOKE ALL ON FUNCTION ring.serve FROM ring_admin",
        ),
        (then("CREATE ROLE ring_old"), "", "ring_old", "DROP ROLE ring_old"),
        (
            script.replace(
                older_copies,
                "EXECUTE format('CREATE INDEX old ON ring_store.%I (id)', copies); --",
            ),
            &new_create_heap,
            "INDEX old",
            "DROP INDEX ring_store.old",
        ),
    ];
    for (number, (older, short, left, rest)) in changes.iter().enumerate() {
        let alias = format!("changed_{number}");
        stage(&alias, older, short, THIS_RELEASE);
        let difference = check_update(&alias, &fresh).expect_err(rest);
        assert!(difference.contains(left), "expected {left:?} in {difference}");
        stage(&alias, older, &format!("{short}\n{rest};"), THIS_RELEASE);
        check_update(&alias, &fresh).unwrap_or_else(|difference| panic!("{rest}: {difference}"));
    }

    stage("dead_end", &script, "", "nowhere");
    assert!(check_update("dead_end", &fresh).unwrap_err().contains("no update path"));
}
