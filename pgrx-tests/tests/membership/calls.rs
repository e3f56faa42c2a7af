//! Who may change the members, and what the calls refuse.

use pgrx_tests::Sql;

use crate::support::{LEAVE, NODES, servers, start};

#[test]
fn a_set_up_script_can_be_run_again_after_its_collection_was_altered() {
    let (cluster, _) = start(servers(1, 1));
    let mut a = cluster.session("a");
    let declare = "SELECT ring.create_collection('notes', replicas => 2)";
    a.run(declare);
    a.run("SELECT ring.alter_collection('notes', replicas => 4, ttl => '1 day')");
    a.run(declare);
    a.run("SELECT ring.create_collection('notes', replicas => 4, ttl => '1 day')");
    let altered = "SELECT replicas, ttl = '1 day' FROM ring.collections WHERE name = 'notes'";
    assert_eq!(a.show(altered), "4|t");
    a.refuses("SELECT ring.create_collection('notes')", "22023", "another definition");
}

#[test]
fn bad_calls_are_refused_with_their_cause_and_change_nothing() {
    let (cluster, _) = start(servers(3, 2));
    let [mut a, mut c] = ["a", "c"].map(|name| cluster.session(name));
    let [seed, other, stranger] = ["a", "b", "c"].map(|name| cluster.address(name));
    let jobs = a.show("SELECT id FROM ring.jobs");
    for (call, sqlstate, cause) in [
        ("remove_node(NULL)", "22023", "must not be null"),
        ("remove_node('z')", "22023", r#"no node named "z""#),
        ("remove_node('a')", "55000", "ring.leave"),
        ("remove_node('b')", "55000", "ring.leave"),
        ("set_address(NULL)", "22023", "must not be null"),
        ("set_address('nonsense')", "22023", "invalid address"),
        (&format!("set_address('{other}')"), "22023", "another node"),
        (&format!("set_address('{stranger}')"), "22023", "another node"),
        ("force_new_cluster(NULL)", "22023", "must not be null"),
        ("force_new_cluster('{a,NULL}')", "22023", "must not be null"),
        ("force_new_cluster('{}')", "22023", "include this node"),
        ("force_new_cluster('{b}')", "22023", "include this node"),
        ("force_new_cluster('{a,z}')", "22023", r#"no node named "z""#),
        ("alter_collection('docs', replicas => 0)", "22023", "replicas"),
        ("alter_collection('docs', replicas => 33)", "22023", "replicas"),
        (r#"alter_collection('docs', dc_replicas => '{"mars": 1}')"#, "22023", "mars"),
        (
            r#"alter_collection('docs', dc_replicas => '{"mars": 1}', ttl => '1 day')"#,
            "22023",
            "mars",
        ),
        (r#"alter_collection('docs', 2, '{"default": 1}')"#, "22023", "not both"),
        (r#"create_collection('other', dc_replicas => '{"mars": 1}')"#, "22023", "mars"),
    ] {
        a.refuses(&format!("SELECT ring.{call}"), sqlstate, cause);
    }
    let huge = format!(r#"{{"default": {}, "other": 2}}"#, u64::MAX);
    for counts in [
        "[]",
        "{}",
        r#"{"default": 0}"#,
        r#"{"default": -1}"#,
        r#"{"default": 1.5}"#,
        r#"{"default": "1"}"#,
        &huge,
    ] {
        a.refuses(
            &format!("SELECT ring.alter_collection('docs', dc_replicas => '{counts}')"),
            "22023",
            "dc_replicas",
        );
    }
    for (argument, cause) in [
        ("weight => 0", "weight"),
        ("weight => 11", "weight"),
        ("weight => 'NaN'", "weight"),
        ("dc => ''", "dc"),
        (r"zone => E'\n'", "zone"),
        ("replace => 'z'", r#"no node named "z""#),
    ] {
        c.refuses(&format!("SELECT ring.join('{seed}', '{stranger}', {argument})"), "22023", cause);
    }
    c.refuses(LEAVE, "55000", "the last");
    a.refuses(&format!("BEGIN READ ONLY; {LEAVE}"), "25006", "read-only");
    a.run("ROLLBACK");

    assert_eq!(a.show(NODES), "a|normal, b|normal");
    assert_eq!(a.show("SELECT id FROM ring.jobs"), jobs);
    assert_eq!(a.show("SELECT name, replicas, ttl FROM ring.collections"), "docs|3|null");
}

#[test]
fn members_are_for_ring_admin_to_change_and_copies_for_the_owner() {
    let (cluster, _) = start(servers(2, 2));
    let mut b = cluster.session("b");
    let job = b.show("SELECT id FROM ring.jobs");
    b.run("CREATE ROLE plain; CREATE ROLE watcher IN ROLE ring_monitor; CREATE ROLE operator IN ROLE ring_admin");
    b.run("GRANT CREATE ON SCHEMA public TO plain; GRANT ALL ON docs TO plain");
    let set_address = format!("SELECT ring.set_address('{}')", cluster.address("b"));
    for (role, jobs_seen) in [("plain", ""), ("watcher", &job)] {
        b.run(&format!("SET ROLE {role}"));
        assert_eq!(b.show("SELECT id FROM ring.jobs"), jobs_seen);
        for call in [
            LEAVE,
            &set_address,
            &cluster.join_call("b", "a", None),
            "SELECT ring.remove_node('a')",
            "SELECT ring.force_new_cluster('{b}')",
            &format!("SELECT ring.cancel_job({job})"),
            "SELECT ring.alter_collection('docs', replicas => 1)",
        ] {
            b.refuses(call, "42501", "");
        }
    }

    b.run("SET ROLE plain; SELECT ring.create_collection('own')");
    b.run("SELECT ring.alter_collection('own', replicas => 1)");
    assert_eq!(b.show("SELECT kind, collection FROM ring.jobs"), "copies|public.own");

    b.run("SET ROLE operator");
    b.run(&set_address);
    b.run(LEAVE);
    b.run(&cluster.join_call("b", "a", None));
    assert_eq!(b.show(NODES), "a|normal, b|normal");
    let aside = "SELECT count(*) FROM pg_class WHERE relname LIKE 'aside%'";
    assert_eq!(b.show(aside), "0", "a node that left has handed everything over");
}
