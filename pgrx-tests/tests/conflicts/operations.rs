//! What `increment`, `set_add`, `set_remove` and `list_append` do and refuse within one session.

use pgrx_tests::Sql;

use crate::support::*;

const ARRAY_CALLS: [&str; 3] = ["set_add", "set_remove", "list_append"];

fn each_call(id: &str, field: &str) -> Vec<String> {
    let call = |function| format!("SELECT ring.{function}('docs', {id}, {field}, '1')");
    ARRAY_CALLS.into_iter().chain(["increment"]).map(call).collect()
}

#[test]
fn a_counter_is_the_sum_that_postgres_makes_of_the_same_steps() {
    let (cluster, mut a) = holding(1, r#"{"n": 0.10}"#);
    a.run("CREATE TABLE steps AS SELECT 0.10 AS step; SET extra_float_digits = -5");
    let compare = format!("{}->>'n' = (SELECT sum(step)::text FROM steps)", get(1));
    for id in ["u(1)", "u(1)::varchar", "'00000000-0000-0000-0000-000000000001'"] {
        for (step, exactly) in [
            ("1::smallint", "1"),
            ("2147483647", "2147483647"),
            ("9223372036854775807", "9223372036854775807"),
            ("-9007199254740993", "-9007199254740993"),
            ("1e400", "1e400"),
            ("-0.000000000000000000000000000000000007", "-7e-36"),
            ("by => 2.500", "2.500"),
            ("0.1::real", "0.1"),
            ("0.1::float8", "0.1"),
            ("0.1::float8 + 0.2::float8", "0.30000000000000004"),
            ("1e300::float8", "1e300"),
            ("'12345678901234567890.123456789'", "12345678901234567890.123456789"),
        ] {
            a.run(&format!("SELECT ring.increment('docs', {id}, 'n', {step})"));
            a.run(&format!("INSERT INTO steps VALUES ({exactly})"));
            assert_eq!(a.show(&compare), "t", "after {step}");
        }
        a.run(&format!("SELECT ring.increment('docs', {id}, 'n'); INSERT INTO steps VALUES (1)"));
    }
    count_up(&mut a, 1, 100);
    a.run("INSERT INTO steps VALUES (100)");
    assert_eq!(a.show(&compare), "t");
    fold(&cluster, &mut a);
    assert_eq!(a.show(&compare), "t");
}

#[test]
fn a_set_holds_equal_values_once_and_a_list_holds_them_all() {
    let (_cluster, mut a) = holding(1, r#"{"twice": [1, 2, 1.0]}"#);
    for value in ["1", "1.0", r#""1""#, "null", r#"{"a": [2.50]}"#, r#"{"a":[2.5]}"#, "[1]", "1"] {
        a.run(&on_array("set_add", "set", value));
        a.run(&on_array("list_append", "list", value));
    }
    let field = |name| format!("{}->'{name}'", get(1));
    assert_eq!(a.show(&field("set")), r#"[1, "1", null, {"a": [2.50]}, [1]]"#);
    let list = r#"[1, 1.0, "1", null, {"a": [2.50]}, {"a": [2.5]}, [1], 1]"#;
    assert_eq!(a.show(&field("list")), list);

    for name in ["set", "twice", "absent"] {
        a.run(&format!("SELECT ring.set_remove('docs', u(1)::varchar, '{name}', '1.00')"));
    }
    assert_eq!(a.show(&field("set")), r#"["1", null, {"a": [2.50]}, [1]]"#);
    assert_eq!(a.show(&field("twice")), "[2]");
    assert_eq!(a.show(&format!("{} ? 'absent'", get(1))), "f");
}

#[test]
fn a_transaction_sees_its_own_operations_and_rolls_them_back() {
    let (cluster, mut a) = holding(1, r#"{"n": 1}"#);
    let mut other = cluster.session("a");
    let matches = |filter| format!("SELECT count(*) FROM docs WHERE {filter}");
    a.run(&format!("BEGIN; {}; {}", increment(1, "n", "10"), on_array("set_add", "set", "1")));
    a.run(&format!("SAVEPOINT s; {}", increment(1, "n", "100")));
    a.run(&[on_array("set_remove", "set", "1"), on_array("list_append", "list", "2")].join("; "));
    assert_eq!(a.show(&get(1)), r#"{"n": 111, "set": [], "list": [2]}"#);
    assert_eq!(a.show(&matches("(doc->>'n')::int = 111")), "1");
    assert_eq!(a.show(&matches("(doc->>'n')::int = 1")), "0");
    assert_eq!(a.show(&matches(r#"doc @> '{"list": [2]}'"#)), "1");
    assert_eq!(a.show("SELECT sum((doc->>'n')::int) FROM docs"), "111");
    assert_eq!(other.show(&get(1)), r#"{"n": 1}"#);

    a.run("ROLLBACK TO s");
    other.run(&increment(1, "n", "1000"));
    assert_eq!(a.show(&matches("(doc->>'n')::int = 1011")), "1");
    a.run("COMMIT");
    let committed = r#"{"n": 1011, "set": [1]}"#;
    assert_eq!(other.show(&get(1)), committed);
    a.run(&format!("BEGIN; {}; ROLLBACK", each_call("u(1)", "'set'")[..3].join("; ")));
    a.run(&format!("BEGIN; {}; ROLLBACK", increment(1, "n", "1")));
    assert_eq!(other.show(&get(1)), committed);
}

#[test]
fn operations_and_assignments_in_one_transaction_apply_in_turn() {
    let (_cluster, mut a) = holding(1, r#"{"n": 1}"#);
    let (add, patch) = (increment(1, "n", "5"), r#"SELECT ring.patch('docs', u(1), '{"n": 10}')"#);
    for (statements, expected) in [
        ([&add, patch], r#"{"n": 10}"#),
        ([patch, &add], r#"{"n": 15}"#),
        ([&add, &add], r#"{"n": 25}"#),
        ([&add, "UPDATE docs SET doc['copy'] = doc->'n'"], r#"{"n": 30, "copy": 30}"#),
        ([&put(1, r#"{"n": 2}"#), &add], r#"{"n": 7}"#),
        (["SELECT ring.patch('docs', u(1), unset => '{n}')", &add], r#"{"n": 5}"#),
        ([&add, "DELETE FROM docs"], "null"),
    ] {
        a.run(&statements.join("; "));
        assert_eq!(a.show(&get(1)), expected, "{statements:?}");
    }
}

#[test]
fn an_operation_moves_the_writetime_of_its_field_and_a_fold_does_not() {
    let (cluster, mut a) = holding(1, r#"{"n": 1, "other": 1}"#);
    let times = ["NULL", "'n'", "'other'"].map(|it| format!("ring.writetime('docs', u(1), {it})"));
    let [whole, counter, other] = &times;
    let order = format!("SELECT {whole} = {counter}, {counter} > {other}");
    assert_eq!(a.show(&order), "t|f");
    a.run(&increment(1, "n", "1"));
    assert_eq!(a.show(&order), "t|t");

    let all = format!("SELECT {}", times.join(", "));
    let before = a.show(&all);
    fold(&cluster, &mut a);
    assert_eq!(a.show(&all), before);
}

#[test]
fn bad_arguments_wrong_types_and_absent_documents_are_refused() {
    let doc = r#"{"n": 1, "o": {}, "s": "1", "t": true, "z": null, "list": []}"#;
    let (_cluster, mut a) = holding(1, doc);
    for step in ["'NaN'::numeric", "'NaN'", "'NaN'::float8", "'-Infinity'::float8", "'inf'"] {
        a.refuses(&increment(1, "n", step), "22023", "finite");
    }
    for step in ["NULL", "NULL::int", "NULL::bigint", "NULL::numeric"] {
        a.refuses(&increment(1, "n", step), "22023", "by");
    }
    a.refuses(&increment(1, "n", "'one'"), "22P02", "one");
    a.refuses(&increment(1, "list", "1"), "22023", "an array");
    for function in ARRAY_CALLS {
        a.refuses(&on_array(function, "n", "1"), "22023", "a number");
        a.refuses(&format!("SELECT ring.{function}('docs', u(1), 'list', NULL)"), "22023", "value");
    }

    a.run(&format!("{}; SELECT ring.delete('docs', u(3))", put(3, "{}")));
    a.run("INSERT INTO docs VALUES (u(4), '{}', now() + '1 ms')");
    a.comes_to_show(&get(4), "null");
    for (id, field, sqlstate, cause) in [
        ("u(1)", "'o'", "22023", "an object"),
        ("u(1)", "'s'", "22023", "a string"),
        ("u(1)", "'t'", "22023", "a boolean"),
        ("u(1)", "'z'", "22023", "null"),
        ("u(1)", "NULL", "22023", "field"),
        ("NULL", "'new'", "22023", "id"),
        ("u(2)", "'new'", "P0002", "docs"),
        ("u(3)", "'new'", "P0002", "docs"),
        ("u(4)", "'new'", "P0002", "docs"),
    ] {
        each_call(id, field).iter().for_each(|call| a.refuses(call, sqlstate, cause));
    }
    for call in each_call("u(1)", "'new'").into_iter().chain([put_if(2, "{}", "NULL")]) {
        for (mode, sqlstate) in [("READ ONLY", "25006"), ("ISOLATION LEVEL SERIALIZABLE", "0A000")]
        {
            a.refuses(&format!("SET TRANSACTION {mode}; {call}"), sqlstate, "");
        }
    }
    assert_eq!(a.show("SELECT doc FROM docs"), doc);
}

#[test]
fn an_operation_cannot_change_a_key_or_a_partition() {
    let plan = ["docs, key => '{n}'", "parts, partition_by => '{n}'"];
    let cluster = start(untended(1), &plan);
    let mut a = cluster.session("a");
    for collection in ["docs", "parts"] {
        let id = a.show(&format!(r#"SELECT ring.put('{collection}', '{{"n": 1}}')"#));
        let add_to = |field| format!("SELECT ring.increment('{collection}', '{id}', '{field}')");
        a.refuses(&add_to("n"), "0A000", "cannot be changed");
        a.run(&add_to("m"));
        assert_eq!(a.show(&format!("SELECT doc FROM {collection}")), r#"{"m": 1, "n": 1}"#);
    }
}

#[test]
fn an_operation_cannot_take_a_document_past_its_limits() {
    let (_cluster, mut a) = holding(1, r#"{"huge": 1e100000}"#);
    a.run(&increment(1, "n", "1e999"));
    a.refuses(&increment(1, "n", "1e1000"), "54000", "1000");
    a.refuses(&increment(1, "huge", "1"), "22023", "100,000 digits");

    let nested = |levels| format!("{}{}", "[".repeat(levels), "]".repeat(levels));
    a.refuses(&on_array("set_add", "deep", &nested(499)), "54000", "500");
    a.run(&on_array("set_add", "deep", &nested(498)));
    a.run("SELECT ring.put('docs', u(2), ring.get('docs', u(1)))");

    let append = |megabytes| {
        format!(
            "SELECT ring.list_append('docs', u(1), 'big', to_jsonb(repeat('x', {megabytes} << 20)))"
        )
    };
    a.refuses(&append(17), "54000", "MB");
    a.run(&append(1));
    a.refuses(&append(15), "54000", "Split it");
    assert_eq!(a.show("SELECT jsonb_array_length(doc->'big') FROM docs WHERE id = u(1)"), "1");
}

#[test]
fn a_document_with_too_many_unfolded_operations_takes_more_after_a_fold() {
    let (cluster, mut a) = holding(1, "{}");
    let remove = "SELECT ring.set_remove('docs', u(1), 'set', to_jsonb(repeat('x', 8 << 20)))";
    a.run(&format!("{remove}; {remove}"));
    a.refuses(&increment(1, "n", "1"), "54000", "not folded");
    fold(&cluster, &mut a);
    a.run(&increment(1, "n", "1"));
    assert_eq!(a.show(&get(1)), r#"{"n": 1}"#);
}
