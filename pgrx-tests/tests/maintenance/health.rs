//! `ring.health` names what holds maintenance back, and the next step. `outbox` has the overflow.

use pgrx_tests::{Clock, Sql};

use crate::support::{
    await_finding, await_good_health, await_on_each_node, configure_node, copies_table, start,
    stored, tended, untended,
};

#[test]
fn health_names_a_pause_a_held_watermark_and_a_node_that_is_down() {
    let cluster = start(tended(3), &["users", "posts"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    // The first member takes the GC watermark to be held after a few timeouts.
    configure_node(&mut a, "ring.timeout", "500ms");
    a.run("SELECT ring.add_reference('posts', 'author', 'users', 'delete')");
    await_good_health(&mut b);

    b.run("SELECT ring.pause_sweep('posts')");
    for check in ["sweep", "purge"] {
        await_finding(&mut b, check, r#""public.posts" is paused"#, "ring.resume_sweep");
    }
    b.run("SELECT ring.resume_sweep('posts')");
    await_good_health(&mut b);

    // Every node answers a, but b cannot deliver to c.
    cluster.refuse("b", "c");
    b.run("SELECT ring.delete('posts', u(1))");
    for check in ["horizon", "purge", "sweep"] {
        await_finding(&mut a, check, r#"undelivered on node "b""#, "backlog");
    }
    cluster.heal();
    await_on_each_node(&cluster, &stored("posts"), "");
    await_good_health(&mut a);

    cluster.kill("c");
    for check in ["nodes", "repair", "horizon", "purge", "sweep"] {
        await_finding(&mut b, check, r#"node "c" does not answer"#, "Start it");
    }
    cluster.start_node("c");
    await_good_health(&mut b);
}

#[test]
fn health_gives_the_cause_of_work_that_failed_until_a_try_succeeds() {
    let cluster = start(tended(2), &["docs"]);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    let copies = copies_table(&mut b, "docs");
    for (privilege, check) in [("DELETE", "purge"), ("SELECT", "repair")] {
        b.run(&format!("REVOKE {privilege} ON {copies} FROM ring_owner"));
        a.at("one").run("SELECT ring.delete('docs', u(1))");
        await_finding(&mut a, check, "permission denied", "tried again");
        b.run(&format!("GRANT {privilege} ON {copies} TO ring_owner"));
        await_on_each_node(&cluster, &stored("docs"), "");
        await_good_health(&mut a);
    }
}

#[test]
fn health_names_clocks_that_were_all_set_back_behind_the_watermark() {
    let cluster = start(tended(1).fake_clocks(), &["docs"]);
    let mut a = cluster.session("a");
    cluster.set_clock("a", Clock::OffsetSeconds(6000));
    a.run("SELECT ring.delete('docs', u(1))");
    await_on_each_node(&cluster, &stored("docs"), "");

    cluster.set_clock("a", Clock::Real);
    await_finding(&mut a, "horizon", "ahead of every clock", "set back");
    cluster.set_clock("a", Clock::OffsetSeconds(6000));
    await_good_health(&mut a);
}

#[test]
fn health_names_an_outbox_that_is_nearly_full_before_it_overflows() {
    let cluster = start(untended(2), &["docs"]);
    let mut a = cluster.session("a");
    cluster.stop("b");
    a.at("one").run(
        "SELECT ring.put('docs', jsonb_object_agg(n, md5(n::text))) FROM generate_series(1, 50000) n",
    );
    a.comes_to_show("SELECT count(*) FROM ring_store.hints", "1");
    let outbox = "SELECT ok, detail ~ 'overflowed' FROM ring.health WHERE name = 'outbox'";
    assert_eq!(a.show(outbox), "t|f");

    a.run("ALTER SYSTEM SET ring.outbox_limit = '1MB'");
    a.run("SELECT pg_reload_conf()");
    await_finding(&mut a, "outbox", "of 1024 kB", "ring.outbox_limit");
    assert_eq!(a.show(outbox), "f|f");
    cluster.start_node("b");
    await_good_health(&mut a);
}
