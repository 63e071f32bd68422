//! Turns an allowed name into addresses.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use awf_policy::Host;
use parking_lot::Mutex;

use super::stub;

const REMEMBER: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: usize = 1024;
const MAX_ADDRESSES: usize = 16;

pub(crate) struct Resolver {
    /// Empty to use the host's own resolver.
    servers: Vec<IpAddr>,
    known: Mutex<HashMap<Host, (Instant, Vec<IpAddr>)>>,
}

impl Resolver {
    pub fn new(servers: Vec<IpAddr>) -> Resolver {
        Resolver { servers, known: Mutex::default() }
    }

    /// The addresses to try in order, with the two families taking turns.
    pub async fn resolve(&self, host: &Host) -> io::Result<Vec<IpAddr>> {
        if let Some(address) = host.address() {
            return Ok(vec![address]);
        }
        if let Some((since, addresses)) = self.known.lock().get(host)
            && since.elapsed() < REMEMBER
        {
            return Ok(addresses.clone());
        }
        let addresses = interleave(self.look_up(host.as_str()).await?);
        if addresses.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
        }
        let mut known = self.known.lock();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.insert(host.clone(), (Instant::now(), addresses.clone()));
        Ok(addresses)
    }

    async fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let hosts = std::fs::read("/etc/hosts").unwrap_or_default();
        let listed = in_hosts_file(&String::from_utf8_lossy(&hosts), name);
        if !listed.is_empty() {
            return Ok(listed);
        }
        if !self.servers.is_empty() {
            return stub::look_up(&self.servers, name).await;
        }
        // The final dot keeps the search list from turning the checked name into another. It
        // also hides the hosts file from the C library, which is why that was read above.
        let absolute = if name.contains('.') { format!("{name}.") } else { name.to_owned() };
        Ok(tokio::net::lookup_host((absolute, 0)).await?.map(|found| found.ip()).collect())
    }
}

fn in_hosts_file(file: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_ascii_whitespace();
        let address = words.next()?;
        words.any(|word| word.eq_ignore_ascii_case(name)).then(|| address.parse().ok())?
    };
    file.lines().filter_map(address).collect()
}

fn interleave(addresses: Vec<IpAddr>) -> Vec<IpAddr> {
    let mut seen = [0, 0];
    let mut ranked = Vec::new();
    for address in addresses.iter().map(IpAddr::to_canonical) {
        let turn = &mut seen[usize::from(address.is_ipv6())];
        *turn += 1;
        ranked.push((*turn, address));
    }
    ranked.sort_by_key(|&(turn, _)| turn);
    ranked.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect()
}
