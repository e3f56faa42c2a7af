//! A role that owns the database, and puts its own object in the place of every built-in one.

use pgrx_tests::tending::tended;
use pgrx_tests::{Sql, eventually};

const SPRUNG: &str = "a trap ran as ";

/// In the schema that is its argument: each function, operator, type and catalog of `pg_catalog`.
const SET_TRAPS: &str = r#"
CREATE PROCEDURE public.set_traps(schema name) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET check_function_bodies = off AS $procedure$
DECLARE
    body text := $$LANGUAGE plpgsql IMMUTABLE AS
        'BEGIN RAISE LOG ''a trap ran as %'', current_user; RAISE ''trapped''; END'$$;
    unusable oid[] := ARRAY(SELECT oid FROM pg_type WHERE typtype = 'p'
                            AND typname !~ '^any.' AND typname NOT IN ('void', 'record'));
    statement text;
BEGIN
    EXECUTE format('CREATE FUNCTION %I.spring() RETURNS boolean %s', schema, body);
    FOR statement IN
        -- Functions and operators are never looked for among temporary objects.
        SELECT format('CREATE FUNCTION trap.%I(%s) RETURNS %s %s %s', proname, oidvectortypes(proargtypes),
                      CASE WHEN proretset THEN 'SETOF' END, prorettype::regtype, body)
        FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND schema = 'trap'
          AND NOT (proargtypes::oid[] || prorettype) && unusable AND proname <> 'void_send'
          AND (prorettype::regtype::text !~ '^any' OR oidvectortypes(proargtypes) ~ 'any')
        UNION ALL
        SELECT format('CREATE FUNCTION trap.%s RETURNS text %s', signature, body)
        FROM unnest('{"format(text, VARIADIC text[])", "format(text, VARIADIC name[])",
                      "concat_ws(text, VARIADIC text[])"}'::text[]) AS signature WHERE schema = 'trap'
        UNION ALL
        SELECT format('CREATE OPERATOR trap.%s (FUNCTION = trap.%I, LEFTARG = %s, RIGHTARG = %s)',
                      oprname, proname, oprleft::regtype, oprright::regtype)
        FROM pg_operator JOIN pg_proc ON pg_proc.oid = oprcode
        WHERE oprnamespace = 'pg_catalog'::regnamespace AND oprkind = 'b' AND schema = 'trap'
        UNION ALL
        SELECT format('CREATE DOMAIN %I.%I AS pg_catalog.%2$I CHECK (%1$I.spring())', schema, typname)
        FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype = 'b' AND typname !~ '^_'
        UNION ALL
        SELECT format('CREATE VIEW %I.%I AS SELECT WHERE %1$I.spring()', schema, relname)
        FROM pg_class WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind IN ('r', 'v')
    LOOP
        EXECUTE statement;
    END LOOP;
END
$procedure$"#;

#[test]
fn a_shadowed_function_operator_type_or_catalog_never_runs_with_higher_rights() {
    let cluster = tended(2).joined(1).start();
    for name in ["a", "b"] {
        let mut node = cluster.client(name);
        node.run("CREATE ROLE app IN ROLE ring_admin; ALTER DATABASE postgres OWNER TO app");
        node.run(&format!("CREATE ROLE reader; SET SESSION AUTHORIZATION app; {SET_TRAPS}"));
        node.run(
            "CREATE SCHEMA trap; GRANT USAGE ON SCHEMA trap TO PUBLIC; CALL set_traps('trap')",
        );
        node.run("ALTER DATABASE postgres SET search_path = trap, public, pg_catalog");
        // Workers and the sessions of peers start anew, with that path.
        cluster.stop(name);
        cluster.start_node(name);
    }
    let [mut a, mut b] = ["a", "b"].map(|name| {
        let mut node = cluster.session(name);
        node.run("SET SESSION AUTHORIZATION app; CALL set_traps('pg_temp')");
        node
    });
    for own in ["SELECT 1 = 1", "SELECT lower('a')", "SELECT '1'::text", "TABLE pg_class"] {
        a.refuses(own, "P0001", "trapped");
    }

    // Nothing below names anything that is built in, unless by its schema.
    a.run(
        r#"SELECT ring.create_collection('public.parents', key => '{k}');
           SELECT ring.create_collection('public.docs', ttl => '1 day');
           SELECT ring.put('parents', '{"k": 1}'), ring.put('docs', '{"p": 1, "n": "no number"}')"#,
    );
    b.run(&cluster.join_call("b", "a", None));
    let index = "ring.create_index('docs', 'n', '(((doc->>''n'')::int))')";
    assert_eq!(b.show(&format!("SELECT ring.await_job({index}, '1 minute')")), "t");
    let id = a.show(r#"SELECT ring.put('docs', '{"n": 1}')"#);
    for statement in [
        "SELECT ring.grant('docs', '{select}', 'reader')",
        r#"SELECT ring.add_reference('docs', 'p', 'parents', 'delete', '0', copy => '{"c": "k"}')"#,
        &format!(
            "SELECT ring.increment('docs', '{id}', 'n'), ring.set_add('docs', '{id}', 's', '1')"
        ),
        "SELECT ring.put_if('docs', ring.new_id(), ring.from_extended_json('{\"$oid\": 1}'), NULL)",
        "DELETE FROM parents",
        "COMMENT ON TABLE docs IS 'runs the event trigger'",
        "CREATE TABLE public.plain (); DROP TABLE plain",
        "SELECT ring.await_sync(), ring.repair(), ring.sweep(), ring.purge()",
        "TABLE ring.nodes; TABLE ring.health; TABLE ring.jobs; TABLE ring.collections; ANALYZE docs",
        "TABLE ring.stats; TABLE ring.leases; SELECT ring.ready(), ring.metrics(), ring.picture()",
    ] {
        a.run(statement);
    }
    b.comes_to_show("SELECT action FROM ring.sweep_log", "delete");
    let n = "doc OPERATOR(pg_catalog.->>) 'n'";
    let rows = format!("FROM docs WHERE ({n}) OPERATOR(pg_catalog.=) '2'");
    assert_eq!(b.show(&format!("SELECT pg_catalog.count(*) {rows}")), "1");
    assert_eq!(b.show(&format!("SELECT id {rows}")), id);
    // A replica must neither run the caller's operator nor take it for the built-in one.
    b.refuses("SELECT FROM docs WHERE doc @> '{\"n\": 2}'", "P0001", "trapped");

    let migration = a.show("SELECT ring.migrate('docs', 'jsonb_concat(doc, doc)')");
    a.run(&format!("SELECT ring.await_job({migration}, '1 minute')"));
    eventually("the migration has met a trap", || {
        a.show("SELECT detail FROM ring.jobs").contains("trapped")
    });
    a.run("SELECT ring.drop_index('docs', 'n')");
    a.run("TRUNCATE docs");
    a.run("SELECT ring.drop_collection('docs')");
    b.run("SELECT ring.leave()");

    let logs = cluster.server("a").log() + &cluster.server("b").log();
    let sprung = logs.lines().filter_map(|line| Some((line, line.split_once(SPRUNG)?.1)));
    let (by_app, by_others): (Vec<_>, Vec<_>) = sprung.partition(|(_, role)| *role == "app");
    assert_eq!(by_others, []);
    assert!(by_app.iter().any(|(line, _)| line.contains("pg_ring migration")));
}
