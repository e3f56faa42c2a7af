//! What repair, the sweeper and purge achieve at each size, and what they cost.
//!
//! Each size is loaded once, so the parts run in an order in which none spoils the next. While one
//! cluster is measured, the others have their maintenance at rest.

mod churn;
mod collection;
mod cost;
mod idle;
mod repair;
mod sweep;

use clap::error::ErrorKind;
use clap::{Args, ValueEnum};

use self::collection::{CHILDREN, Collection};
use crate::load::{FIELD_BYTES, FIELDS};
use crate::system::COPIES;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Documents in each cluster, in whole thousands.
    #[arg(long, value_delimiter = ',', default_value = "100000,1000000")]
    sizes: Vec<u32>,
    /// The parts to run, if not all.
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    #[command(flatten)]
    idle: idle::Options,
    #[command(flatten)]
    sweep: sweep::Options,
    #[command(flatten)]
    churn: churn::Options,
    #[command(flatten)]
    cost: cost::Options,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The bytes that it takes to repair 100 differences.
    Repair,
    /// The CPU use of nodes that have no clients.
    Idle,
    /// How soon a deleted parent's children are gone.
    Sweep,
    /// Disk use under steady inserts and deletes, at all sizes side by side.
    Churn,
    /// The rate of writes with maintenance and without.
    Cost,
}

type Figures = Vec<(&'static str, f64)>;

pub fn run(options: &Options) {
    let wants = |part| options.only.is_empty() || options.only.contains(&part);
    // One parent has to stay, for later writes to refer to.
    let least = CHILDREN * (1 + if wants(Part::Sweep) { options.sweep.parents.into() } else { 0 });
    if options.sizes.iter().any(|&size| size < least || !size.is_multiple_of(CHILDREN)) {
        let message = format!("each size must be a multiple of {CHILDREN}, and at least {least}\n");
        clap::Error::raw(ErrorKind::InvalidValue, message).exit();
    }
    println!(
        "Documents of {FIELDS} fields of {FIELD_BYTES} bytes, a number and a reference, on {COPIES} nodes at quorum.\n"
    );

    let (mut collections, mut columns) = (Vec::new(), Vec::new());
    for &size in &options.sizes {
        let (mut docs, mut figures) = (Collection::load(size), Figures::new());
        // First, since a routine pass that is under way would repair some of the differences.
        if wants(Part::Repair) {
            figures.extend(repair::measure(&docs));
        }
        if wants(Part::Idle) {
            figures.extend(idle::measure(&docs, &options.idle));
        }
        if wants(Part::Sweep) {
            figures.extend(sweep::measure(&mut docs, &options.sweep));
        }
        docs.rest();
        collections.push(docs);
        columns.push(figures);
    }
    if wants(Part::Churn) {
        let measured = churn::measure(&mut collections, &options.churn);
        columns.iter_mut().zip(measured).for_each(|(figures, more)| figures.extend(more));
    }
    // Last, since it changes the collection's size, or leaves free space that would hide growth.
    if wants(Part::Cost) {
        for (mut docs, figures) in collections.into_iter().zip(&mut columns) {
            figures.extend(cost::measure(&mut docs, &options.cost));
        }
    }
    print_table(&options.sizes, &columns);
}

fn print_table(sizes: &[u32], columns: &[Figures]) {
    let sizes: String = sizes.iter().map(|size| format!("{size:>12}")).collect();
    println!("\n{:<48}{sizes}", "documents");
    for (row, (label, _)) in columns[0].iter().enumerate() {
        let values: String = columns.iter().map(|each| format!("{:>12.2}", each[row].1)).collect();
        println!("{label:<48}{values}");
    }
    println!("\nEvery result was checked.");
}
