//! Who owns a collection and who may use it, as the cluster state records that.
//! `control::declarations` writes these rights, and the extension applies them to the
//! table.
//!
//! The stored format knows five privileges, and a node of 0.1.0 refuses a state with any other. So
//! each further one is stored as a revocation from a role that cannot exist, which such a node
//! ignores: the role's name gets a prefix that begins with `pg_`, which Postgres reserves. Where a
//! name is too long for the prefix, its hash is used instead, and an ordinary entry has the full
//! name.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::{Collection, Grant};

const LONGEST_NAME: usize = 63;
/// The prefixes for a role's name: the first if the privilege is revoked, the second if granted.
const BY_NAME: [&str; 2] = ["pg_-", "pg_+"];
/// The same prefixes for the hash of a name.
const BY_HASH: [&str; 2] = ["pg_#-", "pg_#+"];
/// The epoch of a revocation that is stored only to record a role's full name. No state has epoch
/// 0.
const NAME_ONLY: u64 = 0;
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
    /// Whether the role is to get `USAGE` on the schema along with its privileges. It does unless
    /// this is revoked.
    pub const USAGE: &str = "USAGE";
    /// Records that the collection's owner has changed. The entry names no role: the new owner is
    /// [`Collection::owner`].
    pub const OWNER: &str = "OWNER";
    /// What a node applies in place of [`Self::OWNER`] while a reader's lock keeps it from changing
    /// the table's owner.
    pub const OWNERS_PRIVILEGES: &str = "ALL";
    pub const PUBLIC: &str = "public";

    /// A grant or revocation with no epoch yet. It gets one when it is agreed on.
    pub fn new(role: &str, privilege: &str, is_granted: bool) -> Grant {
        Grant { role: role.into(), privilege: privilege.into(), is_granted, epoch: 0 }
    }

    pub fn table_privileges() -> impl Iterator<Item = &'static str> {
        Grant::PRIVILEGES.into_iter().chain(Grant::FURTHER_PRIVILEGES)
    }

    fn stored(&self) -> Grant {
        let Some((_, carrier)) = CARRIERS.iter().find(|(it, _)| *it == self.privilege) else {
            return self.clone();
        };
        let word = usize::from(self.is_granted);
        let role = match hash_if_long(&self.role) {
            Some(hash) => format!("{}{hash}", BY_HASH[word]),
            None => format!("{}{}", BY_NAME[word], self.role),
        };
        Grant { epoch: self.epoch, ..Grant::new(&role, carrier, false) }
    }

    /// Decodes an entry, which undoes [`Self::stored`]. `all` are the stored entries of its
    /// collection.
    fn meant(&self, all: &[Grant]) -> Grant {
        let after = |[if_revoked, if_granted]: [&str; 2]| {
            let granted = self.role.strip_prefix(if_granted).map(|rest| (rest, true));
            granted.or_else(|| Some((self.role.strip_prefix(if_revoked)?, false)))
        };
        let word = after(BY_NAME).or_else(|| {
            let (hash, is_granted) = after(BY_HASH)?;
            let named = all.iter().find(|it| hash_if_long(&it.role).as_deref() == Some(hash))?;
            Some((named.role.as_str(), is_granted))
        });
        match word.zip(CARRIERS.iter().find(|(_, carrier)| *carrier == self.privilege)) {
            Some(((role, is_granted), (privilege, _))) => {
                Grant { epoch: self.epoch, ..Grant::new(role, privilege, is_granted) }
            }
            None => self.clone(),
        }
    }

    fn is_about_same(&self, other: &Grant) -> bool {
        self.role == other.role && self.privilege == other.privilege
    }
}

fn hash_if_long(role: &str) -> Option<String> {
    let hex = || Sha256::digest(role)[..20].iter().map(|byte| format!("{byte:02x}")).collect();
    (BY_NAME[0].len() + role.len() > LONGEST_NAME).then(hex)
}

