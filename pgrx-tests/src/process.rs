//! Signals a postmaster and its children as one, for `Server`.
//!
//! Each child leads a session of its own, so there is no process group to signal, and the children
//! are looked up in `/proc`.

use std::fs;
use std::process::{Child, Command};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::wait::{eventually, poll};

const EXIT_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Postmaster(Child);

impl Postmaster {
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().expect("run postgres"))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }

    /// Stops every process, and returns the children.
    pub fn freeze(&mut self) -> Vec<u32> {
        // The postmaster goes first, so that it starts no child that the list would miss.
        self.signal(Signal::SIGSTOP);
        eventually("the postmaster is frozen", || is_halted(self.id()));
        let children = self.children();
        signal_each(&children, Signal::SIGSTOP);
        eventually("its children are frozen", || children.iter().copied().all(is_halted));
        children
    }

    pub fn freeze_child(&mut self, child: u32) {
        assert!(self.children().contains(&child), "process {child} is not this server's");
        signal_each(&[child], Signal::SIGSTOP);
        eventually("the process is frozen", || is_halted(child));
    }

    pub fn thaw(&mut self) {
        signal_each(&self.children(), Signal::SIGCONT);
        self.signal(Signal::SIGCONT);
    }

    /// Ends every process, with no chance for one to react to the death of another.
    pub fn kill(&mut self) {
        if self.has_exited() {
            return;
        }
        let children = self.freeze();
        signal_each(&children, Signal::SIGKILL);
        // A new postmaster refuses to start while any of them holds the old shared memory.
        eventually("its children are dead", || children.iter().copied().all(is_dead));
        self.signal(Signal::SIGKILL);
        self.0.wait().expect("sweep_due the postmaster");
    }

    /// Ends the postmaster alone. Returns the children that did not then exit by themselves.
    pub fn kill_alone(&mut self) -> Vec<u32> {
        self.signal(Signal::SIGSTOP);
        eventually("the postmaster is frozen", || is_halted(self.id()));
        let mut orphans = self.children();
        self.signal(Signal::SIGKILL);
        self.0.wait().expect("sweep_due the postmaster");
        poll(EXIT_LIMIT, || {
            orphans.retain(|&orphan| !is_dead(orphan));
            orphans.is_empty()
        });
        // Kill the rest now, since without their parent nothing could find them later.
        signal_each(&orphans, Signal::SIGKILL);
        orphans
    }

    /// Asks for one of PostgreSQL's kinds of shutdown, and returns whether it ended in time.
    pub fn shut_down(&mut self, signal: Signal) -> bool {
        self.signal(signal);
        self.thaw();
        poll(EXIT_LIMIT, || self.has_exited())
    }

    fn signal(&mut self, signal: Signal) {
        // Once the postmaster is reaped, its process id may belong to another program.
        if !self.has_exited() {
            signal_each(&[self.id()], signal);
        }
    }

    fn children(&mut self) -> Vec<u32> {
        if self.has_exited() {
            return Vec::new();
        }
        fs::read_dir("/proc")
            .expect("list processes")
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(|&process| status(process).is_some_and(|status| status.parent == self.id()))
            .collect()
    }
}

fn signal_each(processes: &[u32], signal: Signal) {
    for process in processes {
        // It may have exited since it was listed.
        let _ = kill(Pid::from_raw(process.cast_signed()), signal);
    }
}

struct Status {
    state: char,
    parent: u32,
}

fn status(process: u32) -> Option<Status> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let (_name, rest) = stat.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    Some(Status { state: fields.next()?.parse().ok()?, parent: fields.next()?.parse().ok()? })
}

fn is_dead(process: u32) -> bool {
    status(process).is_none_or(|status| status.state == 'Z')
}

fn is_halted(process: u32) -> bool {
    status(process).is_none_or(|status| matches!(status.state, 'T' | 'Z'))
}
