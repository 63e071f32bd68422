//! The proxy that the host itself must go through.

use std::io;
use std::str::FromStr;

use awf_policy::{AddressClass, AddressRange, Host, Scheme, Target};

use super::conn::Conn;
use crate::Error;
use crate::http1::{Response, read_head};

const DEFAULT_PORT: u16 = 3128;

/// A parent proxy, and the hosts that are reached without it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpstreamProxy {
    pub target: Target,
    direct: Vec<Direct>,
}

/// One entry of `no_proxy`.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Direct {
    All,
    Range(AddressRange),
    Domain(Host),
}

impl UpstreamProxy {
    /// The proxy given by `flag`, or else by the proxy variables, which `variable` looks up.
    pub fn detect(
        flag: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<UpstreamProxy>, Error> {
        let value = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let mut chosen = flag.map(str::parse::<UpstreamProxy>).transpose()?;
        if chosen.is_none() {
            for name in ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY"] {
                let Some(url) = value(name) else { continue };
                let found = Self::parse(&url).map_err(|why| Error::UpstreamProxy { name, why })?;
                if *chosen.get_or_insert(found.clone()) != found {
                    return Err(Error::ProxyVariablesDisagree);
                }
            }
        }
        let no_proxy = value("no_proxy").or_else(|| value("NO_PROXY")).unwrap_or_default();
        let direct = no_proxy.split([',', ' ']).filter_map(Direct::parse).collect();
        Ok(chosen.map(|proxy| UpstreamProxy { direct, ..proxy }))
    }

    /// The URL is never quoted back, since it may hold a password.
    fn parse(url: &str) -> Result<UpstreamProxy, &'static str> {
        let (scheme, rest) = Scheme::split(url.trim());
        if scheme == Some(Scheme::Https) || rest.contains("://") {
            return Err("only http:// proxies are supported");
        }
        if rest.contains('@') {
            return Err("credentials in the URL are not supported");
        }
        let target = Target::parse(rest.trim_end_matches('/'), Some(DEFAULT_PORT));
        let target = target.map_err(|_| "write it as http://HOST:PORT")?;
        let class = target.host.address().map(AddressClass::of);
        if target.host.as_str() == "localhost" || class.is_some_and(|class| !class.is_routable()) {
            return Err("it must not be on a loopback, link-local or reserved address");
        }
        Ok(UpstreamProxy { target, direct: Vec::new() })
    }

    pub(crate) fn serves(&self, host: &Host) -> bool {
        !self.direct.iter().any(|entry| match entry {
            Direct::All => true,
            Direct::Range(range) => host.address().is_some_and(|address| range.contains(address)),
            Direct::Domain(domain) => {
                let front = host.as_str().strip_suffix(domain.as_str());
                front.is_some_and(|front| front.is_empty() || front.ends_with('.'))
            }
        })
    }
}

impl FromStr for UpstreamProxy {
    type Err = Error;

    fn from_str(url: &str) -> Result<UpstreamProxy, Error> {
        Self::parse(url).map_err(|why| Error::UpstreamProxy { name: "--upstream-proxy", why })
    }
}

impl Direct {
    fn parse(entry: &str) -> Option<Direct> {
        if entry == "*" {
            return Some(Direct::All);
        }
        let domain = || entry.trim_start_matches(['*', '.']).parse().map(Direct::Domain);
        entry.parse().map(Direct::Range).or_else(|_| domain()).ok()
    }
}

/// Asks a parent proxy for a tunnel to `target`.
pub(super) async fn open_tunnel(parent: &mut Conn, target: &Target) -> io::Result<()> {
    let (mut reader, mut writer) = parent.split();
    writer.send(format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n").as_bytes()).await?;
    let head = read_head(&mut reader).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
    match Response::parse(&head, "CONNECT")?.status {
        200..=299 => Ok(()),
        status => Err(io::Error::other(format!("the upstream proxy answered {status}"))),
    }
}
