//! The canonical form of a host: the one value that is checked, dialled and logged.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use crate::Error;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;
pub(crate) const REDACTED: &str = "redacted.invalid";

/// A lower-case ASCII name without a final dot, or an address in its usual spelling.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    text: Arc<str>,
    address: Option<IpAddr>,
}

impl Host {
    /// Stands in a log for a name that holds a credential.
    pub fn redacted() -> Host {
        Host { text: REDACTED.into(), address: None }
    }

    /// The name, or the address without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The address, if this host is one.
    pub fn address(&self) -> Option<IpAddr> {
        self.address
    }

    pub(crate) fn parse(text: &str) -> Result<Host, &'static str> {
        if text.starts_with('[') || text.contains(':') {
            let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
            let address: Result<Ipv6Addr, _> = bare.unwrap_or(text).parse();
            return Ok(IpAddr::V6(address.map_err(|_| "it is not an IPv6 address")?).into());
        }
        let name = canonical_name(text)?;
        if name.contains('*') {
            return Err("a host has no wildcard");
        }
        // Resolvers read `0x7f.1` and `2130706433` as addresses, so they must not pass as names.
        if name.rsplit('.').next().is_some_and(is_numeric) {
            let address = legacy_ipv4(&name).ok_or("it ends in a number but is not an address")?;
            return Ok(IpAddr::V4(address).into());
        }
        Ok(Host { text: name.into(), address: None })
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Host {
        let address = address.to_canonical();
        Host { text: address.to_string().into(), address: Some(address) }
    }
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Host, Error> {
        Host::parse(text).map_err(|why| Error::Host { text: text.into(), why })
    }
}

/// Writes the host as it stands in a URL, with brackets around an IPv6 address.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(IpAddr::V6(_)) => write!(f, "[{}]", self.text),
            _ => f.write_str(&self.text),
        }
    }
}

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    /// Parses `host[:port]`. Without a default, the port is required.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Target, Error> {
        let parse = || {
            let (host, port) = split_port(authority)?;
            let port = port.or(default_port).ok_or("it needs a port")?;
            Ok(Target { host: Host::parse(host)?, port })
        };
        parse().map_err(|why| Error::Host { text: authority.into(), why })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// Splits a final `:port` off. The colons of a bare IPv6 address are left alone.
pub(crate) fn split_port(authority: &str) -> Result<(&str, Option<u16>), &'static str> {
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let port = parse_port(port).ok_or("the port must be a number from 1 to 65535")?;
            Ok((host, Some(port)))
        }
        _ => Ok((authority, None)),
    }
}

pub(crate) fn parse_port(text: &str) -> Option<u16> {
    let digits = text.bytes().all(|b| b.is_ascii_digit());
    text.parse().ok().filter(|&port| digits && port != 0)
}

/// Lower-cases a name or a wildcard pattern, encodes it as ASCII and checks its labels.
pub(crate) fn canonical_name(text: &str) -> Result<String, &'static str> {
    const TOO_LONG: &str = "it is longer than a domain name can be";
    if text.len() > 4 * MAX_NAME {
        return Err(TOO_LONG);
    }
    let mut name = if text.is_ascii() {
        text.to_ascii_lowercase()
    } else if text.split('.').any(|l| l.contains('*') && !l.is_ascii()) {
        return Err("a label with a wildcard must be ASCII");
    } else {
        idna::domain_to_ascii(text).map_err(|_| "it is not a valid international name")?
    };
    if name.ends_with('.') {
        name.pop();
    }
    if name.is_empty() {
        return Err("it is empty");
    }
    if !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.*".contains(&b)) {
        return Err("a name holds only letters, digits, hyphens, underscores and dots");
    }
    if name.split('.').any(str::is_empty) {
        return Err("it has an empty label");
    }
    if name.len() > MAX_NAME || name.split('.').any(|label| label.len() > MAX_LABEL) {
        return Err(TOO_LONG);
    }
    Ok(name)
}

fn is_numeric(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|b| b.is_ascii_hexdigit()),
        None => label.bytes().all(|b| b.is_ascii_digit()),
    }
}

/// Reads an address as `inet_aton` does: up to four decimal, octal or hexadecimal parts, of which
/// the last fills the remaining bytes.
fn legacy_ipv4(name: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match part.strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok(),
        None if part.starts_with('0') => u32::from_str_radix(part, 8).ok(),
        None => part.parse().ok(),
    };
    let parts: Vec<u32> = name.split('.').map(number).collect::<Option<_>>()?;
    let (last, leading) = parts.split_last()?;
    let mut octets = last.to_be_bytes();
    if leading.len() > 3 || octets[..leading.len()].iter().any(|&byte| byte != 0) {
        return None;
    }
    for (octet, &part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(part).ok()?;
    }
    Some(octets.into())
}
