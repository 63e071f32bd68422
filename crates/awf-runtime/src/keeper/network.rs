//! The sealed network namespace: loopback, the gateway's sockets, and for a virtual machine a TAP
//! device behind nftables. It has no route out.

use super::Plan;
use crate::{Result, host};
use awf_gateway::{Endpoint, Transport};
use awf_sys::net::Interface;
use awf_sys::{Context, Ids};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

/// Makes the gateway's subnet local, and is the address that a guest without a kernel calls from.
const SANDBOX_SUBNET: (Ipv4Addr, u8) = (Ipv4Addr::new(172, 30, 0, 20), 24);

pub const TAP: &str = "tap0";
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 2);
pub const LINK_PREFIX: u8 = 30;
pub const GUEST_MAC: &str = "06:00:64:40:00:02";

pub struct Tap {
    pub owner: Ids,
    pub nft: PathBuf,
}

pub fn create(plan: &Plan) -> awf_sys::Result<()> {
    // Nothing here can be congested, so a default such as BBR would only cost time.
    let _ = fs::write("/proc/sys/net/ipv4/tcp_congestion_control", "reno");
    Interface::named("lo")?.bring_up()?;
    for (index, (address, prefix)) in [SANDBOX_SUBNET].iter().chain(&plan.local_ranges).enumerate()
    {
        Interface::named(&format!("lo:{index}"))?.set_address(*address, *prefix)?;
    }
    Ok(())
}

pub fn listen(endpoints: &[Endpoint]) -> awf_sys::Result<Vec<OwnedFd>> {
    let open = |endpoint: &Endpoint| {
        let stream = endpoint.transport == Transport::Tcp;
        let kind = if stream { SocketType::STREAM } else { SocketType::DGRAM };
        let socket =
            rustix::net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None)?;
        rustix::net::sockopt::set_socket_reuseaddr(&socket, stream)?;
        rustix::net::bind(&socket, &endpoint.address)?;
        if stream {
            rustix::net::listen(&socket, 4096)?;
        }
        rustix::io::Result::Ok(socket)
    };
    endpoints.iter().map(|at| open(at).to(format_args!("listen on {}", at.address))).collect()
}

impl Tap {
    pub fn create(&self, plan: &Plan) -> Result<()> {
        awf_sys::confine::pass_on_network_control()?;
        host::run_tool(host::tool_command(&self.nft).arg(ruleset(plan)))?;
        let tap = Interface::create_tap(TAP, self.owner)?;
        tap.set_address(HOST_ADDRESS, LINK_PREFIX)?;
        Ok(tap.bring_up()?)
    }
}

/// Filters before routing, so that a packet for an unroutable address is counted and refused too.
fn ruleset(plan: &Plan) -> String {
    let accept = |endpoint: &Endpoint| {
        let protocol = if endpoint.transport == Transport::Tcp { "tcp" } else { "udp" };
        let destinations = match *endpoint.address.ip() {
            Ipv4Addr::UNSPECIFIED => plan.local_ranges.clone(),
            address => vec![(address, 32)],
        };
        let port = endpoint.address.port();
        destinations.into_iter().map(move |(address, prefix)| {
            format!("ip daddr {address}/{prefix} {protocol} dport {port} counter accept\n")
        })
    };
    let accepted: String = plan.endpoints.iter().flat_map(accept).collect();
    format!(
        "table inet awf {{
            chain from_guest {{
                type filter hook prerouting priority filter; policy drop;
                ether saddr != {GUEST_MAC} counter drop
                meta nfproto != ipv4 counter drop
                ip saddr != {GUEST_ADDRESS} counter drop
                {accepted}
                meta l4proto tcp counter reject with tcp reset
                counter reject
            }}
            chain forward {{
                type filter hook forward priority filter; policy drop;
                counter drop
            }}
            chain to_guest {{
                type filter hook output priority filter; policy drop;
                ip daddr {GUEST_ADDRESS} counter accept
                counter drop
            }}
        }}"
    )
}

/// The rules with their counters, and the state of the interfaces.
pub fn describe(plan: &Plan) -> Vec<u8> {
    let list =
        |tap: &Tap| host::run_tool(host::tool_command(&tap.nft).args(["-a", "list ruleset"]));
    let rules = plan.tap.as_ref().map(|tap| list(tap).unwrap_or_else(|error| error.to_string()));
    let mut text = format!("# nftables\n{}", rules.unwrap_or_default());
    for table in ["dev", "route", "arp"] {
        let contents = fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default();
        text += &format!("\n# /proc/net/{table}\n{contents}");
    }
    text.into_bytes()
}

/// Names this network namespace, as `ip netns` would, so that it outlives the run.
pub fn keep(name: &str) -> awf_sys::Result<()> {
    let path = Path::new("/run/netns").join(name);
    fs::create_dir_all("/run/netns")
        .and_then(|()| fs::File::create_new(&path))
        .and_then(|_| Ok(rustix::mount::mount_bind("/proc/self/ns/net", &path)?))
        .to(format_args!("keep the network namespace as {}", path.display()))
}

pub fn forget_namespace(path: &Path) -> awf_sys::Result<()> {
    // After a reboot or a half-finished `keep`, only the file is left.
    let _ = rustix::mount::unmount(path, rustix::mount::UnmountFlags::DETACH);
    fs::remove_file(path).to(format_args!("remove {}", path.display()))
}
