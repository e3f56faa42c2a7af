//! Builds a cluster for a test that needs other settings, or another starting point, than
//! [`Cluster::start`] gives.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::cluster::Cluster;
use crate::formed::Formed;
use crate::installation::INSTALLATION;
use crate::server::ServerOptions;
use crate::timers::{Timer, USUAL_PATIENCE};

/// Made by [`Cluster::builder`].
#[must_use]
pub struct ClusterBuilder {
    pub(crate) nodes: usize,
    pub(crate) joined: usize,
    pub(crate) options: ServerOptions,
    pub(crate) preload: bool,
    pub(crate) extension: bool,
    pub(crate) proxies: bool,
    pub(crate) delay: Option<Duration>,
    may_be_copied: bool,
    pub(crate) sites: Vec<String>,
    pub(crate) programs: Vec<(String, PathBuf)>,
}

impl ClusterBuilder {
    pub(crate) fn new(nodes: usize) -> Self {
        Self {
            nodes,
            joined: nodes,
            options: ServerOptions::default(),
            preload: true,
            extension: true,
            proxies: true,
            delay: None,
            may_be_copied: true,
            sites: Vec::new(),
            programs: Vec::new(),
        }
    }

    /// Adds a line to every node's `postgresql.conf`.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.options = self.options.setting(name, value);
        self
    }

    /// Sets a variable in every server's environment.
    pub fn environment(mut self, name: &str, value: &str) -> Self {
        self.options.environment.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Compiles this C code and preloads it into every server, so that its functions replace the
    /// system's functions of the same names.
    pub fn interposing(self, source: &str) -> Self {
        let library = INSTALLATION.build_library("interposer", source);
        self.environment("LD_PRELOAD", &library.to_string_lossy())
    }

    /// Allows [`Cluster::set_clock`].
    pub fn fake_clocks(mut self) -> Self {
        self.options.fake_clock = true;
        self
    }

    /// Gives each node in turn more arguments for its `init` or `join`, such as `dc => 'east'`.
    pub fn sites(mut self, sites: &[&str]) -> Self {
        self.sites = sites.iter().map(|&site| site.to_owned()).collect();
        self
    }

    /// Makes the node `name` run the installation of PostgreSQL whose programs are in `folder`.
    pub fn programs(mut self, name: &str, folder: &Path) -> Self {
        self.programs.push((name.to_owned(), folder.to_owned()));
        self
    }

    /// Only the first `count` nodes form the cluster. The rest are ready to join.
    pub fn joined(mut self, count: usize) -> Self {
        self.joined = count;
        self
    }

    /// Every node has the extension and lets peers log in, but none has called `init` or `join`.
    pub fn unjoined(self) -> Self {
        self.joined(0)
    }

    /// No node has run `CREATE EXTENSION`.
    pub fn without_extension(mut self) -> Self {
        self.extension = false;
        self.unjoined()
    }

    /// No node has loaded the library, or run `CREATE EXTENSION`.
    pub fn without_preload(mut self) -> Self {
        self.preload = false;
        self.without_extension()
    }

    /// Nodes dial each other directly: faster, but their network cannot be cut.
    pub fn without_proxies(mut self) -> Self {
        self.proxies = false;
        self
    }

    /// Traffic between nodes takes this long in each direction, and their network cannot be cut.
    pub fn distant(mut self, delay: Duration) -> Self {
        (self.proxies, self.delay) = (true, Some(delay));
        self
    }

    /// Makes the nodes join each other in this test, under its settings. By default a test gets a
    /// copy of a cluster that was formed earlier.
    pub fn formed_anew(mut self) -> Self {
        self.may_be_copied = false;
        self
    }

    pub(crate) fn options_of(&self, name: &str, passfile: &Path) -> ServerOptions {
        let mut options = self.options.clone();
        options.programs = self.programs.iter().find(|it| it.0 == name).map(|it| it.1.clone());
        if self.preload {
            // The proxy tells nodes apart by `application_name`, so the login must not be
            // encrypted.
            let conninfo = format!(
                "passfile='{}' application_name={name} sslmode=disable gssencmode=disable",
                passfile.display()
            );
            let defaults = [
                ("shared_preload_libraries".to_owned(), "pg_ring".to_owned()),
                ("ring.peer_conninfo".to_owned(), conninfo),
                (Timer::Patience.setting().to_owned(), USUAL_PATIENCE.to_string()),
            ];
            options.settings.splice(..0, defaults);
        }
        options
    }

    pub fn start(self) -> Cluster {
        if self.may_be_copied && self.extension && self.programs.is_empty() {
            Cluster::copy(&self, Formed::take(&self))
        } else {
            Cluster::form(&self)
        }
    }
}
