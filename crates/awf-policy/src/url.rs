//! Request URLs, and the patterns of `--allow-urls`.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::glob::GlobSet;
use crate::host::split_port;
use crate::{Error, Pattern, Scheme, Target};

/// Servers behind one another each decode once, so escapes can be nested this deep.
const DECODING_ROUNDS: usize = 3;

/// An `http` or `https` URL whose host is canonical and whose path is as the client sent it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url<'a> {
    pub scheme: Scheme,
    pub target: Target,
    /// The path and the query. It may be empty, or start with `?`.
    pub path: &'a str,
}

impl<'a> Url<'a> {
    pub fn parse(text: &'a str) -> Result<Url<'a>, Error> {
        let (Some(scheme), rest) = Scheme::split(text) else {
            let why = "it must start with http:// or https://";
            return Err(Error::Url { text: text.into(), why });
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let target = Target::parse(authority, Some(scheme.default_port()))?;
        Ok(Url { scheme, target, path })
    }

    /// The host, with the port unless it is the scheme's own: the value of a `Host` header.
    pub fn authority(&self) -> impl fmt::Display {
        fmt::from_fn(|f| match self.target.port == self.scheme.default_port() {
            true => write!(f, "{}", self.target.host),
            false => write!(f, "{}", self.target),
        })
    }
}

/// `[METHOD[|METHOD…] ]https://host[:port]/path[?query]`.
#[derive(Clone, Debug)]
pub struct UrlRule {
    text: String,
    /// Empty for any method.
    methods: Vec<String>,
    host: String,
    port: u16,
    path: String,
    /// Without it, any query matches.
    query: Option<GlobSet>,
}

impl UrlRule {
    fn parse(text: &str) -> Result<UrlRule, &'static str> {
        let (methods, url) = text.split_once(' ').unwrap_or(("", text));
        let methods = methods.split_terminator('|').map(str::to_ascii_uppercase);
        let methods: Vec<String> = methods.collect();
        let is_word = |m: &String| !m.is_empty() && m.bytes().all(|b| b.is_ascii_alphabetic());
        if !methods.iter().all(is_word) {
            return Err("only methods may precede the URL, as in \"GET|HEAD https://host/path\"");
        }
        let (Some(Scheme::Https), rest) = Scheme::split(url.trim_start_matches(' ')) else {
            return Err("it must start with https://");
        };
        let slash = rest.find('/').ok_or("it needs a path, as in https://example.com/docs/*")?;
        let (authority, path) = rest.split_at(slash);
        if !path.bytes().all(|b| b.is_ascii_graphic()) || is_ambiguous(path) {
            return Err(
                "the path must be percent-encoded ASCII, without `#`, `.` or `..` segments",
            );
        }
        let (host, port) = split_port(authority)?;
        let host = match Pattern::parse(host)? {
            Pattern::Exact(host) | Pattern::Domain(host) => host.as_str().into(),
            Pattern::Wildcard(glob) => glob,
        };
        let (path, query) = split_query(path);
        let query = query.map(|pattern| {
            let mut set = GlobSet::default();
            set.insert(&format!("?{pattern}"), 0);
            set
        });
        let (text, port) = (text.into(), port.unwrap_or(443));
        Ok(UrlRule { text, methods, host, port, path: path.into(), query })
    }

    /// The host's name or wildcard.
    pub(crate) fn host(&self) -> &str {
        &self.host
    }
}

impl FromStr for UrlRule {
    type Err = Error;

    fn from_str(text: &str) -> Result<UrlRule, Error> {
        UrlRule::parse(text).map_err(|why| Error::UrlRule { text: text.into(), why })
    }
}

impl fmt::Display for UrlRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Host, path and query are matched apart, so that no `*` reaches from one into the next.
#[derive(Clone, Debug, Default)]
pub(crate) struct UrlIndex {
    pub rules: Vec<UrlRule>,
    hosts: GlobSet,
    paths: GlobSet,
}

impl UrlIndex {
    pub fn new(rules: Vec<UrlRule>) -> UrlIndex {
        let mut index = UrlIndex { rules, ..UrlIndex::default() };
        for (position, rule) in index.rules.iter().enumerate() {
            index.hosts.insert(&rule.host, position);
            index.paths.insert(&rule.path, position);
        }
        index
    }

    pub fn allows(&self, method: &str, url: &Url) -> bool {
        if url.scheme != Scheme::Https || is_ambiguous(url.path) {
            return false;
        }
        let (path, query) = split_query(url.path);
        let query = format!("?{}", query.unwrap_or_default());
        let mut by_host = self.hosts.matches(url.target.host.as_str());
        by_host.sort_unstable();
        let by_path = self.paths.matches(if path.is_empty() { "/" } else { path });
        by_path.into_iter().filter(|i| by_host.binary_search(i).is_ok()).any(|i| {
            let rule = &self.rules[i];
            rule.port == url.target.port
                && (rule.methods.is_empty() || rule.methods.iter().any(|m| m == method))
                && rule.query.as_ref().is_none_or(|set| !set.matches(&query).is_empty())
        })
    }
}

fn split_query(path: &str) -> (&str, Option<&str>) {
    path.split_once('?').map_or((path, None), |(path, query)| (path, Some(query)))
}

/// Whether a server might resolve the path to somewhere other than it reads.
fn is_ambiguous(path_and_query: &str) -> bool {
    let path = decoded(split_query(path_and_query).0);
    let mut segments = path.split(['/', '\\', ';']);
    path_and_query.contains('#')
        || path.contains(|c: char| c.is_control() || c == '?')
        || segments.any(|segment| segment == "." || segment == "..")
}

pub(crate) fn decoded(text: &str) -> String {
    let mut text = text.to_owned();
    for _ in 0..DECODING_ROUNDS {
        if text.contains('%') {
            text = percent_decode_str(&text).decode_utf8_lossy().into_owned();
        }
    }
    text
}
