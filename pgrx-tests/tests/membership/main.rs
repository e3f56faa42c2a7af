//! Clusters that grow, shrink and are repaired while they hold documents, on real servers.
//!
//! Unless a test says otherwise `docs` has three copies, the level is `quorum`, and no routine repair
//! runs that could make up for what a change of placement has missed.

mod calls;
mod copies;
mod fencing;
mod forcing;
mod gossip;
mod hold;
mod jobs;
mod load;
mod races;
mod rejoining;
mod removal;
mod resizing;
mod sites;
mod stalls;
mod support;
