//! HTTP for registries: TLS, proxies, and redirects that leave credentials behind.

use super::Access;
use crate::error::{Context, Error, Result};
use crate::manifest::read_document;
use hyper_util::client::proxy::matcher::Matcher;
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));
const REDIRECTS: usize = 5;
const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*;q=0.1";

pub(super) struct Transport {
    direct: Agent,
    proxied: Option<(Matcher, Agent)>,
    /// The registry is on loopback and does not speak TLS.
    plain: bool,
}

pub(super) struct Answer {
    response: Response<Body>,
    uri: Uri,
    /// A redirect led to another scheme, host or port.
    pub left_origin: bool,
}

impl Transport {
    pub fn new(access: &Access) -> Result<Self> {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let roots = access.roots.iter().map(|root| Certificate::from_der(root).to_owned());
        let tls = TlsConfig::builder().root_certs(RootCerts::from(roots));
        let tls = tls.unversioned_rustls_crypto_provider(provider.into()).build();
        let agent = |proxy| {
            let config = Agent::config_builder().tls_config(tls.clone()).proxy(proxy);
            let config = config.http_status_as_error(false).max_redirects(0).accept(ACCEPT);
            let config = config.user_agent(concat!("awf/", env!("CARGO_PKG_VERSION")));
            config.timeout_connect(PATIENCE).timeout_per_read(PATIENCE).build().new_agent()
        };
        let proxied = access.proxy.as_deref().map(|url| {
            use ureq::ProxyProtocol::{Http, Https};
            // The message leaves the value out, since it may hold a password.
            let proxy = Proxy::new(url).ok().filter(|p| matches!(p.protocol(), Http | Https));
            let bad = || Error::Registry("HTTPS_PROXY must be an http:// or https:// URL".into());
            let matcher = Matcher::builder().all(url).no(&access.no_proxy).build_strict();
            Ok::<_, Error>((matcher.map_err(|_| bad())?, agent(Some(proxy.ok_or_else(bad)?))))
        });
        Ok(Self { direct: agent(None), proxied: proxied.transpose()?, plain: false })
    }

    pub fn ask_registry(&mut self, host: &str, path: &str, secret: Option<&str>) -> Result<Answer> {
        let secure = format!("https://{host}{path}");
        if !self.plain {
            match self.get(&secure, secret) {
                Err(Error::Io { source, .. })
                    if is_not_tls(&source) && secure.parse().is_ok_and(|uri| is_loopback(&uri)) => {
                }
                other => return other,
            }
        }
        self.plain = true;
        self.get(&format!("http://{host}{path}"), secret)
    }

    /// `secret` is the `Authorization` header. It goes to the origin of `url` and nowhere else.
    pub fn get(&self, url: &str, secret: Option<&str>) -> Result<Answer> {
        let first = self.permit(url)?;
        let (mut uri, mut left_origin) = (first.clone(), false);
        for _ in 0..=REDIRECTS {
            left_origin |= origin(&uri) != origin(&first);
            let mut request = self.agent_for(&uri).get(&uri);
            if let Some(secret) = secret.filter(|_| !left_origin) {
                request = request.header("authorization", secret);
            }
            let response = request.call().map_err(ureq::Error::into_io);
            let response = response.to(format_args!("reach {}", origin(&uri)))?;
            let answer = Answer { response, uri, left_origin };
            let is_redirect = matches!(answer.status(), 301..=303 | 307 | 308);
            uri = match answer.header("location").filter(|_| is_redirect) {
                Some(to) if to.starts_with("//") => self.permit(&format!("https:{to}"))?,
                Some(to) if to.starts_with('/') => self.permit(&(origin(&answer.uri) + to))?,
                Some(to) => self.permit(to)?,
                None => return Ok(answer),
            };
        }
        Err(Error::Registry(format!("{} redirects more than {REDIRECTS} times", origin(&first))))
    }

    fn permit(&self, url: &str) -> Result<Uri> {
        let is_safe = |uri: &Uri| match uri.scheme_str() {
            Some("http") => self.plain && is_loopback(uri),
            scheme => scheme == Some("https"),
        };
        url.parse().ok().filter(is_safe).ok_or_else(|| {
            // A query may be a signature that grants access.
            let shown = url.split('?').next().unwrap_or_default();
            Error::Registry(format!("the pull leads to {shown:?}, which is not an HTTPS URL"))
        })
    }

    fn agent_for(&self, uri: &Uri) -> &Agent {
        match &self.proxied {
            Some((matcher, agent)) if !is_loopback(uri) && matcher.intercept(uri).is_some() => {
                agent
            }
            _ => &self.direct,
        }
    }
}

fn origin(uri: &Uri) -> String {
    let port = uri.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default())
}

fn is_loopback(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A certificate that cannot be verified is no reason to go on without one.
fn is_not_tls(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{ConnectionRefused, ConnectionReset, UnexpectedEof};
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidMessage(_)))
        || matches!(error.kind(), ConnectionRefused | ConnectionReset | UnexpectedEof)
}

impl Answer {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        self.response.headers().get_all(name).into_iter().flat_map(|value| value.to_str())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn into_reader(self) -> impl Read {
        self.response.into_body().into_reader()
    }

    /// A refusal, with the registry's own reason if it gave one.
    pub fn describe(self) -> String {
        let (host, path, status) = (origin(&self.uri), self.uri.path(), self.response.status());
        let text = format!("{host} answered {status} for {path:?}");
        let body = read_document(self.into_reader(), "").unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        match body["errors"][0]["message"].as_str() {
            Some(reason) => format!("{text}: {:?}", reason.chars().take(300).collect::<String>()),
            None => text,
        }
    }
}
