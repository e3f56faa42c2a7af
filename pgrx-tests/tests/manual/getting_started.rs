//! docs/getting-started.md, word for word, on three machines that have never had PostgreSQL.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use pgrx_tests::eventually_eq;
use testcontainers::core::{AccessMode, Mount};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

use crate::page::{Block, Page};
use crate::statement::{self, Outcome, Statement};

pub const PATH: &str = "docs/getting-started.md";
const PROMPT: &str = "su - postgres -c 'psql app'";
/// So that psql reports as [`Outcome`] does.
const PLAIN_OUTPUT: &str = r"\set QUIET on \set ON_ERROR_STOP on \pset format unaligned \pset tuples_only on \pset recordsep ', '";

struct Machine {
    name: String,
    container: Container<GenericImage>,
}

impl Machine {
    /// The package is in root's home, where the reader would have copied it.
    fn start(image: &str, network: &str, name: &str, package: &Path) -> Self {
        let (image, tag) = image.rsplit_once(':').unwrap_or((image, "latest"));
        let copy = format!("/root/{}", package.file_name().unwrap().display());
        let mount = Mount::bind_mount(package.to_str().unwrap(), copy);
        let container = GenericImage::new(image, tag)
            // A shell that waits reaps the servers that have stopped, as an init would.
            .with_cmd(["bash", "-c", "sleep infinity & wait"])
            .with_hostname(name)
            .with_network((network, [name]))
            .with_mount(mount.with_access_mode(AccessMode::ReadOnly))
            .start()
            .expect("start a container");
        Self { name: name.to_owned(), container }
    }

    /// As root, who types `input` into it. It stops at the first command that fails.
    fn shell(&self, script: &str, input: &str) -> Outcome {
        let mut child = Command::new("docker")
            .args(["exec", "--interactive", "--workdir=/root", self.container.id()])
            .args(["timeout", "600", "bash", "-ec", script])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("run docker");
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let [printed, complaints] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).trim().to_owned());
        if output.status.success() { Ok(printed) } else { Err(complaints) }
    }

    fn sql(&self, statement: &str) -> Outcome {
        self.shell(PROMPT, &format!("{PLAIN_OUTPUT}\n{statement}\n"))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.shell("tail -n 40 /var/log/postgresql/*.log", "");
            eprintln!("---- log of {} ----\n{}", self.name, log.unwrap_or_else(|error| error));
        }
    }
}

/// Those that the block's lead ends in, as in "On `a`:".
fn nodes_of(block: &Block) -> Vec<String> {
    let lead = block.lead.to_lowercase().replace('`', "");
    let last_sentence = format!(" {}", lead.rsplit(". ").next().unwrap());
    let place = last_sentence.rsplit_once(" on ").map_or("", |(_, place)| place);
    statement::nodes(place.trim_end_matches(':'))
}

/// On all of them at once, which saves minutes of installing.
fn on_each(machines: &[Machine], names: &[String], step: impl Fn(&Machine) + Sync) {
    assert!(!names.is_empty(), "the page does not say where this step runs");
    thread::scope(|scope| {
        for machine in machines.iter().filter(|machine| names.contains(&machine.name)) {
            scope.spawn(|| step(machine));
        }
    });
}

fn follow(block: &Block, machines: &[Machine]) {
    let nodes = nodes_of(block);
    match &*block.language {
        "sh" => on_each(machines, &nodes, |machine| {
            let error = machine.shell(&block.code, "").err();
            assert_eq!(error, None, "on {}:\n{}", machine.name, block.code);
        }),
        "sql" => {
            for statement in Statement::split(&block.code) {
                let nodes = if statement.nodes.is_empty() { &nodes } else { &statement.nodes };
                on_each(machines, nodes, |it| statement.check(|| it.sql(&statement.text)));
            }
        }
        other => panic!("nothing would follow a block of {other:?}"),
    }
}

mod long {
    use super::*;

    #[test]
    fn following_the_page_ends_in_a_healthy_cluster() {
        let [image, package] = ["PG_RING_BASE_IMAGE", "PG_RING_DEB"]
            .map(|name| env::var(name).expect("use `make test-long`, which builds a package"));
        let page = Page::read(PATH);
        assert!(page.prose.contains(PROMPT));
        let package = Path::new(&package).canonicalize().expect("find the package");
        let network = format!("pg_ring-manual-{:x}", fastrand::u32(..));
        let machines = ["a", "b", "c"].map(|name| Machine::start(&image, &network, name, &package));
        for machine in &machines {
            assert_eq!(machine.shell("! id postgres", ""), Ok(String::new()));
        }

        page.blocks.iter().for_each(|block| follow(block, &machines));

        for machine in &machines {
            let state = "SELECT (SELECT bool_and(ok IS TRUE) FROM ring.health), ring.ready(),
                (SELECT string_agg(name, '' ORDER BY name) FROM ring.nodes WHERE alive AND state = 'normal'),
                (SELECT count(*) FROM ring.local('users'));";
            let what = format!("{} is a healthy member, with both documents", machine.name);
            eventually_eq(&what, Ok("t|t|abc|2".to_owned()), || machine.sql(state));
        }
        let dumped = machines[0].shell("pg_restore --file=- ~postgres/app.dump", "").unwrap();
        assert!(dumped.contains("Ada") && dumped.contains("Charles"), "{dumped}");
    }
}
