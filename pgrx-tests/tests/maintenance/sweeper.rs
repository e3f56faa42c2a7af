//! The sweeper among other nodes, faults and users' writes.

use pgrx_tests::{Cluster, ClusterBuilder, Session, Sql};

use crate::support::{
    assert_on_each_node, await_on_each_node, await_refusal, await_sync, copies_table, start,
    stored, tally, tended, untended, visible,
};

/// Users 1 to 3, and a post by each under the same number.
fn blog(plan: ClusterBuilder, rule: &str) -> (Cluster, Session) {
    let cluster = start(plan, &["users", "posts"]);
    let mut b = cluster.session("b");
    b.run(
        "INSERT INTO users (id, doc) SELECT u(n), jsonb_build_object('name', 'user ' || n) FROM generate_series(1, 3) AS n;
         INSERT INTO posts (id, doc) SELECT id, jsonb_build_object('author', id) FROM users",
    );
    b.run(&format!("SELECT ring.add_reference('posts', 'author', 'users', grace => '0', {rule})"));
    (cluster, b)
}

#[test]
fn children_stay_while_their_parent_is_late_or_unreachable() {
    let cluster = start(untended(3), &["users, replicas => 1", "posts"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    a.run("SELECT ring.add_reference('posts', 'author', 'users', 'delete', '0', missing_grace => '0')");
    let on_c = a.show(
        "SELECT min(n) FROM generate_series(1, 1000) AS n WHERE ring.replicas('users', u(n)) = '{c}'",
    );

    // The parent is in b's outbox only, so its one replica says that it has never seen it.
    cluster.refuse("b", "c");
    b.at("any").run(&format!("SELECT ring.put('users', u({on_c}), '{{}}')"));
    a.run(&format!(
        "SELECT ring.put('posts', u(1), jsonb_build_object('author', u({on_c}))),
                ring.put('posts', u(2), jsonb_build_object('author', u(0)))"
    ));
    assert_eq!(a.show("SELECT reason FROM ring.dangling('posts')"), "missing, missing");
    await_refusal(&cluster, "a", "SELECT ring.sweep()", r#"undelivered on node "b""#);
    assert_eq!(a.show(&visible("posts")), "1, 2");

    cluster.stop("c");
    cluster.heal();
    for call in ["sweep()", "dangling('posts')"] {
        a.refuses(&format!("SELECT ring.{call}"), "53000", r#""c""#);
    }
    assert_eq!(a.show(&visible("posts")), "1, 2");

    cluster.start_node("c");
    cluster.await_contact(&cluster.names());
    tally(&mut a, "ring.sweep()", 1);
    assert_on_each_node(&cluster, &visible("posts"), "1");
}

#[test]
fn a_users_write_that_the_sweeper_did_not_see_wins_over_each_action() {
    let (cluster, mut b) = blog(untended(3), "on_dangling => 'delete'");
    b.run("SELECT ring.add_reference('posts', 'editor', 'users', 'unset', '0')");
    b.run("SELECT ring.add_reference('posts', 'readers[]', 'users', 'pull', '0')");
    let point_at = |user| {
        format!(
            "SELECT ring.patch('posts', u(1), jsonb_build_object('author', u({user}))),
                    ring.patch('posts', u(2), jsonb_build_object('editor', u({user}))),
                    ring.patch('posts', u(3), jsonb_build_object('readers', ARRAY[u({user})]))"
        )
    };
    b.run(&point_at(1));
    b.run("DELETE FROM users WHERE id = u(1)");

    let mut c = cluster.session("c");
    c.run(&format!("BEGIN; {}", point_at(2)));
    tally(&mut b, "ring.sweep()", 3);
    assert_eq!(b.show(&visible("posts")), "2, 3");
    c.run("COMMIT");

    await_sync(&mut c);
    assert_eq!(b.show("SELECT ring.sweep(), ring.purge('posts')"), "0|0");
    assert_on_each_node(
        &cluster,
        "SELECT number(id), number(coalesce(doc#>>'{readers,0}', doc->>'editor', doc->>'author')::uuid)
         FROM ring.local('posts') ORDER BY 1",
        "1|2, 2|2, 3|2",
    );
}

#[test]
fn a_pause_keeps_children_and_their_parents_tombstones_until_it_ends() {
    let (cluster, mut b) = blog(tended(3), "on_dangling => 'delete'");
    b.run("SELECT ring.create_collection('likes')");
    b.run("SELECT ring.add_reference('likes', 'by', 'users', 'delete', '0')");
    b.run("SELECT ring.put('likes', u(1), jsonb_build_object('by', u(1))), ring.put('users', u(4), '{}')");
    b.run("SELECT ring.pause_sweep('posts')");
    await_sync(&mut b);

    // The like is swept and the childless user purged, so both have come past the paused post.
    b.run("DELETE FROM users WHERE id IN (u(1), u(4))");
    await_on_each_node(&cluster, &stored("likes"), "");
    await_on_each_node(&cluster, &stored("users"), "1, 2, 3");
    assert_eq!(b.show("SELECT ring.sweep('posts'), ring.purge('users')"), "0|0");
    assert_eq!(b.show("SELECT number(id), reason FROM ring.dangling('posts')"), "1|deleted");

    b.run("SELECT ring.resume_sweep('posts')");
    await_on_each_node(&cluster, &stored("posts"), "2, 3");
    await_on_each_node(&cluster, &stored("users"), "2, 3");
}

#[test]
fn a_sweep_goes_on_after_its_node_is_killed_half_way_and_logs_each_child_once() {
    const CHILDREN: usize = 1200;
    let (cluster, mut b) = blog(tended(3), "on_dangling => 'delete'");
    b.run(&format!(
        "INSERT INTO posts (doc) SELECT jsonb_build_object('author', u(1)) FROM generate_series(2, {CHILDREN})"
    ));
    await_sync(&mut b);

    // The sweeper can log children, but not finish removing them.
    let mut c = cluster.session("c");
    let copies = copies_table(&mut c, "posts");
    c.run(&format!("BEGIN; LOCK {copies} IN SHARE MODE"));
    b.run("DELETE FROM users WHERE id = u(1)");
    b.comes_to_show("SELECT count(*) > 0 FROM ring.local('posts') WHERE doc IS NULL", "t");
    cluster.kill("a");
    c.run("ROLLBACK");
    assert_eq!(c.show("SELECT count(*) > 0 FROM ring.sweep_log"), "t");

    cluster.start_node("a");
    await_on_each_node(&cluster, "SELECT count(*) FROM ring.local('posts')", "2");
    let logged = c.show("SELECT count(*), count(DISTINCT id) FROM ring.sweep_log");
    assert_eq!(logged, format!("{CHILDREN}|{CHILDREN}"));

    cluster.stop("a");
    assert_eq!(c.show("SELECT ring.undo_sweep('posts', '-infinity')"), CHILDREN.to_string());
    assert_eq!(b.show("SELECT count(*) - 2 FROM posts"), CHILDREN.to_string());
}

#[test]
fn copied_fields_follow_their_parent_and_expired_parents_are_swept_unasked() {
    let rule = r#"on_dangling => 'delete', copy => '{"by": "name", "from": "home.city"}'"#;
    let (cluster, mut b) = blog(tended(3), rule);
    let copied = "SELECT number(id), doc->>'by', doc->>'from' FROM ring.local('posts') ORDER BY 1";
    await_on_each_node(&cluster, copied, "1|user 1|null, 2|user 2|null, 3|user 3|null");

    b.run(
        r#"SELECT ring.patch('users', u(1), '{"name": "Ada", "home": {"city": "Ockham"}}'),
                  ring.patch('users', u(2), unset => '{name}'),
                  ring.patch('posts', u(1), '{"title": "Note G"}')"#,
    );
    // A child keeps what its parent no longer has.
    await_on_each_node(&cluster, copied, "1|Ada|Ockham, 2|user 2|null, 3|user 3|null");
    assert_eq!(b.show("SELECT doc->>'title' FROM posts WHERE id = u(1)"), "Note G");

    // Here the children change, and their parent does not.
    b.run(
        "SELECT ring.patch('posts', u(2), jsonb_build_object('author', u(1))),
                ring.put('posts', u(4), jsonb_build_object('author', u(1)));
         UPDATE users SET expires_at = now() + '0.5 s' WHERE id = u(3)",
    );
    await_on_each_node(&cluster, copied, "1|Ada|Ockham, 2|Ada|Ockham, 4|Ada|Ockham");
    assert_eq!(b.show("SELECT number(id), reason FROM ring.sweep_log"), "3|expired");
}
