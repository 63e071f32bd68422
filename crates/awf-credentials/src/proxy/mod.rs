//! The API proxy: plain HTTP from the guest, and the real key toward the provider.
//!
//! A request is received (`intake`), routed (`route`), read (`inspect`), checked and edited
//! (`vet`), sent (`forward`, `upstream`), and its response scrubbed and metered on the way back
//! (`relay`, `socket`).

mod aliases;
mod forward;
mod guest;
mod headers;
mod inspect;
mod intake;
mod reach;
mod refusal;
mod relay;
mod rewrite;
mod route;
mod socket;
mod status;
mod upstream;
mod vet;

use std::{
    convert::Infallible,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{net::TcpStream, sync::SetOnce};

pub(crate) use self::{aliases::Aliases, refusal::Refusal};
use self::{
    guest::{Guest, Watched},
    intake::Intake,
    relay::Reply,
    route::PathRules,
    status::Metrics,
    upstream::Upstream,
};
use crate::{
    ApiProxySettings, Credentials, Egress, Error, Grants, Summary, Watchdog,
    meter::{Ledger, RateLimiter},
    provider::Provider,
};

/// How long the end of the run waits for the counts of the responses in flight.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Serves the five providers' ports for one run.
pub struct ApiProxy {
    settings: ApiProxySettings,
    upstreams: Vec<Arc<Upstream>>,
    paths: PathRules,
    aliases: Aliases,
    ledger: Arc<Ledger>,
    metrics: Metrics,
    intake: Intake,
    grants: Arc<Grants>,
    /// Set once the run is over.
    ending: SetOnce<()>,
}

/// One connection from the guest.
struct Session {
    proxy: Arc<ApiProxy>,
    provider: Provider,
    egress: Arc<dyn Egress>,
    watchdog: Watchdog,
}

impl ApiProxy {
    pub(crate) fn new(credentials: Credentials, log_directory: &Path) -> Result<Self, Error> {
        let settings = credentials.settings;
        let upstreams = credentials.targets.into_iter().map(|target| {
            let rate_limiter = RateLimiter::new(target.provider, &settings.rate_limiting);
            Arc::new(Upstream::new(target, rate_limiter))
        });
        Ok(Self {
            upstreams: upstreams.collect(),
            paths: PathRules::new(&settings.api_proxy),
            aliases: credentials.aliases,
            ledger: Arc::new(Ledger::new(&settings, credentials.tariff, log_directory)?),
            metrics: Metrics::new(),
            intake: Intake::new(),
            grants: credentials.grants,
            ending: SetOnce::new(),
            settings: settings.api_proxy,
        })
    }

    /// Serves a connection that the guest made to `port`, one of
    /// [`API_PROXY_PORTS`](crate::API_PROXY_PORTS), until it closes.
    pub async fn serve_connection(
        self: Arc<Self>,
        port: u16,
        stream: TcpStream,
        egress: Arc<dyn Egress>,
    ) {
        let Some(provider) = Provider::at_port(port) else {
            return;
        };
        stream.set_nodelay(true).ok();
        let stream = Guest::new(stream, Arc::clone(&self));
        let watchdog = Watchdog::default();
        let session = Arc::new(Session { proxy: self, provider, egress, watchdog });
        let service = service_fn(|request| async {
            session.watchdog.progress();
            let response = session.answer(request).await;
            Ok::<_, Infallible>(
                response.map(|reply| Watched { reply, session: Arc::clone(&session) }),
            )
        });
        let connection =
            http1::Builder::new().writev(false).serve_connection(TokioIo::new(stream), service);
        // A connection that breaks is the guest's own affair.
        session.watchdog.guard(connection.with_upgrades()).await;
    }

    /// The `--secret` grants.
    pub fn grants(&self) -> Arc<Grants> {
        Arc::clone(&self.grants)
    }

    /// Resolves, with the reason, when the run should end because the agent keeps retrying
    /// against a spent budget.
    pub async fn exhausted(&self) -> String {
        self.ledger.exhausted().await
    }

    /// For the end of the run: reads what the guest has left unread, and waits briefly for the
    /// responses in flight to give their counts.
    pub async fn drain(&self) {
        self.ending.set(()).ok();
        tokio::time::timeout(LAST_WAIT, self.ledger.idle()).await.ok();
    }

    /// For the end of the run: charges the requests still in flight, writes out the usage log,
    /// and returns the totals.
    pub fn summary(&self) -> Summary {
        self.ledger.close()
    }

    fn upstream(&self, provider: Provider) -> Option<&Arc<Upstream>> {
        self.upstreams.iter().find(|each| each.target.provider == provider)
    }

    /// Whether an alias that matches none of `provider`'s models gets another.
    fn falls_back(&self, provider: Provider) -> bool {
        let fallback = &self.settings.model_fallback;
        let is_provider = |name: &String| name.eq_ignore_ascii_case(provider.name());
        provider != Provider::Copilot
            && fallback.enabled != Some(false)
            && !fallback.exclude_engines.iter().any(is_provider)
    }
}

impl Session {
    async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response<Reply> {
        let Self { proxy, provider, .. } = &**self;
        if matches!(*request.method(), Method::GET | Method::HEAD)
            && let Some(page) = proxy.status_page(*provider, request.uri().path())
        {
            return page;
        }
        let Some(upstream) = proxy.upstream(*provider) else {
            return Refusal::not_configured(*provider).into_response(*provider);
        };
        let started = Instant::now();
        let response = self.forward(upstream, request).await;
        let response = response.unwrap_or_else(|refusal| refusal.into_response(*provider));
        proxy.metrics.count(*provider, response.status(), started.elapsed());
        response
    }
}

fn json_response(status: StatusCode, body: &Value) -> Response<Reply> {
    let mut response = Response::new(Reply::Whole(body.to_string().into()));
    *response.status_mut() = status;
    (response.headers_mut())
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
