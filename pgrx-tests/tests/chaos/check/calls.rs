//! Every call ends, with a result or a documented error, enough succeed, and nothing dies by itself.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Breach, Violation};
use crate::history::{Call, History, Outcome};
use crate::workload::lists::IMPATIENT_APPEND;

/// Far more than any pause lasts, so only a call that hangs takes this long. No client rests in a
/// transaction, so that goes for one that waits for a lock too.
pub const HANG: Duration = Duration::from_secs(120);
/// Ours, and PostgreSQL's for a full disk. All but `40003` say that nothing was written.
const ERRORS: [&str; 7] = ["53000", "40003", "40001", "40P01", "55000", "P0002", "53100"];
/// The postmaster is gone, another process has died, or the disk is full. A commit that has sent its
/// writes reports any of those as in doubt.
const ENDINGS: [&str; 4] = ["57P01", "57P02", "53100", "40003"];
const MOST_CALLS_PER_SUCCESS: usize = 20;

/// In a server's log, around a fault that may end its processes.
pub const STRUCK: &str = "chaos: struck";
pub const RECOVERED: &str = "chaos: recovered";
pub const SERVER_ENDED: &str = "chaos: the server has ended";

pub fn check(history: &History) -> impl Iterator<Item = Violation> {
    history.calls.iter().filter_map(|call: &Call| {
        let breach = match &call.outcome {
            _ if call.ended - call.began > HANG => Breach::Hang,
            // No other call sets `lock_timeout`, and `ring.timeout` must not end a wait for a lock.
            Outcome::Failed(code, _) if code == "55P03" && call.kind == IMPATIENT_APPEND => {
                return None;
            }
            Outcome::Failed(code, _) if !ERRORS.contains(&code.as_str()) => Breach::UnexpectedError,
            Outcome::CutOff(Some(code)) if !ENDINGS.contains(&code.as_str()) => {
                Breach::UnexpectedError
            }
            _ => return None,
        };
        let what = format!("{} on {}: {:?}", call.kind, call.node, call.outcome);
        Some(Violation { witnesses: vec![call.began], ..Violation::of_run(breach, what) })
    })
}

pub fn progress(history: &History) -> Vec<Violation> {
    let mut kinds = BTreeMap::<&str, (usize, usize)>::new();
    for call in &history.calls {
        let (done, made) = kinds.entry(call.kind).or_default();
        (*done, *made) = (*done + usize::from(call.is_done()), *made + 1);
    }
    kinds.retain(|_, (done, made)| *done * MOST_CALLS_PER_SUCCESS < *made);
    let violation = |(kind, (done, made))| {
        Violation::of_run(Breach::NoProgress, format!("{done} of {made} calls of {kind} succeeded"))
    };
    kinds.into_iter().map(violation).collect()
}

/// The deaths in a log that no fault explains. A job exits with an error whenever it is cancelled.
pub fn crashes(node: char, log: &str) -> Vec<Violation> {
    let (mut is_struck, mut is_out_of_space) = (false, false);
    let is_crash = |line: &&str| {
        is_struck = (is_struck || line.contains(STRUCK)) && !line.contains(RECOVERED);
        is_out_of_space =
            is_struck && (is_out_of_space || line.contains("No space left on device"));
        match line.split_once("was terminated by signal ") {
            Some((_, signal)) if signal.starts_with("9:") => !is_struck,
            // PostgreSQL aborts on purpose when it cannot write its WAL.
            Some((_, signal)) => !(signal.starts_with("6:") && is_out_of_space),
            None if line.contains("exited with exit code") => {
                let is_job = line.contains("pg_ring index") || line.contains("pg_ring migration");
                !is_job && !is_out_of_space
            }
            None => line.contains(SERVER_ENDED) && !is_struck,
        }
    };
    let violation = |line| Violation::of_run(Breach::Crash, format!("on {node}: {line}"));
    log.lines().filter(is_crash).map(violation).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::script::{REGISTER, Script};
    use crate::history::Act::Write;

    fn call() -> Script {
        Script::on(REGISTER).then(Write(1))
    }

    #[test]
    fn an_internal_error_or_a_call_that_hangs_is_found() {
        assert_eq!(call().failing("53000").breaches(), []);
        assert_eq!(call().failing("XX000").breaches(), [Breach::UnexpectedError]);
        assert_eq!(call().taking(HANG).breaches(), [Breach::Hang]);
    }

    #[test]
    fn a_wait_for_a_lock_may_time_out_only_if_the_call_asked_for_that() {
        assert_eq!(call().failing("40P01").breaches(), []);
        assert_eq!(call().failing("55P03").breaches(), [Breach::UnexpectedError]);
        assert_eq!(call().of_kind(IMPATIENT_APPEND).failing("55P03").breaches(), []);
    }

    #[test]
    fn a_kind_of_call_that_always_fails_is_found() {
        assert_eq!(progress(&call().failing("53000").history).len(), 1);
        assert!(progress(&call().failing("53000").then(Write(2)).history).is_empty());
    }

    #[test]
    fn a_crash_is_told_from_a_kill_and_from_a_full_disk() {
        let count = |lines: &[&str]| crashes('a', &lines.join("\n")).len();
        let [aborted, killed, faulted] = &[6, 9, 11].map(|signal| {
            format!("LOG:  server process (PID 7) was terminated by signal {signal}: …")
        });
        let exited = "LOG:  background worker \"pg_ring link\" (PID 7) exited with exit code 1";
        let full = "PANIC:  could not write to file \"pg_wal/xlogtemp.7\": No space left on device";

        assert_eq!(count(&[STRUCK, killed, SERVER_ENDED, full, aborted, exited, RECOVERED]), 0);
        assert_eq!(count(&[STRUCK, aborted, exited, full, faulted]), 3);
        assert_eq!(count(&[STRUCK, full, RECOVERED, killed, SERVER_ENDED, aborted, exited]), 4);
    }
}
