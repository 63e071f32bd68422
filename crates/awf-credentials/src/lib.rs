//! Secrets, the API proxy that injects them, and the guest's environment.
//!
//! [`Credentials`] is read from the host's environment before the run starts. It gives the guest
//! placeholders, and then becomes the [`ApiProxy`] that the gateway serves. [`Grants`] holds the
//! secrets that the gateway substitutes on intercepted TLS.

#![forbid(unsafe_code)]

mod credentials;
mod egress;
mod environment;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod grants;
mod home;
mod log_file;
mod meter;
mod provider;
mod proxy;
mod scrub;
mod secret;
mod settings;
mod target;
mod watchdog;
mod websocket;

pub use credentials::Credentials;
pub use egress::{Dialing, Egress, Endpoint};
pub use environment::EnvRequests;
pub use error::Error;
pub use grants::Grants;
pub use home::HomeFile;
pub use log_file::open_log;
pub use meter::{ModelUsage, Summary, Tokens};
pub use provider::{API_PROXY_ADDRESS, API_PROXY_PORTS};
pub use proxy::ApiProxy;
pub use scrub::{Scrubbed, UnreadableEncoding, UpstreamBody};
pub use secret::Secret;
pub use settings::{
    ApiProxySettings, FallbackStrategy, ModelFallback, ModelRouter, Platform, Pricing,
    ProviderFetch, RateLimiting, Settings, TargetSettings, Targets,
};
pub use watchdog::Watchdog;
