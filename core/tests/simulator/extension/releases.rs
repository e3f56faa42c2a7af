//! Machines that run release 0.1.0, and what that release can read.
//!
//! Such a machine runs today's core, held to feature level 1. Like the release, it never greets,
//! and it answers a greeting with no offer. What it can read is stated here independently of the
//! core, and anything else that reaches it counts as a violation.

use bytes::Bytes;
use ring_core::cluster::feature_level::FeatureLevel;
use ring_core::cluster::state::{Cluster, State};
use ring_core::document::codec;
use ring_core::protocol::frame::{self, Offer};
use ring_core::protocol::message::{Envelope, Failure, Outcome, Reply, Request};
use ring_core::protocol::paxos::{Proposal, Vote};
use ring_core::stored::Stored;
use serde::Serialize;

use super::disk::Disk;
use crate::history::{CoveragePoint, Promise, Tick};
use crate::world::plan::Sabotage;
use crate::world::{Node, World};

/// How many variants of each message type release 0.1.0 has.
const REQUESTS: u8 = 25;
const REPLIES: u8 = 20;
const FAILURES: u8 = 8;

impl Node {
    pub fn is_old(&self) -> bool {
        self.release.get() == FeatureLevel::V1
    }
}

/// Gives release 0.1.0 to a machine that has yet to start.
pub fn install_old(world: &World, node: &Node) {
    node.release.set(FeatureLevel::V1);
    world.history().old_until.insert(node.name.clone(), Tick::MAX);
}

/// Upgrades a machine that is down.
pub fn install_new(world: &World, node: &Node) {
    if node.release.replace(FeatureLevel::NEWEST) != FeatureLevel::NEWEST {
        world.note(node.index, None, "is upgraded");
        world.history().old_until.insert(node.name.clone(), world.executor.serial());
    }
}

/// Another machine's disk comes with the release that can read it.
pub fn fit_to_disk(world: &World, node: &Node) {
    if node.is_old() && !is_unused(&node.disk.borrow()) && !can_open(&node.disk.borrow()) {
        install_new(world, node);
    }
}

pub fn open_disk(world: &World, node: &Node) {
    if !node.is_old() {
        return;
    }
    let mut disk = node.disk.borrow_mut();
    if is_unused(&disk) {
        let created = State { level: FeatureLevel::V1, ..disk.cluster.state.clone() };
        disk.cluster = Cluster::new(disk.cluster.me, created);
    }
    expect(world, node, "its disk", can_open(&disk));
}

fn is_unused(disk: &Disk) -> bool {
    disk.cluster.id.is_nil() && disk.cluster.epoch == 1
}

fn can_open(disk: &Disk) -> bool {
    disk.cluster.state.to_stored()[0] == 1 && disk.acceptor.to_stored()[0] == 1
}

/// The release's answer, if this is a greeting.
pub fn answer_without_offer(batch: &Bytes) -> Option<Bytes> {
    let offer = Offer::in_greeting(batch)?;
    Some(batch.slice(..batch.len() - codec::encode(&offer).len()))
}

/// Whether the machine makes no offer when it is greeted.
pub fn answers_as_old(world: &World, node: &Node) -> bool {
    (node.is_old() || world.is_sabotaged(Sabotage::NewNodesPassForOld))
        && !world.is_sabotaged(Sabotage::OldNodesPassForNew)
}

pub fn read_batch(world: &World, node: &Node, batch: &[u8]) {
    read(world, node, "a batch", batch, |item| {
        let Envelope { request, .. } = codec::decode(item).expect("a request decodes");
        variant(&request) < REQUESTS
            && match &request {
                Request::Install(state) | Request::RestartAlone(state) => knows(state),
                Request::Agree(it) => !matches!(&**it, Proposal::Accept(_, next) if !knows(next)),
                _ => true,
            }
    });
}

pub fn read_reply(world: &World, node: &Node, reply: &[u8]) {
    read(world, node, "a reply", reply, |item| {
        match codec::decode::<Outcome>(item).expect("an outcome decodes") {
            Ok(Reply::Hello { state, .. }) | Err(Failure::Ahead(state)) => knows(&state),
            Ok(Reply::Vote(vote)) => match *vote {
                Vote::Promised { accepted: Some((_, state)), .. } => knows(&state),
                _ => true,
            },
            Ok(reply) => variant(&reply) < REPLIES,
            Err(failure) => {
                if failure.to_string().contains("which this node cannot run") {
                    world.history().count(CoveragePoint::OldNodeRefused);
                }
                variant(&failure) < FAILURES
            }
        }
    });
}

fn read(world: &World, node: &Node, what: &str, bytes: &[u8], knows: impl Fn(&[u8]) -> bool) {
    let items = frame::items(bytes).expect("a frame decodes");
    expect(world, node, what, bytes[0] == 1 && items.into_iter().all(knows));
}

fn variant(value: &impl Serialize) -> u8 {
    codec::encode(value)[0]
}

/// Whether release 0.1.0 can read this state, whose encoding must begin with the length of its id.
fn knows(state: &State) -> bool {
    codec::encode(state)[0] == 16
}

fn expect(world: &World, node: &Node, what: &str, is_readable: bool) {
    if !is_readable {
        let what = format!("{} runs the earlier release, and cannot read {what}", node.name);
        world.broke(Promise::OldNodesUnderstand, None, what);
    }
}
