//! The policy's answers, with the rule behind each.

use std::net::IpAddr;
use std::sync::Arc;

use crate::host::REDACTED;
use crate::services::HOST_ALIASES;
use crate::{AddressClass, Rule, Scheme, Target};

/// Permission to reach a target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    pub route: Route,
    /// The identifier of the manifest entry that allowed it.
    pub rule_id: String,
}

/// Where an allowed target is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// Wherever its name resolves to, subject to [`crate::Policy::check_address`].
    Remote {
        rule: Arc<Rule>,
        /// A rule spells out this very host, so it may have a private address.
        exact: bool,
    },
    /// On the host's loopback interface.
    Host,
    /// At a peer's address.
    Peer(IpAddr),
}

/// Why a target, an address or a request was refused. It reads as a sentence about the target.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("it is not on the allowlist")]
    NotListed,
    #[error("it is an address that is not on the allowlist")]
    AddressNotListed(IpAddr),
    #[error("that port is not allowed")]
    Port,
    #[error("it is allowed over {0} only")]
    Scheme(Scheme),
    #[error("it matches the block rule {0}")]
    Blocked(Arc<Rule>),
    #[error("that port of the host is not granted")]
    HostPort,
    #[error("{0} is a {1} address")]
    Address(IpAddr, AddressClass),
    #[error("the {what} names {claimed:?} instead")]
    Mismatch { what: &'static str, claimed: String },
    #[error("the request matches no --allow-urls pattern")]
    Url,
    #[error("the URL holds what looks like {0}")]
    Credential(&'static str),
    #[error("its traffic cannot be checked: {0}")]
    Unreadable(&'static str),
}

impl Denial {
    /// The identifier of the manifest entry that refused.
    pub fn rule_id(&self) -> &'static str {
        match self {
            Denial::NotListed | Denial::Scheme(_) => "deny-default",
            Denial::AddressNotListed(IpAddr::V4(_)) => "deny-raw-ipv4",
            Denial::AddressNotListed(IpAddr::V6(_)) => "deny-raw-ipv6",
            Denial::Port | Denial::HostPort => "deny-unsafe-ports",
            Denial::Blocked(rule) => rule.block_id(),
            Denial::Address(..) => "deny-internal-address",
            Denial::Mismatch { .. } | Denial::Unreadable(_) => "deny-target-mismatch",
            Denial::Url => "deny-unlisted-url",
            Denial::Credential(_) => "deny-dlp",
        }
    }

    /// The flag and value that would lift this denial. There is none for what the operator
    /// blocked on purpose, and none for what no flag can allow.
    pub fn remedy(&self, target: &Target) -> Option<(&'static str, String)> {
        match self {
            Denial::NotListed | Denial::AddressNotListed(_) | Denial::Port | Denial::Scheme(_) => {
                target.remedy()
            }
            Denial::HostPort => Some(("--allow-host-service-ports", target.port.to_string())),
            Denial::Address(address, AddressClass::Private) => {
                Some(("--allow-private-addresses", address.to_string()))
            }
            _ => None,
        }
    }
}

impl Target {
    /// Whether this names the machine that runs the guest.
    pub fn is_host(&self) -> bool {
        HOST_ALIASES.contains(&self.host.as_str())
    }

    /// The flag and value that list this target.
    pub fn remedy(&self) -> Option<(&'static str, String)> {
        if self.is_host() {
            return Denial::HostPort.remedy(self);
        }
        if self.host.as_str() == REDACTED {
            return None;
        }
        let reachable = self.host.address().is_none_or(|a| AddressClass::of(a).is_routable());
        let rule = match self.port {
            80 | 443 => self.host.to_string(),
            _ => self.to_string(),
        };
        reachable.then_some(("--allow-domains", rule))
    }
}
