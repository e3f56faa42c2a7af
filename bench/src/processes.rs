//! The servers' processes, as Linux reports them.

use std::fs;
use std::time::Duration;

use pgrx_tests::Server;

/// The unit of times in `/proc`, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

pub struct Process {
    status: String,
}

impl Process {
    pub fn private_bytes(&self) -> Option<u64> {
        Some(self.number("RssAnon:")? * 1024)
    }

    fn number(&self, label: &str) -> Option<u64> {
        let value = self.status.lines().find_map(|line| line.strip_prefix(label))?;
        value.split_whitespace().next()?.parse().ok()
    }
}

pub fn postmaster(server: &Server) -> u64 {
    let lock_file = fs::read_to_string(server.data_directory().join("postmaster.pid"));
    let id = lock_file.expect("read postmaster.pid").lines().next().map(str::parse);
    id.and_then(Result::ok).expect("a process id in postmaster.pid")
}

pub fn children(parents: &[u64]) -> impl Iterator<Item = Process> {
    // Some entries are not processes, and a process can end before it is read.
    (fs::read_dir("/proc").expect("list the processes"))
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("status")).ok())
        .map(|status| Process { status })
        .filter(|process| process.number("PPid:").is_some_and(|parent| parents.contains(&parent)))
}

/// Of all the server's processes since its start, those that have ended included.
pub fn cpu_time(server: &Server) -> Duration {
    let postmaster = postmaster(server);
    loop {
        let before = ticks(postmaster).expect("read the postmaster's times");
        let of_children: u32 =
            children(&[postmaster]).filter_map(|child| ticks(child.number("Pid:")?)).sum();
        // A child that ends hands its time to the postmaster, and would be in neither figure.
        if ticks(postmaster) == Some(before) {
            return TICK * (before + of_children);
        }
    }
}

/// In user and kernel mode, of the process and of the children that it has reaped.
fn ticks(process: u64) -> Option<u32> {
    const FIELDS_BETWEEN_NAME_AND_TIMES: usize = 11;
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(FIELDS_BETWEEN_NAME_AND_TIMES).take(4);
    times.map(|time| time.parse::<u32>().ok()).sum()
}
