//! An API proxy between a test's client and a mock provider.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ffi::OsString,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use awf_credentials::{ApiProxy, Credentials, Dialing, Egress, Endpoint, Settings};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, Uri, request::Builder};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

pub const OPENAI: u16 = 10000;
pub const ANTHROPIC: u16 = 10001;
pub const COPILOT: u16 = 10002;
pub const GEMINI: u16 = 10003;
pub const VERTEX: u16 = 10004;

pub const CHAT: &str = "/chat/completions";
pub const KEY: &str = "real-openai/key+0123456789";
pub const KEYS: [(&str, &str); 5] = [
    ("OPENAI_API_KEY", KEY),
    ("ANTHROPIC_API_KEY", "real-anthropic-key"),
    ("COPILOT_GITHUB_TOKEN", "real-copilot-token"),
    ("GEMINI_API_KEY", "real-gemini-key"),
    ("GOOGLE_API_KEY", "real-vertex-key"),
];

pub type Answer = Response<BoxBody<Bytes, io::Error>>;

/// Among an answer's extensions, holds it back until notified.
pub type Gate = Arc<tokio::sync::Notify>;

pub fn host_env(variables: &[(&str, &str)]) -> BTreeMap<OsString, OsString> {
    variables.iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Settings whose `apiProxy` section is `section`.
pub fn settings(section: Value) -> Settings {
    Settings { api_proxy: serde_json::from_value(section).unwrap(), ..Settings::default() }
}

pub fn answer(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Answer {
    let head = Response::builder().status(status);
    let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    head.body(Full::new(body.into()).map_err(io::Error::other).boxed()).unwrap()
}

pub fn answer_json(body: &Value) -> Answer {
    answer(200, &[("content-type", "application/json")], body.to_string())
}

/// A chat completion that used 100 tokens in and 10 out.
pub fn completion(seen: &Seen) -> Answer {
    let model = &seen.json()["model"];
    answer_json(&json!({"model": model, "usage": {"prompt_tokens": 100, "completion_tokens": 10}}))
}

/// Feeds a streamed body. An error breaks the connection.
pub type Feed = mpsc::UnboundedSender<io::Result<Bytes>>;

pub fn event_stream() -> (Feed, Answer) {
    let (feed, mut chunks): (Feed, _) = mpsc::unbounded_channel();
    let frames = futures_util::stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|chunk| Some(chunk?.map(Frame::data)))
    });
    let answer = answer(200, &[("content-type", "text/event-stream")], "");
    (feed, answer.map(|_| StreamBody::new(frames).boxed()))
}

pub fn event(data: &Value) -> Bytes {
    format!("data: {data}\n\n").into()
}

/// A request as the provider received it.
#[derive(Clone)]
pub struct Seen {
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub upgrade: Option<OnUpgrade>,
}

impl Seen {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

/// A response as the guest received it.
pub struct Got {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Got {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    /// The status, and the error's type if there is one.
    pub fn verdict(&self) -> String {
        let kind = self.json()["error"]["type"].take();
        format!("{} {}", self.status, kind.as_str().unwrap_or_default()).trim().to_owned()
    }
}

/// Sends every dial to the mock. `ok.test` and its subdomains are the allowlist.
struct ToMock {
    mock: SocketAddr,
    tls: Arc<rustls::ClientConfig>,
    dialled: Mutex<Vec<String>>,
}

impl Egress for ToMock {
    fn dial<'a>(&'a self, target: &'a Endpoint) -> Dialing<'a> {
        Box::pin(async {
            if target.host == "blocked.test" {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            self.dialled.lock().unwrap().push(format!("{}:{}", target.host, target.port));
            TcpStream::connect(self.mock).await
        })
    }

    fn tls_config(&self) -> io::Result<Arc<rustls::ClientConfig>> {
        Ok(Arc::clone(&self.tls))
    }

    fn allows(&self, url: &Uri) -> bool {
        self.allows_all_under(url.host().unwrap())
    }

    fn allows_all_under(&self, domain: &str) -> bool {
        domain == "ok.test" || domain.ends_with(".ok.test")
    }
}

pub struct Rig {
    pub proxy: Arc<ApiProxy>,
    egress: Arc<ToMock>,
    seen: Arc<Mutex<Vec<Seen>>>,
    logs: tempfile::TempDir,
}

impl Rig {
    /// All five providers, at their default hosts.
    pub async fn new(
        section: Value,
        provider: impl Fn(&Seen) -> Answer + Send + Sync + 'static,
    ) -> Self {
        Self::with(settings(section), &KEYS, provider).await
    }

    pub async fn answering_once(answer: Answer) -> Self {
        let answer = Mutex::new(Some(answer));
        Self::new(json!({}), move |_| answer.lock().unwrap().take().unwrap()).await
    }

