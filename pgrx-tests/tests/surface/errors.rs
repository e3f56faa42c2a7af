//! What a client learns of an error that its own code or data caused.

use std::io::Write;

use pgrx_tests::assert_sqlstate;

use crate::sql::{ID, Sql, single_node};

#[test]
fn a_users_error_arrives_with_its_code_and_all_its_fields() {
    let (_cluster, mut a) = single_node();
    a.run(
        r#"INSERT INTO docs (doc) VALUES ('{"n": 1}'), ('{"n": 2}');
           CREATE TABLE plain AS SELECT '2' AS text; ANALYZE docs, plain;
           CREATE FUNCTION refuse(value text) RETURNS text STABLE LANGUAGE plpgsql AS $$ BEGIN
               IF value = '2' THEN
                   RAISE 'no' USING ERRCODE = 'AB123', DETAIL = 'd', HINT = 'h', SCHEMA = 's', TABLE = 't',
                                    COLUMN = 'c', DATATYPE = 'y', CONSTRAINT = 'k';
               END IF;
               RETURN value;
           END $$;
           CREATE FUNCTION refuse_ddl() RETURNS event_trigger LANGUAGE plpgsql AS $$
               BEGIN PERFORM public.refuse('2'); END $$;
           CREATE DOMAIN checked AS text CHECK (public.refuse(VALUE) > '');
           CREATE EVENT TRIGGER no_index ON ddl_command_start WHEN TAG IN ('CREATE INDEX') EXECUTE FUNCTION refuse_ddl()"#,
    );
    for statement in [
        "SELECT FROM docs WHERE doc->>'n' = refuse('2')",
        "SELECT FROM docs WHERE doc->>'n' = (SELECT refuse(text) FROM plain)",
        "SELECT FROM docs WHERE id = (SELECT refuse(text) FROM plain)::uuid",
        "SELECT (SELECT count(*) FROM docs WHERE doc->>'n' = refuse(text)) FROM plain",
        "SELECT FROM plain JOIN docs ON id = refuse(text)::uuid",
        "SELECT FROM docs WHERE refuse(doc->>'n') > '' ORDER BY doc->'n' DESC LIMIT 1",
        "DELETE FROM docs WHERE doc->>'n' = refuse('2')",
        "ALTER TABLE plain ADD CHECK (refuse(text) > '')",
        "SELECT ring.migrate('docs', $$to_jsonb('{2}'::checked[])$$, dry_run => true)",
        "SELECT ring.create_index('docs', 'by_n', $$((doc->>'n'))$$)",
    ] {
        let error = assert_sqlstate(a.batch_execute(statement), "AB123");
        let names =
            [error.schema(), error.table(), error.column(), error.datatype(), error.constraint()];
        assert_eq!(names, ["s", "t", "c", "y", "k"].map(Some), "{statement}");
        assert_eq!((error.message(), error.detail(), error.hint()), ("no", Some("d"), Some("h")));
        let context = error.where_().unwrap_or_default();
        assert_eq!(context.matches("refuse(text) line 3").count(), 1, "{statement}: {context}");
    }
    a.run(
        "DO $$ BEGIN PERFORM FROM docs WHERE id = (SELECT refuse(text) FROM plain)::uuid; ASSERT false;
         EXCEPTION WHEN SQLSTATE 'AB123' THEN NULL; END $$",
    );
}

#[test]
fn a_value_that_breaks_a_query_names_its_document_to_those_who_may_read_it() {
    let (_cluster, mut a) = single_node();
    a.run("INSERT INTO docs (doc) SELECT jsonb_build_object('n', n) FROM generate_series(1, 30) n");
    a.run(&format!(r#"SELECT ring.put('docs', '{ID}', '{{"n": "many"}}')"#));
    let culprit = format!(r#"document {ID} of collection "public.docs""#);
    let index =
        "SELECT ring.await_job(ring.create_index('docs', 'by_n', $$(((doc->>'n')::int))$$))";
    for preparation in ["", index] {
        a.run(preparation);
        for statement in [
            "SELECT doc FROM docs WHERE (doc->>'n')::int = 7",
            "SELECT (doc->>'n')::int FROM docs",
            "SELECT count(*) FROM docs WHERE (doc->>'n')::int = 7",
            "SELECT sum((doc->>'n')::int) FROM docs",
            "SELECT doc FROM docs ORDER BY (doc->>'n')::int LIMIT 2",
            "DELETE FROM docs WHERE (doc->>'n')::int = 7",
        ] {
            let error = assert_sqlstate(a.batch_execute(statement), "22P02");
            assert_eq!(error.where_(), Some(culprit.as_str()), "{statement}");
        }
    }

    a.run("CREATE VIEW numbers AS SELECT (doc->>'n')::int FROM docs; GRANT SELECT ON numbers TO pg_monitor");
    a.run("SET ROLE pg_monitor");
    assert_eq!(assert_sqlstate(a.batch_execute("TABLE numbers"), "22P02").where_(), None);
}

#[test]
fn copy_names_the_line_of_a_bad_row_and_heeds_its_condition() {
    let (_cluster, mut a) = single_node();
    let mut copy = |condition: &str, second: &str| {
        let mut writer = a.copy_in(&format!("COPY docs (id, doc) FROM STDIN {condition}")).unwrap();
        let (first, rest) = (format!("{}\t{{}}", uuid::Uuid::nil()), "\\N\t{}\n".repeat(50));
        let second = if second.is_empty() { &first } else { second };
        write!(writer, "{first}\n{second}\n{rest}").unwrap();
        writer.finish()
    };
    for (second, code) in [("", "23505"), ("\\N\t[]", "22023")] {
        let error = assert_sqlstate(copy("", second), code);
        assert!(error.where_().unwrap().contains("line 2:"), "{error:?}");
    }
    assert_eq!(copy("WHERE doc <> '[]'", "\\N\t[]").unwrap(), 51);
}
