//! One request's way to the provider and back.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use http::{Request, Response, StatusCode, Version, header};
use http_body_util::Full;
use hyper::{body::Incoming, upgrade::OnUpgrade};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Refusal, Reply, Session, headers,
    relay::{Exchange, Unstoppable},
    upstream::Upstream,
    vet::{self, Head},
};
use crate::meter::{Reader, Ticket};

/// A request that has passed every check.
struct Cleared {
    request: Request<Full<Bytes>>,
    head: Head,
    ticket: Option<Ticket>,
    hide_usage: bool,
    /// The guest's side of a WebSocket.
    upgrade: Option<OnUpgrade>,
    memory: OwnedSemaphorePermit,
}

impl Session {
    pub(super) async fn forward(
        self: &Arc<Self>,
        upstream: &Arc<Upstream>,
        request: Request<Incoming>,
    ) -> Result<Response<Reply>, Refusal> {
        let cleared = self.clear(upstream, request).await?;
        // From here the provider may charge, so the guest's leaving must not stop the meter.
        Unstoppable::new(Arc::clone(self).exchange(Arc::clone(upstream), cleared)).await
    }

    async fn clear(
        &self,
        upstream: &Upstream,
        request: Request<Incoming>,
    ) -> Result<Cleared, Refusal> {
        let target = &upstream.target;
        let (mut parts, body) = request.into_parts();
        // Read first, even to refuse: closing on an unread body can lose the response.
        let (body, memory) = self.proxy.intake.read(body, &self.watchdog).await?;
        let upgrade = parts.extensions.remove::<OnUpgrade>();
        let upgrade =
            upgrade.filter(|_| parts.method == "GET" && headers::is_websocket(&parts.headers));
        let route =
            (self.proxy.paths).route(target, &parts.method, &parts.uri, upgrade.is_some())?;
        if let Some(limiter) = &upstream.rate_limiter {
            limiter.admit(body.len(), Instant::now())?;
        }
        if (parts.headers.get_all(header::CONTENT_ENCODING).iter()).any(|each| each != "identity") {
            let message = "the firewall cannot check a compressed request; send it uncompressed";
            return Err(Refusal::new(415, "invalid_request_error", message));
        }

        let api = route.api;
        let id = headers::request_id(&parts.headers);
        headers::for_upstream(&mut parts.headers, target, api, &id);
        let mut head = Head {
            route,
            id,
            path: parts.uri.path().to_owned(),
            initiator: headers::initiator(target, &parts.headers),
        };
        let says_json = !body.is_empty() && headers::has_type(&parts.headers, "application/json");
        let found = vet::inspect(&body, says_json || (api.takes_json() && upgrade.is_none()))?;
        let work = api.work().filter(|_| parts.method != "GET");
        let vetted = self.vet(upstream, &mut head, body, found, work).await?;

        if upgrade.is_some() {
            headers::mark_websocket(&mut parts.headers);
        }
        if vetted.body.is_empty() && parts.method == "POST" {
            parts.headers.insert(header::CONTENT_LENGTH, 0.into());
        }
        parts.version = Version::HTTP_11;
        parts.uri = match std::mem::take(&mut head.route.upstream).try_into() {
            Ok(uri) => uri,
            Err(_) => {
                vetted.ticket.into_iter().for_each(Ticket::void);
                return Err(Refusal::bad_request("the model's name cannot be put in a URL"));
            }
        };
        Ok(Cleared {
            request: Request::from_parts(parts, Full::new(vetted.body)),
            head,
            ticket: vetted.ticket,
            hide_usage: vetted.hide_usage,
            upgrade,
            memory,
        })
    }

    async fn exchange(
        self: Arc<Self>,
        upstream: Arc<Upstream>,
        cleared: Cleared,
    ) -> Result<Response<Reply>, Refusal> {
        let Cleared { request, head, mut ticket, hide_usage, upgrade, memory } = cleared;
        let (response, sender) = match upstream.send(request, &*self.egress).await {
            Ok(answer) => answer,
            Err(failure) => {
                ticket.filter(|_| !failure.was_answered).into_iter().for_each(Ticket::void);
                return Err(failure.refusal);
            }
        };
        let (mut parts, body) = response.into_parts();
        if matches!(parts.status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            self.proxy.ledger.count_denial();
        }
        if !parts.status.is_success() {
            ticket.take().into_iter().for_each(Ticket::void);
        }
        parts.version = Version::HTTP_11;

        if parts.status == StatusCode::SWITCHING_PROTOCOLS {
            let provider =
                parts.extensions.remove().filter(|_| headers::is_websocket(&parts.headers));
            let (Some(guest), Some(provider)) = (upgrade, provider) else {
                return Err(Refusal::new(
                    502,
                    "upstream_error",
                    "the upstream changed protocol unasked",
                ));
            };
            headers::for_guest(&mut parts.headers, head.id.clone());
            headers::mark_websocket(&mut parts.headers);
            tokio::spawn(self.relay_socket(upstream, head, [guest, provider]));
            return Ok(Response::from_parts(parts, Reply::Whole(Bytes::new())));
        }

        headers::for_guest(&mut parts.headers, head.id);
        let reader = ticket.map(|ticket| {
            let streaming = headers::has_type(&parts.headers, "text/event-stream");
            if streaming && hide_usage {
                parts.headers.remove(header::CONTENT_LENGTH);
            }
            ticket.answered(
                parts.status,
                streaming,
                headers::billing(&upstream.target, &parts.headers),
            );
            Reader::new(ticket, streaming, hide_usage)
        });
        let exchange = Exchange { body, reader, sender: Some(sender), upstream, _memory: memory };
        Ok(Response::from_parts(parts, Reply::Relayed(Some(Box::new(exchange)))))
    }
}
