//! Each request of an intercepted connection: checked, given its secret, sent and logged.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use awf_policy::{Denial, Grant, Scheme, Target, Url};
use bytes::Bytes;
use http::header::{CONNECTION, COOKIE, HOST, UPGRADE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;

use super::origin::Origin;
use crate::context::{Client, Context};
use crate::logs::journal::Visit;
use crate::net::dial::Upstream;
use crate::refusal::Refusal;

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Some servers let these replace the method that was checked.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

pub(super) struct Session {
    context: Arc<Context>,
    client: SocketAddr,
    target: Target,
    rule_id: String,
    origin: Origin,
    /// The client's and the server's side of an agreed switch of protocols.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

impl Session {
    pub fn new(
        client: &Client,
        target: &Target,
        grant: &Grant,
        first: Option<Upstream>,
    ) -> Arc<Session> {
        Arc::new(Session {
            context: client.context.clone(),
            client: client.address,
            target: target.clone(),
            rule_id: grant.rule_id.clone(),
            origin: Origin::new(client.context.clone(), target.clone(), grant.clone(), first),
            upgrade: Mutex::default(),
        })
    }

    pub fn service(
        self: Arc<Self>,
    ) -> impl Service<Request<Incoming>, Response = Response<Body>, Error = Infallible, Future: Send>
    {
        service_fn(move |request| {
            let session = self.clone();
            async move { Ok(session.handle(request).await) }
        })
    }

    async fn handle(&self, request: Request<Incoming>) -> Response<Body> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let agent = request.headers().get(USER_AGENT).cloned();
        let path = uri.path_and_query().map_or("/", |path| path.as_str());
        let url = Url { scheme: Scheme::Https, target: self.target.clone(), path };
        let visit = Visit {
            version: if request.version() == Version::HTTP_2 { "2.0" } else { "1.1" },
            agent: agent.as_ref().and_then(|agent| agent.to_str().ok()).unwrap_or_default(),
            ..Visit::url(self.client, method.as_str(), &url)
        };
        let mut entry = self.context.journal.pending(visit, &self.rule_id);
        let answer = self.exchange(request, &url).await;
        entry.hop = self.origin.hop();
        match answer {
            Ok(response) => {
                entry.allow(response.status().as_u16());
                response
            }
            Err(refusal) => {
                entry.refuse(&refusal);
                let response = refusal.response(Some(&self.target));
                response.map(|text| text.map_err(io::Error::other).boxed_unsync())
            }
        }
    }

    fn check(&self, request: &Request<Incoming>, url: &Url) -> Result<(), Denial> {
        let policy = &self.context.policy;
        if let Some(authority) = request.uri().authority() {
            policy.check_claim(&self.target, "request", authority.as_str())?;
        }
        for host in request.headers().get_all(HOST) {
            let host = String::from_utf8_lossy(host.as_bytes());
            policy.check_claim(&self.target, "Host header", &host)?;
        }
        if request.method() == Method::CONNECT || !url.path.starts_with('/') {
            return Err(Denial::Unreadable("the request has no path"));
        }
        for name in METHOD_OVERRIDES {
            for method in request.headers().get_all(name) {
                policy.check_request(method.to_str().unwrap_or_default(), url)?;
            }
        }
        policy.check_request(request.method().as_str(), url)
    }

    async fn exchange(
        &self,
        mut request: Request<Incoming>,
        url: &Url<'_>,
    ) -> Result<Response<Body>, Refusal> {
        self.check(&request, url)?;
        let slot = self.context.request_slots.clone().try_acquire_owned();
        let slot = slot.map_err(|_| Refusal::Busy(super::MAX_REQUESTS))?;
        // Built from the checked target alone, so the client's spelling of it goes no further.
        let uri = format!("https://{}{}", url.authority(), url.path).parse();
        *request.uri_mut() = uri.map_err(|error| Refusal::Malformed(io::Error::other(error)))?;
        if std::mem::replace(request.version_mut(), Version::HTTP_11) == Version::HTTP_2 {
            join_cookies(request.headers_mut());
        }
        let has_secret = self.context.has_secret(&self.target);
        // Only WebSockets can be scrubbed of a secret, and HTTP/2 would hide later requests.
        let protocol = request.headers().get(UPGRADE).cloned().filter(|protocol| {
            let name = protocol.as_bytes().to_ascii_lowercase();
            name == b"websocket" || !(has_secret || name.windows(2).any(|pair| pair == b"h2"))
        });
        let switching = protocol.is_some().then(|| hyper::upgrade::on(&mut request));
        keep_end_to_end(request.headers_mut(), protocol);
        if has_secret {
            let Target { host, port } = &self.target;
            self.context.secrets.authorize(host.as_str(), *port, request.headers_mut());
        }

        let mut response = self.origin.send(request).await?;
        let mut protocol = None;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = || Refusal::BadAnswer(io::Error::other("it switched protocols unasked"));
            let sides = (switching.ok_or_else(unasked)?, hyper::upgrade::on(&mut response));
            *self.upgrade.lock() = Some(sides);
            protocol = response.headers().get(UPGRADE).cloned();
        }
        keep_end_to_end(response.headers_mut(), protocol);
        *response.version_mut() = Version::HTTP_11;
        // The body owns this closure, and so keeps the slot for as long as it streams.
        let holding_slot = move |error| {
            let _ = &slot;
            io::Error::other(error)
        };
        let response = response.map(|body| body.map_err(holding_slot).boxed_unsync());
        if !has_secret {
            return Ok(response);
        }
        let scrubbed = self.context.secrets.scrub(response);
        let scrubbed = scrubbed.map_err(|error| Refusal::BadAnswer(io::Error::other(error)))?;
        Ok(scrubbed.map(BodyExt::boxed_unsync))
    }

    /// Joins the two sides, if the last request switched protocols.
    pub async fn relay_upgrade(&self) -> io::Result<()> {
        let Some((client, server)) = self.upgrade.lock().take() else {
            return Ok(());
        };
        let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
        let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
        if self.context.has_secret(&self.target) {
            self.context.secrets.relay_websocket(client, server).await;
        } else {
            tokio::io::copy_bidirectional(&mut client, &mut server).await?;
        }
        Ok(())
    }
}

/// Removes the fields that belong to one hop, and asks for `upgrade` on the next.
fn keep_end_to_end(headers: &mut HeaderMap, upgrade: Option<HeaderValue>) {
    let listed = headers.get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let listed = listed.collect::<Vec<_>>().join(",");
    for name in listed.split(',').map(str::trim).chain(crate::http1::HOP_BY_HOP) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
}

/// HTTP/2 may split the cookies over many fields, which HTTP/1.1 does not allow.
fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}
