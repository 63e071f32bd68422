//! A WebSocket to a provider. Each message is checked and metered as a request would be.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Bytes;
use http::StatusCode;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

use super::{
    Refusal, Session,
    relay::ABANDONED_TIMEOUT,
    route::Api,
    upstream::Upstream,
    vet::{self, Head},
};
use crate::{
    Watchdog,
    meter::{Event, Ticket, Work},
    websocket::{self, Watcher},
};

struct Socket<'a> {
    session: &'a Session,
    upstream: &'a Upstream,
    head: Head,
    /// The responses that have been asked for and have not ended, oldest first.
    awaited: watch::Sender<VecDeque<Ticket>>,
    /// Other messages that have been sent. An error is put down to one of these first, so that
    /// provoking one cannot cancel the charge for a response.
    unexplained: AtomicU64,
    watchdog: Watchdog,
}

impl Session {
    pub(super) async fn relay_socket(
        self: Arc<Self>,
        upstream: Arc<Upstream>,
        head: Head,
        [guest, provider]: [OnUpgrade; 2],
    ) {
        let Ok((guest, provider)) = tokio::try_join!(guest, provider) else {
            return;
        };
        let socket = Socket {
            session: &self,
            upstream: &upstream,
            head,
            awaited: watch::Sender::default(),
            unexplained: AtomicU64::new(0),
            watchdog: Watchdog::default(),
        };
        let (guest, provider) = (TokioIo::new(guest), TokioIo::new(provider));
        let memory = &self.proxy.grants.socket_memory;
        let relay = websocket::relay(guest, provider, upstream.scrubber(), memory, &socket);
        socket.watchdog.progress();
        socket.watchdog.guard(relay).await;
    }
}

impl Socket<'_> {
    async fn vet(&self, message: Bytes) -> Result<Bytes, Refusal> {
        let mut found = vet::inspect(&message, self.head.route.api != Api::Other)?;
        let creates = found.kind.as_deref() == Some("response.create");
        if creates && let Some(limiter) = &self.upstream.rate_limiter {
            limiter.admit(message.len(), Instant::now())?;
        }
        found.stream = true;
        let work = creates.then_some(Work::Generation);
        let mut head = self.head.clone();
        let vetted = self.session.vet(self.upstream, &mut head, message, found, work).await?;
        if let Some(ticket) = vetted.ticket {
            self.awaited.send_modify(|awaited| awaited.push_back(accepted(ticket)));
        } else {
            self.unexplained.fetch_add(1, Relaxed);
        }
        Ok(vetted.body)
    }

    /// A ticket for usage that no `response.create` asked for.
    fn unasked(&self) -> Ticket {
        let model = self.head.route.model.clone().unwrap_or_default();
        let order = self.head.order(self.upstream.target.provider, Work::Unknown, model, 0);
        accepted(self.session.proxy.ledger.acknowledge(order))
    }
}

fn accepted(ticket: Ticket) -> Ticket {
    ticket.answered(StatusCode::SWITCHING_PROTOCOLS, true, Default::default());
    ticket
}

impl Watcher for Socket<'_> {
    async fn outbound(&self, message: Bytes) -> Result<Bytes, String> {
        self.watchdog.progress();
        self.vet(message.clone()).await.map_err(|refusal| refusal.into_event(&message))
    }

    fn inbound(&self, message: &[u8]) {
        self.watchdog.progress();
        let Some(event) = Event::parse(message) else {
            return;
        };
        self.awaited.send_modify(|awaited| {
            if event.is_error() {
                if self
                    .unexplained
                    .try_update(Relaxed, Relaxed, |count| count.checked_sub(1))
                    .is_ok()
                {
                    return;
                }
                // A request that is rejected gets nothing else. One that had begun goes on to
                // its own last event.
                let rejected = awaited.pop_back_if(|ticket| !ticket.has_seen_output());
                return rejected.into_iter().for_each(Ticket::void);
            }
            if let Some(ticket) = awaited.front() {
                ticket.saw(message.len(), 1);
            }
            let ended = event.ends_response().then(|| awaited.pop_front()).flatten();
            if let Some(ticket) = ended.or_else(|| event.has_usage().then(|| self.unasked())) {
                ticket.take_in(event);
            }
        });
    }

    async fn settled(&self) {
        let mut awaited = self.awaited.subscribe();
        let ended = async { awaited.wait_for(VecDeque::is_empty).await.is_ok() };
        tokio::time::timeout(ABANDONED_TIMEOUT, ended).await.ok();
    }
}
