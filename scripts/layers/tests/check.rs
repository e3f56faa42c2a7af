//! The check fails on each way to use a later layer, and on nothing else.

use std::fs;
use std::process::Command;

/// What the check says of a crate with the layers `low`, `middle` and `high`, once `file` holds `text`.
fn faults(file: &str, text: &str) -> Option<String> {
    let root = tempfile::tempdir().unwrap();
    let layers = [
        ("lib.rs", "mod low;\n\npub mod middle;\n\nmod high;"),
        ("low/mod.rs", ""),
        ("middle/mod.rs", ""),
        ("high/mod.rs", "use crate::{low, middle};"),
    ];
    for (file, text) in layers.into_iter().chain([(file, text)]) {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let mut check = Command::new(env!("CARGO_BIN_EXE_ring-layers"));
    let output = check.arg(".").current_dir(&root).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn assert_fails(file: &str, text: &str, expected: &str) {
    let faults = faults(file, text).unwrap_or_else(|| panic!("{file} passes with: {text}"));
    assert!(faults.contains(expected), "{file} with {text} gives: {faults}");
}

#[test]
fn a_use_of_a_later_layer_fails_however_it_is_written() {
    for (file, text) in [
        ("middle/a.rs", "use crate::high::Thing;"),
        ("middle/a.rs", "pub use crate::high as other;"),
        ("middle/a.rs", "use crate::{low::{A, B}, high};"),
        ("middle/a.rs", "use {std::fmt, crate::{{high::*}}};"),
        ("middle/a.rs", "fn f(thing: crate::high::Thing) {}"),
        ("middle/a.rs", "fn f() { g::<crate::high::Thing>() }"),
        ("middle/a.rs", "fn f() { println!(\"{}\", crate::high::f()); }"),
        ("middle/a.rs", "macro_rules! m { () => { $crate::high::f() } }"),
        ("middle/a.rs", "use super::super::high;"),
        ("middle/a.rs", "use super::{b, super::high};"),
        ("middle/a.rs", "#[cfg(test)] mod tests { use super::super::super::high; }"),
        ("middle/mod.rs", "use self::super::high;"),
        ("middle/a/mod.rs", "fn f() { super::super::high::f() }"),
        ("middle/a/b.rs", "use super::super::super::high;"),
    ] {
        assert_fails(file, &format!("\n{text}"), &format!("{file}:2: `middle` uses `high`"));
    }
    assert_fails("low/mod.rs", "use crate::middle;", "`low` uses `middle`");
    assert_fails("low/mod.rs", "use crate::Reexported;", "`low` uses `Reexported`");
}

#[test]
fn a_way_to_use_a_layer_without_naming_it_fails() {
    for text in [
        "use crate::*;",
        "use super::*;",
        "use crate as root;",
        "use crate::{self as root};",
        "extern crate self as root;",
        "#[path = \"../high/mod.rs\"] mod copy;",
        "#[cfg_attr(test, path = \"../high/mod.rs\")] mod copy;",
        "include!(\"../high/mod.rs\");",
    ] {
        assert_fails("middle/mod.rs", text, "hides which layers are used");
    }
    assert_fails("lib.rs", "mod low; mod middle; #[macro_use] mod high;", "#[macro_use] hides");
}

#[test]
fn anything_beside_the_layers_fails() {
    assert_fails("extra/mod.rs", "", "extra: not a layer's folder");
    assert_fails("extra.rs", "", "extra.rs: not a layer's folder");
}

#[test]
fn the_order_is_that_of_the_declarations() {
    assert_fails("lib.rs", "mod low; mod high; mod middle;", "`high` uses `middle`");
}

#[test]
fn uses_of_the_same_and_earlier_layers_pass() {
    let text = r#"
        //! See [`crate::high`].
        use crate::{low::{self, high}, middle::b};
        use super::{*, high as own, super::low::Thing};
        // crate::high
        pub(crate) const TEXT: &str = "crate::high";
        pub(super) fn f(path: u8) { let _ = vec![path]; }
        mod tests { use super::*; use super::super::high; }
    "#;
    assert_eq!(faults("middle/a.rs", text), None);
}
