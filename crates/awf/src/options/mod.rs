//! Settings as the user gives them. Each field is both a flag and a config key.

pub mod container;
pub mod credentials;
pub mod docker;
pub mod logging;
pub mod network;
mod refusals;
pub mod vm;
pub mod workspace;

pub use refusals::refuse_unsupported;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Declares a section of the config file whose fields are also flags.
macro_rules! section {
    ($(#[$attribute:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        #[derive(Clone, Debug, Default, clap::Args, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
        $(#[$attribute])*
        pub struct $name { $($fields)* }
    };
}
pub(crate) use section;

section! {
    pub struct Options {
        #[arg(skip)]
        #[serde(rename = "$schema")]
        pub schema: Option<String>,
        #[command(flatten)]
        pub network: network::Network,
        #[command(flatten)]
        pub security: network::Security,
        #[command(flatten)]
        pub api_proxy: credentials::ApiProxy,
        #[command(flatten)]
        pub rate_limiting: credentials::RateLimiting,
        #[command(flatten)]
        pub environment: credentials::Environment,
        #[arg(skip)]
        pub platform: credentials::Platform,
        #[command(flatten)]
        pub workspace: workspace::Workspace,
        #[command(flatten)]
        pub container: container::Container,
        #[command(flatten)]
        pub filesystem: container::Filesystem,
        #[command(flatten)]
        pub logging: logging::Logging,
        #[command(flatten)]
        pub firecracker: vm::Firecracker,
        #[command(flatten)]
        pub cloud_hypervisor: vm::CloudHypervisor,
        #[command(flatten)]
        pub qemu: vm::Qemu,
        /// The original keeps these under `container`, where they are read too.
        #[command(flatten)]
        pub docker: docker::Docker,
        #[arg(skip)]
        pub chroot: Option<Value>,
        #[arg(skip)]
        pub enclaves: Option<Value>,
        #[arg(skip)]
        pub dind: Option<Value>,
        #[arg(skip)]
        pub runner: Option<Value>,
    }
}

/// A number of bytes, written as in `512m` or `8GiB`. Units are powers of 1024.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "u64")]
pub struct Bytes(pub u64);

impl schemars::JsonSchema for Bytes {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Bytes".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": ["string", "integer"] })
    }
}

impl std::str::FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed =
            parse_size::Config::new().with_binary().parse_size(text).ok().filter(|n| *n > 0);
        parsed.map(Self).ok_or_else(|| format!("{text:?} is not a size such as 512m or 8g"))
    }
}

impl TryFrom<Value> for Bytes {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<Bytes> for u64 {
    fn from(bytes: Bytes) -> Self {
        bytes.0
    }
}
