//! The private memory of the servers' processes, as Linux reports it.

use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pgrx_tests::{Cluster, Server};

/// The kernel's own high-water mark counts shared buffers too, so the peak has to be sampled.
pub const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);

/// Returns the result of `work`, and the most bytes that any one server process held meanwhile.
pub fn peak_during<T>(cluster: &Cluster, work: impl FnOnce() -> T) -> (T, u64) {
    let postmasters: Vec<u64> =
        cluster.names().into_iter().map(|name| postmaster(cluster.server(name))).collect();
    thread::scope(|scope| {
        // A channel, since it also closes if `work` panics.
        let (working, ended) = mpsc::channel::<()>();
        let sampler = scope.spawn(move || {
            let mut peak = largest_child(&postmasters);
            while ended.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(largest_child(&postmasters));
            }
            peak
        });
        let result = work();
        drop(working);
        (result, sampler.join().expect("sample the servers' memory"))
    })
}

fn postmaster(server: &Server) -> u64 {
    let lock_file = fs::read_to_string(server.data_directory().join("postmaster.pid"));
    let id = lock_file.expect("read postmaster.pid").lines().next().map(str::parse);
    id.and_then(Result::ok).expect("a process id in postmaster.pid")
}

fn largest_child(parents: &[u64]) -> u64 {
    // Some entries are not processes, and a process can end before it is read.
    let kilobytes = (fs::read_dir("/proc").expect("list the processes"))
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("status")).ok())
        .filter(|status| number(status, "PPid:").is_some_and(|parent| parents.contains(&parent)))
        .filter_map(|status| number(&status, "RssAnon:"))
        .max();
    kilobytes.expect("a server process with RssAnon in its status") * 1024
}

fn number(status: &str, label: &str) -> Option<u64> {
    let value = status.lines().find_map(|line| line.strip_prefix(label))?;
    value.split_whitespace().next()?.parse().ok()
}
