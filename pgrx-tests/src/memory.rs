//! The private memory of the servers' processes, as Linux reports it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::cluster::Cluster;
use crate::processes::{self, postmaster};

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

fn largest_child(parents: &[u64]) -> u64 {
    let children = processes::children(parents);
    let peak = children.filter_map(|child| child.private_bytes()).max();
    peak.expect("a server process with RssAnon in its status")
}
