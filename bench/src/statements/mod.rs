//! One client's time for everyday statements, through each interface, over that on plain tables whose
//! primary has two synchronous standbys.

mod cases;
mod shop;

use std::io::{self, Write};
use std::time::Duration;

use clap::{Args, value_parser};
use pgrx_tests::tending::await_lease_on;
use pgrx_tests::{Cluster, Session, Sql};
use postgres::types::ToSql;
use postgres::{Client, Statement};

use self::cases::{CASES, Case, Kind};
use crate::report::median;
use crate::ring::Ring;
use crate::standbys::Standbys;
use crate::system::{self, COPIES};
use crate::timing::timed;

const ROUNDS: i64 = 5;
const ROUND: Duration = Duration::from_millis(40);
const MOST_CALLS_PER_ROUND: i64 = 200;
/// Enough for PostgreSQL to settle on a generic plan, if it is going to.
const WARM_UP_CALLS: i64 = 8;
const LEAST_SIZE: i64 = 2 * (ROUNDS + 2) * MOST_CALLS_PER_ROUND + 200;

#[derive(Args)]
pub struct Options {
    /// How many tracks the shop has, separated by commas.
    #[arg(long, value_delimiter = ',', default_values_t = [3503, 50_000],
          value_parser = value_parser!(u32).range(LEAST_SIZE..))]
    sizes: Vec<u32>,
    /// How many nodes hold the three copies, separated by commas.
    #[arg(long, value_delimiter = ',', default_values_t = [3, 5], value_parser = value_parser!(u8).range(3..=9))]
    nodes: Vec<u8>,
    /// Milliseconds added to each round trip between servers, separated by commas.
    #[arg(long, value_delimiter = ',', default_values_t = [0, 1])]
    delays: Vec<u8>,
    /// Only the statements whose names contain this.
    #[arg(long, default_value = "")]
    only: String,
}

#[derive(Clone, Copy)]
enum Interface {
    Prepared,
    Text,
}

pub fn run(options: &Options) {
    for &nodes in &options.nodes {
        for &size in &options.sizes {
            options
                .delays
                .iter()
                .for_each(|&delay| measure(nodes.into(), size, delay, &options.only));
        }
    }
    println!("\nQueries gave the same rows on both, and all tables ended alike.");
}

fn measure(nodes: usize, size: u32, delay_ms: u8, only: &str) {
    println!("\n{nodes} nodes, {size} tracks, {delay_ms} ms added to a round trip");
    let delay = (delay_ms > 0).then(|| Duration::from_millis(delay_ms.into()) / 2);
    let (builder, settings) = (Cluster::builder(nodes).without_proxies(), system::settings(1));
    let ring =
        Ring::start_empty(delay.into_iter().fold(builder, |it, by| it.distant(by)), &settings);
    let standbys = Standbys::start(COPIES, &settings, delay);
    let mut collections = Session::new(ring.client(0)).expect("begin a session");
    let mut tables = standbys.primary();
    shop::make_collections(&mut collections, size);
    shop::make_tables(&mut tables, size);
    ring.await_copies();
    ring.run_everywhere("VACUUM ANALYZE");
    standbys.run("VACUUM ANALYZE");

    let session = |node| Session::new(ring.client(node)).expect("begin a session");
    let (mut everywhere, mut lines) = (Vec::from_iter((0..nodes).map(session)), Vec::new());
    for case in CASES.iter().filter(|case| case.name.contains(only)) {
        // As in a cluster that has been in use for some seconds.
        for node in &mut everywhere {
            shop::tables().for_each(|name| await_lease_on(node, name));
        }
        let mut next = 0;
        for interface in interfaces(case) {
            let callers = [
                Caller::new(&mut collections, case.kind, case.on_collections, interface.0),
                Caller::new(&mut tables, case.kind, case.on_tables, interface.0),
            ];
            lines.push((compare(callers, &mut next), case, interface.1));
        }
    }
    for name in shop::tables() {
        let content = format!("SELECT count(*), sum(jsonb_hash(doc)) FROM {name}");
        assert_eq!(collections.show(&content), tables.show(&content), "{name}");
    }

    lines.sort_by(|one, other| other.0[0].total_cmp(&one.0[0]));
    println!("{:<38}{:>8}{:>12}{:>12}", "", "ratio", "pg_ring, ms", "tables, ms");
    let ceiling = if nodes == COPIES { 1.5 } else { 4.0 };
    for ([ratio, own, theirs], case, interface) in lines {
        let verdict = match case.kind {
            Kind::Query => {
                format!("   ≤ {ceiling} {}", if ratio <= ceiling { "met" } else { "MISSED" })
            }
            _ => String::new(),
        };
        println!("{:<28}{interface:<10}{ratio:>8.2}{own:>12.3}{theirs:>12.3}{verdict}", case.name);
    }
}

