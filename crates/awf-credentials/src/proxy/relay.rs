//! Carries a response to the guest, and reads it to its end for the meter if the guest leaves.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::OwnedSemaphorePermit;

use super::upstream::{Sender, Upstream};
use crate::{Scrubbed, meter::Reader};

/// How long a response that nobody awaits is waited for. After that its usage is estimated.
pub(super) const ABANDONED_TIMEOUT: Duration = Duration::from_secs(30 * 60);

fn finish_in_background(work: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(async { drop(tokio::time::timeout(ABANDONED_TIMEOUT, work).await) });
    }
}

/// A future that runs to its end even if it is dropped.
pub(super) struct Unstoppable<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Unstoppable<F> {
    pub(super) fn new(future: F) -> Self {
        Self(Some(Box::pin(future)))
    }
}

impl<F: Future<Output: Send> + Send + 'static> Future for Unstoppable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let mut future = self.0.take().expect("a finished future is not polled");
        let poll = future.as_mut().poll(context);
        self.0 = poll.is_pending().then_some(future);
        poll
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Unstoppable<F> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take() {
            finish_in_background(future);
        }
    }
}

/// A response that is being read, and all that it holds until it has been.
pub(super) struct Exchange {
    pub(super) body: Scrubbed<Incoming>,
    pub(super) reader: Option<Reader>,
    pub(super) sender: Option<Sender>,
    pub(super) upstream: Arc<Upstream>,
    pub(super) _memory: OwnedSemaphorePermit,
}

impl Exchange {
    /// The next chunk, which may be empty. The charge is made before the last is returned, so
    /// the guest's next request meets the new totals.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose();
        let frame = frame.inspect_err(|_| (self.reader, self.sender) = (None, None))?;
        let is_last = frame.is_none() || self.body.is_end_stream();
        let mut chunk = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        if let Some(reader) = &mut self.reader {
            chunk = reader.read(chunk, is_last);
        }
        if is_last {
            self.reader = None;
            if let Some(sender) = self.sender.take() {
                self.upstream.release(sender);
            }
        }
        Poll::Ready(Ok(chunk))
    }

    fn is_over(&self) -> bool {
        self.sender.is_none()
    }
}

/// The body of any response to the guest.
pub(super) enum Reply {
    Whole(Bytes),
    /// `None` only while it is dropped.
    Relayed(Option<Box<Exchange>>),
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let mut chunk = Bytes::new();
        match self.get_mut() {
            Self::Whole(bytes) => chunk = std::mem::take(bytes),
            Self::Relayed(Some(exchange)) => {
                while chunk.is_empty() && !exchange.is_over() {
                    chunk = ready!(exchange.poll_chunk(context))?;
                }
            }
            Self::Relayed(None) => {}
        }
        Poll::Ready((!chunk.is_empty()).then(|| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            Self::Relayed(exchange) => exchange.as_ref().is_none_or(|each| each.is_over()),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Relayed(_) => SizeHint::new(),
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        let Self::Relayed(exchange) = self else {
            return;
        };
        let Some(mut exchange) = exchange.take_if(|exchange| exchange.reader.is_some()) else {
            return;
        };
        finish_in_background(async move {
            while !exchange.is_over() {
                drop(std::future::poll_fn(|context| exchange.poll_chunk(context)).await);
                tokio::task::coop::consume_budget().await;
            }
        });
    }
}
