//! Works out which paths an `UPDATE` writes: those that it assigns, and any others that it changes.
//!
//! Each is as deep as it can be, so that concurrent writes to the rest of an object stay. An array is
//! a value, so a write into one is a write of all of it. The extension finds the assignments in the
//! statement, and the sweep log's undo calls this with none.

use std::collections::BTreeSet;

use crate::cluster::feature_level::FeatureLevel;
use crate::document::json::{Json, Lookup, is_object};
use crate::document::path::{self, MAX_PATH_NAMES};

/// A place that a statement names, whether or not it changes what is there.
#[derive(Clone, Debug)]
pub struct Assignment {
    /// Names of fields, or positions in arrays.
    pub names: Vec<String>,
    pub unsets: bool,
}

/// The paths to write to make `new` of `old`. Below feature level 2 they are all top-level fields.
pub fn written_paths(
    old: &Json,
    new: &Json,
    assigned: &[Assignment],
    level: FeatureLevel,
) -> BTreeSet<String> {
    let most_names = if level >= FeatureLevel::V2 { MAX_PATH_NAMES } else { 1 };
    let (before, after) = (Lookup::new(old), Lookup::new(new));
    let assigned = assigned.iter().filter_map(|it| written_by(it, &after, most_names)).collect();
    let mut changes = Changes { assigned: &assigned, names: BTreeSet::new() };
    changes.add(None, Some(&before), &after, most_names);
    let all = &changes.names | &assigned;
    all.iter().filter(|name| !path::has_parent_in(&all, name)).cloned().collect()
}

/// None if the place is not there. It may be absent if it is unset, but its parent may not.
fn written_by(assignment: &Assignment, new: &Lookup, most_names: usize) -> Option<String> {
    let (names, mut outer) = (&assignment.names, new);
    for (count, name) in (1..).zip(names) {
        let is_last = count == names.len();
        let ends_here = match outer.fields().get(name) {
            Some(value) => {
                outer = value;
                is_last || count == most_names || value.text().starts_with('[')
            }
            None if is_last && assignment.unsets && is_object(outer.text()) => true,
            None => return None,
        };
        if ends_here {
            return Some(path::of(&names[..count]));
        }
    }
    None
}

struct Changes<'a> {
    assigned: &'a BTreeSet<String>,
    names: BTreeSet<String>,
}

impl Changes<'_> {
    /// Adds the paths at which two objects differ, with up to `most_names` more names. The old
    /// object may be absent, and the document itself has no path.
    fn add(&mut self, parent: Option<&str>, old: Option<&Lookup>, new: &Lookup, most_names: usize) {
        let path_of = |name: &str| parent.map_or_else(|| name.into(), |it| path::child(it, name));
        let removed = old.into_iter().flat_map(|old| old.fields().keys());
        let removed = removed.filter(|name| !new.fields().contains_key(*name));
        self.names.extend(removed.map(|name| path_of(name)));
        for (name, after) in new.fields() {
            let before = old.and_then(|old| old.fields().get(name));
            if before.map(Lookup::text) == Some(after.text()) {
                continue;
            }
            let path = path_of(name);
            let is_by_parts = most_names > 1
                && is_object(after.text())
                && !self.assigned.contains(&path)
                && match before {
                    Some(before) => is_object(before.text()),
                    // An object that was made only to hold what is assigned is not assigned itself.
                    None => {
                        self.assigned.range(path::beneath(&path)).next().is_some()
                            && !after.fields().is_empty()
                    }
                };
            if is_by_parts {
                self.add(Some(&path), before, after, most_names - 1);
            } else {
                self.names.insert(path);
            }
        }
    }
}
