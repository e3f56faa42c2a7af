//! The collections under test.

pub struct Collection {
    pub name: &'static str,
    /// Further arguments of `ring.create_collection`.
    pub options: &'static str,
    /// Its documents are numbered from zero up to this, and most exist at any time.
    pub capacity: usize,
}

pub const LARGE: &Collection = &Collection { name: "large", options: "", capacity: 1400 };

pub const SMALL: [&Collection; 3] = [
    &Collection { name: "plain", options: "", capacity: 90 },
    &Collection { name: "keyed", options: ", key => '{k}'", capacity: 90 },
    &Collection {
        name: "parted",
        options: ", key => '{p,login.code}', partition_by => '{p}'",
        capacity: 90,
    },
];

/// These run once for each collection, on the cluster only, after it is created and before it is
/// filled. `{c}` stands for its name.
pub const AFTER_CREATION: &[&str] = &[
    // Queries run while these are built, too. The first throws on spoiled documents.
    "SELECT ring.create_index('{c}', 'by_n', $$(((doc->>'n')::int))$$)",
    "SELECT ring.create_index('{c}', 'by_s', $$((doc->>'s'))$$)",
    "SELECT ring.create_index('{c}', 'by_lower', $$(lower(doc->>'s'))$$)",
    "SELECT ring.create_index('{c}', 'by_any', 'USING gin (doc)')",
    "SELECT ring.create_index('{c}', 'in_p', $$((doc->>'p'), ((doc->>'price')::numeric))$$)",
];

pub fn all() -> impl Iterator<Item = &'static Collection> {
    SMALL.into_iter().chain([LARGE])
}

impl Collection {
    pub fn has_key(&self) -> bool {
        self.options.contains("key =>")
    }
}
