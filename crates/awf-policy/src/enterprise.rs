//! Hosts that a GitHub Enterprise workflow needs without listing them.

use crate::{Host, Pattern, Rule, Scheme, Target};

const COPILOT_HOSTS: [&str; 3] = [
    "api.githubcopilot.com",
    "api.enterprise.githubcopilot.com",
    "telemetry.enterprise.githubcopilot.com",
];

/// The allow rules implied by the workflow's variables, which `variable` looks up.
pub fn enterprise_rules(variable: impl Fn(&str) -> Option<String>) -> Vec<Rule> {
    let host_in = |name| {
        let url = variable(name)?;
        let authority = Scheme::split(url.trim()).1.split('/').next()?;
        Some(Target::parse(authority, Some(443)).ok()?.host)
    };
    let mut hosts: Vec<Host> = Vec::new();
    // A tenant's API, Copilot and telemetry hosts are all subdomains of its own.
    hosts.extend(host_in("GITHUB_SERVER_URL").filter(|host| host.as_str().ends_with(".ghe.com")));
    if let Some(host) = host_in("ENGINE_API_TARGET").filter(|host| host.as_str().contains('.')) {
        hosts.push(host);
        hosts.extend(COPILOT_HOSTS.into_iter().flat_map(Host::parse));
    }
    let patterns = hosts.into_iter().map(|host| Pattern::Exact(host).with_subdomains());
    patterns.map(|pattern| Rule { pattern, scheme: None, port: None }).collect()
}
