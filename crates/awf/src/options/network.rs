//! What the guest may reach.

use super::{Options, section};
use crate::host::Host;
use anyhow::{Context, Result, bail, ensure};
use awf_credentials::Credentials;
use awf_gateway::{UpstreamProxy, find_peer};
use awf_policy::{Policy, Ports, Rule, Spec, Target};
use awf_policy::{enterprise_rules, parse_csv, parse_list_file, parse_ruleset};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

/// In a run's record, a link to `--proxy-logs-dir`, by which `awf logs` finds it.
pub const LOGS_LINK: &str = "proxy-logs";
const MAX_FILE_BYTES: u64 = 16 << 20;

section! {
    #[command(next_help_heading = "Network")]
    pub struct Network {
        /// Hosts that the guest may reach: a domain with its subdomains, a wildcard, an address
        /// or HOST:PORT [default: none]
        #[arg(short = 'd', long, value_name = "HOSTS", value_delimiter = ',')]
        pub allow_domains: Vec<String>,

        /// Hosts that it may not reach, even if allowed
        #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
        pub block_domains: Vec<String>,

        /// Also allow the hosts in this file, which may have # comments
        #[arg(long, value_name = "FILE", hide_short_help = true)]
        pub allow_domains_file: Vec<PathBuf>,

        /// Also block the hosts in this file
        #[arg(long, value_name = "FILE", hide_short_help = true)]
        pub block_domains_file: Vec<PathBuf>,

        /// Also allow the hosts in this YAML ruleset
        #[arg(long, value_name = "FILE", hide_short_help = true)]
        pub ruleset_file: Vec<PathBuf>,

        /// Serve programs that ignore the proxy variables too, under the same rules
        #[arg(long)]
        pub transparent: bool,

        /// Let subdomains and wildcard matches resolve into these private ranges
        #[arg(long, value_name = "CIDRS", value_delimiter = ',', hide_short_help = true)]
        pub allow_private_addresses: Vec<String>,

        /// Let the guest reach a trusted service: a container's name, or NAME=ADDRESS[:PORT]
        #[arg(long, value_name = "PEER", hide_short_help = true)]
        pub topology_attach: Vec<String>,

        /// Send allowed traffic through this HTTP proxy [default: $https_proxy or $http_proxy]
        #[arg(long, value_name = "URL", hide_short_help = true)]
        pub upstream_proxy: Option<String>,

        /// Resolve allowed names with these servers [default: the host's resolver]
        #[arg(long, value_name = "ADDRESSES", value_delimiter = ',', hide_short_help = true)]
        pub dns_servers: Vec<String>,

        /// Unused: the network is always isolated
        #[arg(long = "network-isolation", hide = true, num_args = 0, default_missing_value = "true")]
        pub isolation: Option<bool>,
    }
}

section! {
    #[command(next_help_heading = "Network")]
    pub struct Security {
        /// Let the guest reach ports 80 and 443 of this machine, as host.docker.internal
        #[arg(long, hide_short_help = true)]
        pub enable_host_access: bool,

        /// With --enable-host-access: open these ports instead, here and on every allowed domain
        #[arg(long, value_name = "PORTS", hide_short_help = true)]
        #[serde(deserialize_with = "one_or_many")]
        pub allow_host_ports: Vec<String>,

        /// Let the guest reach these ports of this machine, as host.docker.internal
        #[arg(long, value_name = "PORTS")]
        #[serde(deserialize_with = "one_or_many")]
        pub allow_host_service_ports: Vec<String>,

        /// Read the requests inside TLS, with a certificate authority made for this run
        #[arg(long, hide_short_help = true)]
        pub ssl_bump: bool,

        /// With --ssl-bump: allow only requests like "[GET|HEAD ]https://host/path/*"
        #[arg(long, value_name = "PATTERNS", value_delimiter = ',', hide_short_help = true)]
        pub allow_urls: Vec<String>,

        /// Refuse URLs that hold a credential
        #[arg(long, hide_short_help = true)]
        pub enable_dlp: bool,

        #[command(flatten)]
        pub difc_proxy: DifcProxy,

        #[arg(long, hide = true)]
        pub legacy_security: bool,

        #[arg(long, hide = true, value_parser = ["strict", "compat"])]
        pub security_mode: Option<String>,
    }
}

section! {
    pub struct DifcProxy {
        #[arg(id = "difc-proxy-host", long, hide = true)]
        pub host: Option<String>,

        #[arg(id = "difc-proxy-ca-cert", long, hide = true)]
        pub ca_cert: Option<String>,
    }
}