    pub async fn with(
        settings: Settings,
        variables: &[(&str, &str)],
        provider: impl Fn(&Seen) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let (server_tls, client_tls) = tls();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let egress = Arc::new(ToMock {
            mock: listener.local_addr().unwrap(),
            tls: client_tls,
            dialled: Mutex::default(),
        });
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&seen);
        let provider = move |seen: Seen| {
            log.lock().unwrap().push(seen.clone());
            provider(&seen)
        };
        tokio::spawn(serve_mock(listener, server_tls, Arc::new(provider)));
        let logs = tempfile::tempdir().unwrap();
        let credentials = Credentials::new(settings, &host_env(variables)).unwrap();
        let proxy = Arc::new(credentials.open(logs.path()).unwrap());
        Self { proxy, egress, seen, logs }
    }

    /// A new connection from the guest to `port`.
    pub async fn connect(&self, port: u16) -> TcpStream {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let guest = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        tokio::spawn(Arc::clone(&self.proxy).serve_connection(port, accepted, self.egress.clone()));
        guest
    }

    /// Returns once the response's head has arrived.
    pub async fn start(
        &self,
        port: u16,
        head: Builder,
        body: impl Into<Bytes>,
    ) -> Response<Incoming> {
        let stream = TokioIo::new(self.connect(port).await);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        sender.send_request(head.body(Full::new(body.into())).unwrap()).await.unwrap()
    }

    pub async fn send(&self, port: u16, head: Builder, body: impl Into<Bytes>) -> Got {
        let (head, body) = self.start(port, head, body).await.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Got {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8(body.into()).unwrap(),
        }
    }

    pub async fn get(&self, port: u16, target: &str) -> Got {
        self.send(port, Request::get(target), "").await
    }

    pub async fn post(&self, port: u16, target: &str, body: Value) -> Got {
        self.send(port, Request::post(target), body.to_string()).await
    }

    pub async fn chat(&self, model: &str) -> Got {
        self.post(OPENAI, CHAT, json!({"model": model, "messages": []})).await
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn last_seen(&self) -> Seen {
        self.seen().pop().unwrap()
    }

    pub fn dialled(&self) -> Vec<String> {
        self.egress.dialled.lock().unwrap().clone()
    }

    /// The usage log, once it has `count` records.
    pub async fn records(&self, count: usize) -> Vec<Value> {
        let path = self.logs.path().join("api-proxy-logs/token-usage.jsonl");
        let read = || std::fs::read_to_string(&path).unwrap();
        until(|| read().lines().count() >= count).await;
        read().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Waits for something that another task will bring about.
pub async fn until(mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
    }
    panic!("the condition never held");
}

/// A record's input, output, cache-read, cache-write and reasoning tokens.
pub fn counts(record: &Value) -> [u64; 5] {
    ["input", "output", "cache_read", "cache_write", "reasoning"]
        .map(|name| record[format!("{name}_tokens")].as_u64().unwrap())
}

fn tls() -> (tokio_rustls::TlsAcceptor, Arc<rustls::ClientConfig>) {
    let names = [
        "api.openai.com",
        "api.anthropic.com",
        "*.githubcopilot.com",
        "*.enterprise.githubcopilot.com",
        "*.googleapis.com",
        "*.acme.ghe.com",
        "router.test",
    ];
    let issued = rcgen::generate_simple_self_signed(names.map(String::from)).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(issued.cert.der().clone()).unwrap();
    let key = issued.signing_key.serialize_der().try_into().unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let server = rustls::ServerConfig::builder_with_provider(Arc::clone(&provider))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let server = server.with_single_cert(vec![issued.cert.der().clone()], key).unwrap();
    let client = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (Arc::new(server).into(), Arc::new(client))
}

/// Speaks TLS or plain HTTP, whichever the client starts.
async fn serve_mock(
    listener: TcpListener,
    tls: tokio_rustls::TlsAcceptor,
    provider: Arc<dyn Fn(Seen) -> Answer + Send + Sync>,
) {
    const TLS_HANDSHAKE: u8 = 22;
    while let Ok((stream, _)) = listener.accept().await {
        let (tls, provider) = (tls.clone(), Arc::clone(&provider));
        tokio::spawn(async move {
            let mut first = [0];
            stream.set_nodelay(true)?;
            stream.peek(&mut first).await?;
            let stream = match first {
                [TLS_HANDSHAKE] => tokio_util::either::Either::Left(tls.accept(stream).await?),
                _ => tokio_util::either::Either::Right(stream),
            };
            let service = service_fn(|request: Request<Incoming>| async {
                let (mut head, body) = request.into_parts();
                let answer = provider(Seen {
                    target: head.uri.to_string(),
                    upgrade: head.extensions.remove(),
                    headers: head.headers,
                    body: body.collect().await.unwrap().to_bytes(),
                });
                if let Some(gate) = answer.extensions().get::<Gate>() {
                    gate.notified().await;
                }
                Ok::<_, Infallible>(answer)
            });
            let server = hyper::server::conn::http1::Builder::new();
            let connection = server.serve_connection(TokioIo::new(stream), service);
            connection.with_upgrades().await.map_err(io::Error::other)
        });
    }
}
