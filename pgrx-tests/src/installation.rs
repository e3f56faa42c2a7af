//! The scratch folder that `scripts/lib/scratch.sh` prepares: programs, a data directory to copy,
//! and the user who runs the servers. The rest of the harness makes its files and commands here, so
//! that they belong to that user.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, chown, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use nix::unistd::geteuid;
use tempfile::TempDir;

/// The folder of the database `template0` in a data directory.
pub(crate) const TEMPLATE0: &str = "base/4";

pub(crate) static INSTALLATION: LazyLock<Installation> = LazyLock::new(Installation::find);

pub(crate) struct Installation {
    scratch: PathBuf,
    /// The superuser's password, which the harness gives to `ring_peer` too.
    pub password: String,
    /// The servers' user and group if the tests run as root, which PostgreSQL refuses to run as.
    owner: Option<(u32, u32)>,
}

impl Installation {
    fn find() -> Self {
        let scratch = PathBuf::from(env::var_os("PG_RING_SCRATCH").expect(
            "PG_RING_SCRATCH is not set: use `make test` or `make bench`, which stage the servers",
        ));
        let servers = fs::metadata(scratch.join("servers")).expect("find the servers' folder");
        let password =
            fs::read_to_string(scratch.join("servers/password")).expect("read the password");
        Self {
            scratch,
            password: password.trim().to_owned(),
            owner: geteuid().is_root().then(|| (servers.uid(), servers.gid())),
        }
    }

    /// The folder of PostgreSQL's programs.
    pub fn programs(&self) -> PathBuf {
        self.scratch.join("bin")
    }

    /// A command that runs as the servers' user, in an almost empty environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // A stray PGPASSWORD or PGHOSTADDR would reach the server's connections to its peers.
        let kept = env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
        command.env_clear().envs(kept).current_dir("/").stdin(Stdio::null());
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        command
    }

    /// A folder for one server's files.
    pub fn new_home(&self, name: &str) -> TempDir {
        let home = TempDir::with_prefix_in(format!("{name}-"), self.scratch.join("servers"))
            .expect("create a server's folder");
        if let Some((user, group)) = self.owner {
            chown(&home, Some(user), Some(group)).expect("give the folder to the servers' user");
        }
        home
    }

    /// A folder that all tests share, which the first of them makes.
    pub fn shared_folder(&self, name: &str) -> PathBuf {
        let folder = self.scratch.join("servers").join(name);
        fs::create_dir_all(&folder).expect("create a shared folder");
        folder
    }

    /// Creates a data directory by copying a template, which takes a fraction of the time of
    /// `initdb`.
    pub fn new_data_directory(&self, path: &Path) {
        self.copy_folder(&self.scratch.join("servers/template"), path);
    }

    /// Adds `template0` to a data directory as hard links. It has a third of the directory's files,
    /// and no server writes to it, so all can share one copy.
    pub fn link_template0(&self, data_directory: &Path) {
        let original = self.scratch.join("servers/template").join(TEMPLATE0);
        self.cp("--link", &original, &data_directory.join(TEMPLATE0));
    }

    pub fn copy_folder(&self, from: &Path, to: &Path) {
        self.cp("--sparse=always", from, to);
    }

    fn cp(&self, option: &str, from: &Path, to: &Path) {
        let status =
            self.command("cp").args(["-R", option, "--preserve=mode"]).args([from, to]).status();
        assert!(status.expect("run cp").success(), "could not copy {}", from.display());
    }

    /// Compiles C into a shared library that the servers can load.
    pub fn build_library(&self, name: &str, source: &str) -> PathBuf {
        let folder = self.new_home(name).keep();
        let (file, library) = (folder.join("source.c"), folder.join(format!("{name}.so")));
        self.write(&file, source);
        let status =
            self.command("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &file]).status();
        assert!(status.expect("run cc").success(), "could not compile {name}");
        library
    }

    /// Writes a file that only the servers' user can read. A reader sees all of it or none.
    pub fn write(&self, path: &Path, content: &str) {
        let draft = path.with_extension("draft");
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)
            .expect("create a server's file");
        file.write_all(content.as_bytes()).expect("write a server's file");
        if let Some((user, group)) = self.owner {
            fchown(&file, Some(user), Some(group)).expect("give the file to the servers' user");
        }
        fs::rename(draft, path).expect("put a server's file in place");
    }
}
