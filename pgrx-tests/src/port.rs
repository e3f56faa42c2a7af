//! Ports that stay a server's own while it is down.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;

/// Below the range from which the kernel serves outgoing connections, and below the demo's.
const CANDIDATES: Range<u16> = 10_000..20_000;

pub struct Port {
    pub number: u16,
    /// The UDP port of the same number is the lock that keeps other tests off, in any process.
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
