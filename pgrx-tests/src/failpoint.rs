//! Lets a test hold a server's processes at a named point of the extension, or make them fail
//! there.
//!
//! A failpoint is set for as long as its folder exists, and each process that arrives leaves a file
//! in it. `src/runtime/testing.rs` is the extension's side, and CONTRIBUTING.md lists the points.

use std::fs;
use std::path::PathBuf;

use crate::cluster::Cluster;
use crate::installation::INSTALLATION;
use crate::wait::eventually;

/// Dropping it clears the failpoint, and lets the held processes go on.
#[must_use]
pub struct Failpoint(PathBuf);

impl Cluster {
    /// Makes every process of the node that reaches `point` wait there. This can be set while the
    /// node is down.
    pub fn hold_at(&self, name: &str, point: &str) -> Failpoint {
        Failpoint::set(self.server(name).failpoints().join(format!("hold-{point}")))
    }

    /// Every process of that node which comes to the point raises an error there.
    pub fn fail_at(&self, name: &str, point: &str) -> Failpoint {
        Failpoint::set(self.server(name).failpoints().join(format!("fail-{point}")))
    }
}

impl Failpoint {
    fn set(folder: PathBuf) -> Self {
        // Create the folder elsewhere and rename it, so that no process finds it before the
        // servers' user may write in it.
        let draft = INSTALLATION.new_home("failpoint").keep();
        assert!(!folder.exists(), "{} is already set", folder.display());
        fs::rename(draft, &folder).expect("set a failpoint");
        Self(folder)
    }

    /// The id of a process that has come to the point.
    pub fn arrival(&self) -> Option<u32> {
        let mut files = fs::read_dir(&self.0).expect("read a failpoint").flatten();
        files.find_map(|file| file.file_name().to_str()?.parse().ok())
    }

    #[track_caller]
    pub fn await_arrival(&self) -> u32 {
        eventually(&format!("a process comes to {}", self.0.display()), || {
            self.arrival().is_some()
        });
        self.arrival().expect("arrivals stay")
    }

    pub fn release(self) {}
}

impl Drop for Failpoint {
    fn drop(&mut self) {
        // Rename the folder rather than delete it, since a process may be adding a file.
        let cleared = INSTALLATION.new_home("failpoint");
        // Its server, and the folder with it, may be gone already.
        let _ = fs::rename(&self.0, cleared.path());
    }
}
