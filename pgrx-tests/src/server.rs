//! One PostgreSQL server, with or without pg_ring, for a `Cluster` or for a test by itself.
//!
//! Dropping a server ends its processes and checks its log, so that no test leaves a process behind
//! or passes despite a crash.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use postgres::{Client, Config, NoTls};
use tempfile::TempDir;

use crate::clock::{Clock, FAKE_CLOCK};
use crate::installation::{INSTALLATION, TEMPLATE0};
use crate::port::Port;
use crate::process::Postmaster;
use crate::wait::eventually;

const FAST_SHUTDOWN: Signal = Signal::SIGINT;
const IMMEDIATE_SHUTDOWN: Signal = Signal::SIGQUIT;
const LOG_LINES_SHOWN: usize = 80;
const OWN_SETTINGS: &str = "# The settings of the test\n";

/// Later settings override these.
const DEFAULT_SETTINGS: &[(&str, &str)] = &[
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("log_line_prefix", "%m [%p] %b %a: "),
    ("log_checkpoints", "off"),
    ("shared_buffers", "32MB"),
    // Tests kill processes, not the machine, so writes that reached the kernel are never lost.
    ("fsync", "off"),
];

#[derive(Clone, Default)]
pub struct ServerOptions {
    /// Lines of `postgresql.conf`, as names and unquoted values.
    pub settings: Vec<(String, String)>,
    /// Variables of the postmaster's environment.
    pub environment: Vec<(String, String)>,
    /// Allows [`Server::set_clock`].
    pub fake_clock: bool,
    /// The folder of another installation's programs, in place of the staged ones.
    pub programs: Option<PathBuf>,
    /// A data directory that [`Server::put_away`] left, to copy in place of an empty one.
    pub(crate) original: Option<PathBuf>,
}

impl ServerOptions {
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.to_owned(), value.to_owned()));
        self
    }
}

/// Dropping it ends its processes and removes its files.
pub struct Server {
    name: String,
    options: ServerOptions,
    /// `None` after [`Server::put_away`].
    port: Option<Port>,
    home: TempDir,
    /// The folder of the PostgreSQL programs that it runs.
    programs: Mutex<PathBuf>,
    postmaster: Mutex<Option<Postmaster>>,
}

impl Server {
    /// A server with an empty disk, not yet started.
    pub fn create(name: &str, options: ServerOptions) -> Self {
        Self::create_at(Port::reserve(), name, options)
    }

    pub(crate) fn create_at(port: Port, name: &str, options: ServerOptions) -> Self {
        let programs = options.programs.clone().unwrap_or_else(|| INSTALLATION.programs());
        let server = Self {
            name: name.to_owned(),
            options,
            port: Some(port),
            home: INSTALLATION.new_home(name),
            programs: Mutex::new(programs),
            postmaster: Mutex::new(None),
        };
        match &server.options.original {
            Some(original) => {
                INSTALLATION.copy_folder(original, &server.data_directory());
                INSTALLATION.link_template0(&server.data_directory());
                server.write_settings();
            }
            None => server.create_data_directory(),
        }
        if server.options.fake_clock {
            server.set_clock(Clock::Real);
        }
        server
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port.as_ref().expect("it is not put away").number
    }

