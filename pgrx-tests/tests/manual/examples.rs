//! Each page's examples, in order, on a cluster of its own.

use std::collections::BTreeMap;
use std::{env, fs};

use pgrx_tests::tending::await_sync;
use pgrx_tests::{Cluster, ClusterBuilder, Sql, outcome, sqlstate, staged_programs};

use crate::getting_started;
use crate::page::{Block, Page};
use crate::statement::{Outcome, Statement};

/// A block of shell commands is run if it begins with one of these. The others build or set up servers.
const CLIENT_PROGRAMS: [&str; 3] = ["psql", "pg_dump", "pg_ring_import"];

/// A test for each page, which follows it on the stage that its function sets.
macro_rules! pages {
    ($($path:literal => $name:ident: $stage:expr,)*) => {
        const FOLLOWED: &[&str] = &[$($path),*];
        $(#[test]
        fn $name() {
            $stage.follow(&Page::read($path));
        })*
    };
}

pages! {
    "README.md" => readme: Stage::without_extension(),
    "docs/backup.md" => backup: Stage::for_backups(),
    "docs/clients.md" => clients: Stage::with(&[USERS, ADA, "CREATE ROLE reports"]),
    "docs/coming-from.md" => coming_from: Stage::with(&[]),
    "docs/conflicts.md" => conflicts: Stage::with(&[]),
    "docs/documents.md" => documents: Stage::with(&[]),
    "docs/import.md" => import: Stage::for_imports(),
    "docs/maintenance.md" => maintenance: Stage::with(&[USERS, ADA]),
    "docs/membership.md" => membership: Stage::for_membership(),
    "docs/modelling.md" => modelling: Stage::with(&[]),
    "docs/monitoring.md" => monitoring: Stage::for_monitoring(),
    "docs/operations.md" => operations: Stage::with(&[USERS, ADA]),
    "docs/references.md" => references: Stage::for_sweeping(),
    // The suite `security` also follows its steps as a whole.
    "docs/security.md" => security: Stage::new(Cluster::builder(1).unjoined()),
    "docs/transactions.md" => transactions: Stage::with(&[]),
    "docs/upgrading.md" => upgrading: Stage::with(&[]),
}

const USERS: &str = "SELECT ring.create_collection('users', key => '{login}')";
const ADA: &str = r#"INSERT INTO users (doc) VALUES ('{"login": "ada"}')"#;

/// What a page takes for granted.
struct Stage {
    cluster: Cluster,
    /// The page's names for things of the reader's, each with ours.
    stand_ins: &'static [(&'static str, &'static str)],
    /// Does what the prose before a block asks for.
    prepare: fn(&Cluster, &Block),
}

impl Stage {
    fn new(plan: ClusterBuilder) -> Self {
        let cluster = plan.without_proxies().start();
        Self { cluster, stand_ins: &[], prepare: |_, _| () }
    }

    /// Three nodes, after these statements.
    fn with(statements: &[&str]) -> Self {
        let stage = Self::new(Cluster::builder(3));
        let mut a = stage.cluster.session("a");
        statements.iter().for_each(|statement| a.run(statement));
        await_sync(&mut a);
        stage
    }

    /// Peers can log in, since their role outlasts the extension.
    fn without_extension() -> Self {
        let stage = Self::new(Cluster::builder(3).unjoined());
        for name in stage.cluster.names() {
            stage.cluster.client(name).run("DROP EXTENSION pg_ring");
        }
        stage
    }

    fn for_backups() -> Self {
        let prepare = |cluster: &Cluster, block: &Block| match (&*block.heading, &*block.language) {
            ("Restoring every node", _) => {
                let servers = || cluster.names().into_iter().map(|name| cluster.server(name));
                servers().for_each(|server| server.back_up_online());
                servers().for_each(|server| server.restore());
                servers().for_each(|server| server.start());
            }
            ("Looking into one backup", "ini") => {
                let a = cluster.server("a");
                a.stop();
                a.write_file("postgresql.conf", &(a.read_file("postgresql.conf") + &block.code));
                a.start();
            }
            _ => (),
        };
        let stand_ins = &[("app.dump app ", "app.dump postgres ")];
        Self { prepare, stand_ins, ..Self::with(&[USERS, ADA]) }
    }

