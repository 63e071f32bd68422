//! An intercepted connection's own connections to its target.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use awf_policy::{Grant, Scheme, Target};
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::{BUFFER_BYTES, WINDOW_BYTES};
use crate::context::Context;
use crate::net::dial::{Hop, Upstream};
use crate::refusal::Refusal;

const MAX_IDLE: usize = 8;

pub(super) struct Origin {
    dialer: Redialer,
    requests: Client<HttpsConnector<Redialer>, Incoming>,
    /// Offers HTTP/1.1 alone, which switching protocols needs.
    upgrades: Client<HttpsConnector<Redialer>, Incoming>,
}

impl Origin {
    /// `first` is a connection to the target that has not been used.
    pub fn new(
        context: Arc<Context>,
        target: Target,
        grant: Grant,
        first: Option<Upstream>,
    ) -> Origin {
        let tls = context.trust.client_config();
        let state = State { context, target, grant, first: first.into(), hop: Mutex::default() };
        let dialer = Redialer(Arc::new(state));
        let client = |protocols: &[&str]| {
            let mut tls = rustls::ClientConfig::clone(&tls);
            tls.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
            let mut builder = Client::builder(TokioExecutor::new());
            builder.http1_max_buf_size(BUFFER_BYTES).http2_max_send_buf_size(BUFFER_BYTES);
            builder.http2_initial_stream_window_size(WINDOW_BYTES).pool_max_idle_per_host(MAX_IDLE);
            builder
                .http1_preserve_header_case(true)
                .build(HttpsConnector::from((dialer.clone(), tls)))
        };
        Origin { requests: client(&["h2", "http/1.1"]), upgrades: client(&["http/1.1"]), dialer }
    }

    /// Where the latest connection led.
    pub fn hop(&self) -> Option<Hop> {
        *self.dialer.0.hop.lock()
    }

    pub async fn send(&self, request: Request<Incoming>) -> Result<Response<Incoming>, Refusal> {
        let is_upgrade = request.headers().contains_key(http::header::UPGRADE);
        let client = if is_upgrade { &self.upgrades } else { &self.requests };
        client.request(request).await.map_err(|error| {
            let mut cause: &dyn std::error::Error = &error;
            while let Some(source) = cause.source() {
                cause = source;
            }
            match cause.downcast_ref::<Refusal>() {
                Some(Refusal::Denied(denial)) => denial.clone().into(),
                Some(_) => Refusal::Unreachable(std::io::Error::other(cause.to_string())),
                None => Refusal::BadAnswer(std::io::Error::other(cause.to_string())),
            }
        })
    }
}

/// Connects to the granted target, whatever URI it is asked for.
#[derive(Clone)]
struct Redialer(Arc<State>);

struct State {
    context: Arc<Context>,
    target: Target,
    grant: Grant,
    first: Mutex<Option<Upstream>>,
    hop: Mutex<Option<Hop>>,
}

impl tower_service::Service<Uri> for Redialer {
    type Response = TokioIo<TcpStream>;
    type Error = Refusal;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Refusal>> + Send>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Refusal>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let state = self.0.clone();
        let first = state.first.lock().take().filter(|first| first.conn.is_quiet());
        Box::pin(async move {
            let upstream = match first {
                Some(upstream) => upstream,
                None => state.context.dial(&state.target, &state.grant, Scheme::Https).await?,
            };
            *state.hop.lock() = Some(upstream.hop);
            Ok(TokioIo::new(upstream.conn.stream))
        })
    }
}
