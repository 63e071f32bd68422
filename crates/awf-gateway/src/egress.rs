//! The API proxy's way out.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;

use awf_credentials::{API_PROXY_ADDRESS, Dialing, Egress, Endpoint};
use awf_policy::{AddressClass, Denial, Host, Route, Scheme, Target, Url};
use http::Uri;
use tokio::net::TcpStream;

use crate::context::Context;
use crate::logs::journal::Visit;
use crate::refusal::Refusal;

const CLIENT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(API_PROXY_ADDRESS), 0);

impl Egress for Context {
    fn dial<'a>(&'a self, endpoint: &'a Endpoint) -> Dialing<'a> {
        Box::pin(async move {
            self.dial_provider(endpoint).await.map_err(|refusal| match refusal {
                Refusal::Unreachable(error) => error,
                // A block rule's text would give a confidential host away.
                _ if endpoint.confidential => ErrorKind::PermissionDenied.into(),
                denial => io::Error::new(ErrorKind::PermissionDenied, denial),
            })
        })
    }

    fn tls_config(&self) -> io::Result<Arc<rustls::ClientConfig>> {
        Ok(self.trust.client_config())
    }

    fn allows(&self, uri: &Uri) -> bool {
        let text = uri.to_string();
        let Ok(url) = Url::parse(&text) else {
            return false;
        };
        let verdict =
            self.policy.check(&url.target, url.scheme).and_then(|grant| match grant.route {
                Route::Remote { .. } => self.policy.check_request("GET", &url),
                // To a provider, these names mean some other machine.
                Route::Host | Route::Peer(_) => Err(Denial::NotListed),
            });
        let visit = Visit::url(CLIENT, "GET", &url);
        verdict.map_err(|denial| self.journal.refuse(&visit, &denial.into())).is_ok()
    }

    fn allows_all_under(&self, domain: &str) -> bool {
        domain.parse().is_ok_and(|domain| self.policy.allows_all_under(&domain))
    }
}

impl Context {
    async fn dial_provider(&self, endpoint: &Endpoint) -> Result<TcpStream, Refusal> {
        let host: Host =
            endpoint.host.parse().map_err(|_| io::Error::from(ErrorKind::InvalidInput))?;
        let target = Target { host, port: endpoint.port };
        let check = |address: std::net::IpAddr| {
            self.policy.check_block_list(&Target { host: address.into(), port: target.port })?;
            match AddressClass::of(address) {
                class if class.is_routable() || class == AddressClass::Loopback => Ok(()),
                class => Err(Denial::Address(address, class)),
            }
        };
        let dialing = async {
            self.policy.check_block_list(&target)?;
            match target.is_host() {
                true => self.dialer.dial(&self.policy, &target, &Route::Host, Scheme::Https).await,
                false => self.dialer.dial_remote(&target, Scheme::Https, check).await,
            }
        };
        let dialed = dialing.await;
        if !endpoint.confidential {
            let visit = Visit::tunnel(CLIENT, &target, None);
            let mut entry = self.journal.pending(visit, "allow-from-api-proxy");
            match &dialed {
                Ok(upstream) => entry.hop = Some(upstream.hop),
                Err(refusal) => entry.refuse(refusal),
            }
        }
        Ok(dialed?.conn.stream)
    }
}
