//! Bounds the memory that all WebSockets hold together.
//!
//! A socket's buffers never shrink, so each side pays for its largest message until it closes.
//! One that finds no room fails: waiting could leave every socket with half a message.

use std::{
    io,
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::{Semaphore, SemaphorePermit},
};

/// A permit covers this much of a message, once in the read buffer and once in the write buffer.
const STEP: usize = 32 << 10;

pub(crate) struct Memory {
    pub(super) guests: Pool,
    /// Apart and larger, so that a guest's messages leave room for those that report usage.
    pub(super) upstreams: Pool,
}

impl Default for Memory {
    fn default() -> Self {
        let pool = |bytes: usize| Pool(Semaphore::new(bytes / (2 * STEP)));
        Self { guests: pool(128 << 20), upstreams: pool(256 << 20) }
    }
}

pub(super) struct Pool(Semaphore);

impl Pool {
    /// `unfinished` counts the bytes that are read. The caller resets it after each message.
    pub(super) fn lend<'a, S>(
        &'a self,
        stream: S,
        unfinished: &'a AtomicUsize,
    ) -> Option<Side<'a, S>> {
        let held = self.0.try_acquire().ok()?;
        Some(Side { stream, unfinished, pool: self, held, has_failed: false })
    }
}

/// One side of a WebSocket, and the memory that it holds.
pub(super) struct Side<'a, S> {
    stream: S,
    unfinished: &'a AtomicUsize,
    pool: &'a Pool,
    held: SemaphorePermit<'a>,
    has_failed: bool,
}

impl<S> Side<'_, S> {
    fn make_room(&mut self, bytes: usize, context: &Context<'_>) -> io::Result<()> {
        let lacking = bytes.div_ceil(STEP).saturating_sub(self.held.num_permits());
        if lacking > 0 && !self.has_failed {
            match self.pool.0.try_acquire_many(u32::try_from(lacking).unwrap_or(u32::MAX)) {
                Ok(more) => self.held.merge(more),
                Err(_) => {
                    self.has_failed = true;
                    // A read that is waiting must fail too.
                    context.waker().wake_by_ref();
                }
            }
        }
        if self.has_failed { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(()) }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Side<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (unfinished, before) = (self.unfinished.load(Relaxed), buffer.filled().len());
        self.make_room(unfinished, context)?;
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.unfinished.store(unfinished + buffer.filled().len() - before, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Side<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // All that waits to be written is offered at once.
        self.make_room(bytes.len(), context)?;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
