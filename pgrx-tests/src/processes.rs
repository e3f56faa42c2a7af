//! The servers' processes and the machine, as Linux reports them.

use std::fs;
use std::time::Duration;

use crate::server::Server;

/// The unit of times in `/proc`, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);

pub struct Process {
    status: String,
}

impl Process {
    pub fn private_bytes(&self) -> Option<u64> {
        Some(self.number("RssAnon:")? * 1024)
    }

    pub fn id(&self) -> u64 {
        self.number("Pid:").expect("a process id in its status")
    }

    /// What `ps` shows, once the server has set it. Reading it may have to wait for the process.
    pub fn title(&self) -> Option<String> {
        let title = fs::read_to_string(format!("/proc/{}/cmdline", self.id())).ok()?;
        title.starts_with("postgres: ").then_some(title)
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
    let list = |id| fs::read_to_string(format!("/proc/{id}/task/{id}/children"));
    let lists: Vec<String> =
        parents.iter().map(|id| list(id).expect("list the children")).collect();
    // A process can end before it is read.
    let read = |id| fs::read_to_string(format!("/proc/{id}/status")).ok();
    let statuses: Vec<String> = lists.join(" ").split_whitespace().filter_map(read).collect();
    statuses.into_iter().map(|status| Process { status })
}

/// Of all the server's processes since its start, those that have ended included.
pub fn cpu_time(server: &Server) -> Duration {
    let postmaster = postmaster(server);
    loop {
        let before = ticks(postmaster).expect("read the postmaster's times");
        let of_children: u32 = children(&[postmaster]).filter_map(|child| ticks(child.id())).sum();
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

/// How long all cores together have been busy, with anything.
pub fn machine_time() -> Duration {
    const IDLE_COLUMNS: [usize; 2] = [3, 4];
    const COLUMNS_BEFORE_STOLEN_TIME: usize = 7;
    let stat = fs::read_to_string("/proc/stat").expect("read /proc/stat");
    let times = stat.split_whitespace().skip(1).take(COLUMNS_BEFORE_STOLEN_TIME).enumerate();
    let busy = times.filter(|(column, _)| !IDLE_COLUMNS.contains(column));
    TICK.mul_f64(busy.map(|(_, time)| time.parse::<f64>().expect("a count of ticks")).sum())
}
