//! A virtual machine's change stream, which a hostile guest could draw out for ever.

use super::PATIENCE;
use awf_protocol::Incoming;
use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const LIMIT: Duration = Duration::from_hours(1);

pub struct Changes {
    stream: Incoming,
    is_signalled: Arc<AtomicBool>,
    started: Instant,
}

impl Changes {
    pub fn new(stream: Incoming, is_signalled: Arc<AtomicBool>) -> Self {
        let stream = stream.with_patience(Duration::from_millis(200));
        Self { stream, is_signalled, started: Instant::now() }
    }
}

impl Read for Changes {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let asked = Instant::now();
        loop {
            if self.is_signalled.load(Ordering::Relaxed) {
                return Err(io::Error::other("a signal interrupted it"));
            }
            if self.started.elapsed() > LIMIT {
                return Err(io::Error::other("it took more than an hour"));
            }
            match self.stream.read(into) {
                Err(error) if error.kind() == ErrorKind::TimedOut && asked.elapsed() < PATIENCE => {
                }
                read => return read,
            }
        }
    }
}
