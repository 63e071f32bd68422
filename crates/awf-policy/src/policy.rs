//! The rules of one run, and the order in which they decide.

use std::net::IpAddr;

use crate::dlp::find_credential;
use crate::index::RuleIndex;
use crate::services::{DEVELOPMENT_PORTS, HOST_ALIASES, WEB_PORTS};
use crate::url::UrlIndex;
use crate::{
    AddressClass, AddressRange, DANGEROUS_PORTS, Denial, Error, Grant, HOST_NAME, Host, Pattern,
    Peer, Ports, Route, Rule, Scheme, Target, Url, UrlRule,
};

/// What the operator asked for, one field to a flag.
#[derive(Clone, Debug, Default)]
pub struct Spec {
    pub allow: Vec<Rule>,
    pub block: Vec<Rule>,
    pub allow_urls: Vec<UrlRule>,
    pub ssl_bump: bool,
    pub dlp: bool,
    pub host_access: bool,
    pub host_ports: Option<Ports>,
    pub host_service_ports: Ports,
    pub peers: Vec<Peer>,
    pub private_ranges: Vec<AddressRange>,
}

/// A checked and indexed [`Spec`]. The default denies everything.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub(crate) allow: RuleIndex,
    pub(crate) block: RuleIndex,
    urls: UrlIndex,
    ssl_bump: bool,
    dlp: bool,
    /// Open on every allowed domain, besides the web ports.
    extra_ports: Ports,
    /// Open on the host's loopback interface.
    host_ports: Ports,
    peers: Vec<Peer>,
    private_ranges: Vec<AddressRange>,
}

impl Policy {
    pub fn new(spec: Spec) -> Result<Policy, Error> {
        if !spec.allow_urls.is_empty() && !spec.ssl_bump {
            return Err(Error::UrlsWithoutInterception);
        }
        let names = |rule: &Rule, name| rule.host().is_some_and(|host| host.as_str() == name);
        let (local, allow): (Vec<Rule>, Vec<Rule>) = spec.allow.into_iter().partition(|rule| {
            names(rule, "localhost") || (names(rule, HOST_NAME) && rule.port.is_some())
        });
        let localhost = local.iter().any(|rule| rule.port.is_none());
        let host_access = spec.host_access || localhost;

        let mut host_ports: Vec<u16> = spec.host_service_ports.iter().collect();
        host_ports.extend(local.iter().filter_map(|rule| rule.port));
        match &spec.host_ports {
            Some(_) if !host_access && host_ports.is_empty() => {
                return Err(Error::HostPortsWithoutAccess);
            }
            Some(ports) => match DANGEROUS_PORTS.iter().find(|&&port| ports.contains(port)) {
                Some(&port) => return Err(Error::DangerousPort(port)),
                None => host_ports.extend(ports.iter()),
            },
            None if localhost => host_ports.extend(DEVELOPMENT_PORTS.iter().chain(&WEB_PORTS)),
            None if host_access => host_ports.extend(WEB_PORTS),
            None => {}
        }

        let widen = |rule: Rule| Rule {
            pattern: rule.pattern.with_subdomains(),
            scheme: None,
            port: rule.port,
        };
        Ok(Policy {
            allow: allow.into_iter().collect(),
            block: spec.block.into_iter().map(widen).collect(),
            urls: UrlIndex::new(spec.allow_urls),
            ssl_bump: spec.ssl_bump,
            dlp: spec.dlp,
            extra_ports: spec.host_ports.unwrap_or_default(),
            host_ports: host_ports.into_iter().collect(),
            peers: spec.peers,
            private_ranges: spec.private_ranges,
        })
    }

    /// A policy of allow and block rules alone.
    pub fn from_rules<S: AsRef<str>>(allow: &[S], block: &[S]) -> Result<Policy, Error> {
        let parse = |rules: &[S]| -> Result<Vec<Rule>, Error> {
            rules.iter().map(|rule| rule.as_ref().parse()).collect()
        };
        Policy::new(Spec { allow: parse(allow)?, block: parse(block)?, ..Spec::default() })
    }

    /// Decides on a name and a port. Nothing needs resolving for this.
    pub fn check(&self, target: &Target, scheme: Scheme) -> Result<Grant, Denial> {
        let Target { host, port } = target;
        let mut peers = self.peers.iter();
        if let Some(peer) = peers.find(|p| p.name == *host && p.port.is_none_or(|p| p == *port)) {
            return Ok(Grant { route: Route::Peer(peer.address), rule_id: peer.rule_id() });
        }
        self.check_block_list(target)?;
        if target.is_host() {
            let grant = || Grant { route: Route::Host, rule_id: "allow-host-access".into() };
            return self.host_ports.contains(*port).then(grant).ok_or(Denial::HostPort);
        }
        if let Some(address) = host.address() {
            let class = AddressClass::of(address);
            if !class.is_routable() {
                return Err(Denial::Address(address, class));
            }
        }

        self.check_for_credential(host.as_str())?;

        let is_open = WEB_PORTS.contains(port) || self.extra_ports.contains(*port);
        let mut denial = match host.address() {
            _ if !is_open => Denial::Port,
            Some(address) => Denial::AddressNotListed(address),
            None => Denial::NotListed,
        };
        for rule in self.allow.covering(host) {
            if !rule.port.map_or(is_open, |only| only == *port) {
                denial = Denial::Port;
            } else if let Some(only) = rule.scheme.filter(|&only| only != scheme) {
                denial = Denial::Scheme(only);
            } else {
                let route = Route::Remote { rule: rule.clone(), exact: rule.host() == Some(host) };
                return Ok(Grant { route, rule_id: rule.allow_id() });
            }
        }
        Err(denial)
    }

