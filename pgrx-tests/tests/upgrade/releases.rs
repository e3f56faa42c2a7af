//! The releases that are on record, and how to install the schema of one.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgrx_tests::{outcome, staged_programs};

pub const THIS_RELEASE: &str = env!("CARGO_PKG_VERSION");

/// Each version in `sql/released`, with its install script.
pub fn released() -> Vec<(String, String)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../sql/released");
    let release = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let version = path.file_stem().unwrap().to_str().unwrap().replace("pg_ring--", "");
        (version, fs::read_to_string(path).unwrap())
    };
    let all: Vec<_> = fs::read_dir(folder).unwrap().map(release).collect();
    assert!(!all.is_empty(), "no release is on record");
    all
}

/// The stored rows of that release.
pub fn fixture_folder(version: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/upgrade/released").join(version)
}

/// The versions in [`released`] from which this one is an upgrade, with their install scripts.
pub fn earlier() -> impl Iterator<Item = (String, String)> {
    released().into_iter().filter(|(version, _)| version != THIS_RELEASE)
}

/// What three nodes of that release stored, dumped and sent each other.
pub fn three_nodes_folder(version: &str) -> PathBuf {
    fixture_folder(version).join("three_nodes")
}

pub fn current_script() -> String {
    fs::read_to_string(script_file(THIS_RELEASE)).unwrap()
}

/// Makes `script` installable as the version `alias`, from which `upgrade` leads to `version`.
///
/// A release needs an alias because its own name may still be that of the script under test. All tests
/// share the installation, so each has its own aliases.
pub fn stage(alias: &str, script: &str, upgrade: &str, version: &str) {
    for (name, content) in [(alias.to_owned(), script), (format!("{alias}--{version}"), upgrade)] {
        let file = script_file(&name);
        fs::write(&file, content).unwrap();
        fs::set_permissions(file, fs::Permissions::from_mode(0o644)).unwrap();
    }
}

/// Does what `make install` does: replaces pg_ring's files among the programs in `to`, whose server may
/// be running, by those of this release.
pub fn install_this_release(to: &Path) {
    for (option, below) in [("--pkglibdir", ""), ("--sharedir", "extension")] {
        let [from, to] = [&staged_programs(), to].map(|it| configured(it, option).join(below));
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().starts_with("pg_ring") {
                // A running server has mapped the library, which must not change under it.
                let draft = to.join("draft");
                fs::copy(entry.path(), &draft).unwrap();
                fs::rename(draft, to.join(entry.file_name())).unwrap();
            }
        }
    }
}

fn script_file(version: &str) -> PathBuf {
    configured(&staged_programs(), "--sharedir").join(format!("extension/pg_ring--{version}.sql"))
}

/// The folder that the `pg_config` among these programs gives for `option`.
fn configured(programs: &Path, option: &str) -> PathBuf {
    outcome(Command::new(programs.join("pg_config")).arg(option)).unwrap().trim().into()
}
