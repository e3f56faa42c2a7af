//! The TCP proxy that `Cluster` puts in front of each node, and that obeys the [`Network`]. Its
//! address is the one that the node gives its peers.
//!
//! All nodes dial from one IP address, so each names itself in `application_name`, and the proxy
//! reads that from the startup packet.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use nix::libc::MSG_MORE;
use nix::sys::socket::{MsgFlags, send};

use crate::delay;
use crate::network::{ConnectionId, Flow, Network, Route};
use crate::port::Port;
use crate::server::Server;

/// PostgreSQL's own limit.
const LONGEST_STARTUP_PACKET: u32 = 10_000;
/// The length and the protocol version.
const STARTUP_HEADER_BYTES: usize = 8;
/// ParseComplete, and the start of ReadyForQuery.
const PREPARE_ANSWERED: &[u8] = b"1\0\0\0\x04Z";

pub struct Proxy {
    pub port: Port,
    closing: Arc<AtomicBool>,
    target: Target,
}

#[derive(Clone)]
struct Target {
    network: Arc<Network>,
    node: String,
    port: u16,
}

impl Proxy {
    /// Leads to a server that is no node, with this delay in each direction.
    pub fn distant(server: &Server, delay: Duration) -> Self {
        Self::start(Network::with_delay(Some(delay)).into(), "", Port::reserve(), server.port())
    }

    pub(crate) fn start(network: Arc<Network>, node: &str, port: Port, server_port: u16) -> Self {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).expect("open a proxy's port");
        let proxy = Self {
            port,
            closing: Arc::default(),
            target: Target { network, node: node.to_owned(), port: server_port },
        };
        let (closing, target) = (proxy.closing.clone(), proxy.target.clone());
        thread::spawn(move || {
            for dialler in listener.incoming().flatten() {
                if closing.load(Ordering::SeqCst) {
                    break;
                }
                let target = target.clone();
                thread::spawn(move || target.serve(&dialler));
            }
        });
        proxy
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::SeqCst);
        // Only a connection wakes the thread that accepts them.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number));
        self.target.network.close_where(|route| route.to == self.target.node);
    }
}

impl Target {
    fn serve(&self, dialler: &TcpStream) -> io::Result<()> {
        let startup = read_startup_packet(dialler)?;
        let route = Route {
            from: application_name(&startup).unwrap_or_default().to_owned(),
            to: self.node.clone(),
        };
        let Some(id) = self.network.open(route, dialler.try_clone()?) else { return Ok(()) };
        let outcome = self.relay(id, dialler, &startup);
        self.network.close(id);
        outcome
    }

    fn relay(&self, id: ConnectionId, dialler: &TcpStream, startup: &[u8]) -> io::Result<()> {
        // Connect only once requests may pass. Across a cut, the dialling node must neither occupy
        // a backend nor learn that the server is dead.
        if !self.network.wait_for_passage(id, Flow::Requests) {
            return Ok(());
        }
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        self.network.attach(id, server.try_clone()?);
        dialler.set_nodelay(true)?;
        server.set_nodelay(true)?;
        self.network.count(startup.len());
        server.write_all(startup)?;

        thread::scope(|scope| {
            scope.spawn(|| self.pump(id, Flow::Requests, dialler, &server));
            self.pump(id, Flow::Replies, &server, dialler);
            self.network.close(id);
        });
        Ok(())
    }

    fn pump(&self, id: ConnectionId, flow: Flow, mut source: &TcpStream, mut sink: &TcpStream) {
        if let Some(delay) = self.network.delay {
            return delay::relay(source, sink, delay);
        }
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let length = source.read(&mut buffer).unwrap_or(0);
            let bytes = &buffer[..length];
            self.network.count(length);
            if flow == Flow::Requests {
                thread::sleep(self.network.transit_time(id, length));
            } else if bytes.starts_with(PREPARE_ANSWERED) && self.network.hangs_up(id) {
                // `MSG_MORE` puts the close in the answer's packet, so the dialler gets both at
                // once.
                let _ = send(sink.as_raw_fd(), bytes, MsgFlags::from_bits_retain(MSG_MORE));
                break;
            }
            // The end of the stream is traffic too, and waits like the rest.
            let passes = self.network.wait_for_passage(id, flow);
            if !passes || length == 0 || sink.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = sink.shutdown(Shutdown::Write);
    }
}

fn read_startup_packet(mut socket: &TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let rest = u32::from_be_bytes(length).min(LONGEST_STARTUP_PACKET).saturating_sub(4);
    let mut packet = length.to_vec();
    socket.take(rest.into()).read_to_end(&mut packet)?;
    Ok(packet)
}

fn application_name(startup: &[u8]) -> Option<&str> {
    let mut words = startup.get(STARTUP_HEADER_BYTES..)?.split(|&byte| byte == 0);
    loop {
        let (name, value) = (words.next()?, words.next()?);
        if name == b"application_name" {
            return str::from_utf8(value).ok();
        }
    }
}
