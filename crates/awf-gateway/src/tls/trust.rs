//! The roots that servers are verified against.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::with_defaults;
use crate::Error;

/// Where Debian, Fedora, openSUSE and Alpine keep their bundles.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub(crate) struct Trust {
    /// The operator's own roots. Keys in the same file are never read into this.
    pub extra: Vec<CertificateDer<'static>>,
    system: OnceLock<Vec<CertificateDer<'static>>>,
    config: OnceLock<Arc<ClientConfig>>,
}

impl Trust {
    pub fn open(file: Option<PathBuf>) -> Result<Trust, Error> {
        let read = |path: PathBuf| {
            let found = std::fs::read(&path).and_then(|pem| match certificates(&pem) {
                found if found.is_empty() => Err(io::Error::other("it holds no PEM certificate")),
                found => Ok(found),
            });
            found.map_err(|source| Error::TrustFile { path, source })
        };
        let extra = file.map(read).transpose()?.unwrap_or_default();
        Ok(Trust { extra, system: OnceLock::new(), config: OnceLock::new() })
    }

    pub fn system(&self) -> &[CertificateDer<'static>] {
        self.system.get_or_init(|| {
            let bundle = SYSTEM_BUNDLES.iter().find_map(|path| std::fs::read(path).ok());
            let mut roots = certificates(&bundle.unwrap_or_default());
            roots.retain(|root| !self.extra.contains(root));
            roots
        })
    }

    pub fn client_config(&self) -> Arc<ClientConfig> {
        let build = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.extra.iter().chain(self.system()).cloned());
            let builder = with_defaults(ClientConfig::builder_with_provider);
            Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
        };
        self.config.get_or_init(build).clone()
    }
}

/// The certificates in `file` and the system's: all that the gateway would trust.
pub fn trusted_roots(file: Option<PathBuf>) -> Result<Vec<CertificateDer<'static>>, Error> {
    let trust = Trust::open(file)?;
    Ok([&trust.extra, trust.system()].concat())
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    CertificateDer::pem_slice_iter(pem).flatten().collect()
}
