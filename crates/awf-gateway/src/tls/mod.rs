//! Whom the gateway trusts, and the authority that the guest trusts.

mod authority;
mod stores;
mod trust;

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::{ConfigBuilder, ConfigSide, WantsVerifier, WantsVersions};

pub(crate) use authority::Authority;
pub(crate) use stores::{java_trust_store, to_pem};
pub(crate) use trust::Trust;
pub use trust::trusted_roots;

fn with_defaults<S: ConfigSide>(
    start: fn(Arc<CryptoProvider>) -> ConfigBuilder<S, WantsVersions>,
) -> ConfigBuilder<S, WantsVerifier> {
    let builder = start(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    builder.expect("AWS-LC supports the default versions")
}
