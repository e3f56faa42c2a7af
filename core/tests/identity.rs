//! Ids derived from fields are frozen, and a routed query finds every document that it should.

use std::sync::Arc;

use ring_core::document::identity::{Identity, KnownValues, Path, Route};
use ring_core::document::json::Json;
use uuid::Uuid;

fn identity(key: &[&str], partition_by: &[&str]) -> Identity {
    let [key, partition_by] = [key, partition_by].map(|paths| {
        (!paths.is_empty()).then(|| paths.iter().map(|path| path.to_string()).collect::<Vec<_>>())
    });
    Identity::new(key.as_deref(), partition_by.as_deref()).unwrap()
}

fn id_of(identity: &Identity, document: &str) -> Uuid {
    identity.id_for(&Json::try_from(Arc::from(document)).unwrap(), Uuid::from_u128(1)).unwrap()
}

#[test]
fn derived_ids_are_frozen() {
    let document = r#"{"a": "Zoë-01", "b": {"c": -2.50}}"#;
    let ids = [identity(&["a"], &[]), identity(&["a", "b.c"], &["b.c"]), identity(&[], &["a"])]
        .map(|identity| id_of(&identity, document).to_string());
    assert_eq!(
        ids,
        [
            "f6ffe7f4-e58e-8b09-bba6-e0845033e6b3",
            "8480cb71-edb7-8952-9733-dad43ec6e777",
            "f6ffe7f4-1914-8ced-8941-c3ad263637d7"
        ]
    );
}

#[test]
fn keys_are_equal_exactly_when_their_values_are() {
    let pair = identity(&["a", "b"], &[]);
    let id = |a: &str, b: &str| id_of(&pair, &format!(r#"{{"a": {a}, "b": {b}}}"#));
    assert_eq!(id("1", "0.5"), id("1.000", "0.50"));
    let distinct = [
        ("1", "10"),
        ("11", "0"),
        ("10", "1"),
        (r#""1""#, "10"),
        (r#""1.0""#, "10"),
        ("-1", "10"),
        ("true", "1"),
        (r#""true""#, "1"),
    ];
    let ids: std::collections::BTreeSet<_> = distinct.iter().map(|(a, b)| id(a, b)).collect();
    assert_eq!(ids.len(), distinct.len());
}

#[test]
fn every_text_that_casts_to_a_value_is_in_its_span() {
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for (asked, stored) in [
        (
            "31",
            &[
                "31",
                "31.00",
                r#""31""#,
                r#"" +031\n""#,
                r#""0x1F""#,
                r#""0o37""#,
                r#""0b1_1111""#,
                r#""3_1""#,
            ][..],
        ),
        ("0", &["0", "0.0", r#""-0""#, r#""0x0""#]),
        ("1.50", &["1.5", r#""1.50""#]),
        (
            uuid,
            &[
                r#""{A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11}""#,
                r#""a0eebc999c0b4ef8bb6d6bb9bd380a11""#,
            ],
        ),
    ] {
        for (identity, route) in
            [(identity(&["a"], &[]), Route::Key), (identity(&["b", "a"], &["a"]), Route::Partition)]
        {
            let known = KnownValues {
                ids: None,
                fields: [(Path(vec!["a".into()]), vec![asked.into()])].into(),
            };
            let (found_route, spans) = identity.spans(&known);
            assert_eq!((found_route, spans.len()), (route, 1));
            for value in stored {
                let key =
                    identity.key_of(id_of(&identity, &format!(r#"{{"a": {value}, "b": 1}}"#)));
                assert!((spans[0].first..=spans[0].last).contains(&key), "{value} for {asked}");
            }
        }
    }
}
