//! The manual's table of who may call what, tried on every function and view as every kind of role.

use std::collections::{BTreeMap, BTreeSet};

use pgrx_tests::{Cluster, Sql, sqlstate};
use postgres::Client;

use crate::manual;

const ID: &str = "00000000-0000-0000-0000-000000000001";
const PRIVILEGES: [&str; 7] =
    ["SELECT", "INSERT", "UPDATE", "DELETE", "TRUNCATE", "REFERENCES", "TRIGGER"];

/// In the words of the table's second column.
type Rights = BTreeSet<&'static str>;

/// Each function or view as the table spells it, and the sets of rights of which it needs one.
fn documented() -> BTreeMap<&'static str, Vec<Rights>> {
    let mut table = BTreeMap::new();
    for row in manual::rows("Who may call what") {
        let all_of = |words: &'static str| {
            words
                .split(" and ")
                .map(|it| it.trim_matches('`'))
                .filter(|it| *it != "nothing")
                .collect()
        };
        for entry in row[0].split('`').skip(1).step_by(2) {
            let needs = row[1].split(" or ").map(all_of).collect();
            assert_eq!(table.insert(entry, needs), None, "{entry} is listed twice");
        }
    }
    table
}

/// A node with a collection `docs`, and roles with each right, and with all privileges but each.
fn node_with_roles() -> (Cluster, Client, BTreeMap<String, Rights>) {
    let cluster = Cluster::start(1);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs'), ring.create_collection('keyed', key => '{k}')");
    // The grantee of the calls below, which is none of the callers.
    a.run("CREATE ROLE it");
    let mut roles = BTreeMap::from([("nobody".into(), Rights::new())]);
    roles.insert("grantee".into(), PRIVILEGES.into());
    roles.insert("owner".into(), PRIVILEGES.into_iter().chain(["owner"]).collect());
    for right in PRIVILEGES.into_iter().chain(["CREATE", "ring_monitor", "ring_admin", "ring_peer"])
    {
        roles.insert(format!("with_{right}"), [right].into());
    }
    for right in &PRIVILEGES[..4] {
        let others = PRIVILEGES.into_iter().filter(|other| other != right);
        roles.insert(format!("without_{right}"), others.collect());
    }
    for (role, rights) in &roles {
        a.run(&format!("CREATE ROLE {role}"));
        for &right in rights {
            a.run(&match right {
                "owner" => format!("ALTER TABLE docs OWNER TO {role}"),
                "CREATE" => format!("GRANT CREATE ON SCHEMA public TO {role}"),
                _ if PRIVILEGES.contains(&right) => format!("GRANT {right} ON docs TO {role}"),
                _ => format!("GRANT {right} TO {role}"),
            });
        }
    }
    (cluster, a, roles)
}

/// The SQLSTATE, or "ok".
fn outcome(client: &mut Client, role: &str, sql: &str) -> String {
    client.run(&format!("SET SESSION AUTHORIZATION {role}"));
    let result = client.batch_execute(sql);
    client.run("RESET SESSION AUTHORIZATION");
    sqlstate(&result).unwrap_or("ok").into()
}

/// One overload of a function, or a view.
struct Callable {
    name: String,
    /// Names and types.
    arguments: Option<Vec<(String, String)>>,
}

impl Callable {
    /// All that SQL can name. It has no value for the argument of an access method's handler.
    fn all_in(client: &mut Client, schema: &str) -> Vec<Callable> {
        let query = "SELECT proname::text, coalesce(proargnames[:pronargs], '{}'),
                            proargtypes::oid[]::regtype[]::text[]
                     FROM pg_proc WHERE pronamespace = to_regnamespace($1)
                       AND 'internal'::regtype <> ALL (proargtypes::oid[])
                     UNION ALL SELECT relname::text, NULL, NULL FROM pg_class
                     WHERE relnamespace = to_regnamespace($1) AND relkind NOT IN ('i', 'c') ORDER BY 1";
        let callable = |row: postgres::Row| {
            let names: Option<Vec<String>> = row.get(1);
            let with_types = |names: Vec<String>| {
                let types: Vec<String> = row.get(2);
                assert_eq!(names.len(), types.len());
                names.into_iter().zip(types).collect()
            };
            Callable { name: row.get(0), arguments: names.map(with_types) }
        };
        client.query(query, &[&schema]).unwrap().into_iter().map(callable).collect()
    }

    fn with_arguments(&self, argument: impl Fn(&str, &str) -> String) -> String {
        let Some(arguments) = &self.arguments else { return self.name.clone() };
        let each: Vec<String> = arguments.iter().map(|(name, kind)| argument(name, kind)).collect();
        format!("{}({})", self.name, each.join(", "))
    }

    fn entry(&self) -> String {
        self.with_arguments(|name, _| name.into())
    }
}

