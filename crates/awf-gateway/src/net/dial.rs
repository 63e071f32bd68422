//! Connects to a target that the policy has granted.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use awf_policy::{Denial, Policy, Route, Scheme, Target};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::conn::Conn;
use super::parent::{UpstreamProxy, open_tunnel};
use super::resolve::Resolver;
use crate::refusal::Refusal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

/// Where a connection leads.
#[derive(Clone, Copy)]
pub(crate) struct Hop {
    pub address: SocketAddr,
    pub is_parent: bool,
}

pub(crate) struct Upstream {
    pub conn: Conn,
    pub hop: Hop,
}

pub(crate) struct Dialer {
    pub resolver: Resolver,
    pub parent: Option<UpstreamProxy>,
}

impl Dialer {
    /// With [`Scheme::Http`], a connection to a parent proxy is left ready for a plain request.
    pub async fn dial(
        &self,
        policy: &Policy,
        target: &Target,
        route: &Route,
        scheme: Scheme,
    ) -> Result<Upstream, Refusal> {
        match *route {
            Route::Host => within_time(connect(&LOOPBACK, target.port)).await,
            Route::Peer(address) => within_time(connect(&[address], target.port)).await,
            Route::Remote { exact, .. } => {
                let check = |address| policy.check_address(address, target.port, exact);
                self.dial_remote(target, scheme, check).await
            }
        }
    }

    /// Resolves the name once and connects to an address that `check` accepts. A parent proxy is
    /// given the name instead, and resolves it itself.
    pub async fn dial_remote(
        &self,
        target: &Target,
        scheme: Scheme,
        check: impl Fn(IpAddr) -> Result<(), Denial>,
    ) -> Result<Upstream, Refusal> {
        within_time(async {
            if let Some(parent) = self.parent.as_ref().filter(|p| p.serves(&target.host)) {
                let addresses = self.resolver.resolve(&parent.target.host).await?;
                let mut upstream = connect(&addresses, parent.target.port).await?;
                upstream.hop.is_parent = true;
                if scheme == Scheme::Https {
                    open_tunnel(&mut upstream.conn, target).await?;
                }
                return Ok(upstream);
            }
            let mut addresses = self.resolver.resolve(&target.host).await?;
            let mut denial = None;
            addresses.retain(|&address| check(address).map_err(|d| denial = Some(d)).is_ok());
            match denial {
                Some(denial) if addresses.is_empty() => Err(denial.into()),
                _ => connect(&addresses, target.port).await,
            }
        })
        .await
    }
}

async fn within_time(
    dialing: impl Future<Output = Result<Upstream, Refusal>>,
) -> Result<Upstream, Refusal> {
    timeout(CONNECT_TIMEOUT, dialing).await.map_err(|_| io::Error::from(ErrorKind::TimedOut))?
}

async fn connect(addresses: &[IpAddr], port: u16) -> Result<Upstream, Refusal> {
    let attempt = |address: IpAddr| async move {
        let address = SocketAddr::new(address, port);
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        io::Result::Ok(Upstream { conn: Conn::new(stream), hop: Hop { address, is_parent: false } })
    };
    if let [address] = addresses {
        return Ok(attempt(*address).await?);
    }
    let mut waiting = addresses.iter();
    let mut attempts = JoinSet::new();
    let mut first_error = None;
    loop {
        if let Some(&address) = waiting.next() {
            attempts.spawn(attempt(address));
        }
        tokio::select! {
            ended = attempts.join_next() => match ended {
                Some(ended) => match ended.map_err(io::Error::other)? {
                    Ok(upstream) => return Ok(upstream),
                    Err(error) => drop(first_error.get_or_insert(error)),
                },
                None => return Err(first_error.unwrap_or(ErrorKind::NotFound.into()).into()),
            },
            () = sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}
