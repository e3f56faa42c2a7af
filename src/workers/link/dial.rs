//! Opens a connection to a peer for `PgSocket`. It must never block, since the link serves all
//! peers from one thread.
//!
//! In non-blocking mode, libpq waits for ever on a silent address, and never tries the host's next
//! one. So each address gets a connection of its own, begun shortly after the previous one, and the
//! first to be ready wins, as in RFC 8305.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::net::IpAddr;
use std::time::Duration;

use ring_core::cluster::state::Address;
use ring_core::ports::host::Instant;
use ring_core::transport::connection::PATIENCE;
use ring_core::transport::queue::TrafficClass;
use ring_core::transport::socket::Broken;

use crate::pg::conninfo::{self, Options};
use crate::pg::libpq::Connection;
use crate::pg::os::{self, Lookup};
use crate::pg::shmem::peer_sessions::Label;
use crate::pg::wait::Interest;
use crate::runtime::settings;

const NEXT_ADDRESS_AFTER: Duration = Duration::from_millis(250);

/// Keepalive settings: the libpq keyword, the matching setting of the peer's server, and the
/// default. With these, each end gives up on a host that has vanished after half a minute, where
/// the kernel's defaults take two hours.
const KEEPALIVES: [(&str, &str, &str); 4] = [
    ("keepalives_idle", "tcp_keepalives_idle", "10"),
    ("keepalives_interval", "tcp_keepalives_interval", "5"),
    ("keepalives_count", "tcp_keepalives_count", "4"),
    ("tcp_user_timeout", "tcp_user_timeout", "30000"),
];

/// The IP address by which a host is reached. `None` stands for a Unix socket.
pub type HostAddress = Option<IpAddr>;

pub struct Dial {
    kind: TrafficClass,
    label: Label,
    /// The address that worked last time. It is tried first, if the host name still resolves to it.
    last_way: HostAddress,
    lookup: Option<Lookup>,
    untried: VecDeque<HostAddress>,
    attempts: Vec<(HostAddress, Connection)>,
    causes: Vec<String>,
    next_attempt_at: Instant,
    deadline: Instant,
}

impl Dial {
    pub fn begin(
        address: &Address,
        kind: TrafficClass,
        label: Label,
        last_way: HostAddress,
        now: Instant,
    ) -> Result<Dial, Broken> {
        if settings::is_standalone() {
            return Err(Broken("it is not dialled while ring.standalone is on".into()));
        }
        let (mut lookup, mut untried) = (None, VecDeque::new());
        if address.host.starts_with(['/', '@']) {
            untried.push_back(None);
        } else if let Ok(ip) = address.host.parse() {
            untried.push_back(Some(ip));
        } else {
            lookup = Some(os::look_up(address.host.clone()).map_err(unresolved)?);
        }
        let (attempts, causes) = Default::default();
        let (next_attempt_at, deadline) = (now, now + PATIENCE);
        Ok(Dial {
            kind,
            label,
            last_way,
            lookup,
            untried,
            attempts,
            causes,
            next_attempt_at,
            deadline,
        })
    }

    /// Whether the host name is still being looked up. A look-up cannot be stopped, and starting
    /// another would pile up threads. So such a dial is kept when it is overdue, and may yet
    /// succeed.
    pub fn is_resolving(&self) -> bool {
        self.lookup.is_some()
    }

    pub fn interests(&self) -> impl Iterator<Item = Interest> {
        self.attempts.iter().filter_map(|(_, connection)| connection.interest())
    }

    /// Advances all attempts, and returns the first connection that is ready. `ready` has the
    /// descriptors that the last wait found ready.
    pub fn advance(
        &mut self,
        address: &Address,
        ready: &[c_int],
        now: Instant,
    ) -> Result<Option<(HostAddress, Connection)>, Broken> {
        if let Some(lookup) = self.lookup.take_if(|lookup| lookup.is_finished()) {
            let found = lookup.join().map_err(|_| unresolved("the look-up failed"))?;
            for ip in found.map_err(unresolved)?.into_iter().map(Some) {
                match ip {
                    _ if self.untried.contains(&ip) => {}
                    _ if ip == self.last_way => self.untried.push_front(ip),
                    _ => self.untried.push_back(ip),
                }
            }
            if self.untried.is_empty() {
                return Err(unresolved("it has no address"));
            }
            self.deadline = now + PATIENCE;
        }
        // Advance the existing attempts before beginning new ones. A new socket may reuse a
        // descriptor that `ready` lists for a socket which has since been closed.
        for (way, mut connection) in std::mem::take(&mut self.attempts) {
            let advanced = if connection.is_among(ready) {
                connection.advance(&mut Vec::new())
            } else {
                Ok(())
            };
            match advanced {
                Ok(()) if connection.is_ready() => return Ok(Some((way, connection))),
                Ok(()) => self.attempts.push((way, connection)),
                Err(Broken(cause)) => {
                    self.causes.push(cause);
                    self.next_attempt_at = now;
                }
            }
        }
        while now >= self.next_attempt_at
            && let Some(way) = self.untried.pop_front()
        {
            match self.connect(address, way) {
                Ok(connection) => {
                    self.attempts.push((way, connection));
                    (self.next_attempt_at, self.deadline) =
                        (now + NEXT_ADDRESS_AFTER, now + PATIENCE);
                }
                Err(Broken(cause)) => self.causes.push(cause),
            }
        }
        match (self.is_resolving(), now >= self.deadline) {
            (true, true) => return Err(Broken("resolving its host name timed out".into())),
            (false, _) if self.attempts.is_empty() => {}
            (false, true) => self.causes.push("connecting to it timed out".into()),
            (_, false) => return Ok(None),
        }
        self.causes.dedup();
        Err(Broken(self.causes.join("; ")))
    }

    fn connect(&self, address: &Address, way: HostAddress) -> Result<Connection, Broken> {
        let mut options = conninfo::parse(&settings::peer_conninfo()).ok_or_else(|| {
            Broken("ring.peer_conninfo on the dialling node is not a connection string".into())
        })?;
        // The last value of a setting wins. So the `options` of `ring.peer_conninfo` can override
        // the keepalives, which come before them, but not the settings that come after.
        let mut for_server = Vec::new();
        for (keyword, setting, value) in KEEPALIVES {
            let value = options.entry(keyword.into()).or_insert_with(|| value.into());
            for_server.extend(value.parse::<u32>().map(|value| format!("-c {setting}={value}")));
        }
        for_server.extend(options.remove("options"));
        for_server.extend(
            settings::SERVING
                .map(|(name, value)| format!("-c {name}={}", value.replace(' ', "\\ "))),
        );
        for_server.push(self.label.as_option());
        options.extend(Options::from([
            // `hostaddr` is what is dialled, but libpq needs the name for TLS and the passfile.
            ("host".into(), address.host.clone()),
            ("hostaddr".into(), way.map(|ip| ip.to_string()).unwrap_or_default()),
            ("port".into(), address.port.to_string()),
            ("dbname".into(), address.dbname.clone()),
            ("user".into(), "ring_peer".into()),
            ("client_encoding".into(), "UTF8".into()),
            ("fallback_application_name".into(), "pg_ring".into()),
            ("options".into(), for_server.join(" ")),
        ]));
        // The SQL comment shows the traffic class to readers of `pg_stat_activity`.
        Connection::start(&options, &format!("SELECT ring.serve($1) -- {}", self.kind.name()))
    }
}

fn unresolved(cause: impl std::fmt::Display) -> Broken {
    Broken(format!("could not resolve its host name: {cause}"))
}
