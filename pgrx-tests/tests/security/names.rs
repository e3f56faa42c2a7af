//! Names, paths and values that would be SQL, or a line of the log, if they were pasted anywhere.

use pgrx_tests::tending::untended;
use pgrx_tests::{Cluster, Sql, assert_sqlstate, eventually};
use serde_json::{Value, json};

/// Short enough for an identifier, with a letter before it.
const ONE_LINE: &str = r#"'"\$$%s%I$1{,}é);DROP TABLE canary;--\"#;
const FORGED: &str = "FORGED";

fn nasty(letter: char) -> String {
    format!("{letter}{ONE_LINE}\n{FORGED}'")
}

/// On one line, since Postgres logs a statement that fails.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n"))
}

fn identifier(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

fn jsonb(value: Value) -> String {
    format!("{}::jsonb", literal(&value.to_string()))
}

fn assert_unharmed(cluster: &Cluster) {
    for name in cluster.names() {
        assert_eq!(cluster.client(name).show("SELECT count(*) FROM canary"), "0");
        let log = cluster.server(name).log();
        assert!(!log.lines().any(|line| line.trim_start().starts_with(FORGED)), "{log}");
    }
}

#[test]
fn every_name_path_and_value_stays_data_on_every_node() {
    let cluster = untended(2).unjoined().start();
    let [mut a, mut b] = ["a", "b"].map(|name| cluster.session(name));
    let [schema, owner, reader, index, key, path, field, value] =
        ['s', 'o', 'r', 'i', 'k', 'p', 'f', 'v'].map(nasty);
    let [parent_table, child_table] =
        ['P', 'C'].map(|it| format!("{}.{}", identifier(&schema), identifier(&nasty(it))));
    let [parents, children] = [&parent_table, &child_table].map(|table| literal(table));
    let [owner, reader_role] = [&owner, &reader].map(|role| identifier(role));
    for node in [&mut a, &mut b] {
        node.run(&format!(
            "CREATE TABLE canary (); CREATE ROLE {owner}; CREATE ROLE {reader_role};
             GRANT CREATE ON DATABASE postgres TO {owner};
             ALTER DATABASE postgres SET standard_conforming_strings = off;
             SET standard_conforming_strings = off"
        ));
    }

    let (seed, own, label) = (cluster.address("a"), cluster.address("b"), literal(ONE_LINE));
    for argument in ["name", "dc", "zone"] {
        let call = format!("SELECT ring.init('{seed}', {argument} => {})", literal(&value));
        a.refuses(&call, "22023", "no control character");
    }
    a.run(&format!("SELECT ring.init('{seed}', 'a' || {label}, {label}, {label})"));
    b.run(&format!("SELECT ring.join('{seed}', '{own}', 'b' || {label}, {label}, {label})"));
    assert_eq!(
        a.show("SELECT name, dc, zone FROM ring.nodes WHERE NOT is_self"),
        format!("b{ONE_LINE}|{ONE_LINE}|{ONE_LINE}")
    );

    let [key_text, path_text, field_text, value_text] =
        [&key, &path, &field, &value].map(|text| literal(text));
    a.run(&format!("SET ROLE {owner}; CREATE SCHEMA {}", identifier(&schema)));
    a.run(&format!(
        "SELECT ring.create_collection({parents}, key => ARRAY[{key_text}],
                    partition_by => ARRAY[{key_text}], dc_replicas => jsonb_build_object({label}, 2));
         SELECT ring.create_collection({children});
         SELECT ring.grant({children}, '{{select}}', {reader});
         SELECT ring.add_reference({children}, {path_text}, {parents}, 'unset', '0',
                                   prefix => {value_text}, copy => {copy})",
        reader = literal(&reader),
        copy = jsonb(json!({&field: &key})),
    ));
    let definition = format!("((doc->>{key_text})) WHERE doc->>{key_text} <> {field_text}");
    let (index, definition) = (literal(&index), literal(&definition));
    for collection in [&parents, &children] {
        let build = format!("ring.create_index({collection}, {index}, {definition})");
        assert_eq!(a.show(&format!("SELECT ring.await_job({build}, '1 minute')")), "t");
    }

    let parent = a.show(&format!("SELECT ring.put({parents}, {})", jsonb(json!({&key: &value}))));
    let child = jsonb(json!({&path: value.repeat(2), &key: &value}));
    let id = a.show(&format!("SELECT ring.put({children}, {child})"));
    let (counter, set) = (nasty('n'), nasty('e'));
    a.run(&format!(
        "SELECT ring.increment({children}, '{id}', {});
         SELECT ring.set_add({children}, '{id}', {}, to_jsonb({value_text}::text))",
        literal(&counter),
        literal(&set)
    ));
    a.run(&format!("SELECT ring.await_sync(); SELECT ring.sweep({children})"));
    let expected =
        json!({&path: value.repeat(2), &key: &value, &field: &value, &counter: 1, &set: [&value]});

    b.run(&format!("SET ring.read_consistency = 'all'; SET ROLE {reader_role}"));
    let whole = format!("SELECT doc FROM {child_table}");
    assert_eq!(b.value::<Value>(&whole), expected);
    let text = format!("doc->>{key_text}");
    for condition in [
        format!("{text} = {value_text}"),
        format!("{text} = {value_text} AND {text} <> {field_text}"),
        format!("{text} IN ({field_text}, {value_text})"),
        format!("doc #>> ARRAY[{key_text}] >= {value_text}"),
        format!("doc @> {}", jsonb(json!({&key: &value}))),
        format!("doc @@ {}", literal(&format!("$.{} == {}", json!(key), json!(value)))),
    ] {
        let rows = format!("FROM {child_table} WHERE {condition}");
        assert_eq!(b.show(&format!("SELECT {text} {rows} ORDER BY 1 LIMIT 1")), value);
        let groups = format!("SELECT {text}, count(*) {rows} GROUP BY 1");
        assert_eq!(b.show(&groups), format!("{value}|1"));
    }

    a.run(&format!("SELECT ring.delete({parents}, '{parent}')"));
    eventually("the reference is unset", || {
        a.run(&format!("SELECT ring.sweep({children})"));
        b.value::<Value>(&whole).get(&path).is_none()
    });
    assert_eq!(b.show("SELECT path FROM ring.sweep_log"), path);

    // Each of these makes a message that quotes a name, and that is logged.
    assert_sqlstate(a.batch_execute(&format!("SELECT ring.put({parents}, '{{}}')")), "22023");
    assert_sqlstate(a.batch_execute(&format!("SELECT ring.drop_collection({parents})")), "2BP01");
    a.run(&format!("COMMENT ON TABLE {child_table} IS 'warns'"));
    b.run(&format!("RESET ROLE; CREATE VIEW in_the_way AS TABLE {child_table}"));
    a.run(&format!("SELECT ring.drop_collection({children})"));
    a.run(&format!("SELECT ring.drop_collection({parents})"));
    b.comes_to_show(
        &format!("SELECT to_regclass({parents}), to_regclass({children})"),
        "null|null",
    );
    let escaped = format!(r"\n{FORGED}");
    assert!(["a", "b"].iter().all(|name| cluster.server(name).log().contains(&escaped)));
    assert_unharmed(&cluster);
}
