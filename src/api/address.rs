//! Parses the addresses that users give to the functions in `cluster`: libpq connection strings
//! with only a host, a port and a database.
//!
//! An address goes into the cluster state and is shown in `ring.nodes`, so it must hold no secret.

use std::ffi::CString;

use ring_core::cluster::state::Address;

use crate::pg::{self, conninfo};
use crate::runtime::error::{UserError, bad_argument};

const DEFAULT_PORT: u16 = 5432;

/// Parses an address whose hosts and ports may be lists, as in libpq. `what` names the argument.
pub fn parse_list(text: &str, what: &str) -> Result<Vec<Address>, UserError> {
    let invalid = |cause: String| {
        bad_argument(format!("invalid {what}: {cause}"))
            .hint("An address looks like 'host=db1 port=5432', with an optional dbname.")
    };
    let text = CString::new(text).map_err(|error| invalid(error.to_string()))?;
    let mut options =
        conninfo::parse(&text).ok_or_else(|| invalid("it is not a connection string".into()))?;
    let [hosts, ports, dbname] =
        ["host", "port", "dbname"].map(|keyword| options.remove(keyword).unwrap_or_default());
    if let Some(keyword) = options.keys().next() {
        return Err(invalid(format!("\"{keyword}\" is not allowed in it"))
            .hint("Give only host, port and dbname. Passwords go in the passfile, and other options in ring.peer_conninfo."));
    }

    let hosts: Vec<&str> = hosts.split(',').collect();
    if hosts.contains(&"") {
        return Err(invalid("it has no host".into()));
    }
    let port = |text: &str| match text {
        "" => Ok(DEFAULT_PORT),
        _ => text
            .parse()
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| invalid(format!("\"{text}\" is not a port"))),
    };
    let ports: Vec<u16> = ports.split(',').map(port).collect::<Result<_, _>>()?;
    if ports.len() != 1 && ports.len() != hosts.len() {
        return Err(invalid(format!("it has {} ports for {} hosts", ports.len(), hosts.len())));
    }
    let dbname = if dbname.is_empty() { pg::catalog::database_name() } else { dbname };
    let address =
        |(host, &port): (&str, &u16)| Address { host: host.into(), port, dbname: dbname.clone() };
    Ok(hosts.into_iter().zip(ports.iter().cycle()).map(address).collect())
}

pub fn parse(text: &str) -> Result<Address, UserError> {
    let one = <[Address; 1]>::try_from(parse_list(text, "address")?);
    one.map(|[address]| address)
        .map_err(|_| bad_argument("invalid address: it has more than one host"))
}
