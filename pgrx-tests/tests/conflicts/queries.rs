//! Queries see the merged value of a counter or a set, though no single replica holds it.

use pgrx_tests::{Cluster, Session, Sql};

use crate::support::*;

const N: &str = "(doc->>'n')::int";

/// Has a and b each make half of a change, which no outbox then delivers.
fn split(cluster: &Cluster, halves: [String; 2]) {
    let routes = [("a", "b"), ("a", "c"), ("b", "a"), ("b", "c")];
    routes.into_iter().for_each(|(from, to)| cluster.refuse(from, to));
    for (name, half) in ["a", "b"].into_iter().zip(halves) {
        cluster.session(name).at("one").run(&half);
    }
}

/// Documents 1 to 200 each have ten times their number as `n`. Each query gets a document that was
/// never read, since a read would repair it.
fn assert_queries_merge(cluster: &Cluster, c: &mut Session) {
    let add = |id, step: i32| {
        split(cluster, [(); 2].map(|()| increment(id, "n", &(step / 2).to_string())));
    };
    let matching = |filter: &str| format!("SELECT number(id) FROM docs WHERE {filter} ORDER BY 1");
    c.at("all");

    add(1, 4);
    assert_eq!(c.show(&matching(&format!("{N} = 14"))), "1");
    add(2, 4);
    assert_eq!(c.show(&matching(&format!("{N} IN (20, 22)"))), "");
    add(3, 4);
    assert_eq!(c.show(&matching(r#"doc @> '{"n": 34}'"#)), "3");
    add(4, 4);
    assert_eq!(c.show(&matching(&format!("{N} = 44 OR doc->>'other' = 'x'"))), "4");
    add(5, 3000);
    let first = |order| format!("SELECT number(id), {N} FROM docs ORDER BY {N} {order} LIMIT 2");
    assert_eq!(c.show(&first("DESC")), "5|3050, 200|2000");
    add(199, -1988);
    assert_eq!(c.show(&first("ASC")), "199|2, 1|14");
    add(6, 4);
    assert_eq!(c.show(&format!("SELECT count(*) FROM docs WHERE {N} = 64")), "1");
    add(7, 4000);
    let sum = 201_000 + 5 * 4 + 3000 - 1988 + 4000;
    assert_eq!(c.show(&format!("SELECT sum({N}), max({N}) FROM docs")), format!("{sum}|4070"));

    split(cluster, ["1", "2"].map(|value| on_array("set_add", "tags", value)));
    assert_eq!(c.show(&matching("doc->'tags' @> '[1, 2]'")), "1");
}

fn numbered() -> (Cluster, Session) {
    let cluster = start(untended(3), &["docs"]);
    let mut c = cluster.session("c");
    c.at("all").run(
        "SELECT ring.put('docs', u(n), jsonb_build_object('n', 10 * n)) FROM generate_series(1, 200) AS n",
    );
    (cluster, c)
}

#[test]
fn filters_orders_and_aggregates_see_the_merged_value() {
    let (cluster, mut c) = numbered();
    assert_queries_merge(&cluster, &mut c);
}

#[test]
fn index_look_ups_see_the_merged_value() {
    let (cluster, mut c) = numbered();
    for (name, definition, filter) in [
        ("by_n", format!("(({N}))"), format!("{N} = 14")),
        ("by_tag", "USING gin ((doc->'tags'))".into(), "doc->'tags' @> '[1, 2]'".into()),
    ] {
        let job = format!("ring.create_index('docs', '{name}', $${definition}$$)");
        let job = c.show(&format!("SELECT {job}"));
        assert_eq!(c.show(&format!("SELECT ring.await_job({job})")), "t");
        let plan = c.show(&format!(
            "SET LOCAL ring.enable_local_plans = off; EXPLAIN SELECT id FROM docs WHERE {filter}"
        ));
        assert!(plan.contains("Route: by index,"), "{plan}");
    }
    assert_queries_merge(&cluster, &mut c);
}
