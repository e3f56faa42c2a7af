//! Paths as users write them, and JSON as peers send it.

use fastrand::Rng;
use ring_core::cluster::reference::ParentLink;
use ring_core::cluster::reference::json_path::JsonPath;
use ring_core::document::codec;
use ring_core::document::identity::{Identity, Path};
use ring_core::document::json::Json;
use ring_core::document::merge::Document;
use ring_core::document::operations::Operation;
use ring_core::document::operations::elements::ElementChange;
use ring_core::document::operations::number::Number;

use crate::mutate::{each_case, edited};
use crate::samples::{self, CONTENT, json, stamp};
use crate::uses::{self, Tally};

fn damaged(text: &str, rng: &mut Rng) -> String {
    let bytes = (0..rng.u8(1..4)).fold(text.into(), |bytes: Vec<u8>, _| edited(&bytes, rng));
    String::from_utf8_lossy(&bytes).into()
}

fn received<T: serde::de::DeserializeOwned>(text: &str) -> Option<T> {
    codec::decode(&codec::encode(text)).ok()
}

#[test]
fn a_damaged_path_is_refused_or_prints_as_it_was_written() {
    let mut tally = Tally::default();
    each_case(20_000, |rng| {
        let text = damaged(rng.choice(["n", "a.b", "s[]", "items[].p", "a[][].b.c"]).unwrap(), rng);
        if let Ok(path) = Path::parse(&text) {
            assert_eq!(path.to_string(), text);
            let identity = Identity::new(Some(std::slice::from_ref(&text)), None).unwrap();
            assert!(identity.is_well_formed());
            uses::identity(&identity, &json(CONTENT));
        }
        if let Some(json_path) = tally.count(JsonPath::parse(&text).ok()) {
            assert_eq!(json_path.to_string(), text);
            uses::link(&ParentLink { json_path, ..samples::link() }, &json(CONTENT));
        }
    });
    tally.assert_mixed();
}

#[test]
fn damaged_json_is_refused_or_can_be_taken_apart() {
    let mut tally = Tally::default();
    each_case(20_000, |rng| {
        if let Some(content) = tally.count(received::<Json>(&damaged(CONTENT, rng))) {
            takes_apart(&content);
        }
    });
    tally.assert_mixed();
}

fn takes_apart(content: &Json) {
    let rebuilt = Json::of_fields(content.fields());
    assert!(content.changed_in(&rebuilt).is_empty());
    uses::link(&samples::link(), content);
    uses::identity(&samples::link().parent, content);
    let add = Operation::Elements(vec![ElementChange::Add("1".into())]);
    let operation = Document::operation(stamp(2), [("s".into(), add)].into());
    uses::document(&Document::put(stamp(1).into(), content.clone()), &operation);
}

/// A stack overflow cannot be caught, and restarts the whole server.
#[test]
fn no_depth_of_json_takes_stack() {
    const DEPTH: usize = 200_000;
    let value = format!("{}1{}", r#"[{"p": "#.repeat(DEPTH), "}]".repeat(DEPTH));
    let text = format!(r#"{{"a": {value}, "items": {value}, "s": {value}}}"#);
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let work = move || {
        takes_apart(&received(&text).unwrap());
        assert_eq!(received::<Json>(&text[..text.len() / 6]), None);
    };
    small_stack.spawn(work).unwrap().join().unwrap();
}

#[test]
fn a_number_that_would_take_minutes_to_add_is_refused() {
    let is_received = |digits| received::<Number>(&"9".repeat(digits)).is_some();
    assert_eq!([is_received(131_072), is_received(10_000_000)], [true, false]);
}