    /// Its folder, which any server's tools may read and write.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn data_directory(&self) -> PathBuf {
        self.home.path().join("data")
    }

    /// All that it has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_file()).unwrap_or_default()).into_owned()
    }

    /// How to connect as the superuser. Change it for another role or database.
    pub fn config(&self) -> Config {
        let mut config = Config::new();
        config
            .host("127.0.0.1")
            .port(self.port())
            .dbname("postgres")
            .user("postgres")
            .password(&INSTALLATION.password)
            .connect_timeout(Duration::from_secs(10));
        config
    }

    /// The same as [`Server::config`], for libpq.
    pub fn conninfo(&self) -> String {
        let (port, password) = (self.port(), &INSTALLATION.password);
        format!("host=127.0.0.1 port={port} dbname=postgres user=postgres password={password}")
    }

    /// A new session, as the superuser.
    #[track_caller]
    pub fn client(&self) -> Client {
        match self.config().connect(NoTls) {
            Ok(client) => client,
            Err(error) => panic!("could not connect to {}: {error:?}", self.name),
        }
    }

    pub fn is_running(&self) -> bool {
        self.postmaster().as_mut().is_some_and(|postmaster| !postmaster.has_exited())
    }

    /// Starts it, and waits until it takes connections.
    pub fn start(&self) {
        assert!(!self.is_running(), "{} is already running", self.name);
        let log = File::options().create(true).append(true).open(self.log_file());
        let mut command = self.program("postgres");
        command
            .arg("-D")
            .arg(self.data_directory())
            .stdout(Stdio::null())
            .stderr(log.expect("open the log"));
        command.envs(self.options.environment.clone()).env("PG_RING_FAILPOINTS", self.failpoints());
        if self.options.fake_clock {
            command.env("LD_PRELOAD", &*FAKE_CLOCK).env("PG_RING_CLOCK", self.clock_file());
        }
        *self.postmaster() = Some(Postmaster::spawn(&mut command));
        eventually(&format!("{} takes connections", self.name), || {
            assert!(self.is_running(), "{} exited as it started", self.name);
            self.is_ready()
        });
    }

    /// A fast shutdown, as by `pg_ctl stop`.
    pub fn stop(&self) {
        let stopped = self.with_postmaster(|postmaster| postmaster.shut_down(FAST_SHUTDOWN));
        assert!(stopped, "{} hangs in its shutdown", self.name);
    }

    /// SIGKILL to all its processes.
    pub fn kill(&self) {
        self.with_postmaster(Postmaster::kill);
    }

    /// SIGKILL to the postmaster alone. Waits until all its other processes have exited.
    #[track_caller]
    pub fn kill_postmaster(&self) {
        let left = self.with_postmaster(Postmaster::kill_alone);
        assert!(left.is_empty(), "processes {left:?} of {} outlive its postmaster", self.name);
    }

    /// SIGSTOP to all its processes. Its sockets stay open, and nothing answers.
    pub fn freeze(&self) {
        self.with_postmaster(Postmaster::freeze);
    }

    /// Stops one of its processes, until [`Self::thaw`].
    pub fn freeze_process(&self, process: u32) {
        self.with_postmaster(|postmaster| postmaster.freeze_child(process));
    }

    pub fn thaw(&self) {
        self.with_postmaster(Postmaster::thaw);
    }

    /// Ends it if it runs, and gives it an empty disk. Its port, settings and clock stay.
    pub fn wipe(&self) {
        self.release();
        fs::remove_dir_all(self.data_directory()).expect("remove the data directory");
        self.create_data_directory();
    }

    /// Copies its data directory, for [`Server::restore`]. It must be down.
    pub fn back_up(&self) {
        assert!(!self.is_running(), "{} is running", self.name);
        INSTALLATION.copy_folder(&self.data_directory(), &self.backup_directory());
    }

    /// Ends the server if it runs, and restores the data directory from [`Server::back_up`]. As
    /// after the rollback of a disk snapshot, the age of the files does not reveal the restore.
    pub fn restore(&self) {
        self.release();
        let [own, copied] =
            [self.data_directory(), self.backup_directory()].map(|it| it.join("PG_VERSION"));
        fs::rename(own, copied).expect("keep the file whose age is looked at");
        fs::remove_dir_all(self.data_directory()).expect("remove the data directory");
        fs::rename(self.backup_directory(), self.data_directory()).expect("find the backup");
    }

    /// Ends the server if it runs, and gives it a copy of the backup of `original`. Its port and
    /// settings stay.
    pub fn clone_backup_of(&self, original: &Server) {
        self.release();
        let file = self.data_directory().join("postgresql.conf");
        let settings = fs::read_to_string(&file).expect("read postgresql.conf");
        fs::remove_dir_all(self.data_directory()).expect("remove the data directory");
        INSTALLATION.copy_folder(&original.backup_directory(), &self.data_directory());
        INSTALLATION.write(&file, &settings);
    }

    /// Moves its data directory into `folder`, under its name and less `template0`, and gives up
    /// its port. It must be down.
    pub(crate) fn put_away(mut self, folder: &Path) -> Port {
        assert!(!self.is_running(), "{} is running", self.name);
        let settings = self.read_file("postgresql.conf");
        let (from_initdb, _) = settings.split_once(OWN_SETTINGS).expect("find its settings");
        self.write_file("postgresql.conf", from_initdb);
        fs::remove_dir_all(self.data_directory().join(TEMPLATE0)).expect("remove template0");
        fs::rename(self.data_directory(), folder.join(&self.name)).expect("move its disk");
        self.port.take().expect("it is not put away")
    }

    /// Takes effect at once, and lasts across restarts.
    pub fn set_clock(&self, clock: Clock) {
        assert!(self.options.fake_clock, "{} was not created with a fake clock", self.name);
        clock.write_to(&self.clock_file());
    }

    pub(crate) fn program(&self, name: &str) -> Command {
        INSTALLATION.command(self.programs.lock().expect("no holder panics").join(name))
    }

    /// Switches to the programs in `folder`, and returns the previous folder.
    pub(crate) fn change_programs(&self, folder: &Path) -> PathBuf {
        std::mem::replace(&mut self.programs.lock().expect("no holder panics"), folder.into())
    }

    fn create_data_directory(&self) {
        if *self.programs.lock().expect("no holder panics") == INSTALLATION.programs() {
            INSTALLATION.new_data_directory(&self.data_directory());
        } else {
            self.run_initdb(&[]);
        }
        self.write_settings();
    }

    pub(crate) fn write_settings(&self) {
        let port = self.port().to_string();
        let own = [("port", port.as_str()), ("cluster_name", &self.name)];
        let chosen = self.options.settings.iter().map(|(name, value)| (&**name, &**value));
        let lines: String = (DEFAULT_SETTINGS.iter().copied().chain(own).chain(chosen))
            .map(|(name, value)| setting_line(name, value))
            .collect();

        let file = self.data_directory().join("postgresql.conf");
        let from_initdb = fs::read_to_string(&file).expect("read postgresql.conf");
        INSTALLATION.write(&file, &(from_initdb + OWN_SETTINGS + &lines));
    }

    /// Whether the lock file says that the server is ready, as `pg_ctl` checks. Probing with a
    /// connection would leave errors in the log.
    fn is_ready(&self) -> bool {
        let Ok(lock_file) = fs::read_to_string(self.lock_file()) else {
            return false;
        };
        let lines: Vec<&str> = lock_file.lines().map(str::trim).collect();
        let id = self.with_postmaster(|postmaster| postmaster.id()).to_string();
        lines.first() == Some(&id.as_str()) && lines.get(7) == Some(&"ready")
    }

    /// Ends its processes, and frees its shared memory.
    fn release(&self) {
        if let Some(mut postmaster) = self.postmaster().take()
            && !postmaster.shut_down(IMMEDIATE_SHUTDOWN)
        {
            postmaster.kill();
        }
        // A killed server's shared memory segments remain until another starts in the same
        // directory, so start one briefly.
        if self.lock_file().exists() {
            let _ = self
                .program("postgres")
                .args(["--single", "-c", "shared_preload_libraries=", "-D"])
                .arg(self.data_directory())
                .arg("postgres")
                .output();
        }
    }

    fn with_postmaster<T>(&self, action: impl FnOnce(&mut Postmaster) -> T) -> T {
        match self.postmaster().as_mut() {
            Some(postmaster) => action(postmaster),
            None => panic!("{} has not been started", self.name),
        }
    }

    fn postmaster(&self) -> MutexGuard<'_, Option<Postmaster>> {
        // A failed test must still be able to end the server.
        self.postmaster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_file(&self) -> PathBuf {
        self.data_directory().join("postmaster.pid")
    }

    pub(crate) fn backup_directory(&self) -> PathBuf {
        self.home.path().join("backup")
    }

    /// The folder in which this server's failpoints are set.
    pub(crate) fn failpoints(&self) -> &Path {
        self.home.path()
    }

    fn log_file(&self) -> PathBuf {
        self.home.path().join("log")
    }

    fn clock_file(&self) -> PathBuf {
        self.home.path().join("clock")
    }
}

pub(crate) fn setting_line(name: &str, value: &str) -> String {
    format!("{name} = '{}'\n", value.replace('\'', "''"))
}

impl Drop for Server {
    fn drop(&mut self) {
        let log = self.log();
        self.release();

        // PostgreSQL recovers from a crashed backend so well that a test could pass over one.
        let crash = log.lines().find(|line| is_crash(line));
        if thread::panicking() || crash.is_some() {
            let lines: Vec<&str> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
            eprintln!("---- log of {} ----\n{}", self.name, tail.join("\n"));
        }
        if let (Some(crash), false) = (crash, thread::panicking()) {
            panic!("{} crashed: {crash}", self.name);
        }
    }
}

/// Whether a log line reports a crashed process. SIGKILL does not count, since only tests send it.
fn is_crash(log_line: &str) -> bool {
    log_line.contains("was terminated by signal") && !log_line.contains("signal 9")
}
