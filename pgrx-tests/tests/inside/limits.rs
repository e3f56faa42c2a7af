//! A document past a limit is refused by every way in, before it is printed.

use pgrx_tests::oversize::{self, KEPT, MOST_BYTES, SHAPES, WAYS, peak_bytes};
use pgrx_tests::{Session, Sql};

#[track_caller]
fn assert_nothing_changed(session: &mut Session) {
    assert_eq!(session.show("SELECT doc FROM ring.local('docs')"), KEPT);
}

#[test]
fn a_step_or_a_field_name_too_long_for_a_document_is_refused_in_bounded_memory() {
    let cluster = oversize::start();
    let mut a = cluster.session("a");
    for step in ["1e131071", "1e-16383", "'1e131071'::text"] {
        a.refuses(&format!("SELECT ring.increment('docs', u(1), 'n', {step})"), "54000", "digits");
    }
    for (call, value) in [("increment", "1"), ("set_add", "'1'"), ("list_append", "'1'")] {
        let sql = format!("SELECT ring.{call}('docs', u(1), repeat(chr(1), 16000000), {value})");
        a.refuses(&sql, "54000", "Split it");
    }
    let peak = peak_bytes(&mut a);
    assert!(peak < MOST_BYTES, "{} MB", peak >> 20);
    assert_nothing_changed(&mut a);
}

#[test]
fn the_limit_is_exact_for_every_kind_of_value() {
    let cluster = oversize::start();
    let mut a = cluster.session("a");
    // Strings of each length shift what follows, and long containers store some offsets for lengths.
    a.run(
        r#"CREATE TABLE kinds AS SELECT jsonb_build_object(
               'numbers', (SELECT jsonb_agg(format('%se%s', digits, exponent)::numeric)
                           FROM unnest('{0, -0.0, 1, -7, 12.50, 999, 9999, -10000, 123456789.000}'::text[]) AS digits,
                                unnest(ARRAY(SELECT generate_series(-70, 70)) || '{-300, 255, 256, 300, 9000}') AS exponent),
               'characters', (SELECT jsonb_object_agg(chr(code), chr(code) || 'é🦀') FROM generate_series(1, 300) AS code),
               'mixed', (SELECT jsonb_agg(jsonb_build_array(repeat('x', n), n, true, repeat('y', n), '{}'::jsonb, false, NULL))
                         FROM generate_series(0, 70) AS n),
               '', '[[], {}, [[]], {"": {"": ""}}, [null]]'::jsonb,
               'padding', '') AS doc"#,
    );
    let padded = |more: u8| {
        format!(
            "(SELECT jsonb_set(doc, '{{padding}}', to_jsonb(repeat('x', (16 << 20) + {more} - octet_length(doc::text))))
              FROM kinds)"
        )
    };
    a.refuses(&format!("SELECT ring.put('docs', u(1), {})", padded(1)), "54000", "16 MB");
    a.run(&format!("SELECT ring.put('docs', u(1), {})", padded(0)));
    assert_eq!(a.show("SELECT octet_length(doc::text) = 16 << 20 FROM docs"), "t");
}

#[test]
fn the_document_that_takes_most_room_when_stored_is_within_the_limit() {
    let cluster = oversize::start();
    let digits = r#"('{"a": [' || repeat('1,', 5592401) || '1]}')::jsonb"#;
    let sizes = format!(
        "SELECT pg_column_size(doc) >> 20, (16 << 20) - octet_length(ring.limited_text(doc)) FROM (SELECT {digits} OFFSET 0) AS made (doc)"
    );
    assert_eq!(cluster.session("a").show(&sizes), "63|3");
}

mod long {
    use super::*;

    #[test]
    fn every_way_in_refuses_every_shape_in_bounded_memory() {
        let cluster = oversize::start();
        for shape in SHAPES {
            shape.prepare(&cluster);
            for way in WAYS {
                let parsing_bytes = way.parsing_alone.map_or(0, |statement| {
                    let mut plain = cluster.session("a");
                    plain.run(statement);
                    peak_bytes(&mut plain)
                });
                let mut a = cluster.session("a");
                a.refuses(way.statement, "54000", shape.cause);
                let more = peak_bytes(&mut a).saturating_sub(parsing_bytes);
                assert!(more < MOST_BYTES, "{} of {}: {} MB", way.name, shape.name, more >> 20);
            }
            let mut a = cluster.session("a");
            shape.assert_refused_as_migrated(&mut a);
            assert_nothing_changed(&mut a);
        }
    }
}
