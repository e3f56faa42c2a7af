//! The source tree is as docs/architecture.md says, and has the suites that CONTRIBUTING.md lists.

use std::fs;

use crate::page::{Page, entries, root, spans};

/// What the first column names, where a row may go on in the folder of its first path.
fn paths(page: &str, heading: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for row in Page::read(page).rows(heading) {
        let mut names = spans(row[0]);
        let Some(first) = names.next() else { continue };
        let folder = &first[..first.trim_end_matches('/').rfind('/').map_or(0, |slash| slash + 1)];
        paths.push(first.to_owned());
        paths.extend(names.map(|name| format!("{folder}{name}")));
    }
    for path in &paths {
        assert!(root().join(path).exists(), "{page} lists {path}, which does not exist");
    }
    paths
}

#[track_caller]
fn assert_lists(paths: &[String], folder: &str, counts: impl Fn(&str) -> bool) {
    // A module's folder goes with its file, and a folder with what is listed in it.
    let is_listed = |path: &str| {
        let file = path.strip_suffix('/').map(|module| format!("{module}.rs"));
        paths.iter().any(|listed| listed.starts_with(path) || Some(listed) == file.as_ref())
    };
    let names = entries(folder).into_iter().filter(|name| counts(name));
    let lacking: Vec<_> =
        names.map(|it| format!("{folder}{it}")).filter(|it| !is_listed(it)).collect();
    assert!(lacking.is_empty(), "these are not listed: {lacking:?}");
}

#[test]
fn the_architecture_page_lists_every_folder_and_module() {
    let paths = paths("docs/architecture.md", "Source tree");
    assert_lists(&paths, "", |name| {
        name.ends_with('/') && !name.starts_with('.') && name != "target/"
    });
    assert_lists(&paths, "src/", |name| name != "lib.rs");
    assert_lists(&paths, "core/src/", |name| name != "lib.rs");
}

/// `make lint` holds the code to the order of the declarations, lowest first.
#[test]
fn the_architecture_page_lists_the_layers_in_the_order_in_which_they_are_declared() {
    let paths = paths("docs/architecture.md", "Source tree");
    for folder in ["src/", "core/src/"] {
        let lib = fs::read_to_string(root().join(folder).join("lib.rs")).unwrap();
        let declarations = lib.lines().map(|line| line.trim_start_matches("pub "));
        let declared: Vec<&str> =
            declarations.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
        let listed: Vec<&str> = paths
            .iter()
            .rev()
            .filter_map(|path| path.strip_prefix(folder)?.strip_suffix('/'))
            .collect();
        assert!(!declared.is_empty());
        assert_eq!(listed, declared, "the layers of {folder}");
    }
}

#[test]
fn contributing_lists_every_suite() {
    let paths = paths("CONTRIBUTING.md", "Suites");
    assert_lists(&paths, "pgrx-tests/tests/", |_| true);
    let is_suite = |name: &str| {
        name.ends_with(".rs") || root().join("core/tests").join(name).join("main.rs").exists()
    };
    assert_lists(&paths, "core/tests/", is_suite);
}
