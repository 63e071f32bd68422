//! A configured provider at run time: its pooled connections and its list of models.

use std::{
    io,
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{Refusal, headers, route::Api};
use crate::{
    Egress, Scrubbed,
    meter::{RateLimiter, is_model_name, lock},
    scrub::{self, Scrubber},
    target::Target,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than servers' own, so that a request seldom meets a connection as it closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_IDLE: usize = 64;
const CATALOGUE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CATALOGUE: usize = 16 << 20;

pub(super) type Sender = http1::SendRequest<Full<Bytes>>;

pub(super) struct Upstream {
    pub(super) target: Target,
    pub(super) rate_limiter: Option<RateLimiter>,
    scrubber: OnceLock<Arc<Scrubber>>,
    tls: OnceLock<TlsConnector>,
    /// Most recently used last.
    idle: Mutex<Vec<(Sender, Instant)>>,
    catalogue: OnceCell<Vec<String>>,
}

/// Why no response came.
pub(super) struct Failure {
    pub(super) refusal: Refusal,
    /// The provider took the request, and may have worked on it.
    pub(super) was_answered: bool,
}

impl Upstream {
    pub(super) fn new(target: Target, rate_limiter: Option<RateLimiter>) -> Self {
        Self {
            target,
            rate_limiter,
            scrubber: OnceLock::new(),
            tls: OnceLock::new(),
            idle: Mutex::default(),
            catalogue: OnceCell::new(),
        }
    }

    pub(super) fn scrubber(&self) -> &Arc<Scrubber> {
        (self.scrubber).get_or_init(|| Arc::new(Scrubber::masking(&self.target.secrets)))
    }

    /// Sends `request`, and follows no redirect. Once the response has been read, the
    /// connection may be given to [`release`](Self::release).
    pub(super) async fn send(
        &self,
        mut request: Request<Full<Bytes>>,
        egress: &dyn Egress,
    ) -> Result<(Response<Scrubbed<Incoming>>, Sender), Failure> {
        loop {
            let pooled = self.take_idle();
            let was_pooled = pooled.is_some();
            let mut sender = match pooled {
                Some(sender) => sender,
                None => {
                    (Box::pin(self.connect(egress)).await).map_err(|error| self.failure(&error))?
                }
            };
            if sender.ready().await.is_err() && was_pooled {
                continue;
            }
            let mut error = match sender.try_send_request(request).await {
                Ok(response) => return Ok((self.scrub(response)?, sender)),
                Err(error) => error,
            };
            match error.take_message() {
                Some(unsent) if was_pooled => request = unsent,
                _ => return Err(self.failure(&io::Error::other(error.into_error()))),
            }
        }
    }

    fn scrub(&self, response: Response<Incoming>) -> Result<Response<Scrubbed<Incoming>>, Failure> {
        let was_answered = response.status().is_success();
        scrub::response(self.scrubber(), response).map_err(|error| Failure {
            refusal: Refusal::new(502, "upstream_error", error.to_string()),
            was_answered,
        })
    }

    fn failure(&self, error: &io::Error) -> Failure {
        let endpoint = &self.target.address.endpoint;
        // A certificate's error lists its names, which would give a confidential host away.
        let message = match endpoint.confidential {
            true => {
                format!("cannot reach the {} target: {}", self.target.provider.name(), error.kind())
            }
            false => format!("cannot reach {}:{}: {error}", endpoint.host, endpoint.port),
        };
        let refusal = match error.kind() {
            io::ErrorKind::PermissionDenied => Refusal::new(403, "upstream_blocked", message),
            io::ErrorKind::TimedOut => Refusal::new(504, "upstream_error", message),
            _ => Refusal::new(502, "upstream_error", message),
        };
        Failure { refusal, was_answered: false }
    }

    fn take_idle(&self) -> Option<Sender> {
        let mut idle = lock(&self.idle);
        let (sender, since) = idle.pop()?;
        if since.elapsed() < IDLE_TIMEOUT {
            return Some(sender);
        }
        idle.clear();
        None
    }

    pub(super) fn release(&self, sender: Sender) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE {
            idle.push((sender, Instant::now()));
        }
    }

    async fn connect(&self, egress: &dyn Egress) -> io::Result<Sender> {
        let address = &self.target.address;
        let connecting = async {
            let stream = egress.dial(&address.endpoint).await?;
            stream.set_nodelay(true)?;
            if !address.tls {
                return handshake(stream).await;
            }
            let name = address.endpoint.host.clone().try_into().map_err(io::Error::other)?;
            handshake(self.tls(egress)?.connect(name, stream).await?).await
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    fn tls(&self, egress: &dyn Egress) -> io::Result<&TlsConnector> {
        if let Some(connector) = self.tls.get() {
            return Ok(connector);
        }
        let mut config = Arc::unwrap_or_clone(egress.tls_config()?);
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(self.tls.get_or_init(|| Arc::new(config).into()))
    }

    /// The provider's models, if they have been fetched.
    pub(super) fn known_models(&self) -> Option<&Vec<String>> {
        self.catalogue.get()
    }

    /// The provider's models, fetched on first use. Empty if it will not list them.
    pub(super) async fn catalogue(&self, path: &str, egress: &dyn Egress) -> &[String] {
        let fetch = || async {
            let fetched = timeout(CATALOGUE_TIMEOUT, self.fetch_catalogue(path, egress)).await;
            fetched.ok().flatten().ok_or(())
        };
        (self.catalogue.get_or_try_init(fetch).await).map_or(&[], Vec::as_slice)
    }

    /// `None` for a failure that may pass.
    async fn fetch_catalogue(&self, path: &str, egress: &dyn Egress) -> Option<Vec<String>> {
        #[derive(Default, Deserialize)]
        struct Catalogue {
            #[serde(alias = "models")]
            data: Vec<Entry>,
        }
        #[derive(Deserialize)]
        struct Entry {
            id: Option<String>,
            name: Option<String>,
        }

        let mut request = Request::get(path).body(Full::default()).ok()?;
        let id = headers::request_id(request.headers());
        headers::for_upstream(request.headers_mut(), &self.target, Api::Models, &id);
        let (response, sender) = self.send(request, egress).await.ok()?;
        if response.status().is_server_error() || response.status() == 429 {
            return None;
        }
        let body = Limited::new(response.into_body(), MAX_CATALOGUE).collect().await.ok()?;
        self.release(sender);
        let catalogue: Catalogue = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        let names = catalogue.data.into_iter().filter_map(|entry| entry.id.or(entry.name));
        let names = names.map(|name| name.trim_start_matches("models/").to_owned());
        Some(names.filter(|name| is_model_name(name)).collect())
    }
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<Sender> {
    let handshake = http1::Builder::new().writev(false).handshake(TokioIo::new(stream));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}
