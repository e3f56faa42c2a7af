//! Scripted races between `put_if` calls that random runs seldom reach.

use std::pin::pin;
use std::time::Duration;

use ring_core::cluster::error::Error;
use ring_core::cluster::quorum::Level;
use ring_core::maintenance::{Pace, purge};
use ring_core::ports::host::Host;
use ring_core::ports::task_store::TaskStore;

use super::{content, value_of};
use crate::extension::server::{Backend, Server};
use crate::faults::halt;
use crate::scripts::three_nodes::{ThreeNodes, begin, on_three_nodes, on_three_old_nodes};
use crate::users::calls::{self, Calls, Trace};

#[test]
fn of_many_who_claim_one_document_exactly_one_wins_with_a_node_down_too() {
    for seed in 0..10 {
        let script = async move |stage: &ThreeNodes| {
            let (id, nodes_up) = (stage.id(1), 2 + seed % 2);
            if nodes_up == 2 {
                halt(&stage.world, 2);
            }
            let claim = |number: u64| {
                let world = stage.world.clone();
                let put_if =
                    async move |calls: &mut Calls| calls.put_if(id, &content(number), None).await;
                let node = (number % nodes_up) as usize;
                let claim = async move { calls::transact(&world, node, Level::One, put_if).await };
                (number, stage.world.executor.spawn(None, claim))
            };
            let mut unrefused = Vec::new();
            for (number, claim) in Vec::from_iter((0..12).map(claim)) {
                let ending = claim.join().await.unwrap();
                unrefused.extend((!ending.condition_failed()).then_some(number));
            }
            let holder = value_of(stage.get(0, Level::Quorum, id).await.as_ref());
            assert_eq!(unrefused, [holder.unwrap()], "seed {seed}");
            Server::start(&stage.world, 2);
        };
        on_three_nodes(seed, script);
        on_three_old_nodes(seed, script);
    }
}

/// The contender reads a quorum that lacks the winner, and stalls while a purge spreads the winner
/// and goes on to its votes.
#[test]
fn a_winner_in_doubt_is_not_forgotten_between_a_contenders_read_and_its_ballot() {
    for (holder, contender) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        on_three_old_nodes(0, async move |stage| {
            let id = stage.id(1);
            stage
                .leave_in_doubt(holder, id, async move |calls| {
                    calls.put_if(id, &content(1), None).await.unwrap()
                })
                .await;
            let last_round = stage.round_on(contender) + 2;
            let purge = async |host: Backend| {
                let votes = host.cluster().collections[1].id;
                purge::run(&host, &[votes], host.server.policy(), Pace::AT_ONCE).await.unwrap()
            };
            let purger = stage.clone();
            let purge =
                stage.world.executor.spawn(None, async move { purger.on(holder, purge).await });
            stage
                .until("the purge takes two rounds", || stage.round_on(contender) == last_round)
                .await;

            let contend = async move |host: Backend| {
                let (world, trace) = (host.server.world.clone(), Trace::default());
                let mut calls = Calls::begin(host, Level::Quorum);
                calls.put_if(id, &content(2), None).await.unwrap();
                let mut commit = pin!(calls.commit(&trace));
                begin(commit.as_mut()).await;
                world.await_purge(Duration::from_millis(300)).await;
                commit.await
            };
            let outcome = stage.on(contender, contend).await;
            assert!(
                matches!(outcome, Err(Error::ConditionFailed { .. })),
                "both have won: {outcome:?}"
            );
            purge.join().await;
            assert_eq!(value_of(stage.get(0, Level::All, id).await.as_ref()), Some(1));
        });
    }
}

/// The votes still name the put, which a contender would write again if it found no trace of it.
#[test]
fn a_winner_that_was_deleted_plainly_does_not_come_back_after_a_purge() {
    on_three_old_nodes(0, async |stage| {
        let id = stage.id(1);
        let claim =
            |number| async move |calls: &mut Calls| calls.put_if(id, &content(number), None).await;
        stage.commit(0, Level::All, claim(1)).await;
        stage.delete(id).await;
        let purge = async move |host: Backend| {
            purge::run(&host, &[id.0], host.server.policy(), Pace::AT_ONCE).await.unwrap()
        };
        stage.on(1, purge).await;
        stage.commit(2, Level::Quorum, claim(2)).await;
        assert_eq!(value_of(stage.get(0, Level::All, id).await.as_ref()), Some(2));
    });
}
