//! What makes the guest's programs find the gateway and trust it.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use awf_credentials::API_PROXY_ADDRESS;

use crate::PROXY_ADDRESS;
use crate::context::Context;
use crate::tls::{java_trust_store, to_pem};

const BUNDLE: &str = "/run/awf/ca-bundle.pem";
const EXTRA_ROOTS: &str = "/run/awf/ca-extra.pem";
const JAVA_STORE: &str = "/run/awf/cacerts.jks";
const CONNECT_SCRIPT: &str = "/run/awf/connect";

/// Each of these replaces a program's roots, so the bundle holds the system's too.
const BUNDLE_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// The guest's own addresses, in the default runtime and in a VM.
const OWN_ADDRESSES: &str = "localhost,127.0.0.1,::1,0.0.0.0,172.30.0.20,100.64.0.2";

#[derive(Clone, Debug, Default)]
pub struct GuestSetup {
    pub env: Vec<(String, String)>,
    /// Entries for `/etc/hosts`.
    pub hosts: Vec<(Ipv4Addr, String)>,
    pub nameserver: Option<Ipv4Addr>,
    /// Files to write, all under `/run/awf`. None needs to be executable.
    pub files: Vec<(PathBuf, Vec<u8>)>,
}

impl GuestSetup {
    pub(crate) fn new(context: &Context) -> GuestSetup {
        let layout = &context.layout;
        let mut setup = GuestSetup { nameserver: layout.nameserver, ..GuestSetup::default() };
        setup.hosts.push((API_PROXY_ADDRESS, "api-proxy".into()));
        setup.hosts.extend(layout.services.iter().map(|(at, name)| (*at, name.to_string())));

        let (ip, port) = (PROXY_ADDRESS.ip(), PROXY_ADDRESS.port());
        let url = format!("http://{PROXY_ADDRESS}");
        setup.set(&["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], &url);
        // The host and the peers are left out: through the proxy, all their ports work.
        let direct = format!("{OWN_ADDRESSES},{ip},{API_PROXY_ADDRESS},api-proxy");
        setup.set(&["NO_PROXY", "no_proxy"], &direct);
        setup.set(&["SQUID_PROXY_HOST"], &ip.to_string());
        setup.set(&["SQUID_PROXY_PORT"], &port.to_string());
        setup.set(&["NODE_USE_ENV_PROXY"], "1");

        let mut java = format!(
            "-Dhttp.proxyHost={ip} -Dhttp.proxyPort={port} -Dhttps.proxyHost={ip} \
             -Dhttps.proxyPort={port} -Dhttp.nonProxyHosts={}",
            direct.replace("::1", "[::1]").replace(',', "|")
        );
        if setup.add_roots(context) {
            java += &format!(" -Djavax.net.ssl.trustStore={JAVA_STORE}");
        }
        setup.set(&["JAVA_TOOL_OPTIONS"], &java);

        if layout.nameserver.is_none() {
            setup.files.push((CONNECT_SCRIPT.into(), include_bytes!("connect.bash").into()));
            let ssh = format!("ssh -o 'ProxyCommand=bash {CONNECT_SCRIPT} {ip} {port} %h %p'");
            setup.set(&["GIT_SSH_COMMAND"], &ssh);
        }
        setup
    }

    /// Hands on the roots that the guest's own store lacks, and tells whether there are any.
    fn add_roots(&mut self, context: &Context) -> bool {
        let mut roots: Vec<_> = context.authority.iter().map(|a| a.certificate.clone()).collect();
        roots.extend_from_slice(&context.trust.extra);
        if roots.is_empty() {
            return false;
        }
        let mut pem = to_pem(&roots);
        self.files.push((EXTRA_ROOTS.into(), pem.clone().into()));
        self.set(&["NODE_EXTRA_CA_CERTS", "DENO_CERT"], EXTRA_ROOTS);

        // With every host intercepted, the guest never meets a public certificate.
        if !context.policy.ssl_bump() {
            pem += &to_pem(context.trust.system());
            roots.extend_from_slice(context.trust.system());
        }
        self.files.push((BUNDLE.into(), pem.into()));
        self.set(&BUNDLE_VARIABLES, BUNDLE);
        self.files.push((JAVA_STORE.into(), java_trust_store(&roots)));
        true
    }

    fn set(&mut self, names: &[&str], value: &str) {
        self.env.extend(names.iter().map(|&name| (name.into(), value.into())));
    }
}
