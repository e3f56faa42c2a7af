//! Collections and indexes that nodes of both releases declare during an upgrade.

use std::collections::BTreeMap;

use pgrx_tests::tending::{assert_on_each_node, await_on_each_node, everywhere};
use pgrx_tests::{Cluster, Sql};

use super::Phase;

/// Each collection's name, with the job of its index.
#[derive(Default)]
pub struct Declarations(BTreeMap<String, String>);

impl Declarations {
    /// Declares a collection and an index through this node, unless it has done so in this phase.
    pub fn make_once(&mut self, cluster: &Cluster, name: &str, phase: Phase) {
        let collection = format!("later.{name}_{phase:?}").to_lowercase();
        self.0.entry(collection).or_insert_with_key(|collection| {
            let mut node = cluster.session(name);
            node.run("CREATE SCHEMA IF NOT EXISTS later");
            node.run(&format!("SELECT ring.create_collection('{collection}', key => '{{by}}')"));
            node.run(&format!(r#"SELECT ring.put('{collection}', '{{"by": "{collection}"}}')"#));
            node.show(&format!("SELECT ring.create_index('{collection}', 'i', 'USING gin (doc)')"))
        });
    }

    /// Every node has each collection, with its document and its index. All must be in sync.
    pub fn check(&self, cluster: &Cluster) {
        assert!(!self.0.is_empty());
        for (collection, job) in &self.0 {
            await_on_each_node(
                cluster,
                &format!("SELECT to_regclass('{collection}') IS NULL"),
                "f",
            );
            let own = format!("SELECT doc->>'by' FROM ring.local('{collection}')");
            assert_on_each_node(cluster, &own, collection);
            let built = format!("SELECT ring.await_job({job}, '1 minute')");
            assert_eq!(cluster.session("a").show(&built), "t", "the index on {collection}");
        }
    }

    /// After the upgrade, also changes a privilege that the earlier release gave, and gives it back.
    pub fn check_with_privileges(&self, cluster: &Cluster) {
        self.check(cluster);
        let may_read = "SELECT has_table_privilege('reader', 'docs', 'select')";
        let changes =
            [("REVOKE SELECT ON docs FROM reader", "f"), ("GRANT SELECT ON docs TO reader", "t")];
        for ((change, expected), mut node) in changes.into_iter().zip(everywhere(cluster)) {
            node.run(change);
            await_on_each_node(cluster, may_read, expected);
        }
    }
}
