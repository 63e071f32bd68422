//! Settings that are valid but cannot do what they seem to ask.

use crate::{AddressClass, Host, Pattern, Policy, Rule};

impl Policy {
    /// One sentence for each rule or flag that has no effect, or a surprising one.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<String> =
            self.allow_rules().filter_map(|rule| self.why_useless(rule)).collect();
        for rule in self.url_rules() {
            let is_wildcard = rule.host().contains('*');
            if !is_wildcard && self.allow.covering_text(rule.host()).next().is_none() {
                warnings.push(format!(
                    "The URL pattern {rule} has no effect: add {} to --allow-domains",
                    rule.host()
                ));
            }
        }
        for peer in self.peers() {
            if peer.port.is_none() && AddressClass::of(peer.address) == AddressClass::Loopback {
                warnings.push(format!(
                    "The peer {0} opens every port of {1} on this machine: write {0}={1}:PORT to \
                     open one",
                    peer.name,
                    Host::from(peer.address)
                ));
            }
        }
        if self.dlp() && !self.ssl_bump() {
            warnings.push("--enable-dlp sees only plain HTTP: add --ssl-bump to scan HTTPS".into());
        }
        warnings
    }

    fn why_useless(&self, rule: &Rule) -> Option<String> {
        let class = rule.host().and_then(Host::address).map(AddressClass::of);
        let why = if let Some(block) = self.shadowing(rule) {
            format!("the block rule {block} covers all of it")
        } else if class == Some(AddressClass::Loopback) {
            "to reach this machine, allow localhost:PORT".into()
        } else {
            let class = class.filter(|class| !class.is_routable())?;
            format!("{class} addresses are never reachable")
        };
        Some(format!("The allow rule {rule} has no effect: {why}"))
    }

    /// A block rule that refuses everything that `rule` allows.
    fn shadowing(&self, rule: &Rule) -> Option<Rule> {
        let blocker = |text: &str| {
            let mut blocks = self.block.covering_text(text);
            blocks.find(|b| b.port.is_none() || b.port == rule.port).map(|b| Rule::clone(b))
        };
        match &rule.pattern {
            Pattern::Exact(host) => blocker(host.as_str()),
            Pattern::Domain(host) => blocker(&format!("*.{host}")).and(blocker(host.as_str())),
            Pattern::Wildcard(glob) => blocker(glob),
        }
    }
}
