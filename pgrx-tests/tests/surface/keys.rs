use pgrx_tests::Cluster;

use crate::sql::{ID, Sql, single_node};

#[test]
fn the_cassandra_classic() {
    let cluster = Cluster::start(5);
    let mut a = cluster.client("a");
    a.run("SELECT ring.create_collection('t', key => '{i1,i2}', partition_by => '{i1}', on_duplicate => 'replace')");
    a.run(r#"INSERT INTO t (doc) VALUES ('{"i1": 1, "i2": 2, "data": "first"}')"#);
    cluster
        .client("b")
        .run(r#"INSERT INTO t (doc) VALUES ('{"i1": 1, "i2": 2.0, "data": "later"}')"#);
    assert_eq!(a.show("SELECT doc->>'data' FROM t"), "later");

    a.run("INSERT INTO t (doc) SELECT jsonb_build_object('i1', i1, 'i2', i2) FROM generate_series(2, 21) i1, generate_series(1, 20) i2");
    let placements = "SELECT count(DISTINCT (doc->'i1', ring.replicas('t', id))), count(DISTINCT ring.replicas('t', id)) > 3 FROM t";
    assert_eq!(a.show(placements), "21|t");

    a.run("SET ring.allow_full_scan = off");
    a.refuses(
        "SELECT * FROM t WHERE (doc->>'i2')::int = 2",
        "54000",
        "Give values for id or for i1",
    );
    assert_eq!(a.show("SELECT count(*) FROM t WHERE (doc->>'i1')::int = 7"), "20");
}

#[test]
fn a_key_decides_the_id() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.create_collection('users', key => '{login.name}')");
    let ada = r#"'{"login": {"name": "ada"}}'"#;
    let id = a.show(&format!("SELECT ring.id_for('users', {ada})"));
    assert_eq!(
        a.show(&format!("SELECT ring.put('users', {ada}), ring.put('users', '{id}', {ada})")),
        format!("{id}|{id}")
    );
    a.run(r#"INSERT INTO users (doc) VALUES ('{"login": {"name": "Ada"}}'), ('{"login": {"name": 1}}'), ('{"login": {"name": "1"}}')"#);
    a.run(r#"UPDATE users SET doc['login']['since'] = '1815'"#);

    for (statement, sqlstate, cause) in [
        (format!("INSERT INTO users (doc) VALUES ({ada})"), "23505", "login.name = ada"),
        (
            r#"INSERT INTO users (doc) VALUES ('{"login": {"name": 1.00}}')"#.into(),
            "23505",
            "already exists",
        ),
        ("SELECT ring.put('users', '{}')".into(), "22023", r#"key field "login.name""#),
        (
            r#"SELECT ring.put('users', '{"login": {"name": null}}')"#.into(),
            "22023",
            "a string, a number",
        ),
        (format!("SELECT ring.put('users', '{ID}', {ada})"), "22023", "does not match"),
        (r#"UPDATE users SET doc['login']['name'] = '"x"'"#.into(), "0A000", "cannot be changed"),
        (
            format!("SELECT ring.patch('users', '{id}', unset => '{{login}}')"),
            "0A000",
            "cannot be changed",
        ),
        (format!("SELECT ring.id_for('docs', {ada})"), "22023", "has no key"),
    ] {
        a.refuses(&statement, sqlstate, cause);
    }
    assert_eq!(a.show("SELECT count(doc->'login'->'since') FROM users"), "4");
}

#[test]
fn a_partition_without_a_key_holds_any_number_of_documents() {
    let (_cluster, mut a) = single_node();
    a.run("SELECT ring.create_collection('events', partition_by => '{device}')");
    a.run("INSERT INTO events (doc) SELECT jsonb_build_object('device', n % 2) FROM generate_series(1, 5000) n");
    assert_eq!(a.show("SELECT count(DISTINCT ring.token('events', id)) FROM events"), "2");
    assert_eq!(a.show(r#"SELECT count(*) FROM events WHERE doc @> '{"device": 1}'"#), "2500");
    a.run("SELECT ring.put('events', id, doc || '{\"seen\": true}') FROM events");
    a.refuses(
        r#"SELECT ring.put('events', id, '{"device": 2}') FROM events"#,
        "22023",
        "partition",
    );
}

#[test]
fn a_bad_definition_is_refused() {
    let (_cluster, mut a) = single_node();
    for (arguments, cause) in [
        ("key => '{}'", "1 to 16 fields"),
        ("key => '{a..b}'", "not a dotted path"),
        ("key => '{a,a.b}'", "lies inside"),
        ("key => '{NULL}'", "must not be null"),
        ("key => '{a}', partition_by => '{b}'", "not part of the key"),
        ("on_duplicate => 'ignore'", "'error' or 'replace'"),
    ] {
        a.refuses(&format!("SELECT ring.create_collection('new', {arguments})"), "22023", cause);
    }
    a.refuses("SELECT ring.create_collection('docs', key => '{a}')", "22023", "another definition");
}

#[test]
fn an_expression_is_refused_where_a_path_is_wanted() {
    let (_cluster, mut a) = single_node();
    for path in [
        "lower(email)",
        "doc->>'email'",
        "$.email",
        "tags[0]",
        "n::int",
        "a,b",
        "a || b",
        "\"a\"",
        " a",
    ] {
        let copy = format!("copy => jsonb_build_object('name', $_${path}$_$::text)");
        for call in [
            format!("create_collection('new', key => ARRAY[$_${path}$_$])"),
            format!("create_collection('new', partition_by => ARRAY[$_${path}$_$])"),
            format!("add_reference('docs', $_${path}$_$, 'docs', 'delete')"),
            format!("add_reference('docs', 'parent', 'docs', 'report', {copy})"),
        ] {
            a.refuses(&format!("SELECT ring.{call}"), "22023", "path");
        }
    }
    a.run(r"SELECT ring.create_collection('new', key => ARRAY['_id.$oid', 'dc:full name', '\mass(kg)'])");
    a.run(
        r#"SELECT ring.put('new', '{"_id": {"$oid": "1"}, "dc:full name": "x", "mass(kg)": 2}')"#,
    );
    assert_eq!(a.show("SELECT count(*) FROM new"), "1");
}
