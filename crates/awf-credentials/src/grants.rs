//! `--secret NAME@host`: a placeholder in the guest that becomes real toward the named hosts.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    sync::{Arc, OnceLock},
};

use aws_lc_rs::rand::{SecureRandom, SystemRandom};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Response, header};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Endpoint, Error, Scrubbed, Secret, UnreadableEncoding,
    provider::Provider,
    scrub::{self, Scrubber, UpstreamBody},
    secret::{HostEnv, MIN_SECRET_LEN, is_variable_name, sensitive_header},
    target::Address,
    websocket,
};

/// The headers in which a placeholder is replaced.
const AUTHENTICATION_FIELDS: &[&str] = &[
    "api-key",
    "authorization",
    "deploy-token",
    "job-token",
    "private-token",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-jfrog-art-api",
    "x-nuget-apikey",
    "x-vault-token",
];

/// Public prefixes by which tools tell one kind of token from another. Longer ones come first.
const TOKEN_PREFIXES: &[&str] = &[
    "github_pat_",
    "ghp_",
    "gho_",
    "ghu_",
    "ghs_",
    "glpat-",
    "npm_",
    "pypi-",
    "hf_",
    "xoxb-",
    "xoxp-",
    "dckr_pat_",
    "sk-ant-oat01-",
    "sk-ant-api03-",
    "sk-proj-",
    "sk-",
    "AIza",
];

/// The secrets that were lent to the guest, and the hosts that may receive each.
#[derive(Default)]
pub struct Grants {
    grants: Vec<Grant>,
    scrubber: OnceLock<Arc<Scrubber>>,
    /// Shared with the API proxy.
    pub(crate) socket_memory: websocket::Memory,
}

struct Grant {
    name: String,
    hosts: Vec<Endpoint>,
    secret: Secret,
    placeholder: String,
}

impl Grant {
    fn covers(&self, host: &str, port: u16) -> bool {
        let host = host.trim_end_matches('.');
        (self.hosts.iter()).any(|each| each.port == port && each.host.eq_ignore_ascii_case(host))
    }

    /// The placeholder must be a whole credential. Were it replaced inside other text, padding
    /// could make a server echo a cut-off secret, which scrubbing would not recognise.
    fn substitute(&self, value: &str) -> Option<HeaderValue> {
        if value == self.placeholder {
            return Some(self.secret.header(""));
        }
        let (scheme, credential) = value.split_once(' ')?;
        let credential = credential.trim_start();
        let is_scheme = |known: &str| scheme.eq_ignore_ascii_case(known);
        let schemes = ["basic", "bearer", "token", "bot", "key", "apikey", "api-key"];
        if credential == self.placeholder && schemes.into_iter().any(is_scheme) {
            return Some(self.secret.header(&format!("{scheme} ")));
        }
        if !is_scheme("basic") {
            return None;
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(credential).ok()?).ok()?;
        let secret = self.secret.expose();
        let pair = match pair.split_once(':')? {
            _ if pair == self.placeholder => secret.to_owned(),
            (user, password) if password == self.placeholder => format!("{user}:{secret}"),
            (user, password) if user == self.placeholder => format!("{secret}:{password}"),
            _ => return None,
        };
        let encoded = BASE64_STANDARD.encode(pair);
        Some(sensitive_header(format!("Basic {encoded}")))
    }
}

