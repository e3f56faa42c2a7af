//! Arguments that name a field, where the name has a dot.

use pgrx_tests::Sql;

use crate::support::*;

fn unset(names: &str) -> String {
    format!("SELECT ring.patch('docs', u(1), unset => ARRAY[{names}])")
}

#[test]
fn unset_and_writetime_follow_a_dotted_path() {
    let doc = r#"{"card": {"cvc": 1, "number": 2, "owner": {"born": 3, "name": 4}}, "old": [{"number": 5}]}"#;
    let (_cluster, mut a) = holding(1, doc);
    let time = |field| format!("ring.writetime('docs', u(1), '{field}')");
    a.run(&unset("'card.number', 'card.owner.born', 'card.none', 'none.none', 'card.cvc.none'"));
    let left = r#"{"old": [{"number": 5}], "card": {"cvc": 1, "owner": {"name": 4}}}"#;
    assert_eq!(a.show(&get(1)), left);
    let [card, cvc, number, old] = ["card", "card.cvc", "card.number", "old"].map(time);
    assert_eq!(a.show(&format!("SELECT {cvc} < {card}, {cvc} = {old}, {number}")), "t|t|null");

    for name in ["'old.number'", "'old.0.number'", "'old[].number'", "'old[0]'"] {
        a.refuses(&unset(name), "22023", "leads into an array");
    }
    for name in ["'$.card.cvc'", "'$.card'", "'card->cvc'", "'card ->> cvc'"] {
        a.refuses(&unset(name), "22023", "is an expression");
    }
    let patch = |arguments| format!("SELECT ring.patch('docs', u(1), {arguments})");
    a.refuses(&patch(r#"'{"card": {}}', '{card.cvc}'"#), "22023", "lies in a field that is set");
    a.refuses(
        &patch(r#"'{"card": {}, "card.cvc": 7}'"#),
        "22023",
        "lies in a field that is written",
    );
    a.refuses(&patch(r#"'{"card.cvc": 7}', '{card}'"#), "22023", "lies in a field that is written");
    a.refuses(&patch(r#"'{"old.number": 7}'"#), "22023", "leads into an array");
    a.refuses(&patch(r#"'{"card.cvc.x": 7}'"#), "22023", "cannot be used as an object");
    assert_eq!(a.show(&get(1)), left);
    a.run(&unset("'card', 'card.cvc'"));
    assert_eq!(a.show(&get(1)), r#"{"old": [{"number": 5}]}"#);

    a.run("SELECT ring.create_collection('users', key => '{login.name}')");
    a.run(r#"SELECT ring.put('users', '{"login": {"name": "ada"}}')"#);
    let of_key = "SELECT ring.patch('users', id, unset => '{login.name}') FROM users";
    a.refuses(of_key, "0A000", "cannot be changed");
    a.refuses(r#"UPDATE users SET doc['login']['name'] = '"eve"'"#, "0A000", "cannot be changed");
    a.run("SELECT ring.increment('users', id, 'login.count') FROM users");
    assert_eq!(a.show("SELECT doc FROM users"), r#"{"login": {"name": "ada", "count": 1}}"#);
}

#[test]
fn an_operation_follows_a_dotted_path_and_makes_the_objects_on_it() {
    let (_cluster, mut a) = holding(1, r#"{"stats": {"tags": [1], "views": 1}}"#);
    for call in [
        increment(1, "stats.views", "1"),
        increment(1, r"new.x\.org", "1"),
        on_array("set_add", "stats.tags", "2"),
        on_array("set_remove", "stats.tags", "1"),
        on_array("set_remove", "none.tags", "1"),
        on_array("list_append", "stats.tags", "2"),
    ] {
        a.run(&call);
    }
    let doc = r#"{"new": {"x.org": 1}, "stats": {"tags": [2, 2], "views": 2}}"#;
    assert_eq!(a.show(&get(1)), doc);

    a.refuses(&increment(1, "stats.tags", "1"), "22023", r#""stats.tags" is an array"#);
    a.refuses(&increment(1, "stats.tags.0", "1"), "22023", "leads into an array");
    a.refuses(&increment(1, "stats.views.n", "1"), "22023", r#""stats.views" is a number"#);
    a.refuses(&increment(1, &["a"; 101].join("."), "1"), "54000", "more than 100 levels");
    let nesting = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    a.refuses(
        &on_array("list_append", "stats.tags", &nesting(498)),
        "54000",
        "more than 500 levels",
    );
    assert_eq!(a.show(&get(1)), doc);
    a.run(&on_array("list_append", "stats.tags", &nesting(497)));
    a.run(&increment(1, &["a"; 100].join("."), "1"));
    a.run("SELECT ring.put('docs', id, doc) FROM docs");
}

#[test]
fn a_top_level_field_with_a_dot_in_its_name_can_be_reached() {
    let (_cluster, mut a) = holding(1, r#"{"a": {"b": 1}, "a.b": 1, "x.org": 1}"#);
    a.run(&increment(1, "x.org", "1"));
    a.run(&increment(1, r"y\.org", "1"));
    a.run(&increment(1, r"a\.b", "1"));
    a.run(r#"SELECT ring.patch('docs', u(1), '{"z.org": 1}')"#);
    a.refuses(&increment(1, "a.b", "1"), "22023", "names both");
    a.refuses(&unset("'a.b'"), "22023", "names both");
    let all = r#"{"a": {"b": 1}, "a.b": 2, "x.org": 2, "y.org": 1, "z.org": 1}"#;
    assert_eq!(a.show(&get(1)), all);
    assert_eq!(a.show("SELECT ring.writetime('docs', u(1), 'x.org') IS NULL"), "f");

    a.run(&unset(r"'a\.b', 'x.org', 'y\.org', 'z.org'"));
    assert_eq!(a.show(&get(1)), r#"{"a": {"b": 1}}"#);
}