/// An argument with which the call does its work.
fn value(function: &str, argument: &str, address: &str) -> String {
    match (function, argument) {
        ("id_for", "c") => "'keyed'",
        ("id_for", "key") => r#"'{"k": 1}'"#,
        ("await_job" | "cancel_job", "id") => "current_setting('test.job')",
        ("put_if", "id") => "ring.new_id()",
        (_, "id") => return format!("'{ID}'"),
        (_, "address" | "seed") => return format!("'{address}'"),
        ("init" | "join", "name") => "'a'",
        (_, "name" | "path" | "field" | "role") => "'it'",
        (_, "c" | "parent") => "'docs'",
        (_, "doc" | "fields" | "unset" | "partition_fields") => "'{}'",
        (_, "by" | "value" | "part" | "parts" | "replicas" | "grace" | "top") => "'1'",
        (_, "if_exists" | "again" | "extended_json") => "false",
        (_, "dry_run") => "true",
        (_, "timeout") => "'1 minute'",
        (_, "level") => "'quorum'",
        (_, "since") => "now()",
        (_, "lines") => "'lines'",
        (_, "definition") => "'((doc->''a''))'",
        (_, "expression") => "'doc'",
        (_, "privileges") => "'{select}'",
        (_, "survivors") => "'{a}'",
        (_, "on_dangling") => "'report'",
        (_, "on_duplicate") => "'error'",
        (_, "batch") => r"'\x010000'",
        _ => "NULL",
    }
    .into()
}

/// What a superuser runs so that the call can succeed, once more.
fn preparation(function: &str) -> String {
    match function {
        "create_collection" => "SELECT ring.drop_collection('it', true)",
        "drop_collection" => {
            "SELECT ring.create_collection('it', 1); ALTER TABLE it OWNER TO owner"
        }
        "drop_index" => "SELECT ring.create_index('docs', 'it', '((doc->''a''))')",
        "drop_reference" => "SELECT ring.add_reference('docs', 'it', 'docs', 'report', '1')",
        "dump_rows" => {
            "SELECT ring.drop_collection('keyed', true), ring.drop_collection('it', true)"
        }
        "id_for" => "SELECT ring.create_collection('keyed', key => '{k}')",
        _ => return format!("SELECT ring.put('docs', '{ID}', '{{}}')"),
    }
    .into()
}

/// A cluster of one, or `docs`, gets these as far as a refusal that is not about the caller.
fn outcome_when_allowed(function: &str) -> &'static str {
    match function {
        "join" | "remove_node" | "largest_partitions" => "22023",
        "leave" => "55000",
        _ => "ok",
    }
}

#[test]
fn every_function_and_view_needs_exactly_what_the_manual_says() {
    let ((cluster, mut a, roles), table) = (node_with_roles(), documented());
    let callables = Callable::all_in(&mut a, "ring");
    let existing: BTreeSet<String> = callables.iter().map(Callable::entry).collect();
    let listed: BTreeSet<String> = table.keys().map(|entry| entry.to_string()).collect();
    let differing: Vec<_> = existing.symmetric_difference(&listed).collect();
    assert!(differing.is_empty(), "only in the schema, or only in the manual: {differing:?}");

    a.run("CREATE TABLE lines AS SELECT 1::bigint AS number, '{}' AS line");
    a.run("GRANT SELECT ON lines TO PUBLIC");
    let job = a.show("SELECT ring.migrate('docs', 'doc', dry_run => true)");
    assert_eq!(a.show(&format!("SET test.job = {job}; SELECT ring.await_job({job})")), "t");

    let address = cluster.address("a");
    for callable @ Callable { name, .. } in &callables {
        let typed =
            |argument: &str, kind: &str| format!("{}::{kind}", value(name, argument, &address));
        let sql = format!("SELECT * FROM ring.{}", callable.with_arguments(typed));
        let mut is_prepared = false;
        for (role, rights) in &roles {
            if !is_prepared {
                a.run(&preparation(name));
            }
            let may = table[callable.entry().as_str()].iter().any(|needs| needs.is_subset(rights));
            let expected = if may { outcome_when_allowed(name) } else { "42501" };
            assert_eq!(outcome(&mut a, role, &sql), expected, "{role}: {sql}");
            is_prepared = !may;
        }
    }
}

