//! The greeting, and the feature level: how it rises, what it holds back, and whom it shuts out.

use pgrx_tests::tending::{
    await_finding, await_good_health, await_on_each_node, copies_table, everywhere,
    set_feature_level_back, start, untended,
};
use pgrx_tests::{Cluster, Sql};
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::protocol::message::{Reply, Request};
use serde_json::json;

use crate::raw_peer::ask;
use crate::releases::{THIS_RELEASE, current_script, stage};

const DETAIL: &str = "SELECT ok, detail FROM ring.health WHERE name = 'feature_level'";
const HIGHEST: &str = "t|level 2, the highest that this node can run";
const TOO_EARLY: &str = "needs feature level 2 (pg_ring 0.2.0), and the cluster is at level 1";

/// As after the restarts of an upgrade from 0.1.0, with `ALTER EXTENSION` still to be run on `late`.
fn at_level_1(nodes: usize, late: &str, alias: &str) -> Cluster {
    stage(alias, &current_script(), "", THIS_RELEASE);
    let cluster = start(untended(nodes), &["docs"]);
    await_on_each_node(&cluster, DETAIL, HIGHEST);
    everywhere(&cluster).for_each(|mut node| node.run("CREATE ROLE app"));
    let set_back =
        format!("UPDATE pg_extension SET extversion = '{alias}' WHERE extname = 'pg_ring'");
    cluster.client(late).run(&set_back);
    set_feature_level_back(&cluster);
    cluster
}

#[track_caller]
fn await_holdout(cluster: &Cluster, asked: &str, holdout: &str, cause: &str) {
    let pattern = format!("level 1, held back by node \"{holdout}\": %{cause}%");
    let query = format!(
        "SELECT CASE WHEN ok AND hint IS NULL AND detail LIKE '{pattern}' AND detail NOT LIKE '%; node%'
                     THEN 'shown' ELSE health::text END
         FROM ring.health WHERE name = 'feature_level'"
    );
    cluster.session(asked).comes_to_show(&query, "shown");
}

#[test]
fn the_level_rises_once_all_are_updated_and_up_and_until_then_refuses_what_0_1_0_gets_wrong() {
    let cluster = at_level_1(3, "c", "before_level_2");
    await_holdout(&cluster, "a", "c", "is at version before_level_2");
    let mut a = cluster.session("a");
    a.put(1, json!({})).unwrap();
    let statements = ["GRANT TRIGGER ON docs TO app", "ALTER TABLE docs OWNER TO app"];
    for statement in statements.into_iter().chain(["GRANT SELECT ON docs TO app"]) {
        a.refuses(statement, "55000", TOO_EARLY);
    }
    a.run("SELECT ring.grant('docs', '{all}', 'app')");
    a.run("REVOKE INSERT ON docs FROM app");
    a.run("SELECT ring.revoke('docs', '{all}', 'app')");
    let hello = ask(&cluster, "a", FeatureLevel::V1, |_| Request::Hello);
    assert!(matches!(hello, Ok(Reply::Hello { .. })), "{hello:?}");

    cluster.stop("b");
    cluster.client("c").run("ALTER EXTENSION pg_ring UPDATE");
    await_holdout(&cluster, "a", "b", "");
    cluster.start_node("b");
    await_on_each_node(&cluster, DETAIL, HIGHEST);
    statements.into_iter().for_each(|statement| a.run(statement));
    await_on_each_node(
        &cluster,
        "SELECT relowner::regrole::text FROM pg_class WHERE relname = 'docs'",
        "app",
    );
    await_good_health(&mut a);

    for request in [Request::Hello, Request::Ping] {
        let refusal = ask(&cluster, "a", FeatureLevel::V1, |_| request).unwrap_err().to_string();
        assert!(refusal.contains("feature level 2, which this node cannot run"), "{refusal}");
    }
}

#[test]
fn nothing_is_written_by_a_nested_path_before_level_2() {
    let cluster = at_level_1(2, "b", "nested_before_level_2");
    let mut a = cluster.session("a");
    a.at("one").put(1, json!({"in": {"gone": 1}})).unwrap();
    a.run("UPDATE docs SET doc['in']['x'] = '1'");
    a.run(r#"SELECT ring.patch('docs', u(1), '{"in.y": 2}', unset => '{in.gone}')"#);
    let increment = "SELECT ring.increment('docs', u(1), 'in.x')";
    a.refuses(increment, "55000", TOO_EARLY);
    let stored = format!("SELECT get_byte(versions, 0), doc FROM {}", copies_table(&mut a, "docs"));
    assert_eq!(a.show(&stored), r#"1|{"in": {"x": 1, "y": 2}}"#);

    cluster.client("b").run("ALTER EXTENSION pg_ring UPDATE");
    await_on_each_node(&cluster, DETAIL, HIGHEST);
    a.run(increment);
    await_on_each_node(&cluster, &stored, r#"2|{"in": {"x": 2, "y": 2}}"#);
}

#[test]
fn a_lone_node_has_the_new_level_as_soon_as_it_is_updated() {
    let cluster = at_level_1(1, "a", "lone_before_level_2");
    let mut a = cluster.client("a");
    a.run("ALTER EXTENSION pg_ring UPDATE");
    a.run("ALTER TABLE docs OWNER TO app");
    a.comes_to_show(DETAIL, HIGHEST);
}

#[test]
fn a_member_whose_versions_do_not_fit_is_sent_nothing_and_health_says_why() {
    let cluster = start(untended(3), &["docs"]);
    let mut a = cluster.session("a");
    cluster.client("c").run("ALTER FUNCTION ring.serve RENAME TO real_serve; CREATE TABLE sent ()");
    for (offer, cause) in [
        ("", "it runs an earlier release of pg_ring, and feature level 2 needs 0.2.0 or later"),
        ("0709", "it speaks peer protocol versions 7 to 9, and this node 1 to 2"),
    ] {
        // It answers a greeting with this offer, and notes anything else. The connection for control is
        // left out, since c uses that itself to check its own address.
        cluster.client("c").run(&format!(
            r"CREATE OR REPLACE FUNCTION ring.serve(batch bytea) RETURNS bytea
                  LANGUAGE sql SECURITY DEFINER AS $$
              INSERT INTO public.sent SELECT
                  WHERE length(batch) > 6 AND current_query() NOT LIKE '%control';
              SELECT substr(batch, 1, length(batch) - 2) || decode('{offer}', 'hex') $$"
        ));
        cluster.stop("c");
        cluster.start_node("c");
        await_finding(&mut a, "nodes", cause, "");
        cluster.client("c").run("TRUNCATE sent");
        a.at("quorum").put(1, json!({})).unwrap();
        a.at("all").refuses("SELECT ring.get('docs', u(1))", "53000", cause);
        assert_eq!(cluster.client("c").show("SELECT count(*) FROM sent"), "0");
    }
}
