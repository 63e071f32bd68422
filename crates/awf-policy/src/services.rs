//! What the operator can open besides the internet: ports on the host, and peers.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::host::parse_port;
use crate::{AddressClass, Error, Host, parse_csv};

/// The guest's name for the machine that runs it.
pub const HOST_NAME: &str = "host.docker.internal";

/// Every name of that machine. The last is what [`HOST_NAME`] resolves to in the guest.
pub(crate) const HOST_ALIASES: [&str; 5] =
    [HOST_NAME, "localhost", "127.0.0.1", "::1", "172.30.0.1"];

/// Remote shells, mail and databases: never opened for every allowed domain at once.
pub const DANGEROUS_PORTS: [u16; 21] = [
    22, 23, 25, 110, 143, 445, 1433, 1521, 3306, 3389, 5432, 5984, 6379, 6984, 8086, 8088, 9200,
    9300, 27017, 27018, 28017,
];

pub(crate) const WEB_PORTS: [u16; 2] = [80, 443];

/// What the rule `localhost` opens on the host when no ports are given.
pub(crate) const DEVELOPMENT_PORTS: [u16; 12] =
    [3000, 3001, 4000, 4200, 5000, 5173, 8000, 8080, 8081, 8888, 9000, 9090];

/// A set of ports, written as `80,443,3000-3010`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports(BTreeSet<u16>);

impl Ports {
    pub fn contains(&self, port: u16) -> bool {
        self.0.contains(&port)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> {
        self.0.iter().copied()
    }
}

impl FromIterator<u16> for Ports {
    fn from_iter<I: IntoIterator<Item = u16>>(ports: I) -> Ports {
        Ports(ports.into_iter().collect())
    }
}

struct PortRange(u16, u16);

impl FromStr for PortRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<PortRange, Error> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (parse_port(first.trim()), parse_port(last.trim())) {
            (Some(first), Some(last)) if first <= last => Ok(PortRange(first, last)),
            _ => Err(Error::Port(text.into())),
        }
    }
}

impl FromStr for Ports {
    type Err = Error;

    fn from_str(text: &str) -> Result<Ports, Error> {
        Ok(parse_csv(text)?.into_iter().flat_map(|PortRange(first, last)| first..=last).collect())
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ports: Vec<u16> = self.iter().collect();
        let runs = ports.chunk_by(|low, high| high - low == 1).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

/// A trusted service, such as an MCP gateway, that the guest reaches by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Host,
    pub address: IpAddr,
    /// The only port granted. Without it, every port is.
    pub port: Option<u16>,
}

impl Peer {
    /// The identifier of this peer's manifest entry.
    pub fn rule_id(&self) -> String {
        format!("allow-topology-peer-{}", self.name)
    }

    fn parse(text: &str) -> Result<Peer, &'static str> {
        const FORM: &str = "write NAME=ADDRESS or NAME=ADDRESS:PORT";
        let (name, place) = text.split_once('=').ok_or(FORM)?;
        let name = Host::parse(name)?;
        let (address, port) = match place.parse::<SocketAddr>() {
            Ok(socket) => (socket.ip(), Some(socket.port())),
            Err(_) => (place.parse().map_err(|_| FORM)?, None),
        };
        if name.address().is_some() || port == Some(0) {
            return Err(FORM);
        }
        if [HOST_NAME, "localhost", "api-proxy"].contains(&name.as_str()) {
            return Err("that name has a fixed meaning in the guest; choose another");
        }
        let class = AddressClass::of(address);
        if !class.is_routable() && class != AddressClass::Loopback {
            return Err(
                "link-local, metadata, multicast and reserved addresses are never reachable",
            );
        }
        Ok(Peer { name, address, port })
    }
}

impl FromStr for Peer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Peer, Error> {
        Peer::parse(text).map_err(|why| Error::Peer { text: text.into(), why })
    }
}
