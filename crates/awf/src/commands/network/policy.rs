//! `awf policy check`: the verdict that a run would give, and why.

use crate::commands::workspace::print;
use crate::host::Host;
use crate::options::{Options, credentials, network};
use crate::{FAILURE, config};
use anyhow::Result;
use awf_policy::{Denial, Route, Url};

#[derive(Debug, clap::Subcommand)]
pub enum Policy {
    /// Say whether a URL would be allowed, and by which rule. Exits with 1 if it would not
    ///
    /// No name is resolved, so a run can still refuse the address that one leads to.
    Check(Box<Check>),
}

#[derive(Debug, clap::Args)]
pub struct Check {
    /// A URL, or HOST[:PORT] for a tunnel
    url: String,

    /// The request's method
    #[arg(short = 'X', long, default_value = "GET")]
    method: String,

    #[command(flatten)]
    network: network::Network,

    #[command(flatten)]
    security: network::Security,
}

impl Check {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let options = Options {
            network: config::overlay(&options.network, &self.network)?,
            security: config::overlay(&options.security, &self.security)?,
            ..options.clone()
        };
        let credentials = credentials::credentials(&options, host)?;
        let policy = network::policy(&options, host, &credentials)?;
        policy.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));

        let is_tunnel = !self.url.contains('/');
        let scheme = if self.url.contains("://") { "" } else { "https://" };
        let text = format!("{scheme}{}", self.url.trim().split('#').next().unwrap_or_default());
        let url = Url::parse(&text)?;
        let target = &url.target;
        let is_readable = url.scheme == awf_policy::Scheme::Http
            || policy.ssl_bump()
            || credentials.grants().intercepts(target.host.as_str(), target.port);
        let verdict = policy.check(target, url.scheme).and_then(|grant| {
            let why = match grant.route {
                Route::Host => "that port of the host is granted".into(),
                Route::Peer(address) => format!("it is the peer at {address}"),
                Route::Remote { rule, .. } => {
                    if is_readable && !is_tunnel {
                        policy.check_request(&self.method.to_ascii_uppercase(), &url)?;
                    }
                    format!("it matches the allow rule {rule}")
                }
            };
            Ok::<_, Denial>(format!("{why} (rule {})", grant.rule_id))
        });
        print(|out| {
            match &verdict {
                Ok(why) => writeln!(out, "ALLOWED {target}: {why}")?,
                Err(denial) => {
                    writeln!(out, "DENIED {target}: {denial} (rule {})", denial.rule_id())?;
                    if let Some((flag, value)) = denial.remedy(target) {
                        writeln!(out, "To allow it, add: {flag} {value}")?;
                    }
                }
            }
            Ok(())
        })?;
        Ok(if verdict.is_ok() { 0 } else { FAILURE })
    }
}
