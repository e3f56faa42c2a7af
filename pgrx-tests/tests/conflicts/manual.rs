//! The examples of docs/conflicts.md.

use pgrx_tests::{Cluster, Sql};

const PAGE: &str = include_str!("../../../docs/conflicts.md");

/// Each statement, with the comment at the end of its last line.
fn statements() -> Vec<(String, &'static str)> {
    let blocks = PAGE.split("```sql\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let (mut statements, mut statement) = (Vec::new(), String::new());
    for line in blocks.flat_map(str::lines) {
        let (code, comment) = line.split_once("-- ").unwrap_or((line, ""));
        statement.extend([code, "\n"]);
        if code.trim_end().ends_with(';') && statement.matches("$$").count() % 2 == 0 {
            statements.push((std::mem::take(&mut statement), comment));
        }
    }
    assert_eq!(statement.trim(), "");
    statements
}

#[test]
fn the_examples_give_what_their_comments_say() {
    let cluster = Cluster::start(3);
    let (mut a, mut checked) = (cluster.session("a"), 0);
    for (statement, comment) in statements() {
        match comment.split_once(' ') {
            Some(("gives", result)) => assert_eq!(a.show(&statement), result, "{statement}"),
            Some(("fails:", sqlstate)) => a.refuses(&statement, sqlstate, ""),
            _ => {
                a.run(&statement);
                continue;
            }
        }
        checked += 1;
    }
    assert_eq!(checked, PAGE.matches("-- gives").count() + PAGE.matches("-- fails").count());
    assert_ne!(checked, 0);
}
