//! Keeps a guest that stalls from holding a connection, or a response's usage, for ever.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::{ApiProxy, Reply, Session};

/// How long the guest may leave a response unread. Providers wait little longer for the proxy.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The guest's connection. It breaks if the guest stops reading, and what was being sent is then
/// read to its end for the meter, as if the guest had left.
pub(super) struct Guest {
    stream: TcpStream,
    proxy: Arc<ApiProxy>,
    /// Set while a write waits, and resolves when it has waited long enough.
    stall: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Guest {
    pub(super) fn new(stream: TcpStream, proxy: Arc<ApiProxy>) -> Self {
        Self { stream, proxy, stall: None }
    }
}

impl AsyncRead for Guest {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Guest {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, proxy, stall } = self.get_mut();
        if let Poll::Ready(written) = Pin::new(&mut *stream).poll_write(context, bytes) {
            *stall = None;
            return Poll::Ready(written);
        }
        let waiting = stall.get_or_insert_with(|| {
            let proxy = Arc::clone(proxy);
            Box::pin(async move {
                tokio::time::timeout(STALL_TIMEOUT, proxy.ending.wait()).await.ok();
            })
        });
        ready!(waiting.as_mut().poll(context));
        *stall = None;
        rustix::net::shutdown(&*stream, rustix::net::Shutdown::Both).ok();
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

/// A reply that tells its connection's watchdog of its progress and of its end.
pub(super) struct Watched {
    pub(super) reply: Reply,
    pub(super) session: Arc<Session>,
}

impl Body for Watched {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.reply).poll_frame(context));
        self.session.watchdog.progress();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.reply.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.reply.size_hint()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.session.watchdog.await_request();
    }
}
