//! `policy-manifest.json`: the run's rules in the order in which they decide.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;

use awf_credentials::API_PROXY_ADDRESS;
use awf_policy::{DANGEROUS_PORTS, HOST_NAME, Pattern, Policy, Rule, Scheme};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Manifest {
    version: u32,
    generated_at: String,
    pub(super) rules: Vec<ManifestRule>,
    dangerous_ports: Vec<u16>,
    dns_servers: Vec<String>,
    ssl_bump_enabled: bool,
    dlp_enabled: bool,
    host_access_enabled: bool,
    pub(super) allow_host_ports: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) topology_peers: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct ManifestRule {
    pub id: String,
    pub order: usize,
    pub action: String,
    pub acl_name: String,
    pub protocol: String,
    /// A leading dot stands for subdomains too, and a leading `^` for a regular expression.
    pub domains: Vec<String>,
    pub description: String,
}

impl Manifest {
    pub(crate) fn describe(policy: &Policy, dns_servers: &[IpAddr]) -> Manifest {
        let extra_ports = policy.extra_ports();
        let mut manifest = Manifest {
            version: 1,
            generated_at: format!("{:.3}", jiff::Timestamp::now()),
            dangerous_ports: DANGEROUS_PORTS.into(),
            dns_servers: dns_servers.iter().map(IpAddr::to_string).collect(),
            ssl_bump_enabled: policy.ssl_bump(),
            dlp_enabled: policy.dlp(),
            host_access_enabled: !policy.host_ports().is_empty(),
            allow_host_ports: (!extra_ports.is_empty()).then(|| extra_ports.to_string()),
            ..Manifest::default()
        };
        manifest.add_rules(policy);
        manifest
    }

    pub(crate) fn write(&self, mut file: &File) -> io::Result<()> {
        file.set_len(0)?;
        file.write_all((serde_json::to_string_pretty(self)? + "\n").as_bytes())
    }

    fn add_rules(&mut self, policy: &Policy) {
        for peer in policy.peers() {
            if !self.topology_peers.contains(&peer.name.to_string()) {
                self.topology_peers.push(peer.name.to_string());
                self.add(&peer.rule_id(), "Allow this attached peer").domains =
                    vec![peer.name.to_string()];
            }
        }
        let blocked = policy.block_rules().map(|rule| (rule.block_id().to_owned(), rule));
        self.add_groups(blocked, "Deny these hosts, whatever else allows them");
        if self.host_access_enabled {
            let description = format!("Allow ports {} of the host", policy.host_ports());
            self.add("allow-host-access", &description).domains = vec![HOST_NAME.into()];
        }
        let description =
            format!("Allow the API proxy at {API_PROXY_ADDRESS} to reach its providers");
        self.add("allow-from-api-proxy", &description);
        self.add(
            "deny-internal-address",
            "Deny loopback, link-local, metadata and unlisted private addresses",
        );
        self.add(
            "deny-target-mismatch",
            "Deny traffic that names another host than its target, or cannot be read",
        );
        if policy.dlp() {
            self.add("deny-dlp", "Deny URLs that hold a credential");
        }
        if !policy.url_rules().is_empty() {
            let patterns: Vec<String> =
                policy.url_rules().iter().map(ToString::to_string).collect();
            self.add(
                "deny-unlisted-url",
                &format!("Deny requests other than {}", patterns.join(", ")),
            );
        }

        let allowed = |wanted: fn(&Rule) -> bool| {
            policy
                .allow_rules()
                .filter(move |rule| wanted(rule))
                .map(|rule| (rule.allow_id(), rule))
        };
        self.add_groups(allowed(|rule| rule.port.is_some()), "Allow one port of these hosts");
        self.add("deny-unsafe-ports", "Deny ports other than 80, 443 and those granted");
        self.add_groups(
            allowed(|rule| rule.port.is_none() && is_address(rule)),
            "Allow this address",
        );
        self.add("deny-raw-ipv4", "Deny other IPv4 addresses").domains =
            vec![r"^[0-9]+(\.[0-9]+){3}$".into()];
        self.add("deny-raw-ipv6", "Deny other IPv6 addresses").domains =
            vec![r"^\[?[0-9a-f]*:[0-9a-f:.]*\]?$".into()];
        self.add_groups(
            allowed(|rule| rule.port.is_none() && !is_address(rule)),
            "Allow these domains",
        );
        self.add("deny-default", "Deny everything else").acl_name = "all".into();
    }

    fn add_groups<'a>(
        &mut self,
        rules: impl Iterator<Item = (String, &'a Rule)>,
        description: &str,
    ) {
        let mut groups: BTreeMap<String, Vec<&Rule>> = BTreeMap::new();
        for (id, rule) in rules {
            groups.entry(id).or_default().push(rule);
        }
        for (id, rules) in groups {
            let entry = self.add(&id, description);
            for scheme in [Scheme::Http, Scheme::Https] {
                if rules.iter().all(|rule| rule.scheme == Some(scheme)) {
                    entry.protocol = scheme.to_string();
                }
            }
            entry.domains = rules.into_iter().map(domain).collect();
        }
    }

    fn add(&mut self, id: &str, description: &str) -> &mut ManifestRule {
        let (action, name) = id.split_once('-').unwrap_or_default();
        let order = self.rules.len() + 1;
        self.rules.push_mut(ManifestRule {
            id: id.into(),
            order,
            action: action.into(),
            acl_name: name.replace('-', "_"),
            protocol: "both".into(),
            domains: Vec::new(),
            description: description.into(),
        })
    }
}

fn is_address(rule: &Rule) -> bool {
    rule.host().is_some_and(|host| host.address().is_some())
}

fn domain(rule: &Rule) -> String {
    let port = rule.port.map(|port| format!(":{port}")).unwrap_or_default();
    match &rule.pattern {
        Pattern::Exact(host) => format!("{host}{port}"),
        Pattern::Domain(host) => format!(".{host}{port}"),
        Pattern::Wildcard(glob) => {
            format!("^{}{port}$", glob.replace('.', r"\.").replace('*', "[a-zA-Z0-9_.-]*"))
        }
    }
}
