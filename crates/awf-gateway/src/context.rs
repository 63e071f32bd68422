//! What every connection shares, and what each has for itself.

use std::net::SocketAddr;
use std::sync::Arc;

use awf_credentials::{Grants, Watchdog};
use awf_policy::{Denial, Grant, Policy, Route, Scheme, Target, Url};

use tokio::sync::Semaphore;

use crate::layout::Layout;
use crate::logs::journal::{Journal, Visit};
use crate::names::Names;
use crate::net::conn::Conn;
use crate::net::dial::{Dialer, Upstream};
use crate::net::pool::Pool;
use crate::refusal::Refusal;
use crate::tls::{Authority, Trust};

pub(crate) struct Context {
    pub policy: Policy,
    pub layout: Layout,
    pub names: Names,
    pub dialer: Dialer,
    pub pool: Pool,
    pub journal: Journal,
    pub trust: Trust,
    /// Present only if some host is intercepted.
    pub authority: Option<Authority>,
    pub secrets: Arc<Grants>,
    /// One for each intercepted request in flight.
    pub request_slots: Arc<Semaphore>,
}

impl Context {
    pub async fn dial(
        &self,
        target: &Target,
        grant: &Grant,
        scheme: Scheme,
    ) -> Result<Upstream, Refusal> {
        self.dialer.dial(&self.policy, target, &grant.route, scheme).await
    }

    /// Whether TLS to this target ends here, so that its requests can be read.
    pub fn intercepts(&self, target: &Target, grant: &Grant) -> bool {
        let is_remote = matches!(grant.route, Route::Remote { .. });
        (self.policy.ssl_bump() && is_remote) || self.has_secret(target)
    }

    pub fn has_secret(&self, target: &Target) -> bool {
        self.secrets.intercepts(target.host.as_str(), target.port)
    }

    /// Decides on one request to a granted remote target. `host` is its `Host` header.
    pub fn check_request(&self, method: &str, host: Option<&str>, url: &Url) -> Result<(), Denial> {
        if let Some(host) = host {
            self.policy.check_claim(&url.target, "Host header", host)?;
        }
        self.policy.check_request(method, url)
    }
}

/// One connection from the guest.
pub(crate) struct Client {
    pub context: Arc<Context>,
    pub address: SocketAddr,
    pub watchdog: Arc<Watchdog>,
}

impl Client {
    /// Logs the refusal, answers with it and closes.
    pub async fn refuse(&self, conn: &mut Conn, visit: &Visit<'_>, refusal: Refusal) {
        self.context.journal.refuse(visit, &refusal);
        conn.finish(&refusal.to_wire(visit.target)).await;
    }
}
