//! `ring.health` names what holds upkeep back, and the next step. `outbox` has the overflow.

use crate::support::{
    await_finding, await_good_health, await_on_each_node, configure, start, stored, tended,
};

#[test]
fn health_names_a_pause_a_held_horizon_and_a_node_that_is_down() {
    let cluster = start(tended(3), &["users", "posts"]);
    // A horizon counts as held after a few timeouts.
    configure(&cluster, "ring.timeout", "500ms");
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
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
