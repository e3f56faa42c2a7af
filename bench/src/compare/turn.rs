//! One contender's turn, on fresh servers that are gone before the next. So none pays for another's
//! checkpoints, vacuums or catching up.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use indicatif::ProgressBar;
use pgrx_tests::processes::machine_time;

use super::Options;
use super::contender::Contender;
use super::results::{Case, Figures, Results};
use super::store::{Session, Store};
use super::workload::{Work, Workload};
use crate::load::Load;
use crate::timing::timed;

pub fn take(contender: Contender, options: &Options, results: &mut Results, bar: &ProgressBar) {
    bar.set_message(format!("{contender}: loading"));
    let (store, work) = (contender.start(), Work::new(contender.records(options.records)));
    let loading = load(&*store, &work);
    store.settle();

    let (mut sessions, mut stage) = (Vec::new(), Workload::Load);
    for case @ Case { clients, workload, .. } in options.cases(contender) {
        bar.set_message(format!("{contender}: {workload} with {clients}"));
        if stage != workload.stage() {
            match stage {
                Workload::Query => store.drop_index(),
                Workload::B => store.settle(),
                _ => {}
            }
            stage = workload.stage();
            if stage == Workload::Query {
                store.create_index();
            }
        }
        // New sessions fill their caches, and nodes may have yet to log in to each other.
        let measured = options.duration(clients);
        let warm_up = if sessions.len() < clients { measured } else { measured / 4 };
        // Those that a case has no use for would still cost the server something.
        sessions.truncate(clients);
        sessions.extend((sessions.len()..clients).map(|number| store.session(number)));
        let figures = match workload {
            Workload::Load => loading,
            _ => measure(&work, workload, &mut sessions, [warm_up, measured]),
        };
        results.add(case, figures);
        bar.inc(1);
    }
    bar.set_message(format!("{contender}: checking the copies"));
    work.check_hits();
    store.check_copies(work.documents.load(Relaxed));
}

fn load(store: &dyn Store, work: &Work) -> Figures {
    let (before, records) = (machine_time(), work.records.count as f64);
    let ((), time) = timed(|| store.load(&work.records));
    Figures {
        ops_per_second: records / time.as_secs_f64(),
        p50_ms: 0.0,
        p99_ms: 0.0,
        machine_us: (machine_time() - before).as_micros() as f64 / records,
    }
}

fn measure(
    work: &Work,
    workload: Workload,
    sessions: &mut [Box<dyn Session>],
    [warm_up, measured]: [Duration; 2],
) -> Figures {
    let mut clients =
        Vec::from_iter(sessions.iter_mut().map(|it| work.client(workload, &mut **it)));
    Load { warm_up, measured: Duration::ZERO }.run(&mut clients);
    let before = machine_time();
    let outcome = Load { warm_up: Duration::ZERO, measured }.run(&mut clients);
    assert!(outcome.answered > 0, "no call of {workload} ended in time: raise --seconds");
    let quantile_ms = |quantile| outcome.latencies_us.value_at_quantile(quantile) as f64 / 1000.0;
    Figures {
        ops_per_second: outcome.answered as f64 / measured.as_secs_f64(),
        p50_ms: quantile_ms(0.5),
        p99_ms: quantile_ms(0.99),
        machine_us: (machine_time() - before).as_micros() as f64 / outcome.calls as f64,
    }
}
