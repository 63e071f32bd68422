//! A TCP connection with what was read from it but not yet used.

use std::io;
use std::time::Duration;

use awf_credentials::Watchdog;
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use super::splice;

const READ_BYTES: usize = 8 << 10;
/// How long a closing connection keeps reading, so that its last words are not lost to a reset.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) struct Conn {
    pub stream: TcpStream,
    pub unread: BytesMut,
    unsent: Vec<u8>,
}

impl Conn {
    pub fn new(stream: TcpStream) -> Conn {
        Conn { stream, unread: BytesMut::new(), unsent: Vec::new() }
    }

    pub fn split(&mut self) -> (Reader<'_>, Writer<'_>) {
        let (read, write) = self.stream.split();
        (
            Reader { half: read, buf: &mut self.unread },
            Writer { half: write, buf: &mut self.unsent },
        )
    }

    /// Whether the peer has neither closed nor spoken. If it has, the connection is spoilt.
    pub fn is_quiet(&self) -> bool {
        self.stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Sends `last` and closes, whatever the peer is still sending.
    pub async fn finish(&mut self, last: &[u8]) {
        let farewell = async {
            self.stream.write_all(last).await?;
            self.stream.shutdown().await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, farewell).await;
    }

    /// Makes closing send a reset, so that the peer cannot take a broken stream for a whole one.
    pub fn abort(&self) {
        let _ = rustix::net::sockopt::set_socket_linger(&self.stream, Some(Duration::ZERO));
    }
}

pub(crate) struct Reader<'a> {
    half: ReadHalf<'a>,
    pub buf: &'a mut BytesMut,
}

impl Reader<'_> {
    /// Reads more into the buffer. Returns false at end of file.
    pub async fn fill(&mut self) -> io::Result<bool> {
        if self.buf.capacity() - self.buf.len() < READ_BYTES / 4 {
            self.buf.reserve(READ_BYTES);
        }
        Ok(self.half.read_buf(self.buf).await? > 0)
    }

    /// Passes the next `count` bytes to `to`. Those already read are only queued there.
    pub async fn pass(
        &mut self,
        count: u64,
        to: &mut Writer<'_>,
        watchdog: &Watchdog,
    ) -> io::Result<()> {
        if self.pass_up_to(count, to, watchdog).await? < count {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(())
    }

    /// Passes everything to `to`, the end of file included.
    pub async fn pass_rest(&mut self, to: &mut Writer<'_>, watchdog: &Watchdog) -> io::Result<()> {
        self.pass_up_to(u64::MAX, to, watchdog).await?;
        to.shutdown().await
    }

    /// Passes bytes to `to` until there were `count` or the stream ends, and returns how many.
    pub async fn pass_up_to(
        &mut self,
        count: u64,
        to: &mut Writer<'_>,
        watchdog: &Watchdog,
    ) -> io::Result<u64> {
        let held = usize::try_from(count).map_or(self.buf.len(), |n| n.min(self.buf.len()));
        to.buf.extend_from_slice(&self.buf[..held]);
        self.buf.advance(held);
        watchdog.progress();
        let rest = count - held as u64;
        if rest == 0 {
            return Ok(count);
        }
        to.flush().await?;
        let moved = splice::transfer(self.half.as_ref(), to.half.as_ref(), rest, watchdog).await?;
        Ok(held as u64 + moved)
    }
}

pub(crate) struct Writer<'a> {
    half: WriteHalf<'a>,
    /// Queued for the next flush.
    pub buf: &'a mut Vec<u8>,
}

impl Writer<'_> {
    pub async fn flush(&mut self) -> io::Result<()> {
        while !self.buf.is_empty() {
            let written = self.half.write(self.buf).await?;
            self.buf.drain(..written);
        }
        Ok(())
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buf.extend_from_slice(bytes);
        self.flush().await
    }

    pub async fn shutdown(&mut self) -> io::Result<()> {
        self.flush().await?;
        self.half.shutdown().await
    }
}
