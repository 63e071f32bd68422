//! Credentials, the API proxy and the guest's environment.

use super::{Options, section};
use crate::host::Host;
use awf_credentials::{Credentials, EnvRequests, Settings};

section! {
    pub struct ApiProxy {}
}

section! {
    pub struct RateLimiting {}
}

section! {
    #[command(next_help_heading = "Environment and credentials")]
    pub struct Environment {
        /// Set a variable in the guest
        #[arg(short, long, value_name = "NAME=VALUE")]
        pub env: Vec<String>,
    }
}

pub fn credentials(options: &Options, host: &Host) -> anyhow::Result<Credentials> {
    let settings = Settings { platform: options.platform.clone(), ..Settings::default() };
    Ok(Credentials::new(settings, &host.environment)?)
}

pub fn requests(options: &Options) -> EnvRequests {
    EnvRequests {
        env: options.environment.env.iter().map(Into::into).collect(),
        ..Default::default()
    }
}
