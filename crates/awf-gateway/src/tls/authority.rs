//! The run's certificate authority. Its key is never written anywhere.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use awf_policy::Host;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use super::with_defaults;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const VALID_DAYS: u32 = 90;
const MAX_REMEMBERED: usize = 256;
const MAX_COMMON_NAME: usize = 64;

pub(crate) struct Authority {
    pub certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    servers: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new() -> Result<Authority, rcgen::Error> {
        let mut params = parameters("AWF run authority", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        let certificate = params.self_signed(&key)?.into();
        Ok(Authority { certificate, issuer: Issuer::new(params, key), servers: Mutex::default() })
    }

    /// The settings with which to pose as `host`.
    pub fn server_config(&self, host: &Host) -> io::Result<Arc<ServerConfig>> {
        let mut servers = self.servers.lock();
        if let Some(config) = servers.get(host) {
            return Ok(config.clone());
        }
        let (certificate, key) = self.issue(host.as_str()).map_err(io::Error::other)?;
        let builder = with_defaults(ServerConfig::builder_with_provider).with_no_client_auth();
        let config = builder.with_single_cert(vec![certificate], key.into());
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        if servers.len() >= MAX_REMEMBERED {
            servers.clear();
        }
        Ok(servers.entry(host.clone()).or_insert(Arc::new(config)).clone())
    }

    /// Has the key identifiers and usages that strict verifiers insist on.
    fn issue(&self, name: &str) -> Result<(CertificateDer<'static>, KeyPair), rcgen::Error> {
        let common_name = &name[name.len().saturating_sub(MAX_COMMON_NAME)..];
        let mut params = parameters(common_name, vec![name.into()])?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &self.issuer)?.into(), key))
    }
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = SystemTime::now();
    params.not_before = (now - DAY).into();
    params.not_after = (now + DAY * VALID_DAYS).into();
    Ok(params)
}
