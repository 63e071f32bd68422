//! The gateway's addresses inside the sealed namespace, and what each one leads to.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use awf_credentials::{API_PROXY_ADDRESS, API_PROXY_PORTS};
use awf_policy::{AddressClass, HOST_NAME, Host, Policy};

use crate::Error;
use crate::names::SYNTHETIC_RANGE;

/// The forward proxy.
pub const PROXY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(172, 30, 0, 10), 3128);
const RESOLVER_ADDRESS: SocketAddrV4 = SocketAddrV4::new(*PROXY_ADDRESS.ip(), 53);
const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 30, 0, 1);
const PEER_OCTETS: std::ops::Range<u8> = 100..132;
/// Where a peer with no port of its own can be reached without the proxy.
const PEER_PORTS: [u16; 3] = [80, 443, 8080];
/// Each port that works without the proxy takes a listening socket.
const MAX_DIRECT: usize = 128;

/// A socket that the gateway wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: SocketAddrV4,
    pub transport: Transport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    Udp,
}

pub(crate) struct Layout {
    pub endpoints: Vec<Endpoint>,
    pub local_ranges: Vec<(Ipv4Addr, u8)>,
    /// The host and the peers.
    pub services: Vec<(Ipv4Addr, Host)>,
    pub nameserver: Option<Ipv4Addr>,
    pub warning: Option<String>,
}

impl Layout {
    pub fn new(policy: &Policy, transparent: bool) -> Result<Layout, Error> {
        let mut direct = Vec::new();
        let mut local_ranges = Vec::new();
        if transparent {
            let ports = [80, 443].into_iter().chain(policy.allow_rules().filter_map(|r| r.port));
            direct.extend(ports.chain(policy.extra_ports().iter()).map(anywhere));
            local_ranges.push(SYNTHETIC_RANGE);
            local_ranges.extend(listed_addresses(policy).into_iter().map(|address| (address, 32)));
        }

        let mut services: Vec<(Ipv4Addr, Host)> = Vec::new();
        let mut octets = PEER_OCTETS;
        for peer in policy.peers() {
            let address = match services.iter().find(|(_, name)| *name == peer.name) {
                Some(&(address, _)) => address,
                None => {
                    let octet = octets.next().ok_or(Error::TooManyPeers(PEER_OCTETS.len()))?;
                    services.push((Ipv4Addr::new(172, 30, 0, octet), peer.name.clone()));
                    Ipv4Addr::new(172, 30, 0, octet)
                }
            };
            let ports = if peer.port.is_some() { peer.port.as_slice() } else { &PEER_PORTS };
            direct.extend(ports.iter().map(|&port| SocketAddrV4::new(address, port)));
        }
        if !policy.host_ports().is_empty() {
            services.push((HOST_ADDRESS, HOST_NAME.parse().expect("the host's name is valid")));
            direct.extend(policy.host_ports().iter().map(|p| SocketAddrV4::new(HOST_ADDRESS, p)));
        }

        // A wide range of extra ports must not crowd out the ports that were named one by one.
        direct.sort_by_key(|a| policy.extra_ports().contains(a.port()) && a.port() > 443);
        let mut tcp = BTreeSet::new();
        let mut direct = direct.into_iter();
        while tcp.len() < MAX_DIRECT
            && let Some(address) = direct.next()
        {
            tcp.insert(address);
        }
        let warning = direct.any(|address| !tcp.contains(&address)).then(|| {
            format!("Only {MAX_DIRECT} ports can be reached directly; the rest need the proxy")
        });
        tcp.insert(PROXY_ADDRESS);
        tcp.extend(API_PROXY_PORTS.into_iter().map(|p| SocketAddrV4::new(API_PROXY_ADDRESS, p)));

        // A socket on every address already takes that port's connections to a particular one.
        let needed =
            |a: &&SocketAddrV4| a.ip().is_unspecified() || !tcp.contains(&anywhere(a.port()));
        let listen = |&address| Endpoint { address, transport: Transport::Tcp };
        let mut endpoints: Vec<Endpoint> = tcp.iter().filter(needed).map(listen).collect();
        if transparent {
            endpoints.push(Endpoint { address: RESOLVER_ADDRESS, transport: Transport::Udp });
        }
        let nameserver = transparent.then_some(*RESOLVER_ADDRESS.ip());
        Ok(Layout { endpoints, local_ranges, services, nameserver, warning })
    }

    /// The service or listed address that one of our fixed addresses stands for.
    pub fn host_at(&self, address: Ipv4Addr) -> Option<Host> {
        let service = self.services.iter().find(|(at, _)| *at == address);
        let listed =
            || self.local_ranges.contains(&(address, 32)).then(|| IpAddr::V4(address).into());
        service.map(|(_, name)| name.clone()).or_else(listed)
    }
}

fn anywhere(port: u16) -> SocketAddrV4 {
    SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port)
}

fn listed_addresses(policy: &Policy) -> BTreeSet<Ipv4Addr> {
    let addresses = policy.allow_rules().filter_map(|rule| match rule.host()?.address()? {
        // The guest's own network.
        IpAddr::V4(v4) if matches!(v4.octets(), [172, 30, 0, _] | [100, 64, 0, 0..=3]) => None,
        IpAddr::V4(v4) if AddressClass::of(v4.into()).is_routable() => Some(v4),
        _ => None,
    });
    addresses.collect()
}

#[cfg(test)]
mod tests {
    use awf_policy::Spec;

    use super::*;

    #[test]
    fn the_first_port_past_the_limit_draws_the_warning() {
        let warns = |ports: &str| {
            let spec = Spec { host_service_ports: ports.parse().unwrap(), ..Spec::default() };
            Layout::new(&Policy::new(spec).unwrap(), false).unwrap().warning.is_some()
        };
        assert!(!warns("2001-2128"));
        assert!(warns("2001-2129"));
    }
}
