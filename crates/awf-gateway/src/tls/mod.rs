//! Whom the gateway trusts, and the authority that the guest trusts.

mod authority;
mod stores;
mod trust;

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::{ConfigBuilder, ConfigSide, WantsVerifier, WantsVersions};

pub(crate) use authority::Authority;
pub(crate) use stores::{java_trust_store, to_pem};
pub(crate) use trust::Trust;
pub use trust::trusted_roots;

// Deprecated for lacking post-quantum key exchange, which only a far larger library offers.
#[allow(deprecated)]
fn with_defaults<S: ConfigSide>(
    start: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    let builder = start(ring::default_provider().into()).with_safe_default_protocol_versions();
    builder.expect("ring supports the default versions")
}
