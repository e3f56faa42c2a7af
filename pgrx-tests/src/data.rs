//! Finds the public data sets that some tests load, which are kept outside the repository.

use std::env;
use std::path::{Path, PathBuf};

/// The folder of this name in `PG_RING_TEST_DATA`. If that variable names no folder, `make test`
/// skips the tests of public data, which it knows by the folder's name in theirs.
pub fn test_data(name: &str) -> PathBuf {
    let folder = Path::new(&env::var_os("PG_RING_TEST_DATA").unwrap_or_default()).join(name);
    assert!(folder.is_dir(), "PG_RING_TEST_DATA has no folder {name}");
    folder
}
