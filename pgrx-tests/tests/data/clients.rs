//! The programs in examples/, each through a dead first host, `53000` and `40003`.

use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use pgrx_tests::Cluster;

use crate::support::{printed, without_libpq_settings};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn python(script: &str) -> Command {
    let mut command = Command::new(env::var_os("PG_RING_PYTHON").expect("use `make test`"));
    command.arg(format!("examples/python/{script}"));
    command
}

fn conninfo(first: u16, second: u16) -> String {
    format!("host=127.0.0.1,127.0.0.1 port={first},{second} dbname=postgres user=app password=app")
}

fn url(first: u16, second: u16) -> String {
    format!("postgresql+psycopg://app:app@/postgres?host=127.0.0.1:{first}&host=127.0.0.1:{second}")
}

/// Runs a client as a plain role, on `b` since `a` is down, and returns what it prints.
fn run_through_failures(client: Command, address: fn(u16, u16) -> String) -> String {
    let cluster = Cluster::start(3);
    let mut b = cluster.session("b");
    b.run("SELECT ring.create_collection('people', key => '{name}')");
    b.run("CREATE ROLE app LOGIN PASSWORD 'app'; GRANT CREATE ON SCHEMA public TO app");
    b.run("GRANT ALL ON people TO app");
    b.run("ALTER ROLE app SET ring.timeout = '30s'");
    cluster.stop("a");

    // With `a` down every request needs `c`, which now answers reads and acknowledges no write.
    let write = cluster.hold_at("c", "peer-write");

    let mut client = without_libpq_settings(client);
    client.current_dir(ROOT).arg(address(cluster.server("a").port(), cluster.server("b").port()));
    let mut client = client.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The client gives up by itself, so reading from it cannot hang.
    let lines = BufReader::new(client.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut lines = lines.inspect(|line| eprintln!("{line}"));

    write.await_arrival();
    cluster.kill("c");
    write.release();
    assert!(lines.any(|line| line == "retrying after 40003"));
    assert!(lines.any(|line| line == "retrying after 53000"));
    cluster.start_node("c");
    lines.for_each(drop);
    printed(client.wait_with_output().unwrap())
}

#[test]
fn the_rust_client_works() {
    // Beside the folder of this test's own program.
    let client =
        Command::new(env::current_exe().unwrap().parent().unwrap().join("../ring-example"));
    let expected = r#"{"born":1815,"city":"London","name":"Ada"}"#;
    assert_eq!(run_through_failures(client, conninfo).trim_end(), expected);
}

#[test]
fn the_psycopg_client_works() {
    assert_eq!(run_through_failures(python("with_psycopg.py"), conninfo), "Ada 1815 London\n");
}

#[test]
fn the_sqlalchemy_client_works() {
    assert_eq!(run_through_failures(python("with_sqlalchemy.py"), url), "Ada 1815 London\n");
}
