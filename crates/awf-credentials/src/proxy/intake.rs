//! Reads request bodies whole, within a bound on the memory that they hold together.
//!
//! An unfinished body pays only for what has arrived, and from a pool of its own, so it keeps no
//! finished request waiting.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit},
    time::timeout,
};

use super::Refusal;
use crate::Watchdog;

const MAX_BODY: usize = 10 << 20;
/// A body that is too large is read this far, so that its sender gets to see the refusal.
const MAX_DISCARDED: usize = 64 << 20;

const MAX_UNFINISHED: usize = 64 << 20;
const MAX_IN_FLIGHT: usize = 256 << 20;
/// What a request in flight holds besides its body.
const OVERHEAD: usize = 256 << 10;

/// How long an unfinished body may be silent while others wait for its memory.
const MAX_SILENCE: Duration = Duration::from_secs(10);

const NEVER_CLOSED: &str = "the semaphore is never closed";

pub(super) struct Intake {
    /// One permit for each byte.
    unfinished: Semaphore,
    /// Lets one body finish outside the pool. Without it, halves could fill the pool and all wait.
    overflow: Semaphore,
    /// One permit for each byte.
    in_flight: Arc<Semaphore>,
}

/// The memory of one unfinished body.
struct Share<'a> {
    permit: SemaphorePermit<'a>,
    /// How long a body `permit` is good for.
    covers: usize,
}

impl Intake {
    pub(super) fn new() -> Self {
        Self {
            unfinished: Semaphore::new(MAX_UNFINISHED),
            overflow: Semaphore::new(1),
            in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)),
        }
    }

    /// The whole body, and the memory to hold until its response has been read.
    pub(super) async fn read(
        &self,
        mut body: Incoming,
        watchdog: &Watchdog,
    ) -> Result<(Bytes, OwnedSemaphorePermit), Refusal> {
        let too_large =
            || Refusal::new(413, "request_too_large", "the request's body is over 10 MiB");
        let declared =
            body.size_hint().exact().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
        if declared > Some(MAX_DISCARDED) {
            return Err(too_large());
        }
        watchdog.await_request();

        // Chunks are copied together as they come: each may pin a whole read buffer.
        let (mut whole, mut joined, mut size) = (None, Vec::new(), 0);
        let mut share = None;
        while size <= MAX_DISCARDED {
            let frame = if joined.is_empty() {
                body.frame().await
            } else {
                share = Some(self.grow(share, joined.len(), watchdog).await);
                self.next_frame(&mut body).await?
            };
            let Some(frame) = frame else { break };
            let frame =
                frame.map_err(|_| Refusal::bad_request("the request's body was cut short"))?;
            let chunk = frame.into_data().unwrap_or_default();
            size += chunk.len();
            if Some(chunk.len()) == declared {
                whole = Some(chunk);
            } else if size <= MAX_BODY {
                joined.extend_from_slice(&chunk);
            }
        }
        watchdog.progress();
        if size > MAX_BODY {
            return Err(too_large());
        }
        let memory = Arc::clone(&self.in_flight).acquire_many_owned(permits(size + OVERHEAD)).await;
        drop(share);
        Ok((whole.unwrap_or_else(|| joined.into()), memory.expect(NEVER_CLOSED)))
    }

    /// Waits until `share` can be made to cover `size` bytes.
    async fn grow<'a>(
        &'a self,
        share: Option<Share<'a>>,
        size: usize,
        watchdog: &Watchdog,
    ) -> Share<'a> {
        let lacking = match share {
            Some(share) if share.covers >= size => return share,
            Some(Share { covers, .. }) => permits(size - covers),
            None => permits(size),
        };
        let mut permit = match self.unfinished.try_acquire_many(lacking) {
            Ok(permit) => permit,
            Err(_) => {
                // This wait is not the sender's doing, so its time starts afresh afterwards.
                watchdog.progress();
                let (permit, is_overflow) = tokio::select! {
                    biased;
                    permit = self.unfinished.acquire_many(lacking) => (permit, false),
                    permit = self.overflow.acquire() => (permit, true),
                };
                watchdog.await_request();
                let permit = permit.expect(NEVER_CLOSED);
                if is_overflow {
                    return Share { permit, covers: MAX_BODY };
                }
                permit
            }
        };
        if let Some(earlier) = share {
            permit.merge(earlier.permit);
        }
        Share { permit, covers: size }
    }

    /// The next frame of a body that holds memory.
    async fn next_frame(
        &self,
        body: &mut Incoming,
    ) -> Result<Option<hyper::Result<Frame<Bytes>>>, Refusal> {
        loop {
            if let Ok(frame) = timeout(MAX_SILENCE, body.frame()).await {
                return Ok(frame);
            }
            // Whoever waits for permits takes all that are left.
            if self.unfinished.available_permits() == 0 {
                let message = "the request's body stopped arriving, and others need its memory";
                return Err(Refusal::new(408, "timeout_error", message));
            }
        }
    }
}

fn permits(bytes: usize) -> u32 {
    u32::try_from(bytes).expect("the limits are small")
}
