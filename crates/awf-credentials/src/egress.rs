//! What the API proxy needs from the gateway that hosts it.

use std::{io, pin::Pin, sync::Arc};

use http::Uri;
use tokio::net::TcpStream;

/// A provider's address, as the operator configured it.
#[derive(Clone, Eq, PartialEq)]
pub struct Endpoint {
    /// A lower-case name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
    /// The address came from a secret variable and must stay out of logs.
    pub confidential: bool,
}

/// A connection that is being made.
pub type Dialing<'a> = Pin<Box<dyn Future<Output = io::Result<TcpStream>> + Send + 'a>>;

/// The way out, and the firewall's verdicts.
pub trait Egress: Send + Sync + 'static {
    /// Connects to a provider. The allowlist does not apply; the block list does, and fails
    /// with [`io::ErrorKind::PermissionDenied`].
    fn dial<'a>(&'a self, target: &'a Endpoint) -> Dialing<'a>;

    /// The roots that upstreams are verified against. Not asked for until a request needs it.
    fn tls_config(&self) -> io::Result<Arc<rustls::ClientConfig>>;

    /// Whether the guest could fetch this absolute `http` or `https` URL itself.
    fn allows(&self, url: &Uri) -> bool;

    /// Whether the guest could reach `domain` and every one of its subdomains over HTTPS.
    fn allows_all_under(&self, domain: &str) -> bool;
}
