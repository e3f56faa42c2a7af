use std::fs;

use pgrx_tests::{Cluster, test_data};

use crate::support::{contents, import, printed};

#[test]
fn jsonplaceholder_loads_by_natural_keys_and_joins_like_plain_tables() {
    let folder = test_data("jsonplaceholder");
    let data = fs::read_to_string(folder.join("data.json")).unwrap();
    let cluster = Cluster::start(3);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));

    b.run("CREATE SCHEMA plain");
    for name in ["users", "posts", "comments", "albums", "photos", "todos"] {
        b.run(&format!("CREATE TABLE plain.{name} (doc jsonb)"));
        let fill = format!(
            "INSERT INTO plain.{name} SELECT jsonb_array_elements($1::text::jsonb->'{name}')"
        );
        b.execute(&fill, &[&data]).unwrap();
        let file = contents(&mut b, &format!("plain.{name}"));

        a.run(&format!("SELECT ring.create_collection('{name}', key => '{{id}}')"));
        printed(import(&cluster.server("a").conninfo(), &[name], &file));
        assert!(contents(&mut b, name) == file, "{name} differs");
    }

    let join = |schema| {
        format!(
            "(SELECT jsonb_build_array(u.doc, p.doc, c.doc) AS doc FROM {schema}.users u
              JOIN {schema}.posts p ON p.doc->'userId' = u.doc->'id'
              JOIN {schema}.comments c ON c.doc->'postId' = p.doc->'id') AS joined"
        )
    };
    let expected = contents(&mut b, &join("plain"));
    assert_eq!(expected.lines().count(), 500);
    for node in cluster.names() {
        assert!(contents(&mut cluster.session(node), &join("public")) == expected, "on {node}");
    }
}