#[test]
fn what_a_call_needs_of_other_objects_is_needed_too() {
    let (_cluster, mut a, _) = node_with_roles();
    let refer = |more| format!("ring.add_reference('docs', 'p', 'keyed', 'report'{more})");
    let copying = refer(r#", copy => '{"c": "k"}'"#);
    // Each is refused until a superuser has run what follows it.
    for (role, call, remedy) in [
        ("nobody", r#"ring.put('keyed', '{"k": 1}')"#, "GRANT UPDATE ON keyed TO nobody"),
        ("owner", &refer(""), "GRANT REFERENCES ON keyed TO owner"),
        ("with_select", "ring.dangling('docs')", "GRANT SELECT ON keyed TO with_select"),
        ("nobody", "ring.drop_reference('docs', 'p')", "ALTER TABLE keyed OWNER TO nobody"),
        ("owner", &copying, "ALTER TABLE keyed OWNER TO owner"),
        (
            "owner",
            "ring.create_index('docs', 'i', '((doc->''a''))')",
            "GRANT TEMP ON DATABASE postgres TO owner",
        ),
        ("owner", "ring.repair(), ring.purge(), ring.sweep()", "GRANT ring_admin TO owner"),
    ] {
        a.run("GRANT INSERT ON keyed TO nobody; GRANT SELECT ON keyed TO owner");
        a.run("REVOKE TEMP ON DATABASE postgres FROM PUBLIC");
        assert_eq!(outcome(&mut a, role, &format!("SELECT {call}")), "42501", "{call}");
        a.run(remedy);
        assert_eq!(outcome(&mut a, role, &format!("SELECT {call}")), "ok", "{call}");
    }
}

#[test]
fn a_job_is_shown_only_to_its_owner_and_to_those_who_watch_the_cluster() {
    let (_cluster, mut a, roles) = node_with_roles();
    let job = a.show("SELECT ring.migrate('docs', 'doc - ''private''', dry_run => true)");
    a.run(&format!("SELECT ring.await_job({job})"));
    for (role, rights) in roles {
        let expected = match ["owner", "ring_admin", "ring_monitor"].map(|it| rights.contains(it)) {
            [true, ..] => "t",
            [_, false, false] => "",
            _ => "f",
        };
        let shows_text = "SELECT detail LIKE '%private%' FROM ring.jobs";
        assert_eq!(a.show(&format!("SET ROLE {role}; {shows_text}")), expected, "{role}");
    }
}

#[test]
fn no_role_reaches_the_store_its_owner_or_the_peer_settings() {
    let (_cluster, mut a, roles) = node_with_roles();
    let in_store = Callable::all_in(&mut a, "ring_store");
    assert!(in_store.iter().any(|it| it.name.starts_with("copies_")));
    // With a constant NULL, a strict function would not be called at all.
    let null = |_: &str, kind: &str| format!("(SELECT NULL::{kind})");
    let uses = in_store.iter().map(|it| format!("SELECT ring_store.{}", it.with_arguments(null)));
    let uses =
        uses.zip(&in_store).flat_map(|(call, Callable { name, arguments })| match arguments {
            Some(_) => vec![call],
            None => {
                vec![format!("TABLE ring_store.{name}"), format!("DELETE FROM ring_store.{name}")]
            }
        });
    let others =
        ["CREATE TABLE ring_store.more ()", "SET ROLE ring_owner", "SHOW ring.peer_conninfo"];
    let statements: Vec<String> = uses.chain(others.map(String::from)).collect();
    // The objects themselves are closed too, for a role that can look into any schema.
    for schema_is_open in [false, true] {
        if schema_is_open {
            a.run("GRANT USAGE ON SCHEMA ring_store TO PUBLIC");
        }
        for (role, sql) in roles.keys().flat_map(|role| statements.iter().map(move |it| (role, it)))
        {
            assert_eq!(outcome(&mut a, role, sql), "42501", "{role}: {sql}");
        }
    }
}

#[test]
fn a_role_that_may_write_all_data_writes_collections_but_not_the_store() {
    let cluster = Cluster::start(1);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('docs')");
    a.run("CREATE ROLE writer IN ROLE pg_write_all_data, pg_read_all_data");
    a.run("PREPARE planned AS DELETE FROM ring_store.hints; EXECUTE planned; SET ROLE writer");
    a.run("CREATE TEMP VIEW window_on_store AS TABLE ring_store.hints");
    a.run("INSERT INTO docs (doc) VALUES ('{}')");

    let tables = "SELECT 'DELETE FROM ring_store.' || tablename FROM pg_tables
                  WHERE schemaname = 'ring_store'";
    let deletes = a.show(tables);
    assert!(deletes.contains("copies_"), "{deletes}");
    let others = [
        "UPDATE ring_store.node SET state = ''",
        "INSERT INTO ring_store.runs VALUES (1, 1, true)",
        "WITH gone AS (DELETE FROM ring_store.node RETURNING id) TABLE gone",
        "MERGE INTO ring_store.node USING (SELECT) one ON true WHEN MATCHED THEN DELETE",
        "SELECT FROM ring_store.node FOR UPDATE",
        "COPY ring_store.hints FROM STDIN",
        "DELETE FROM window_on_store",
        "EXECUTE planned",
    ];
    for statement in deletes.split(", ").chain(others) {
        a.refuses(statement, "42501", "only pg_ring may change");
    }
    assert_eq!(a.show("SELECT count(*) FROM docs"), "1");
}