    fn for_imports() -> Self {
        let stage = Self::with(&[USERS, "CREATE TABLE old_users AS SELECT 'ada' AS login"]);
        for (file, line) in [
            ("users.jsonl", r#"{"login": "charles"}"#),
            ("orders.json", r#"{"_id": {"$oid": "507f1f77bcf86cd799439011"}}"#),
        ] {
            let server = stage.cluster.server("a");
            server.write_file(file, line);
            fs::rename(server.data_directory().join(file), server.home().join(file)).unwrap();
        }
        Self { stand_ins: &[(" -h a -U loader -d app", "")], ..stage }
    }

    fn for_membership() -> Self {
        let prepare = |cluster: &Cluster, block: &Block| {
            if block.heading == "When the majority is gone" {
                cluster.kill("b");
            }
        };
        Self { prepare, ..Self::new(Cluster::builder(2).unjoined()) }
    }

    fn for_monitoring() -> Self {
        let stage = Self::with(&[
            "SELECT ring.create_collection('events', partition_by => '{source}')",
            r#"INSERT INTO events (doc) VALUES ('{"source": "web"}')"#,
        ]);
        Self { stand_ins: &[("/var/lib/prometheus/node-exporter/", "./")], ..stage }
    }

    fn for_sweeping() -> Self {
        Self::new(Cluster::builder(3).setting("ring.maintenance_interval", "200ms"))
    }

    fn follow(&self, page: &Page) {
        assert!(page.blocks.iter().any(is_example), "{} has no examples", page.path);
        for block in &page.blocks {
            (self.prepare)(&self.cluster, block);
            let code = self.localise(&block.code);
            if block.language == "sql" {
                self.run_sql(&code);
            } else if is_example(block) {
                self.run_program("/bin/bash", &["-ec", &code]).expect(&code);
            }
        }
    }

    fn localise(&self, code: &str) -> String {
        let mut code = code.to_owned();
        for (theirs, ours) in self.stand_ins {
            code = code.replace(theirs, ours);
        }
        for name in self.cluster.names() {
            let address = format!("'{}'", self.cluster.address(name));
            code = code.replace(&format!("'host={name}'"), &address);
        }
        code
    }

    /// In one session on each node that it names. By default that is `a`.
    fn run_sql(&self, code: &str) {
        let mut sessions = BTreeMap::new();
        for mut statement in Statement::split(code) {
            if statement.text.starts_with('\\') {
                statement.check(|| self.run_program("psql", &["-Xc", &statement.text]));
                continue;
            }
            if statement.nodes.is_empty() {
                statement.nodes.push("a".to_owned());
            }
            for name in &statement.nodes {
                let session =
                    sessions.entry(name.clone()).or_insert_with(|| self.cluster.session(name));
                statement.check(|| outcome_of(session.try_show(&statement.text)));
            }
        }
    }

    fn run_program(&self, program: &str, arguments: &[&str]) -> Outcome {
        let path = format!("{}:{}", staged_programs().display(), env::var("PATH").unwrap());
        outcome(self.cluster.server("a").tool(program).env("PATH", path).args(arguments))
    }
}

fn outcome_of(result: Result<String, postgres::Error>) -> Outcome {
    let code = sqlstate(&result).unwrap_or_default().to_owned();
    result.map_err(|error| format!("{code}: {error:?}"))
}

fn is_example(block: &Block) -> bool {
    let program = block.code.split(' ').next().unwrap();
    block.language == "sql" || block.language == "sh" && CLIENT_PROGRAMS.contains(&program)
}

#[test]
fn no_page_has_an_example_that_nothing_runs() {
    for Page { path, blocks, .. } in Page::all() {
        let is_followed = FOLLOWED.contains(&&*path) || path == getting_started::PATH;
        assert!(is_followed || !blocks.iter().any(is_example), "add {path} to the pages here");
        for Block { code, .. } in blocks.iter().filter(|block| block.language != "sql") {
            let is_sql = code.lines().next().is_some_and(|line| {
                let word = line.split(' ').next().unwrap().trim_end_matches(';');
                "SELECT INSERT UPDATE DELETE CREATE ALTER DROP BEGIN SET"
                    .split(' ')
                    .any(|it| it == word)
            });
            assert!(!is_sql, "in {path}, mark this block as sql:\n{code}");
        }
    }
}
