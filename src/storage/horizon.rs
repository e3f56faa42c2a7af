//! Which round of the horizon this node's commits are in. Each holds a shared lock on its round.

use ring_core::maintenance::horizon::{Horizon, Standing};

use super::catalog;
use crate::pg::{self, os};

pub(super) fn pin() -> Horizon {
    loop {
        let horizon = catalog::current().cluster.horizon;
        pg::lock::share_round(horizon.round);
        // The next round may have begun, and found the lock free, just before it was taken.
        if catalog::current().cluster.horizon.round == horizon.round {
            return horizon;
        }
    }
}

pub(super) fn standing() -> Standing {
    let earlier = catalog::current().cluster.horizon.round.checked_sub(1);
    Standing {
        clock: os::wall_clock(),
        has_earlier_writes: earlier.is_some_and(pg::lock::round_is_shared),
    }
}
