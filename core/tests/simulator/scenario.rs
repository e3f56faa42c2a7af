//! One run: form a cluster, use it under faults, leave it alone, and check.

use std::rc::Rc;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::document::clock::MAX_SKEW_MICROS;
use ring_core::document::version::Micros;
use ring_core::ports::host::Host;

use crate::checks;
use crate::extension::disk::Disk;
use crate::extension::server::{Backend, Server};
use crate::faults::{self, LONGEST_OUTAGE_MILLIS, losses};
use crate::history::{CoveragePoint, Promise};
use crate::scripts::suspicion::suspects_of;
use crate::users::statements::Session;
use crate::users::{client, maintenance_user, mover, operator};
use crate::world::plan::Sabotage;
use crate::world::{Node, World};

const LONGEST_FORMING: Duration = Duration::from_secs(30);
/// Longer than any operation's own deadlines add up to.
const LONGEST_OPERATION: Duration = Duration::from_secs(120);
/// Gossip tries one peer in trouble each round.
const LONGEST_SUSPICION: Duration = Duration::from_secs(20);
const MANAGERS: usize = 3;
const MOVERS: usize = 2;
const MAINTENANCE_USERS: usize = 2;
/// Each link of a chain of references may wait for a slow pass, a grace period and the GC
/// watermark.
const LONGEST_TIDYING: Duration = Duration::from_secs(300);

pub fn run(seed: u64, sabotage: Option<Sabotage>) -> Rc<World> {
    let world = World::new(seed, sabotage);
    world.run(direct(world.clone()));
    checks::history(&world.plan, &mut world.history());
    world
}

pub async fn direct(world: Rc<World>) {
    if !endure(&world, || client::run(world.clone())).await {
        return;
    }
    checks::disks::survived(&world);
    if let Some(node) = world.any_member() {
        let mut served = world.session(node, serves_everything).await;
        // A node rightly refuses to judge expiries while clocks are far apart, until they are set.
        if matches!(served, Some(Err(Some(Error::ClockSkewed)))) && clocks_are_far_apart(&world) {
            faults::correct_clocks(&world);
            world.executor.sleep(LONGEST_SUSPICION).await;
            served = world.session(node, serves_everything).await;
        }
        if !matches!(served, Some(Ok(()))) {
            world.broke(Promise::Convergence, None, "a healthy cluster fails requests".into());
        }
    }
    suspicions_end(&world).await;
    // A clock that stands or lags holds purges and grace periods back, as it should.
    if !world.plan.bad_clocks && world.plan.sabotage.is_none() {
        tidy_up(&world).await;
    }
}

/// Forms a cluster, runs such clients under faults, and returns whether it then converged.
pub async fn endure<F: Future<Output = ()> + 'static>(
    world: &Rc<World>,
    client: impl Fn() -> F,
) -> bool {
    let world = world.clone();
    let (plan, executor) = (&world.plan, &world.executor);
    let mut users = Vec::new();
    for node in 0..world.nodes.len() {
        Server::start(&world, node);
        users.push(executor.spawn(None, settle(world.clone(), node)));
    }
    users.extend((0..MANAGERS).map(|_| executor.spawn(None, operator::manage(world.clone()))));
    if plan.faults_while_forming {
        faults::start(&world);
    }
    let is_formed =
        || world.members().any(|node| node.cluster().members.len() >= plan.members_before_clients);
    await_condition(&world, Duration::from_millis(10), LONGEST_FORMING, is_formed).await;

    users.extend((0..plan.clients).map(|_| executor.spawn(None, client())));
    users.extend(
        (0..MAINTENANCE_USERS).map(|_| executor.spawn(None, maintenance_user::run(world.clone()))),
    );
    if plan.changes {
        users.extend((0..MOVERS).map(|_| executor.spawn(None, mover::run(world.clone()))));
    }
    let losses = plan.loses_nodes.then(|| executor.spawn(None, losses::run(world.clone())));
    faults::start(&world);
    executor.sleep(plan.busy_time()).await;
    world.users_have_left.set(true);
    let deadline = executor.now() + LONGEST_OPERATION;
    for user in users {
        if executor.before(deadline, user.join()).await.is_none() {
            world.broke(Promise::Progress, None, "an operation hangs".into());
            return false;
        }
    }

    faults::stop(&world);
    if let Some(losses) = losses
        && executor.before(executor.now() + LONGEST_OPERATION, losses.join()).await.is_none()
    {
        world.broke(Promise::Convergence, None, "a lost node cannot be removed".into());
        return false;
    }
    let last_echo = Duration::from_millis(plan.latest_message_millis.max(LONGEST_OUTAGE_MILLIS));
    executor.sleep(last_echo).await;
    for node in world.members().filter(|node| checks::disks::is_stranded(&world, node)) {
        world.note(node.index, None, "is stranded, and its operator wipes it");
        faults::swap_disk(&world, node, Disk::blank());
    }
    let has_converged = || checks::disks::divergence(&world).is_none();
    await_condition(&world, Duration::from_secs(1), plan.time_to_converge(), has_converged).await;
    if let Some((document, what)) = checks::disks::divergence(&world) {
        world.broke(Promise::Convergence, document, what);
        return false;
    }
    locks_are_freed(&world).await;
    true
}

