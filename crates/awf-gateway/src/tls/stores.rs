//! Certificates in the forms that the guest's programs read.

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

const JKS_MAGIC: u32 = 0xfeed_feed;
const JKS_VERSION: u32 = 2;
const JKS_TRUSTED_CERTIFICATE: u32 = 2;
/// The password of every JDK's own store.
const JKS_PASSWORD: &str = "changeit";
const JKS_SALT: &[u8] = b"Mighty Aphrodite";

pub(crate) fn to_pem(roots: &[CertificateDer]) -> String {
    let blocks: Vec<_> = roots.iter().map(|der| pem::Pem::new("CERTIFICATE", &der[..])).collect();
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_many_config(&blocks, unix)
}

/// A JKS file, the one format that every JVM reads without being given a password.
pub(crate) fn java_trust_store(roots: &[CertificateDer]) -> Vec<u8> {
    let count = |length: usize| u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes();
    let text = |text: &str| [&count(text.len())[2..], text.as_bytes()].concat();
    let mut store =
        [JKS_MAGIC.to_be_bytes(), JKS_VERSION.to_be_bytes(), count(roots.len())].concat();
    for (index, root) in roots.iter().enumerate() {
        let (tag, created) = (JKS_TRUSTED_CERTIFICATE.to_be_bytes(), 0u64.to_be_bytes());
        let (alias, kind) = (text(&format!("awf-{index}")), text("X.509"));
        for part in [&tag[..], &alias, &created, &kind, &count(root.len()), root] {
            store.extend_from_slice(part);
        }
    }
    let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    JKS_PASSWORD.encode_utf16().for_each(|unit| digest.update(&unit.to_be_bytes()));
    digest.update(JKS_SALT);
    digest.update(&store);
    store.extend_from_slice(digest.finish().as_ref());
    store
}
