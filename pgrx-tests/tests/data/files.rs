//! The commands of docs/import.md.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use pgrx_tests::tending::copies_table;
use pgrx_tests::{Cluster, Sql};

use crate::support::{assert_fails, contents, import, node_with_loader, printed, program};

/// As jsonb prints them, with all that COPY's own formats would take for syntax.
const LINES: [&str; 3] = [
    r#"{"n": 1, "path": "C:\\new\\table\\.", "text": "\"a\",\n\tb\r\u0001\u0002"}"#,
    r#"{"n": 2, "long": 12345678901234567890.1234567890123456789000}"#,
    r#"{"n": 3, "text": "Zoë 🦀 \\N :collection 'x'"}"#,
];

fn numbered(numbers: impl Iterator<Item = usize>) -> String {
    numbers.map(|n| format!("{{\"n\": {n}}}\n")).collect()
}

#[test]
fn a_file_loads_the_same_however_it_was_saved() {
    let (_cluster, mut a, loader) = node_with_loader();
    let [first, second, third] = LINES;
    for file in [
        format!("{first}\n{second}\n{third}\n"),
        format!("{first}\n{second}\n{third}"),
        format!("{first}\r\n{second}\r\n{third}\r\n"),
        format!("{first}\r{second}\r\n{third}\n"),
        format!("\n{first}\n \t\r\n\n\t{second} \n{third}\n\n"),
        format!("\u{feff}{first}\n{second}\n\u{feff}{third}\n"),
    ] {
        assert_eq!(printed(import(&loader, &["docs"], &file)), "documents loaded: 3\n");
        assert_eq!(contents(&mut a, "docs"), LINES.join("\n") + "\n", "from {file:?}");
        a.run("DELETE FROM docs");
    }
    assert_eq!(printed(import(&loader, &["docs"], "")), "documents loaded: 0\n");
}