pub async fn locks_are_freed(world: &World) {
    let deadline = world.executor.now() + LONGEST_SUSPICION;
    while let Some(what) = checks::ledgers::any_lock(world).await {
        if world.executor.now() >= deadline {
            return world.broke(Promise::LocksAreFreed, None, what);
        }
        world.executor.sleep(Duration::from_millis(500)).await;
    }
}

/// Checks that no healthy member stays suspected, since a suspected node gets its writes late.
async fn suspicions_end(world: &World) {
    let suspects_nobody = |node: &Node| suspects_of(world, node.index) == Some(Vec::new());
    let is_over = || world.members().all(suspects_nobody);
    await_condition(world, Duration::from_millis(100), LONGEST_SUSPICION, is_over).await;
    if !is_over() {
        world.broke(Promise::Convergence, None, "a healthy member stays a suspect".into());
    }
}

async fn settle(world: Rc<World>, node: usize) {
    if node < world.plan.nodes {
        operator::enrol(world.clone(), node).await;
    }
    if world.plan.changes {
        await_condition(&world, Duration::from_secs(1), LONGEST_FORMING, || {
            !world.history().documents.is_empty()
        })
        .await;
        mover::readmit(world, node).await;
    }
}

/// For a script: starts every machine, and has all but the spares join.
pub async fn form(world: &Rc<World>) {
    (0..world.nodes.len()).for_each(|node| Server::start(world, node));
    for node in 0..world.plan.nodes {
        operator::enrol(world.clone(), node).await;
        await_no_change(world).await;
    }
}

pub async fn await_no_change(world: &World) {
    let is_over = || world.members().all(|node| node.cluster().change.is_none());
    await_condition(world, Duration::from_millis(100), LONGEST_OPERATION, is_over).await;
    assert!(is_over(), "a change never ends");
}

pub async fn tidy_up(world: &World) {
    locks_are_freed(world).await;
    let is_tidy =
        || checks::leftovers::find(world).is_none() && checks::disks::divergence(world).is_none();
    await_condition(world, Duration::from_secs(1), LONGEST_TIDYING, is_tidy).await;
    if let Some((promise, document, what)) = checks::leftovers::find(world) {
        return world.broke(promise, Some(document), what);
    }
    if let Some((document, what)) = checks::disks::divergence(world) {
        return world.broke(Promise::Convergence, document, what);
    }
    checks::disks::survived(world);
    world.history().count(CoveragePoint::LeftTidy);
}

pub async fn await_condition(
    world: &World,
    step: Duration,
    limit: Duration,
    holds: impl Fn() -> bool,
) {
    let deadline = world.executor.now() + limit;
    while !holds() && world.executor.now() < deadline {
        world.executor.sleep(step).await;
    }
}

fn clocks_are_far_apart(world: &World) -> bool {
    // Gossip takes a peer's clock to have run since its last reading, which a frozen one has not.
    const STALENESS: Micros = 5_000_000;
    let times = || world.members().map(|node| world.wall_time(node.index));
    times().any(|one| times().any(|other| one.abs_diff(other) > MAX_SKEW_MICROS - STALENESS))
}

/// The error is that of the last try's scan, or `None` if only the wait for outboxes failed.
async fn serves_everything(host: Backend) -> Result<(), Option<Error>> {
    // A connection from before its peer's restart fails once, and that is no fault of the core.
    const TRIES: usize = 10;
    let session = Session::begin(&host, Level::All);
    let mut served = Err(None);
    for _ in 0..TRIES {
        served = if operator::await_sync(&host).await { Ok(()) } else { Err(None) };
        for collection in host.cluster().users_collections() {
            if let Err(error) = session.scan(collection.id, 2, None).await {
                served = Err(Some(error));
            }
        }
        if served.is_ok() {
            break;
        }
    }
    served
}
