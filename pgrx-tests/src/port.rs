//! Reserves ports for servers and proxies. A port stays reserved while its server is down, or a
//! test in another process could take it before the restart.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// These lie below the kernel's ephemeral ports, and below the ports of the demo.
const CANDIDATES: Range<u16> = 10_000..20_000;

pub struct Port {
    pub number: u16,
    /// Binding the UDP port of the same number is the lock that keeps out tests in any process.
    _lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| Self::try_reserve(fastrand::u16(CANDIDATES)))
            .expect("find a free port")
    }

    pub(crate) fn try_reserve(number: u16) -> Option<Self> {
        let lock = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(Self { number, _lock: lock })
    }
}
