//! The figures of a round, and the table that shows them.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::load::{FIELD_BYTES, FIELDS, Load};

pub struct Figures {
    pub ops_per_second: f64,
    p50_ms: f64,
    p99_ms: f64,
    /// How long the third copy went on after the load. A long time means a rate that cannot last.
    catch_up_seconds: f64,
}

impl Figures {
    pub fn new(latencies_us: &Histogram<u64>, measured: Duration, catch_up: Duration) -> Self {
        let quantile_ms = |quantile| latencies_us.value_at_quantile(quantile) as f64 / 1000.0;
        Self {
            ops_per_second: latencies_us.len() as f64 / measured.as_secs_f64(),
            p50_ms: quantile_ms(0.5),
            p99_ms: quantile_ms(0.99),
            catch_up_seconds: catch_up.as_secs_f64(),
        }
    }

    /// The median of each figure by itself.
    pub fn median(rounds: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| median(rounds.iter().map(figure));
        Self {
            ops_per_second: median(|round| round.ops_per_second),
            p50_ms: median(|round| round.p50_ms),
            p99_ms: median(|round| round.p99_ms),
            catch_up_seconds: median(|round| round.catch_up_seconds),
        }
    }

    pub fn print(&self, round: &str, system: &str) {
        println!(
            "{round:<10}{system:<17}{:>8.0}{:>9.2}{:>9.2}{:>12.2}",
            self.ops_per_second, self.p50_ms, self.p99_ms, self.catch_up_seconds
        );
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

pub fn megabytes(bytes: f64) -> f64 {
    bytes / f64::from(1 << 20)
}

pub fn print_header(load: &Load) {
    println!(
        "{} clients insert documents of {FIELDS} fields of {FIELD_BYTES} bytes, for {:?} after {:?} of warm-up.\n",
        load.clients, load.measured, load.warm_up
    );
    println!("{:27}{:>8}{:>9}{:>9}{:>12}", "", "ops/s", "p50 ms", "p99 ms", "catch-up s");
}