    /// Decides on a name alone: whether some port of it could be reached.
    pub fn check_name(&self, host: &Host) -> Result<(), Denial> {
        if let Some(rule) = self.block.covering(host).find(|rule| rule.port.is_none()) {
            return Err(Denial::Blocked(rule.clone()));
        }
        self.allow.covering(host).next().map(drop).ok_or(Denial::NotListed)
    }

    /// Whether every HTTPS request to `domain` and to all its subdomains is allowed.
    pub fn allows_all_under(&self, domain: &Host) -> bool {
        let is_allowed = |name: &str| {
            let mut rules = self.allow.covering_text(name);
            rules.any(|r| r.scheme != Some(Scheme::Http) && r.port.is_none_or(|port| port == 443))
        };
        let under = format!(".{domain}");
        let may_block = |rule: &Rule| match &rule.pattern {
            Pattern::Exact(host) | Pattern::Domain(host) => host.as_str().ends_with(&under),
            Pattern::Wildcard(glob) => {
                let end = glob.rsplit('*').next().unwrap_or_default();
                end.ends_with(&under) || under.ends_with(end)
            }
        };
        self.urls.rules.is_empty()
            && is_allowed(domain.as_str())
            && is_allowed(&format!("*{under}"))
            && self.block.covering(domain).next().is_none()
            && !self.block.rules().any(may_block)
    }

    /// The part of [`Policy::check`] that also binds hosts the operator configured elsewhere.
    pub fn check_block_list(&self, target: &Target) -> Result<(), Denial> {
        let blocks = |host: &Host| {
            let mut rules = self.block.covering(host);
            let rule = rules.find(|rule| rule.port.is_none_or(|port| port == target.port));
            rule.map_or(Ok(()), |rule| Err(Denial::Blocked(rule.clone())))
        };
        if target.is_host() {
            // The host has several names, and blocking one blocks them all.
            return HOST_ALIASES
                .into_iter()
                .flat_map(Host::parse)
                .try_for_each(|alias| blocks(&alias));
        }
        blocks(&target.host)
    }

    /// Decides on an address that an allowed name resolved to. `exact` is from its [`Route`].
    pub fn check_address(&self, address: IpAddr, port: u16, exact: bool) -> Result<(), Denial> {
        let target = Target { host: address.into(), port };
        self.check_block_list(&target)?;
        let class = AddressClass::of(address);
        let accepted = match class {
            AddressClass::Public => true,
            AddressClass::Private => {
                exact || self.private_ranges.iter().any(|range| range.contains(address))
            }
            AddressClass::Loopback => target.is_host() && self.host_ports.contains(port),
            _ => false,
        };
        accepted.then_some(()).ok_or(Denial::Address(address, class))
    }

    /// Decides on the name that a TLS hello or a `Host` header claims for an allowed target.
    pub fn check_claim(
        &self,
        target: &Target,
        what: &'static str,
        claimed: &str,
    ) -> Result<(), Denial> {
        let agrees = Target::parse(claimed, Some(target.port)).is_ok_and(|claim| {
            // A listed address has no name of its own, so any allowed name may stand for it.
            claim.host == target.host
                || (target.host.address().is_some() && self.check_name(&claim.host).is_ok())
        });
        let shown = || claimed.chars().take(255).collect();
        agrees.then_some(()).ok_or_else(|| Denial::Mismatch { what, claimed: shown() })
    }

    /// Decides on one readable request to an allowed remote target.
    pub fn check_request(&self, method: &str, url: &Url) -> Result<(), Denial> {
        self.check_for_credential(url.path)?;
        let allowed = self.urls.rules.is_empty() || self.urls.allows(method, url);
        allowed.then_some(()).ok_or(Denial::Url)
    }

    fn check_for_credential(&self, text: &str) -> Result<(), Denial> {
        let found = self.dlp.then(|| find_credential(text)).flatten();
        found.map_or(Ok(()), |kind| Err(Denial::Credential(kind)))
    }

    pub fn allow_rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.rules()
    }

    pub fn block_rules(&self) -> impl Iterator<Item = &Rule> {
        self.block.rules()
    }

    pub fn url_rules(&self) -> &[UrlRule] {
        &self.urls.rules
    }

    pub fn ssl_bump(&self) -> bool {
        self.ssl_bump
    }

    pub fn dlp(&self) -> bool {
        self.dlp
    }

    /// The ports open on every allowed domain, besides 80 and 443.
    pub fn extra_ports(&self) -> &Ports {
        &self.extra_ports
    }

    /// The ports open on the host's loopback interface.
    pub fn host_ports(&self) -> &Ports {
        &self.host_ports
    }

    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }
}