fn interfaces(case: &Case) -> &'static [(Interface, &'static str)] {
    match case.kind {
        Kind::CopyIn | Kind::CopyOut => &[(Interface::Prepared, "")],
        _ => &[(Interface::Prepared, "prepared"), (Interface::Text, "text")],
    }
}

/// The medians of the ratio and of each side's milliseconds. Both sides make the same calls, in turn.
fn compare(mut callers: [Caller; 2], next: &mut i64) -> [f64; 3] {
    if matches!(callers[0].kind, Kind::Query | Kind::Read) {
        let [own, theirs] = callers.each_mut().map(|it| it.client.show(&text(it.sql, *next)));
        assert_eq!(own, theirs, "{}", callers[0].sql);
    }
    let mut round = |calls: i64| {
        let numbers = *next..*next + calls;
        *next = numbers.end;
        callers.each_mut().map(|caller| {
            let ((), time) = timed(|| numbers.clone().for_each(|number| caller.call(number)));
            time.as_secs_f64() * 1000.0 / calls as f64
        })
    };
    let [own, _] = round(WARM_UP_CALLS);
    let calls = ((ROUND.as_millis() as f64 / own) as i64).clamp(1, MOST_CALLS_PER_ROUND);
    let rounds = Vec::from_iter((0..ROUNDS).map(|_| round(calls)));
    let figures: [fn(&[f64; 2]) -> f64; 3] = [|it| it[0] / it[1], |it| it[0], |it| it[1]];
    figures.map(|figure| median(rounds.iter().map(figure)))
}

fn text(sql: &str, number: i64) -> String {
    sql.replace("$1", &number.to_string())
}

struct Caller<'a> {
    client: &'a mut Client,
    kind: Kind,
    sql: &'static str,
    prepared: Option<Statement>,
}

impl<'a> Caller<'a> {
    fn new(client: &'a mut Client, kind: Kind, sql: &'static str, interface: Interface) -> Self {
        let prepared =
            matches!(interface, Interface::Prepared).then(|| client.prepare(sql).expect(sql));
        Self { client, kind, sql, prepared }
    }

    fn call(&mut self, number: i64) {
        let Self { client, sql, .. } = self;
        let Some(prepared) = &self.prepared else {
            return client.batch_execute(&text(sql, number)).expect(sql);
        };
        match self.kind {
            Kind::CopyIn => {
                let rows: String = (0..1000).map(|n| format!("{{\"track\": {n}}}\n")).collect();
                let mut copy = client.copy_in(prepared).expect(sql);
                copy.write_all(rows.as_bytes()).expect(sql);
                copy.finish().expect(sql);
            }
            Kind::CopyOut => {
                io::copy(&mut client.copy_out(prepared).expect(sql), &mut io::sink()).expect(sql);
            }
            _ => {
                let values: [&(dyn ToSql + Sync); 1] = [&number];
                client.execute(prepared, &values[..prepared.params().len()]).expect(sql);
            }
        }
    }
}
