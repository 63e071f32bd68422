//! The gateway's life: opened, asked what it needs, then served until the run ends.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use awf_credentials::{ApiProxy, Credentials};
use awf_policy::Policy;
use rustix::net::sockopt;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Semaphore;

use crate::context::Context;
use crate::layout::Layout;
use crate::listen::Acceptor;
use crate::logs::journal::Journal;
use crate::logs::{MANIFEST, Manifest, create_log};
use crate::net::dial::Dialer;
use crate::net::resolve::Resolver;
use crate::tls::{Authority, Trust};
use crate::{Endpoint, Error, GuestSetup, Summary, Transport, UpstreamProxy, intercept, names};

/// Threads that wait in the C library's resolver.
const MAX_LOOKUPS: usize = 32;

#[derive(Default)]
pub struct Config {
    pub policy: Policy,
    /// Receives `access.log`, `audit.jsonl`, `policy-manifest.json` and the API proxy's logs.
    pub logs_dir: PathBuf,
    /// Receives a second copy of the manifest.
    pub audit_dir: Option<PathBuf>,
    pub credentials: Credentials,
    /// Also serve programs that ignore the proxy variables.
    pub transparent: bool,
    pub upstream_proxy: Option<UpstreamProxy>,
    /// The default is the host's own resolver.
    pub dns_servers: Vec<IpAddr>,
    /// Certificates to trust besides the system's. The default is `$SSL_CERT_FILE`.
    pub trust_file: Option<PathBuf>,
}

pub struct Gateway {
    context: Context,
    api: ApiProxy,
}

impl Gateway {
    /// Does all that needs the caller's rights. It starts no thread, so the process may fork.
    pub fn open(config: Config) -> Result<Gateway, Error> {
        let Config { policy, logs_dir, audit_dir, credentials, dns_servers, .. } = config;
        let layout = Layout::new(&policy, config.transparent)?;
        let from_environment = || std::env::var_os("SSL_CERT_FILE").filter(|v| !v.is_empty());
        let trust = Trust::open(config.trust_file.or_else(|| from_environment().map(Into::into)))?;
        let secrets = credentials.grants();
        let intercepts = policy.ssl_bump() || !secrets.is_empty();
        let authority = intercepts.then(Authority::new).transpose()?;

        let journal = Journal::open(&logs_dir, policy.dlp())?;
        let manifest = Manifest::describe(&policy, &dns_servers);
        for directory in [&logs_dir].into_iter().chain(audit_dir.iter().filter(|d| **d != logs_dir))
        {
            let path = directory.join(MANIFEST);
            let written = create_log(&path).and_then(|file| manifest.write(&file));
            written.map_err(|source| Error::OpenLog { path, source })?;
        }
        let api = credentials.open(&logs_dir)?;

        let dialer = Dialer { resolver: Resolver::new(dns_servers), parent: config.upstream_proxy };
        let request_slots = Arc::new(Semaphore::new(intercept::MAX_REQUESTS));
        let (names, pool) = Default::default();
        let context = Context {
            policy,
            layout,
            names,
            dialer,
            pool,
            journal,
            trust,
            authority,
            secrets,
            request_slots,
        };
        Ok(Gateway { context, api })
    }

    /// The sockets wanted in the sealed namespace, where all of 172.30.0.0/24 is local.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.context.layout.endpoints.clone()
    }

    /// Further addresses that must be local there, as a network and a prefix length.
    pub fn local_ranges(&self) -> Vec<(Ipv4Addr, u8)> {
        self.context.layout.local_ranges.clone()
    }

    /// What `serve` reads outside `/etc` and `/usr`: the resolver's files, if they are links.
    pub fn read_paths(&self) -> Vec<PathBuf> {
        let links = ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"].into_iter();
        let real = links.filter_map(|link| std::fs::canonicalize(link).ok());
        real.filter(|path| !path.starts_with("/etc")).collect()
    }

    pub fn guest(&self) -> GuestSetup {
        GuestSetup::new(&self.context)
    }

    /// What the operator should hear before the command starts.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.context.policy.warnings();
        warnings.extend(self.context.layout.warning.clone());
        warnings
    }

    /// Serves `sockets`, which are bound in the order of [`Gateway::endpoints`], until `stop`
    /// reaches end of file. If the run ought to end, one line on `stop` says why.
    pub fn serve(self, sockets: Vec<OwnedFd>, stop: UnixStream) -> Result<Summary, Error> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(MAX_LOOKUPS).build();
        let runtime = runtime.map_err(Error::Start)?;
        let (context, api) = (Arc::new(self.context), Arc::new(self.api));
        let served = runtime.block_on(run(&context, &api, sockets, stop));
        // Connections that are still open write their log lines as they are dropped.
        runtime.shutdown_background();
        served.map_err(Error::Start)?;
        Ok(Summary { api: api.summary(), ..context.journal.close() })
    }
}

async fn run(
    context: &Arc<Context>,
    api: &Arc<ApiProxy>,
    sockets: Vec<OwnedFd>,
    stop: UnixStream,
) -> io::Result<()> {
    let endpoints = &context.layout.endpoints;
    if sockets.len() != endpoints.len() {
        return Err(io::Error::other("it was not given one socket for each endpoint"));
    }
    let acceptor = Acceptor::new(context.clone(), api.clone());
    for (socket, endpoint) in sockets.into_iter().zip(endpoints) {
        rustix::io::ioctl_fionbio(&socket, true)?;
        match endpoint.transport {
            Transport::Tcp => {
                // Accepted connections inherit this.
                sockopt::set_tcp_nodelay(&socket, true)?;
                let listener = TcpListener::from_std(socket.into())?;
                tokio::spawn(acceptor.clone().serve(listener, endpoint.address));
            }
            Transport::Udp => {
                tokio::spawn(names::serve(context.clone(), UdpSocket::from_std(socket.into())?));
            }
        }
    }

    stop.set_nonblocking(true)?;
    let (mut orders, mut reports) = tokio::net::UnixStream::from_std(stop)?.into_split();
    let report_exhaustion = async {
        let reason = api.exhausted().await;
        let _ = reports.write_all(format!("{reason}\n").as_bytes()).await;
    };
    let chores = async {
        tokio::join!(report_exhaustion, context.journal.keep_flushing(), context.pool.sweep())
    };
    let mut ignored = tokio::io::sink();
    tokio::select! {
        _ = tokio::io::copy(&mut orders, &mut ignored) => {}
        _ = chores => {}
    }
    api.drain().await;
    Ok(())
}
