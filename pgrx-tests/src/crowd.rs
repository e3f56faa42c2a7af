//! Background clients for tests, which go on making requests while their nodes fail and come back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use postgres::{Error, NoTls};

use crate::{Cluster, Session, eventually, has_lost_locks, sqlstate};

impl Cluster {
    /// For as long as `meanwhile` runs, a client on each of `nodes` repeats `request`, which is
    /// given that node's name. Any error but `53000`, `40003`, lost locks and a lost connection
    /// fails the test.
    pub fn with_clients(
        &self,
        nodes: &[&str],
        request: impl Fn(&str, &mut Session) -> Result<(), Error> + Sync,
        meanwhile: impl FnOnce(),
    ) {
        let stop = AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = StopOnDrop(&stop);
            for name in nodes {
                scope.spawn(|| self.run_client(name, &request, &stop));
            }
            meanwhile();
        });
    }

    fn run_client(
        &self,
        name: &str,
        request: impl Fn(&str, &mut Session) -> Result<(), Error>,
        stop: &AtomicBool,
    ) {
        while !stop.load(SeqCst) {
            let mut connected = None;
            eventually(&format!("{name} is back"), || {
                connected = self.connect(name).ok();
                connected.is_some() || stop.load(SeqCst)
            });
            let Some(mut session) = connected else { return };
            while !stop.load(SeqCst) {
                let result = request(name, &mut session);
                match (sqlstate(&result), &result) {
                    (None, Ok(())) | (Some("53000" | "40003"), _) => {}
                    _ if has_lost_locks(&result) => {}
                    // The server was killed.
                    (None, Err(_)) => break,
                    (Some(_), _) => panic!("on {name}: {result:?}"),
                }
            }
        }
    }

    fn connect(&self, name: &str) -> Result<Session, Error> {
        let mut session = Session::new(self.server(name).config().connect(NoTls)?)?;
        // Short enough for some writes to end in doubt.
        session.batch_execute("SET ring.timeout = '300ms'")?;
        Ok(session)
    }
}

/// Sets a stop flag when dropped, so that client threads end even if the test panics.
pub struct StopOnDrop<'a>(pub &'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