impl Collection {
    /// The latest grant or revocation of each privilege for each role, decoded.
    pub fn rights(&self) -> impl Iterator<Item = Grant> {
        let words = self.grants.iter().filter(|it| it.is_granted || it.epoch != NAME_ONLY);
        words.map(|it| it.meant(&self.grants))
    }

    /// The privileges on the table that are granted, without `USAGE` and ownership.
    pub fn granted(&self) -> impl Iterator<Item = Grant> {
        let is_on_table = |it: &Grant| Grant::table_privileges().any(|name| name == it.privilege);
        self.rights().filter(move |it| it.is_granted && is_on_table(it))
    }

    /// The epoch of the last grant or revocation, or 0.
    pub fn grant_epoch(&self) -> u64 {
        self.grants.iter().map(|grant| grant.epoch).max().unwrap_or(0)
    }

    pub fn right_like(&self, other: &Grant) -> Option<Grant> {
        self.rights().find(|right| right.is_about_same(other))
    }

    /// The epoch of the last change of owner, if there was one.
    pub fn owner_epoch(&self) -> Option<u64> {
        self.rights().find(|right| right.privilege == Grant::OWNER).map(|right| right.epoch)
    }

    pub fn set_right(&mut self, right: &Grant, epoch: u64) {
        let words = [false, true].map(|is_granted| Grant { is_granted, ..right.clone() }.stored());
        self.grants.retain(|stored| !words.iter().any(|it| it.is_about_same(stored)));
        self.grants.push(Grant { epoch, ..right.stored() });
        if hash_if_long(&right.role).is_some() && self.grants.iter().all(|it| it.role != right.role)
        {
            self.grants
                .push(Grant { epoch: NAME_ONLY, ..Grant::new(&right.role, "SELECT", false) });
        }
    }

    /// The grants and revocations after which all roles but the owner have exactly the privileges
    /// in `held`, which pairs roles with names of privileges.
    pub fn changes_to_match(&self, held: &BTreeSet<(String, String)>) -> Vec<Grant> {
        let given: BTreeSet<_> = self.granted().map(|it| (it.role, it.privilege)).collect();
        let differing = given.symmetric_difference(held).filter(|(role, _)| *role != self.owner);
        differing.map(|it| Grant::new(&it.0, &it.1, held.contains(it))).collect()
    }

    /// Adds to `changes` a revocation of [`Grant::USAGE`] for each role that gets its first
    /// privilege from them, so that the schema stays closed to it. A role that was given `USAGE`
    /// earlier keeps it, if it is still among the `schema_users` of this node.
    pub fn leaving_schema_closed(
        &self,
        mut changes: Vec<Grant>,
        schema_users: &BTreeSet<String>,
    ) -> Vec<Grant> {
        let mut newcomers: BTreeSet<String> =
            changes.iter().filter(|it| it.is_granted).map(|it| it.role.clone()).collect();
        for right in self.rights().filter(|it| it.is_granted) {
            if right.privilege != Grant::USAGE || schema_users.contains(&right.role) {
                newcomers.remove(&right.role);
            }
        }
        changes.extend(newcomers.iter().map(|role| Grant::new(role, Grant::USAGE, false)));
        changes
    }

    /// Clears the rights for a restore, where the dump's own statements give the privileges. It
    /// keeps only which roles get `USAGE` on the schema, which has no effect until such a statement
    /// follows.
    pub fn forget_rights(&mut self) {
        let rights = Vec::from_iter(self.rights());
        self.grants.clear();
        for right in rights.iter().filter(|it| it.is_granted && it.privilege != Grant::OWNER) {
            let usage = Grant::new(&right.role, Grant::USAGE, true);
            if rights.iter().all(|it| it.is_granted || !it.is_about_same(&usage)) {
                self.set_right(&usage, right.epoch);
            }
        }
    }

    /// Changes the owner. As in Postgres, the old owner keeps no privilege, not even one from
    /// before it was the owner.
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
