//! Relays this process's standard streams. The guest never holds the descriptors themselves.

use super::Event;
use awf_protocol::message::{ToGuest, WindowSize};
use awf_protocol::{Link, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::sync::mpsc::SyncSender;
use std::thread;

const BUFFER: usize = 128 << 10;

/// Returns how many times [`Event::OutputEnded`] will be reported.
pub fn relay(link: &Link<ToGuest>, report: &SyncSender<Event>) -> usize {
    // When a copy fails, dropping its stream closes the command's end, as a broken pipe would.
    let mut input = link.outgoing(Stream::Stdin);
    thread::spawn(move || {
        io::copy(&mut BufReader::with_capacity(BUFFER, Raw(stdin())), &mut input)
    });
    let outputs = [(Stream::Stdout, stdout()), (Stream::Stderr, stderr())];
    for (stream, fd) in outputs {
        let (output, report) = (link.incoming(stream), report.clone());
        thread::spawn(move || {
            let _ = io::copy(&mut BufReader::with_capacity(BUFFER, output), &mut Raw(fd));
            report.send(Event::OutputEnded)
        });
    }
    outputs.len()
}

/// A standard stream without buffering. It waits even if the caller made it non-blocking.
struct Raw(BorrowedFd<'static>);

impl Raw {
    fn patiently(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call() {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&self.0, ready)], None)?,
                done => return Ok(done?),
            };
        }
    }
}

impl Read for Raw {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.patiently(PollFlags::IN, || rustix::io::read(self.0, &mut *into))
    }
}

impl Write for Raw {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(PollFlags::OUT, || rustix::io::write(self.0, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The size of the caller's terminal, or a wide default without one.
pub fn terminal_size() -> WindowSize {
    let sizes = [stdout(), stdin(), stderr()].into_iter().flat_map(termios::tcgetwinsize);
    let mut sizes = sizes.map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.columns > 0).unwrap_or(WindowSize { rows: 24, columns: 120 })
}

/// Passes every key on to the guest's terminal, until dropped.
pub struct RawTerminal(Termios);

impl RawTerminal {
    /// `None` if standard input is not a terminal.
    pub fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // Flushing drops replies to the guest's terminal queries, which the shell would else read.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.0);
    }
}
