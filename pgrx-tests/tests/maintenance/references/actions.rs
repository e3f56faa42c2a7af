//! What each kind of rule does to a child.

use pgrx_tests::Sql;

use super::{DANGLING, SWEEP, UNDO, delete_user, node, put_docs, refer};
use crate::support::{tally, visible};

#[test]
fn each_action_changes_only_what_dangles_is_logged_and_is_undone() {
    let (_cluster, mut a) = node(&[]);
    for (path, action) in [
        ("owner", "delete"),
        ("parts[].maker", "delete"),
        ("meta.editor", "unset"),
        ("lines[].seller", "unset"),
        ("tags[]", "pull"),
        ("items[].product", "pull"),
        ("seen_by", "report"),
    ] {
        refer(&mut a, &format!("'docs', '{path}', 'users', '{action}'"));
    }
    put_docs(
        &mut a,
        &[
            r#"{"owner": 1, "exact": 12345678901234567890.1234567890}"#,
            r#"{"parts": [{"maker": 2}, {"maker": 1}]}"#,
            r#"{"meta": {"at": 5, "editor": 1}}"#,
            r#"{"lines": [{"n": 1, "seller": 1}, {"seller": 2}]}"#,
            r#"{"tags": [1, 2, 1.0, 3]}"#,
            r#"{"items": [{"product": 2}, {"n": 4, "product": 1}, {}]}"#,
            r#"{"seen_by": 1}"#,
            r#"{"owner": 2, "tags": [], "meta": null, "seen_by": null}"#,
        ],
    );
    a.run("UPDATE docs SET expires_at = '2999-01-01' WHERE id IN (u(1), u(3))");
    let rows = "SELECT * FROM docs ORDER BY id";
    let before = a.show(rows);
    a.run("CREATE TABLE before AS TABLE docs");
    assert_eq!(a.show(DANGLING), "");

    delete_user(&mut a, 1);
    assert_eq!(
        a.show(DANGLING),
        "1|owner|1|deleted, 2|parts[].maker|1|deleted, 3|meta.editor|1|deleted, \
         4|lines[].seller|1|deleted, 5|tags[]|1|deleted, 5|tags[]|1.0|deleted, \
         6|items[].product|1|deleted, 7|seen_by|1|deleted"
    );
    assert_eq!(a.show(rows), before);

    tally(&mut a, "ring.sweep('docs')", 6);
    assert_eq!(
        a.show("SELECT number(id), doc FROM (TABLE docs EXCEPT TABLE before) AS new ORDER BY 1"),
        [
            r#"3|{"meta": {"at": 5}}"#,
            r#"4|{"lines": [{"n": 1}, {"seller": 2}]}"#,
            r#"5|{"tags": [2, 3]}"#,
            r#"6|{"items": [{"product": 2}, {}]}"#,
        ]
        .join(", ")
    );
    assert_eq!(a.show(&visible("docs")), "3, 4, 5, 6, 7, 8");
    assert_eq!(a.show(DANGLING), "7|seen_by|1|deleted");
    assert_eq!(
        a.show(
            "SELECT number(id), action, targets, reason, log.doc::text = before.doc::text
             FROM ring.sweep_log AS log LEFT JOIN before USING (id) ORDER BY 1"
        ),
        "1|delete|{1}|deleted|t, 2|delete|{1}|deleted|t, 3|unset|{1}|deleted|t, \
         4|unset|{1}|deleted|t, 5|pull|{1,1.0}|deleted|t, 6|pull|{1}|deleted|t"
    );

    // The log is enough, once the swept documents themselves are purged.
    tally(&mut a, "ring.purge('docs')", 2);
    let later = "(SELECT max(swept_at) + '1 microsecond' FROM ring.sweep_log)";
    assert_eq!(a.show(&format!("SELECT ring.undo_sweep('docs', {later})")), "0");
    assert_eq!(a.show("SELECT ring.undo_sweep('docs', '-infinity', u(1))"), "1");
    assert_eq!(a.show(UNDO), "5");
    assert_eq!(a.show(rows), before);
    assert_eq!(a.show(UNDO), "0");

    // They are spared for that parent, and for no other.
    delete_user(&mut a, 3);
    tally(&mut a, SWEEP, 1);
    assert_eq!(a.show("TABLE docs EXCEPT TABLE before").matches('|').count(), 2);
    assert_eq!(a.show("SELECT doc FROM docs WHERE id = u(5)"), r#"{"tags": [1, 2, 1.0]}"#);
}

#[test]
fn awkward_documents_pass_through_the_sweeper_and_its_log_unchanged() {
    let (_cluster, mut a) = node(&[]);
    refer(&mut a, "'docs', 'owner', 'users', 'delete'");
    refer(&mut a, r#"'docs', 'it''s "odd".tags[]', 'users', 'pull'"#);
    a.run(
        r#"CREATE TABLE awkward AS SELECT value::jsonb FROM unnest(ARRAY[
               repeat('[', 497) || repeat(']', 497), '1e400', '0.10', 'true', '{"k": 1}',
               '"\ud83d\ude00 \" \\ \n"', to_json(repeat('x', 3000000))::text]) AS value;
           INSERT INTO docs (doc)
           SELECT doc FROM awkward, LATERAL (VALUES
               (jsonb_build_object('owner', 1, 'nested', jsonb_build_array(jsonb_build_array(value)))),
               (jsonb_build_object('owner', value)),
               (jsonb_build_object('it''s "odd"', jsonb_build_object('tags', jsonb_build_array(value, 1))))
           ) AS docs (doc)"#,
    );
    let fingerprint = "SELECT count(*), md5(string_agg(doc::text, '' ORDER BY id)) FROM docs";
    let before = a.show(fingerprint);

    delete_user(&mut a, 1);
    tally(&mut a, SWEEP, 14);
    assert_eq!(a.show("SELECT count(*) FROM ring.dangling('docs')"), "14");
    assert_eq!(a.show("SELECT count(doc) FROM ring.sweep_log"), "14");
    tally(&mut a, "ring.purge('docs')", 7);
    assert_eq!(a.show(UNDO), "14");
    assert_eq!(a.show(fingerprint), before);
}

#[test]
fn copying_never_strips_a_field_goes_round_in_circles_or_fills_memory() {
    let (_cluster, mut a) = node(&[]);
    put_docs(&mut a, &[r#"{"owner": 1, "title": "kept"}"#; 40]);
    refer(
        &mut a,
        r#"'docs', 'owner', 'users', 'report', copy => '{"title": "nmae", "bio": "bio"}'"#,
    );
    // Several write batches' worth.
    a.run("UPDATE users SET doc['bio'] = to_jsonb(repeat('x', 200000))");
    tally(&mut a, SWEEP, 40);
    assert_eq!(
        a.show("SELECT DISTINCT doc->>'title', length(doc->>'bio') FROM docs"),
        "kept|200000"
    );

    for cycle in [
        r#"'docs', 'peer', 'docs', 'report', copy => '{"x": "x"}'"#,
        r#"'users', 'best', 'docs', 'report', copy => '{"bio": "bio.text"}'"#,
    ] {
        a.refuses(&format!("SELECT ring.add_reference({cycle})"), "22023", "a copy of itself");
    }
}
