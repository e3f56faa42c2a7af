//! Writes the table `node`, whose one row holds this node's identity, the installed cluster state
//! and its Paxos acceptor. It is called through `Store`, and by `CREATE EXTENSION`.
//!
//! A change of placement first waits for the transactions that hold the old one, or they could
//! store copies on a node that is no longer their replica.

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use ring_core::cluster::state::State;
use ring_core::document::version::NodeId;
use ring_core::protocol::paxos::Acceptor;
use ring_core::stored::Stored;

use super::{Tables, catalog};
use crate::pg::lock::Mode;
use crate::pg::{self, spi};
use crate::runtime::error::{self, OrRaise};

/// Writes the first state, as `CREATE EXTENSION`'s last step.
pub fn found(_: &Tables, me: NodeId, state: &State) {
    let (state, acceptor) = (state.to_stored(), Acceptor::<State>::default().to_stored());
    spi::execute(
        "INSERT INTO ring_store.node VALUES ($1, $2, $3, $4)",
        (me.0 as i64, &state[..], &acceptor[..], pg::catalog::database()),
    );
}

pub(super) fn install(tables: &Tables, me: NodeId, state: &State) {
    let before = catalog::current();
    if (me, state.id, state.placement_epoch)
        != (before.cluster.me, before.cluster.id, before.cluster.placement_epoch)
    {
        pg::lock::table(before.node_table, Mode::Exclusive);
    }
    // On entering another cluster, the data directory counts as this node's own: a joining node
    // brings no data, and an operator who forces a new cluster accepts each disk as it is.
    if state.id != before.cluster.id {
        super::incarnation::directory::adopt(tables);
    }
    if state.member(me.fenced()).is_some() && me != before.cluster.me {
        error::new(
            ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "pg_ring fences this node, which was started from a backup or as a clone",
        )
        .hint("To make it a member again, call ring.join on it, with replace => its name.")
        .warn();
    }
    spi::execute(
        "UPDATE ring_store.node SET id = $1, state = $2, database = $3",
        (me.0 as i64, &state.to_stored()[..], pg::catalog::database()),
    );
    save_acceptor(tables, &Acceptor::default());
    let new = state.collections.iter().filter(|it| before.position_of(it.id).is_none());
    super::tables::register(tables, &Vec::from_iter(new));
    catalog::announce_change();
}

pub(super) fn acceptor(_: &Tables) -> Acceptor<State> {
    spi::query("SELECT acceptor FROM ring_store.node", (), |rows| {
        Acceptor::from_stored(&rows[0].get::<Vec<u8>>(1)).or_raise()
    })
}

pub(super) fn save_acceptor(_: &Tables, acceptor: &Acceptor<State>) {
    super::incarnation::commit_durably();
    spi::execute("UPDATE ring_store.node SET acceptor = $1", (&acceptor.to_stored()[..],));
}