/// The gateway's settings, but for its credentials and directories.
pub fn gateway_config(
    options: &Options,
    host: &Host,
    credentials: &Credentials,
) -> Result<awf_gateway::Config> {
    let (network, difc) = (&options.network, &options.security.difc_proxy);
    if difc.host.is_some() || difc.ca_cert.is_some() {
        bail!(
            "--difc-proxy-host and --difc-proxy-ca-cert are not supported: AWF does not relay gh. \
             To keep its token out of the guest, use --secret GH_TOKEN@api.github.com"
        );
    }
    let proxy = network.upstream_proxy.as_deref();
    Ok(awf_gateway::Config {
        policy: policy(options, host, credentials)?,
        transparent: network.transparent,
        upstream_proxy: UpstreamProxy::detect(proxy, |name| text_of(host, name))?,
        dns_servers: parse("--dns-servers", &network.dns_servers)?,
        ..Default::default()
    })
}

pub fn policy(options: &Options, host: &Host, credentials: &Credentials) -> Result<Policy> {
    let (network, security) = (&options.network, &options.security);
    let mut allow = parse("--allow-domains", &network.allow_domains)?;
    allow.extend(read_rules(&network.allow_domains_file, parse_list_file)?);
    allow.extend(read_rules(&network.ruleset_file, parse_ruleset)?);
    allow.extend(enterprise_rules(|name| text_of(host, name)));
    for (name, port) in credentials.grants().hosts() {
        allow.push(Rule::tunnel_to(Target { host: name.parse()?, port }));
    }
    let mut block = parse("--block-domains", &network.block_domains)?;
    block.extend(read_rules(&network.block_domains_file, parse_list_file)?);

    let allow_urls = parse("--allow-urls", &security.allow_urls)?;
    ensure!(
        allow_urls.is_empty() == security.allow_urls.is_empty(),
        "--allow-urls is empty, which would allow every URL; give a pattern or leave it out"
    );

    let ports = |flag, lists: &[String]| lists.join(",").parse::<Ports>().context(flag);
    let host_ports = ports("--allow-host-ports", &security.allow_host_ports)?;
    let peers: Result<Vec<_>, _> = network.topology_attach.iter().map(|p| find_peer(p)).collect();
    Ok(Policy::new(Spec {
        allow,
        block,
        allow_urls,
        ssl_bump: security.ssl_bump,
        dlp: security.enable_dlp,
        host_access: security.enable_host_access,
        host_ports: (!security.allow_host_ports.is_empty()).then_some(host_ports),
        host_service_ports: ports(
            "--allow-host-service-ports",
            &security.allow_host_service_ports,
        )?,
        peers: peers.context("--topology-attach")?.concat(),
        private_ranges: parse("--allow-private-addresses", &network.allow_private_addresses)?,
    })?)
}

fn parse<T>(flag: &'static str, values: &[String]) -> Result<Vec<T>>
where
    T: FromStr<Err: std::error::Error + Send + Sync + 'static>,
{
    parse_csv(&values.join(",")).context(flag)
}

fn read_rules(
    paths: &[PathBuf],
    parse: fn(&str) -> Result<Vec<Rule>, awf_policy::Error>,
) -> Result<Vec<Rule>> {
    let read = |path: &Path| {
        let mut file = File::open(path)?.take(MAX_FILE_BYTES + 1);
        let mut bytes = Vec::new();
        io::copy(&mut file, &mut bytes)?;
        ensure!(file.limit() > 0, "it is larger than 16 MiB");
        ensure!(!bytes.contains(&0), "it must be UTF-8 text, not UTF-16 or binary");
        // A comment in another encoding is harmless, and a name in one is refused as invalid.
        Ok(parse(&String::from_utf8_lossy(&bytes))?)
    };
    let mut rules = Vec::new();
    for path in paths {
        rules.extend(read(path).with_context(|| format!("cannot use the rules in {path:?}"))?);
    }
    Ok(rules)
}

fn text_of(host: &Host, variable: &str) -> Option<String> {
    host.variable(variable).map(|value| value.to_string_lossy().into_owned())
}

/// Ports may be written as `"80,443"`, as `["80", "443"]` or as numbers.
fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Ok(match Value::deserialize(deserializer)? {
        Value::Null => Vec::new(),
        Value::Array(values) => values.into_iter().map(text).collect(),
        value => vec![text(value)],
    })
}