#[test]
fn a_bad_line_is_named_and_nothing_is_loaded() {
    let (_cluster, mut a, loader) = node_with_loader();
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"n": 0}')"#);
    let too_deep = format!(r#"{{"n": 9, "a": {}{}}}"#, "[".repeat(501), "]".repeat(501));
    for (line, cause) in [
        (br#"{"n": 9"#.as_slice(), "invalid input syntax"),
        (br"\.", "invalid input syntax"),
        (br"\N", "invalid input syntax"),
        (b"null", "must be a JSON object"),
        (br#"[{"n": 9}]"#, "--jsonArray"),
        (b"{", "--pretty"),
        (b"{}", r#"key field "n""#),
        (br#"{"n": {"$numberInt": "9"}}"#, "--extended-json"),
        (br#"{"n": 0}"#, "already exists"),
        (br#"{"n": 1}"#, "already exists"),
        (br#"{"n": 9, "a": "\u0000"}"#, "Unicode escape"),
        (b"{\"n\": \"Zo\xeb\"}", "UTF8"),
        (b"{\"n\": 9}\0 and more", "NUL"),
        (too_deep.as_bytes(), "500"),
    ] {
        let file = [b"{\"n\": 1}\r\n\n", line, b"\n{\"n\": 2}\n"].concat();
        assert_fails(&import(&loader, &["docs"], file), &["line 3", cause]);
    }

    let utf16 = "\u{feff}{\"n\": 1}\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_fails(&import(&loader, &["docs"], utf16.collect::<Vec<_>>()), &["UTF-16"]);
    assert_eq!(contents(&mut a, "docs"), numbered(0..1));
}

#[test]
fn a_file_of_many_batches_is_loaded_whole_or_not_at_all() {
    let cluster = Cluster::start(3);
    let (mut a, conninfo) = (cluster.session("a"), cluster.server("a").conninfo());
    a.run("SELECT ring.create_collection('docs', key => '{n}')");
    a.run(r#"INSERT INTO docs (doc) VALUES ('{"n": 4100}')"#);

    assert_fails(&import(&conninfo, &["docs"], numbered(1..5000)), &["line 4100:", "n = 4100"]);
    assert_eq!(contents(&mut a, "docs"), numbered(4100..4101));

    a.run("DELETE FROM docs");
    assert_eq!(
        printed(import(&conninfo, &["docs"], numbered(1..5000))),
        "documents loaded: 4999\n"
    );
    assert_eq!(cluster.session("b").value::<i64>("SELECT count(*) FROM docs"), 4999);
}

#[test]
fn an_argument_that_psql_would_ignore_or_put_in_the_files_place_is_refused() {
    let (_cluster, mut a, loader) = node_with_loader();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("one.jsonl"), numbered(1..2)).unwrap();
    fs::write(folder.path().join("two.jsonl"), numbered(2..3)).unwrap();
    let run = |more: &[&str]| {
        let mut command = program("pg_ring_import");
        command.current_dir(&folder).args(["docs", "one.jsonl"]).args(more).output().unwrap()
    };
    for (more, cause) in [
        (["two.jsonl", "-U", "loader", "-d", &loader], "two.jsonl is a second file"),
        (["-U", "loader", "-d", &loader, "absent.jsonl"], "absent.jsonl is one argument too many"),
        (["-U", "loader", "-d", &loader, "-"], "- is a second file"),
        (["-d", &loader, "-w", "-c", "SELECT"], "option -c"),
        (["-d", &loader, "-w", "-f", "/dev/null"], "option -f"),
    ] {
        assert_fails(&run(&more), &[cause, "Nothing was loaded"]);
    }
    assert_eq!(contents(&mut a, "docs"), "");
    assert_eq!(printed(run(&[&loader, "--username=loader", "-w"])), "documents loaded: 1\n");
}

#[test]
fn ctrl_c_says_whether_documents_may_have_been_loaded() {
    let cluster = Cluster::start(2);
    cluster.create_collection("docs", 2);
    let (mut a, mut b) = (cluster.session("a"), cluster.session("b"));
    let mut interrupt = |ends_file: bool, statement: &str| {
        let mut command = program("pg_ring_import");
        command.args(["docs", "-", "-d", &cluster.server("a").conninfo()]).process_group(0);
        let mut import = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        import.stdin.as_mut().unwrap().write_all(numbered(0..3).as_bytes()).unwrap();
        import.stdin.take_if(|_| ends_file);
        let running = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query ^@ '{statement}'"
        );
        a.comes_to_show(&running, "1");
        killpg(Pid::from_raw(import.id().cast_signed()), Signal::SIGINT).unwrap();
        import.wait_with_output().unwrap()
    };
    assert_fails(&interrupt(false, "COPY"), &["interrupted. Nothing was loaded"]);
    assert_eq!(contents(&mut b, "docs"), "");

    // The commit waits for its own node's table, once the other node has the documents.
    let mut blocker = cluster.session("a");
    let copies = copies_table(&mut blocker, "docs");
    blocker.run(&format!("BEGIN; LOCK {copies} IN SHARE MODE"));
    assert_fails(&interrupt(true, "COMMIT"), &["any of the documents may have been loaded"]);
}

#[test]
fn names_stay_names_and_privileges_hold() {
    let (_cluster, mut a, loader) = node_with_loader();
    let name = r#""it's :x; `a` \q $1 %s""#;
    a.execute("SELECT ring.create_collection($1)", &[&name]).unwrap();
    assert_fails(&import(&loader, &[name], "{}"), &["permission denied"]);
    a.run(&format!("GRANT INSERT ON {name} TO loader"));
    printed(import(&loader, &[name], "{}"));
    assert_eq!(contents(&mut a, name), "{}\n");

    assert_fails(&import(&loader, &["absent"], "{}"), &[r#""absent" does not exist"#]);
    let folder = tempfile::tempdir().unwrap();
    for unreadable in [folder.path(), &folder.path().join("absent")] {
        let mut command = program("pg_ring_import");
        assert_fails(
            &command.arg("docs").arg(unreadable).args(["-d", &loader]).output().unwrap(),
            &[],
        );
    }
}

#[test]
fn a_mongoexport_file_becomes_plain_json() {
    let cluster = Cluster::start(1);
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs', key => '{_id}')");
    let file =
        r#"{"_id":{"$oid":"507f1f77bcf86cd799439011"},"n":{"$numberLong":"9007199254740993"}}"#;
    printed(import(&cluster.server("a").conninfo(), &["--extended-json", "docs"], file));
    let plain = r#"{"n": 9007199254740993, "_id": "507f1f77bcf86cd799439011"}"#;
    assert_eq!(contents(&mut a, "docs").trim_end(), plain);
}

#[test]
fn an_export_is_exact_and_loads_again() {
    let (cluster, mut a, loader) = node_with_loader();
    printed(import(&loader, &["docs"], LINES.join("\n")));

    let folder = tempfile::tempdir().unwrap();
    let export = r"\copy (SELECT doc FROM docs) TO 'docs.jsonl' (FORMAT csv, QUOTE e'\x01', DELIMITER e'\x02', ENCODING 'UTF8')";
    let mut psql = program("psql");
    psql.current_dir(&folder).args(["-X", "-c", export, &cluster.server("a").conninfo()]);
    printed(psql.output().unwrap());
    let file = folder.path().join("docs.jsonl");
    let exported = fs::read_to_string(&file).unwrap();
    let mut lines: Vec<_> = exported.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, LINES);

    a.run("DELETE FROM docs");
    let mut command = program("pg_ring_import");
    command.args(["docs", "-", "-d", &loader]).stdin(File::open(file).unwrap());
    printed(command.output().unwrap());
    assert_eq!(contents(&mut a, "docs"), LINES.join("\n") + "\n");
}

#[test]
fn a_table_loads_with_one_statement() {
    let (_cluster, mut a, _) = node_with_loader();
    a.run(
        "CREATE TABLE old AS SELECT 1 AS n, 12345678901234567890.10 AS price, ARRAY['a'] AS tags",
    );
    a.run("INSERT INTO docs (doc) SELECT to_jsonb(old) FROM old");
    let expected = r#"{"n": 1, "tags": ["a"], "price": 12345678901234567890.10}"#;
    assert_eq!(contents(&mut a, "docs").trim_end(), expected);
}
