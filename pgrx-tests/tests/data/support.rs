//! The programs that a user would run on a client machine.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::{env, iter};

use pgrx_tests::{Cluster, Session};
use tempfile::NamedTempFile;

/// A program of the staged installation. It finds that installation's psql first.
pub fn program(name: &str) -> Command {
    let programs = PathBuf::from(env::var_os("PG_RING_SCRATCH").unwrap()).join("bin");
    let inherited = env::var_os("PATH").unwrap();
    let path = iter::once(programs.clone()).chain(env::split_paths(&inherited));
    let mut command = without_libpq_settings(Command::new(programs.join(name)));
    command.env("PATH", env::join_paths(path).unwrap());
    command
}

/// A stray PGHOSTADDR would send the client to another server.
pub fn without_libpq_settings(mut command: Command) -> Command {
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
        command.env_remove(name);
    }
    command
}

/// Runs `pg_ring_import`, with these arguments before the name of a file that has this content.
pub fn import(conninfo: &str, arguments: &[&str], content: impl AsRef<[u8]>) -> Output {
    let mut file = NamedTempFile::with_prefix("it's a \"$file\"; ").unwrap();
    file.write_all(content.as_ref()).unwrap();
    let mut command = program("pg_ring_import");
    command.args(arguments).arg(file.path()).args(["-d", conninfo]).output().unwrap()
}

/// What a program that must succeed has printed.
#[track_caller]
pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: &Output, causes: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "expected {causes:?}, but it succeeded");
    for cause in causes {
        assert!(message.contains(cause), "expected {cause:?} in {message:?}");
    }
}

/// A collection's documents as JSON Lines, in the order of their text.
#[track_caller]
pub fn contents(session: &mut Session, collection: &str) -> String {
    session.value(&format!(
        r"SELECT coalesce(string_agg(doc::text || E'\n', '' ORDER BY doc::text), '') FROM {collection}"
    ))
}

/// One node with the collection `docs`, whose key is `n`, and how to log in with only `INSERT` on it.
pub fn node_with_loader() -> (Cluster, Session, String) {
    let cluster = Cluster::start(1);
    let mut a = cluster.session("a");
    a.run("SELECT ring.create_collection('docs', key => '{n}')");
    a.run("CREATE ROLE loader LOGIN PASSWORD 'loader'; GRANT INSERT ON docs TO loader");
    let loader = format!("{} user=loader password=loader", cluster.server("a").conninfo());
    (cluster, a, loader)
}
