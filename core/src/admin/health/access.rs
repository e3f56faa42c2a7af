//! Findings about tables, roles and privileges, for [`HealthSurvey::checks`]. Each server has its
//! own, so they can drift apart between nodes.
//!
//! A grant that is still on its way to a node must not be reported as drift.

use std::collections::BTreeSet;

use super::{Finding, HealthSurvey};
use crate::cluster::state::Collection;
use crate::document::version::NodeId;
use crate::protocol::report::{NodeReport, Table};

impl HealthSurvey {
    pub(super) fn tables(&self) -> Vec<Finding> {
        let hint = "Its log says why. If another table has the name, rename that.";
        let finding = |collection: &Collection| {
            let lacking = self.nodes_where(|report| {
                report.tables.get(&collection.origin).is_some_and(|it| it.privileges.is_none())
            })?;
            Some((format!("collection \"{}\" has no table on {lacking}", collection.name), hint))
        };
        self.cluster.users_collections().filter_map(finding).collect()
    }

    pub(super) fn roles(&self) -> Vec<Finding> {
        let hint = "Create it there. If it is no longer wanted, use ring.revoke, or give its tables another owner.";
        let mut wanted = BTreeSet::new();
        for collection in self.cluster.users_collections() {
            wanted.extend(collection.granted().map(|grant| grant.role));
            // Require the owner only if it owns the table on some node, since the cluster state
            // still names the creator of a table whose owner changed under 0.1.0.
            let ownership = (collection.owner.clone(), Table::OWNERSHIP.to_owned());
            if self.privileges_on(collection).iter().any(|(.., held)| held.contains(&ownership)) {
                wanted.insert(collection.owner.clone());
            }
        }
        let finding = |role: &String| {
            let lacking = self.nodes_where(|report| report.missing_roles.contains(role))?;
            Some((format!("role \"{role}\" is missing on {lacking}"), hint))
        };
        wanted.iter().filter_map(finding).collect()
    }

    pub(super) fn grants(&self) -> Vec<Finding> {
        let hint = "Repeat the GRANT, REVOKE or OWNER TO that should hold, on any node. Revoking a whole privilege also ends its grant options and those on columns.";
        let mut findings = Vec::new();
        for collection in self.cluster.users_collections() {
            let nodes = self.privileges_on(collection);
            let anywhere: BTreeSet<_> = nodes.iter().flat_map(|(.., held)| *held).collect();
            for entry @ (role, privilege) in anywhere {
                // Skip nodes that lack the role: the `roles` check reports that cause.
                let lacking = nodes.iter().filter(|(_, report, held)| {
                    !held.contains(entry)
                        && !report.missing_roles.contains(role)
                        && !report.superusers.contains(role)
                });
                if let Some(lacking) = self.list(lacking.map(|(node, ..)| *node)) {
                    let name = &collection.name;
                    let detail = format!(
                        "role \"{role}\" has {privilege} on \"{name}\", but not on {lacking}"
                    );
                    findings.push((detail, hint));
                }
            }
        }
        findings
    }

    /// Each node's privileges on the collection's table, without the nodes that the latest grant
    /// has yet to reach.
    fn privileges_on(&self, collection: &Collection) -> Vec<Held<'_>> {
        let tables = self.reports.iter().filter_map(|(node, report)| {
            Some((*node, report, report.tables.get(&collection.origin)?))
        });
        let latest = tables.clone().map(|(.., table)| table.grant_epoch).max();
        let current = tables.filter(|(.., table)| Some(table.grant_epoch) == latest);
        current
            .filter_map(|(node, report, table)| Some((node, report, table.privileges.as_ref()?)))
            .collect()
    }

    fn nodes_where(&self, holds: impl Fn(&NodeReport) -> bool) -> Option<String> {
        self.list(self.reports.iter().filter(|(_, report)| holds(report)).map(|(node, _)| *node))
    }

    fn list(&self, nodes: impl Iterator<Item = NodeId>) -> Option<String> {
        let nodes: Vec<NodeId> = nodes.collect();
        (!nodes.is_empty()).then(|| self.cluster.list(&nodes))
    }
}

/// A node, its report, and the pairs of role and privilege on one of its tables.
type Held<'s> = (NodeId, &'s NodeReport, &'s BTreeSet<(String, String)>);
