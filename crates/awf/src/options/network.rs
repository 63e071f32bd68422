//! What the guest may reach.

use super::{Options, section};
use crate::host::Host;
use awf_policy::Policy;

section! {
    #[command(next_help_heading = "Network")]
    pub struct Network {
        /// Hosts that the guest may reach, each with its subdomains [default: none]
        #[arg(short = 'd', long, value_name = "HOSTS", value_delimiter = ',')]
        pub allow_domains: Vec<String>,

        /// Hosts that it may not reach, even if allowed
        #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
        pub block_domains: Vec<String>,

        /// Unused: the network is always isolated
        #[arg(long = "network-isolation", hide = true, num_args = 0, default_missing_value = "true")]
        pub isolation: Option<bool>,
    }
}

section! {
    pub struct Security {
        #[arg(long, hide = true)]
        pub legacy_security: bool,

        #[arg(long, hide = true, value_parser = ["strict", "compat"])]
        pub security_mode: Option<String>,
    }
}

/// The gateway's settings, but for its credentials and directories.
pub fn gateway_config(options: &Options, _host: &Host) -> anyhow::Result<awf_gateway::Config> {
    let policy =
        Policy::from_rules(&options.network.allow_domains, &options.network.block_domains)?;
    Ok(awf_gateway::Config { policy, ..Default::default() })
}
