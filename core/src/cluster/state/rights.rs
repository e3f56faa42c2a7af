//! Who owns a collection and who may use it, as the cluster's state keeps that.
//!
//! The stored format knows five privileges, and a node of 0.1.0 refuses a state with any other. So
//! each further one is stored as a revocation from a role that cannot exist, which such a node
//! ignores: Postgres reserves the names that begin with `pg_`.

use super::{Collection, Grant};

const LONGEST_NAME: usize = 63;
const IF_GRANTED: &str = "pg_+";
const IF_REVOKED: &str = "pg_-";
/// Each further privilege, and the one under which it is stored.
const CARRIERS: [(&str, &str); 5] = [
    ("REFERENCES", "SELECT"),
    ("TRIGGER", "INSERT"),
    ("MAINTAIN", "UPDATE"),
    (Grant::USAGE, "DELETE"),
    (Grant::OWNER, "TRUNCATE"),
];

impl Grant {
    /// With [`Grant::PRIVILEGES`], all that Postgres has for a table.
    pub const FURTHER_PRIVILEGES: [&str; 3] = ["REFERENCES", "TRIGGER", "MAINTAIN"];
    /// Whether the role is to get `USAGE` on the schema with its privileges. Unless revoked, it is.
    pub const USAGE: &str = "USAGE";
    /// Says that the collection has changed hands. It names no role: [`Collection::owner`] does.
    pub const OWNER: &str = "OWNER";
    /// What a node makes of [`Self::OWNER`] while a reader keeps it from handing the table over.
    pub const OWNERS_PRIVILEGES: &str = "ALL";
    pub const PUBLIC: &str = "public";

    /// The epoch is given when it is agreed on.
    pub fn new(role: &str, privilege: &str, is_granted: bool) -> Grant {
        Grant { role: role.into(), privilege: privilege.into(), is_granted, epoch: 0 }
    }

    pub fn table_privileges() -> impl Iterator<Item = &'static str> {
        Grant::PRIVILEGES.into_iter().chain(Grant::FURTHER_PRIVILEGES)
    }

    /// Whether the state has room for it, which depends on the length of the role's name.
    pub fn can_be_stored(&self) -> bool {
        self.stored().role.len() <= LONGEST_NAME
    }

    fn stored(&self) -> Grant {
        let Some((_, carrier)) = CARRIERS.iter().find(|(it, _)| *it == self.privilege) else {
            return self.clone();
        };
        let prefix = if self.is_granted { IF_GRANTED } else { IF_REVOKED };
        Grant { epoch: self.epoch, ..Grant::new(&format!("{prefix}{}", self.role), carrier, false) }
    }

    fn meant(&self) -> Grant {
        let granted = self.role.strip_prefix(IF_GRANTED);
        let role = granted.or(self.role.strip_prefix(IF_REVOKED));
        match role.zip(CARRIERS.iter().find(|(_, carrier)| *carrier == self.privilege)) {
            Some((role, (privilege, _))) => {
                Grant { epoch: self.epoch, ..Grant::new(role, privilege, granted.is_some()) }
            }
            None => self.clone(),
        }
    }

    fn is_about_same(&self, other: &Grant) -> bool {
        self.role == other.role && self.privilege == other.privilege
    }
}

impl Collection {
    /// The latest word on each privilege of each role.
    pub fn rights(&self) -> impl Iterator<Item = Grant> {
        self.grants.iter().map(Grant::meant)
    }

    pub fn right_like(&self, other: &Grant) -> Option<Grant> {
        self.rights().find(|right| right.is_about_same(other))
    }

    /// When it last changed hands, if it ever has.
    pub fn owner_epoch(&self) -> Option<u64> {
        self.rights().find(|right| right.privilege == Grant::OWNER).map(|right| right.epoch)
    }

    pub fn set_right(&mut self, right: &Grant, epoch: u64) {
        if right.can_be_stored() {
            self.grants.retain(|stored| !stored.meant().is_about_same(right));
            self.grants.push(Grant { epoch, ..right.stored() });
        }
    }

    /// As in Postgres, the old owner keeps no privilege, not even one from before it was the owner.
    pub fn set_owner(&mut self, owner: &str, epoch: u64) {
        let old = std::mem::replace(&mut self.owner, owner.into());
        let of_either = |right: &Grant| right.role == old || right.role == owner;
        for right in Vec::from_iter(self.rights().filter(of_either)) {
            if old != owner && right.privilege != Grant::USAGE {
                self.set_right(&Grant { is_granted: right.role == owner, ..right }, epoch);
            }
        }
        self.set_right(&Grant::new("", Grant::OWNER, true), epoch);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::state::{CollectionId, CollectionName, Definition};

    #[test]
    fn further_privileges_are_stored_as_revocations_that_the_first_release_accepts() {
        let name = CollectionName { schema: "public".into(), table: "docs".into() };
        let mut docs = Collection::new(CollectionId(1), name, "old", Definition::plain(1));
        docs.set_right(&Grant::new("app", "REFERENCES", false), 2);
        docs.set_right(&Grant::new("app", "REFERENCES", true), 3);
        docs.set_owner("new", 4);

        let is_ignored = |stored: &Grant| {
            Grant::PRIVILEGES.contains(&stored.privilege.as_str())
                && stored.role.starts_with("pg_")
                && !stored.is_granted
        };
        assert!(docs.grants.len() == 2 && docs.grants.iter().all(is_ignored));
        let granted = Grant { epoch: 3, ..Grant::new("app", "REFERENCES", true) };
        assert_eq!((docs.right_like(&granted), docs.owner_epoch()), (Some(granted), Some(4)));
    }
}
