//! One client of the load. It asks one node, whatever that node is going through.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pgrx_tests::{Cluster, Session, sqlstate};
use postgres::{Error, NoTls};

use super::load::{COUNTER, Load};
use super::refusal::UNLOGGED;
use super::register::{Request, has_written_nothing};

/// Between requests, so that the load leaves a small machine to the other tests.
const PAUSE: Duration = Duration::from_millis(20);
/// Too few nodes, a node that awaits its update, an unknown outcome, and a server that stops or starts.
const CLEAR_FAILURES: [&str; 5] = ["53000", "55000", "40003", "57P01", "57P03"];

pub fn run(
    cluster: &Cluster,
    name: &'static str,
    load: &Load,
    mut choices: Rng,
    stop: &AtomicBool,
) {
    let _report = ReportPanic(load);
    let (mut session, mut deck) = (None, Vec::new());
    while !stop.load(SeqCst) {
        thread::sleep(PAUSE);
        if deck.is_empty() {
            deck = Request::ALL.to_vec();
            choices.shuffle(&mut deck);
        }
        let began = Instant::now();
        let request = deck.pop().expect("it was just filled");
        let result = match &mut session {
            None => connect(cluster, name).map(|it| session = Some(it)).map(|()| false),
            Some(node) if request == Request::Count => count(node, load).map(|()| true),
            Some(node) => use_register(node, request, load, &mut choices),
        };

        let mut state = load.state();
        match &result {
            Ok(true) => _ = state.successes.insert((name, request), began),
            Ok(false) => {}
            Err(error) => {
                let must_serve = state.must_serve_since.get(name).is_some_and(|&it| it < began);
                assert!(!must_serve, "{name} has a quorum, and {request:?} failed: {error:?}");
                let is_clear = sqlstate(&result).is_none_or(|it| CLEAR_FAILURES.contains(&it));
                assert!(is_clear, "{request:?} through {name}: {error:?}");
                let hint = error.as_db_error().and_then(|it| it.hint()).unwrap_or_default();
                if hint.contains("ALTER EXTENSION pg_ring UPDATE") {
                    *state.refusals.entry(name).or_default() += 1;
                }
                // A session that was refused stays, and must be served after the update.
                if sqlstate(&result).is_none_or(|it| it.starts_with("57P")) {
                    session = None;
                }
            }
        }
    }
}

fn connect(cluster: &Cluster, name: &str) -> Result<Session, Error> {
    let mut session = Session::new(cluster.server(name).config().connect(NoTls)?)?.on("load");
    session.batch_execute(UNLOGGED)?;
    Ok(session)
}

/// False if no register is free that takes this request.
fn use_register(
    node: &mut Session,
    request: Request,
    load: &Load,
    choices: &mut Rng,
) -> Result<bool, Error> {
    let mut state = load.state();
    choices.shuffle(&mut state.free);
    // A put goes to a register with no document, if there is one, or the deletes would empty them all.
    if request == Request::Put {
        state.free.sort_by_key(|it| it.doc.is_some());
    }
    let Some(at) = state.free.iter().position(|it| it.takes(request)) else { return Ok(false) };
    let (mut register, n) = (state.free.swap_remove(at), state.new_number());
    drop(state);

    let result = register.make(request, n, node);
    let stays_deleted = request == Request::Delete && register.doc.is_none() && choices.bool();
    if stays_deleted || register.attempted != register.doc {
        load.state().retire(register);
    } else {
        load.state().free.push(register);
    }
    result.map(|()| true)
}

/// Increments the shared counter, and must then read all increments that were acknowledged before.
fn count(node: &mut Session, load: &Load) -> Result<(), Error> {
    let result = node
        .batch_execute(&format!("SELECT ring.increment('load', '{COUNTER:032x}'::uuid, 'hits')"));
    let mut state = load.state();
    state.acknowledged += u64::from(result.is_ok());
    state.in_doubt += u64::from(result.is_err() && !has_written_nothing(&result));
    let least = state.acknowledged;
    drop(state);
    result?;

    let found = node.get(COUNTER)?.expect("the counter exists")["hits"].as_u64().unwrap();
    assert!(found >= least, "the counter is at {found} after {least} increments");
    Ok(())
}

/// Lets the test's own thread fail at once, which would otherwise wait for this client.
struct ReportPanic<'a>(&'a Load);

impl Drop for ReportPanic<'_> {
    fn drop(&mut self) {
        self.0.state().has_failed |= thread::panicking();
    }
}
