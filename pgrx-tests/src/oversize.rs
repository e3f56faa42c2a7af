//! Documents past the limits, and every statement through which a document can come in, for
//! checking that each is refused cheaply.
//!
//! The document waits in an ordinary table, so that making it is no part of what a statement costs.

use std::fs;

use crate::{Cluster, Session, Sql, tending};

/// One kind of document that is too large or too deep.
pub struct Shape {
    pub name: &'static str,
    /// A SQL expression for the document's text.
    text: &'static str,
    /// Words that the error must contain.
    pub cause: &'static str,
}

const TOO_LARGE: &str = "16 MB";
const TOO_DEEP: &str = "500 levels";

pub const SHAPES: [Shape; 8] = [
    Shape {
        name: "one byte over",
        text: r#"'{"a": "' || repeat('x', (16 << 20) - 8) || '"}'"#,
        cause: TOO_LARGE,
    },
    Shape {
        name: "200 MB of string",
        text: r#"'{"a": "' || repeat(repeat('x', 1024), 200 << 10) || '"}'"#,
        cause: TOO_LARGE,
    },
    Shape {
        name: "5.6 million numbers",
        text: r#"'{"a": [' || repeat('1,', 5600000) || '1]}'"#,
        cause: TOO_LARGE,
    },
    Shape {
        name: "2.6 GB of digits",
        text: r#"'{"a": [' || repeat('1e131071,', 20000) || '1]}'"#,
        cause: TOO_LARGE,
    },
    Shape {
        name: "96 MB of escapes",
        text: r#"'{"a": "' || repeat('\u0001', 16000000) || '"}'"#,
        cause: TOO_LARGE,
    },
    Shape {
        name: "escapes in a name",
        text: r#"'{"' || repeat('\u0001', 3000000) || '": 1}'"#,
        cause: TOO_LARGE,
    },
    Shape { name: "501 levels", text: "nested(501)", cause: TOO_DEEP },
    Shape { name: "deepest jsonb", text: "nested(most_levels())", cause: TOO_DEEP },
];

/// One statement through which a document can come in.
pub struct Way {
    pub name: &'static str,
    pub statement: &'static str,
    /// If the statement takes text: a statement that only parses that text, to measure what
    /// Postgres itself spends.
    pub parsing_alone: Option<&'static str>,
}

const fn taking_jsonb(name: &'static str, statement: &'static str) -> Way {
    Way { name, statement, parsing_alone: None }
}

pub const WAYS: [Way; 14] = [
    taking_jsonb("put", "SELECT ring.put('docs', doc) FROM oversize"),
    taking_jsonb("put with an id", "SELECT ring.put('docs', u(1), doc) FROM oversize"),
    taking_jsonb("put_if", "SELECT ring.put_if('docs', u(2), doc, NULL) FROM oversize"),
    taking_jsonb("patch", "SELECT ring.patch('docs', u(1), doc) FROM oversize"),
    taking_jsonb("INSERT", "INSERT INTO docs (doc) SELECT doc FROM oversize"),
    taking_jsonb(
        "ON CONFLICT",
        "INSERT INTO docs (id, doc) SELECT u(1), doc FROM oversize ON CONFLICT DO NOTHING",
    ),
    taking_jsonb("UPDATE", "UPDATE docs SET doc = (SELECT doc FROM oversize) WHERE id = u(1)"),
    taking_jsonb("set_add", "SELECT ring.set_add('docs', u(1), 'a', doc) FROM oversize"),
    taking_jsonb("set_remove", "SELECT ring.set_remove('docs', u(1), 'a', doc) FROM oversize"),
    taking_jsonb("list_append", "SELECT ring.list_append('docs', u(1), 'a', doc) FROM oversize"),
    taking_jsonb("id_for", "SELECT ring.id_for('keyed', doc) FROM oversize"),
    taking_jsonb("from_extended_json", "SELECT ring.from_extended_json(doc) IS NULL FROM oversize"),
    Way {
        name: "COPY",
        statement: "COPY docs (doc) FROM 'oversize.copy'",
        parsing_alone: Some("COPY oversize (doc) FROM 'oversize.copy' WHERE false"),
    },
    Way {
        name: "import_lines",
        statement: "SELECT ring.import_lines('docs', 'oversize')",
        parsing_alone: Some("SELECT pg_column_size(ROW(line::jsonb)) FROM oversize"),
    },
];

/// How much memory a refusal may use beyond Postgres's parsing. A refusal reads at most 80 MB of a
/// stored value.
pub const MOST_BYTES: u64 = 128 << 20;

/// The one document in `docs`.
pub const KEPT: &str = r#"{"kept": true}"#;

/// Starts one node that has every table and collection that the [`WAYS`] use.
pub fn start() -> Cluster {
    let cluster = tending::start(tending::untended(1), &["docs", "keyed, key => '{k}'"]);
    cluster.session("a").run(&format!(
        r#"SELECT ring.put('docs', u(1), '{KEPT}');
           CREATE TABLE oversize (number bigint PRIMARY KEY, line text, doc jsonb);
           CREATE FUNCTION nested(levels int) RETURNS text
               RETURN repeat('{{"a":', levels) || '1' || repeat('}}', levels);
           CREATE FUNCTION most_levels() RETURNS int LANGUAGE plpgsql AS $$
           DECLARE
               levels int := 1000;
           BEGIN
               LOOP
                   PERFORM nested(levels)::jsonb;
                   levels := levels + 100;
               END LOOP;
           EXCEPTION WHEN statement_too_complex THEN
               -- Some ways parse it from further down the stack.
               RETURN levels - 300;
           END $$"#
    ));
    cluster
}

impl Shape {
    /// Stores this document in the table and the file that the [`WAYS`] read.
    pub fn prepare(&self, cluster: &Cluster) {
        let file = cluster.server("a").data_directory().join("oversize.copy");
        cluster.session("a").run(&format!(
            "TRUNCATE oversize;
             INSERT INTO oversize SELECT 1, line, line::jsonb FROM (SELECT {} OFFSET 0) AS made (line);
             COPY oversize (line) TO '{}'",
            self.text,
            file.display()
        ));
    }

    /// Asserts that a migration refuses this document as a result. A migration counts that as an
    /// error of its job, and raises none.
    #[track_caller]
    pub fn assert_refused_as_migrated(&self, session: &mut Session) {
        let (errors, detail) = migrate(session, "(SELECT doc FROM oversize)");
        assert!(errors == "1" && detail.contains(self.cause), "{}: {detail}", self.name);
    }
}

/// Migrates `docs` and waits for the job. Returns its `errors` and `detail` in `ring.jobs`.
#[track_caller]
pub fn migrate(session: &mut Session, expression: &str) -> (String, String) {
    let job = session.show(&format!("SELECT ring.migrate('docs', '{expression}', again => true)"));
    let is_done: bool = session.value(&format!("SELECT ring.await_job({job}, '1 minute')"));
    let mut column = |name| tending::migration_report(session, &job, name);
    let errors = column("errors");
    assert_eq!(is_done, errors == "0", "with {errors} errors");
    (errors, column("detail"))
}

/// The most memory that the session's process has ever had, with the shared pages that it touched.
pub fn peak_bytes(session: &mut Session) -> u64 {
    let process: i32 = session.value("SELECT pg_backend_pid()");
    let status = fs::read_to_string(format!("/proc/{process}/status")).expect("read its status");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.and_then(|peak| peak.trim().parse::<u64>().ok()).expect("VmHWM in its status") << 10
}