impl Grants {
    pub(crate) fn new(wanted: &[String], env: HostEnv<'_>) -> Result<Self, Error> {
        let mut grants: Vec<Grant> = Vec::new();
        for text in wanted {
            let (name, hosts) = parse(text)?;
            if let Some(earlier) = grants.iter_mut().find(|grant| grant.name == name) {
                earlier.hosts.extend(hosts);
                continue;
            }
            let name = name.to_owned();
            if Provider::reads_key(&name) {
                return Err(Error::ProviderKeyGranted(name));
            }
            let Some(secret) = env.secret(&name)? else {
                // `--secret $TOKEN@host` is an easy slip, and puts the value where the name goes.
                let is_value = env.0.values().any(|value| value == OsStr::new(&name));
                return Err(if is_value {
                    Error::MalformedGrant("it holds a variable's value; leave out the $".into())
                } else {
                    let setting = "--secret";
                    Error::UnsetVariable { setting, name }
                });
            };
            if secret.expose().len() < MIN_SECRET_LEN {
                return Err(Error::ShortSecret(name));
            }
            grants.push(Grant { placeholder: shaped_like(secret.expose())?, name, hosts, secret });
        }
        Ok(Self { grants, ..Self::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    /// Each host and port that some secret may be sent to.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, u16)> {
        let hosts = self.grants.iter().flat_map(|grant| &grant.hosts);
        hosts.map(|each| (each.host.as_str(), each.port))
    }

    /// Whether TLS to this host must be intercepted. Subdomains are other hosts.
    pub fn intercepts(&self, host: &str, port: u16) -> bool {
        self.grants.iter().any(|grant| grant.covers(host, port))
    }

    /// Makes placeholders real in a request that will go over verified TLS to `host`, and asks
    /// for a response that [`scrub`](Self::scrub) can read.
    pub fn authorize(&self, host: &str, port: u16, headers: &mut HeaderMap) {
        let mut substituted = false;
        for (name, value) in headers.iter_mut() {
            if !AUTHENTICATION_FIELDS.contains(&name.as_str()) {
                continue;
            }
            let mut grants = self.grants.iter().filter(|grant| grant.covers(host, port));
            if let Some(real) = grants.find_map(|grant| grant.substitute(value.to_str().ok()?)) {
                *value = real;
                substituted = true;
            }
        }
        if substituted {
            // A range could cut an echo into pieces that each look harmless.
            headers.remove(header::RANGE);
        }
        scrub::ask_for_readable_response(headers);
    }

    /// Turns echoed secrets back into placeholders. A compressed body is passed on decoded.
    pub fn scrub<B: UpstreamBody>(
        &self,
        response: Response<B>,
    ) -> Result<Response<Scrubbed<B>>, UnreadableEncoding> {
        scrub::response(self.scrubber(), response)
    }

    /// Relays an upgraded WebSocket until it closes, scrubbing what the upstream sends.
    pub async fn relay_websocket(
        &self,
        guest: impl AsyncRead + AsyncWrite + Unpin,
        upstream: impl AsyncRead + AsyncWrite + Unpin,
    ) {
        let memory = &self.socket_memory;
        websocket::relay(guest, upstream, self.scrubber(), memory, &websocket::Unwatched).await;
    }

    fn scrubber(&self) -> &Arc<Scrubber> {
        self.scrubber.get_or_init(|| {
            let pairs = (self.grants.iter()).map(|each| (&each.secret, each.placeholder.as_str()));
            Arc::new(Scrubber::new(pairs))
        })
    }

    pub(crate) fn secrets(&self) -> impl Iterator<Item = (&str, &Secret)> {
        (self.grants.iter()).map(|grant| (grant.name.as_str(), &grant.secret))
    }

    /// Sets the placeholders, and has git offer each as the password for its hosts.
    pub(crate) fn add_to(&self, guest: &mut BTreeMap<OsString, OsString>) {
        let count = OsStr::new("GIT_CONFIG_COUNT");
        let given = guest.get(count).and_then(|each| each.to_str()?.parse().ok());
        let mut index: u64 = given.map_or(0, |given: u32| given.into());
        for grant in &self.grants {
            let name = &grant.name;
            guest.insert(name.into(), (&grant.placeholder).into());
            for host in &grant.hosts {
                let key = format!("credential.https://{}.helper", authority(host));
                let helper =
                    format!(r#"!printf 'username=x-access-token\npassword=%s\n' "${name}" #"#);
                guest.insert(format!("GIT_CONFIG_KEY_{index}").into(), key.into());
                guest.insert(format!("GIT_CONFIG_VALUE_{index}").into(), helper.into());
                index += 1;
                guest.insert(count.to_owned(), index.to_string().into());
            }
        }
    }
}

fn authority(Endpoint { host, port, .. }: &Endpoint) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn parse(text: &str) -> Result<(&str, Vec<Endpoint>), Error> {
    let malformed = |problem: &str| Error::MalformedGrant(problem.to_owned());
    let (name, hosts) = (text.trim().rsplit_once('@')).ok_or_else(|| malformed("it has no @"))?;
    if !is_variable_name(name.as_bytes()) {
        return Err(malformed("what precedes the @ is not a variable's name"));
    }
    let hosts = hosts.split(',').map(|host| match Address::parse(host) {
        Ok(address) if address.tls && address.base_path.is_empty() => Ok(address.endpoint),
        _ => Err(malformed(&format!("{host:?} is not one exact HTTPS host"))),
    });
    Ok((name, hosts.collect::<Result<_, _>>()?))
}

/// Random text with the secret's length, public prefix, separators and alphabet.
fn shaped_like(secret: &str) -> Result<String, Error> {
    const ALPHANUMERIC: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    let prefix = (TOKEN_PREFIXES.iter().copied())
        .find(|prefix| secret.starts_with(prefix) && secret.len() >= prefix.len() + MIN_SECRET_LEN)
        .unwrap_or_default();
    let rest = &secret.as_bytes()[prefix.len()..];
    let is_separator = |byte: &u8| b"-_.:".contains(byte);
    let fits = |alphabet: &&[u8]| (rest.iter()).all(|b| is_separator(b) || alphabet.contains(b));
    let alphabet = [&ALPHANUMERIC[..10], &ALPHANUMERIC[..16], &ALPHANUMERIC[..36]];
    let alphabet = alphabet.into_iter().find(fits).unwrap_or(ALPHANUMERIC);
    // Where separators are much of the secret, their places would give much of it away.
    let keep_separators = rest.iter().filter(|byte| is_separator(byte)).count() * 4 <= rest.len();

    let mut random = vec![0; rest.len()];
    (SystemRandom::new().fill(&mut random)).map_err(|_| Error::NoRandomness)?;
    let shaped = rest.iter().zip(random).map(|(real, random)| {
        let kept = keep_separators && is_separator(real);
        char::from(if kept { *real } else { alphabet[usize::from(random) % alphabet.len()] })
    });
    Ok(prefix.chars().chain(shaped).collect())
}
