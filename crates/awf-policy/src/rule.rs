//! One entry of an allowlist or a block list.

use std::fmt;
use std::str::FromStr;

use crate::host::{canonical_name, split_port};
use crate::{Error, Host, Target};

/// How a client asks for a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// A plain request that the proxy forwards.
    Http,
    /// A tunnel, whatever it carries.
    Https,
}

impl Scheme {
    pub fn default_port(self) -> u16 {
        match self {
            Scheme::Http => 80,
            Scheme::Https => 443,
        }
    }

    /// Splits a leading `http://` or `https://` off, in any letter case.
    pub fn split(text: &str) -> (Option<Scheme>, &str) {
        match text.split_once("://") {
            Some((name, rest)) if name.eq_ignore_ascii_case("http") => (Some(Scheme::Http), rest),
            Some((name, rest)) if name.eq_ignore_ascii_case("https") => (Some(Scheme::Https), rest),
            _ => (None, text),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Scheme::Http => "http",
            Scheme::Https => "https",
        })
    }
}

/// The hosts that a rule covers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// This name or address alone.
    Exact(Host),
    /// This name and every name under it.
    Domain(Host),
    /// Names that match in full, where `*` stands for any characters, dots included.
    Wildcard(String),
}

impl Pattern {
    /// Parses a name, an address or a wildcard. A name stands for itself alone.
    pub(crate) fn parse(text: &str) -> Result<Pattern, &'static str> {
        if !text.contains('*') {
            return Host::parse(text).map(Pattern::Exact);
        }
        let glob = canonical_name(text)?;
        let stars = glob.split('.').filter(|l| l.bytes().all(|b| b == b'*')).count();
        let others = glob.split('.').count() - stars;
        if others == 0 || (stars > 1 && others == 1) {
            return Err("the pattern is too broad; name a domain, as in *.example.com");
        }
        Ok(Pattern::Wildcard(glob))
    }

    /// Widens a single name to the name and its subdomains.
    pub(crate) fn with_subdomains(self) -> Pattern {
        match self {
            Pattern::Exact(host) if host.address().is_none() => Pattern::Domain(host),
            other => other,
        }
    }
}

/// `[scheme://]pattern[:port]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub pattern: Pattern,
    /// The only scheme covered, if there is just one.
    pub scheme: Option<Scheme>,
    /// The only port covered. Without it, an allow rule covers the web ports and a block rule all.
    pub port: Option<u16>,
}

impl Rule {
    /// Allows tunnels to one exact host. For the machine that runs the guest even port 443 is
    /// spelled out, since a rule without a port means something else there.
    pub fn tunnel_to(target: Target) -> Rule {
        let port = Some(target.port).filter(|&port| port != 443 || target.is_host());
        Rule { pattern: Pattern::Exact(target.host), scheme: Some(Scheme::Https), port }
    }

    fn parse(text: &str) -> Result<Rule, &'static str> {
        let (scheme, rest) = Scheme::split(text);
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if rest.contains('/') {
            return Err("a rule is a host with an optional http:// or https:// and port, not a \
                        path or a range; for paths, use --allow-urls");
        }
        let (host, port) = split_port(rest)?;
        let undotted = host.strip_prefix('.');
        let mut pattern = Pattern::parse(undotted.unwrap_or(host))?;
        if let Pattern::Exact(parsed) = &pattern
            && parsed.address().is_some_and(|address| address.is_ipv4())
            && !host.contains(':')
            && parsed.as_str() != host
        {
            return Err("write an IPv4 address as four decimal numbers without leading zeros");
        }
        // A port is opened on the named host alone, unless a leading dot asks for more.
        if port.is_none() || undotted.is_some() {
            pattern = pattern.with_subdomains();
        }
        Ok(Rule { pattern, scheme, port })
    }

    /// The name or address that the rule spells out, unless it is a wildcard.
    pub fn host(&self) -> Option<&Host> {
        match &self.pattern {
            Pattern::Exact(host) | Pattern::Domain(host) => Some(host),
            Pattern::Wildcard(_) => None,
        }
    }

    /// The identifier of the manifest entry that lists this rule as an allow rule.
    pub fn allow_id(&self) -> String {
        if let Some(address) = self.host().and_then(Host::address) {
            return format!("allow-ip-{}", address.to_string().replace(['.', ':'], "-"));
        }
        let scope = match (self.port, self.scheme) {
            (Some(port), _) => &format!("port-{port}"),
            (None, Some(Scheme::Http)) => "http-only",
            (None, Some(Scheme::Https)) => "https-only",
            (None, None) => "both",
        };
        let form = if self.host().is_some() { "plain" } else { "regex" };
        format!("allow-{scope}-{form}")
    }

    /// The identifier of the manifest entry that lists this rule as a block rule.
    pub fn block_id(&self) -> &'static str {
        if self.host().is_some() { "deny-blocked-plain" } else { "deny-blocked-regex" }
    }
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Rule, Error> {
        Rule::parse(text).map_err(|why| Error::Rule { text: text.into(), why })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(scheme) = self.scheme {
            write!(f, "{scheme}://")?;
        }
        match &self.pattern {
            Pattern::Domain(host) if self.port.is_some() => write!(f, ".{host}")?,
            Pattern::Exact(host) | Pattern::Domain(host) => write!(f, "{host}")?,
            Pattern::Wildcard(glob) => f.write_str(glob)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
