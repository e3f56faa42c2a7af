//! Distance between servers on one machine, for the benchmark.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Passes on all that `source` sends, each piece `delay` later, without holding up those behind it.
pub(crate) fn relay(mut source: &TcpStream, mut sink: &TcpStream, delay: Duration) {
    let (queue, queued) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::scope(|scope| {
        scope.spawn(move || -> io::Result<()> {
            for (due, bytes) in queued {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                sink.write_all(&bytes)?;
            }
            sink.shutdown(Shutdown::Write)
        });
        let mut buffer = vec![0; 64 * 1024];
        while let Ok(length @ 1..) = source.read(&mut buffer)
            && queue.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
        drop(queue);
    });
}
