//! Runs PostgreSQL's own programs against a server, for tests of dumps, base backups and upgrades.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::installation::INSTALLATION;
use crate::server::{Server, setting_line};

/// The folder of the programs that every server begins with.
pub fn staged_programs() -> PathBuf {
    INSTALLATION.programs()
}

/// The folder of the programs of a later major version of PostgreSQL, which also has pg_ring.
pub fn newer_programs() -> PathBuf {
    env::var_os("PG_RING_NEWER_PROGRAMS").expect("use `make test-long`, which stages them").into()
}

/// Runs a program, and returns its output. Anything on stderr, even a warning, counts as a failure.
pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [printed, complaints] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    match (output.status.success(), complaints.is_empty()) {
        (true, true) => Ok(printed),
        (_, true) => Err(printed),
        (_, false) => Err(complaints),
    }
}

impl Server {
    /// A command for one of this server's programs. It connects as [`Server::config`] does, and
    /// runs in the server's folder.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = self.program(name);
        command.current_dir(self.home()).envs([
            ("PGHOST", "127.0.0.1"),
            ("PGPORT", &self.port().to_string()),
            ("PGDATABASE", "postgres"),
            ("PGUSER", "postgres"),
            ("PGPASSWORD", &INSTALLATION.password),
        ]);
        command
    }

    /// As [`Server::back_up`], while it runs.
    pub fn back_up_online(&self) {
        let mut command = self.tool("pg_basebackup");
        command.args(["--checkpoint=fast", "--no-sync", "--pgdata"]).arg(self.backup_directory());
        outcome(&mut command).expect("pg_basebackup");
    }

    /// Adds a line to `postgresql.conf`, which takes effect at the next start.
    pub fn add_setting(&self, name: &str, value: &str) {
        let line = setting_line(name, value);
        self.write_file("postgresql.conf", &(self.read_file("postgresql.conf") + &line));
    }

    /// Ends it if it runs, and starts it as a hot standby of `primary`.
    pub fn start_as_standby_of(&self, primary: &Server) {
        primary.back_up_online();
        self.clone_backup_of(primary);
        self.add_setting("primary_conninfo", &primary.conninfo());
        self.write_file("standby.signal", "");
        self.start();
    }

    /// Runs `pg_upgrade` into the installation with these programs, which the server uses from then
    /// on. The server must be down, and keeps its port and settings.
    pub fn upgrade(&self, new_programs: &Path) {
        assert!(!self.is_running(), "{} is running", self.name());
        let (old_data, new_data) = (self.home().join("before upgrade"), self.data_directory());
        fs::rename(&new_data, &old_data).expect("move the data directory");
        let control = outcome(self.program("pg_controldata").arg(&old_data));
        let has_checksums = (control.expect("pg_controldata").lines())
            .any(|line| line.starts_with("Data page checksum version") && !line.ends_with(" 0"));
        let old_programs = self.change_programs(new_programs);

        // Both clusters must agree on checksums. They are the default from PostgreSQL 18 on, and
        // only those versions have `--no-data-checksums`.
        let help = outcome(self.program("initdb").arg("--help")).expect("initdb");
        let choice = if has_checksums { "--data-checksums" } else { "--no-data-checksums" };
        self.run_initdb(help.contains(choice).then_some(choice).as_slice());
        self.write_settings();

        // pg_upgrade's servers listen only on a socket in its working directory.
        let mut upgrade = self.tool("pg_upgrade");
        upgrade.env_remove("PGHOST").env_remove("PGPORT").arg("--no-sync");
        upgrade.arg("--old-bindir").arg(old_programs).arg("--new-bindir").arg(new_programs);
        upgrade.arg("--old-datadir").arg(old_data).arg("--new-datadir").arg(new_data);
        if let Err(complaints) = outcome(&mut upgrade) {
            // pg_upgrade names a log file instead of the cause, and that file is deleted along with
            // the server, so quote it.
            let log = complaints.split('"').find_map(|path| fs::read_to_string(path).ok());
            let lines = log.iter().flat_map(|log| log.lines());
            let cause = Vec::from_iter(lines.skip_while(|line| !line.contains("error:")));
            panic!("{complaints}\n{}", cause.join("\n"));
        }
    }

    pub(crate) fn run_initdb(&self, options: &[&str]) {
        let password = self.home().join("password");
        INSTALLATION.write(&password, &INSTALLATION.password);
        let mut initdb = self.program("initdb");
        initdb.args(["--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync"]);
        initdb.args(options).args(["--auth=scram-sha-256", "--pwfile"]);
        outcome(initdb.args([password, self.data_directory()])).expect("initdb");
    }
}
