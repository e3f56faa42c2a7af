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
pub const AFTER_CREATION: &[&str] = &[];

pub fn all() -> impl Iterator<Item = &'static Collection> {
    SMALL.into_iter().chain([LARGE])
}

impl Collection {
    pub fn has_key(&self) -> bool {
        self.options.contains("key =>")
    }
}
