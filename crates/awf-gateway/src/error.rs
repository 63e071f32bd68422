use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot write the log {path:?}")]
    OpenLog { path: PathBuf, source: io::Error },
    #[error("cannot read the log {path:?}")]
    ReadLog { path: PathBuf, source: io::Error },
    #[error("cannot read the certificates in {path:?}: correct or unset SSL_CERT_FILE")]
    TrustFile { path: PathBuf, source: io::Error },
    #[error("cannot create this run's certificate authority")]
    Authority(#[from] rcgen::Error),
    #[error("Invalid upstream proxy in {name}: {why}; correct it, or leave it out to go direct")]
    UpstreamProxy { name: &'static str, why: &'static str },
    #[error("https_proxy and http_proxy name different proxies: choose one with --upstream-proxy")]
    ProxyVariablesDisagree,
    #[error("at most {0} peers can be attached")]
    TooManyPeers(usize),
    #[error("cannot find the container {name:?} ({why}): start it, or attach {name}=ADDRESS")]
    Container { name: String, why: String },
    #[error(transparent)]
    Policy(#[from] awf_policy::Error),
    #[error(transparent)]
    Credentials(#[from] awf_credentials::Error),
    #[error("cannot start the gateway")]
    Start(#[source] io::Error),
}
