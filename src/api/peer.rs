//! What other nodes call.

use pgrx::pg_extern;

use crate::session::host;
use crate::{serve, store};

#[pg_extern]
fn serve(batch: &[u8]) -> Vec<u8> {
    store::open(|tables| host::run(async |host| serve::peer(host, tables, batch).await)).into()
}
