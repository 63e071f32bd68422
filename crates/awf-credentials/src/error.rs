//! What can go wrong before the command starts. No message holds a secret's value.

use std::{io, path::PathBuf};

use crate::secret::MIN_SECRET_LEN;

/// A fault in the credential settings or in the host's environment.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Refusing to pass a real provider credential through {runtime} guest variable {name}")]
    CredentialInGuest { runtime: String, name: String },

    #[error("${0} cannot be sent in an HTTP header: set it to one line of printable ASCII")]
    MalformedSecret(String),

    #[error("{setting} names ${name}, which is unset or empty: export it before running awf")]
    UnsetVariable { setting: &'static str, name: String },

    #[error("invalid --secret: {0}; write NAME@host[:port][,host...], as in GH_TOKEN@github.com")]
    MalformedGrant(String),

    #[error(
        "--secret {0}: a value under {MIN_SECRET_LEN} characters cannot be told from ordinary \
         text in a response; use a longer secret"
    )]
    ShortSecret(String),

    #[error(
        "--secret {0}: the API proxy already handles this key; drop the flag, or point the \
         provider's --*-api-target at the host"
    )]
    ProviderKeyGranted(String),

    #[error("invalid {setting}: {problem}")]
    Setting { setting: String, problem: String },

    #[error("{what} is not supported: {instead}")]
    Unsupported { what: &'static str, instead: &'static str },

    #[error("--env number {0} is not NAME=value, with a name of letters, digits and underscores")]
    MalformedAssignment(usize),

    #[error("cannot read --env-file {path:?}")]
    EnvFile { path: PathBuf, source: io::Error },

    #[error("cannot create the usage log {path:?}")]
    UsageLog { path: PathBuf, source: io::Error },

    #[error("cannot make a placeholder: the kernel gave no random bytes")]
    NoRandomness,
}

impl Error {
    pub(crate) fn setting(setting: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Setting { setting: setting.into(), problem: problem.into() }
    }
}
