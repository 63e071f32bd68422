//! The library's entry point.

use crate::cli::RunArguments;
use crate::host::Host;
use crate::options::{self, Options};
use crate::{config, log, run};
use std::ffi::OsString;
use std::path::PathBuf;

/// A command to run behind the firewall.
///
/// Running it forks, blocks signals, gives up root and confines the calling process for good. So
/// call [`Run::execute`] once, from a process that has no other thread and nothing else to do.
#[derive(Debug, Default)]
pub struct Run {
    pub(crate) arguments: RunArguments,
    pub(crate) options: Options,
    pub(crate) config: Option<PathBuf>,
}

impl Run {
    /// One word is shell source. Several are a program and its arguments.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self { arguments: RunArguments { command, ..RunArguments::default() }, ..Self::default() }
    }

    /// As `--allow-domains`.
    #[must_use]
    pub fn allow_domain(mut self, rule: impl Into<String>) -> Self {
        self.options.network.allow_domains.push(rule.into());
        self
    }

    /// As `--workspace`.
    #[must_use]
    pub fn workspace(mut self, dir: impl Into<PathBuf>) -> Self {
        self.options.workspace.path = Some(dir.into());
        self
    }

    /// As `--config`, which reaches every other setting.
    #[must_use]
    pub fn config(mut self, file: impl Into<PathBuf>) -> Self {
        self.config = Some(file.into());
        self
    }

    /// Runs the command with this process's standard streams, and returns the exit code that `awf`
    /// would have. Messages go to the `tracing` subscriber.
    pub fn execute(self) -> anyhow::Result<u8> {
        awf_runtime::timings::mark("start");
        let (host, options) = self.settings()?;
        if self.arguments.reflect {
            return options::credentials::reflect(&options, &host);
        }
        anyhow::ensure!(!self.arguments.command.is_empty(), "there is no command to run");
        awf_sys::process::be_alone(std::time::Duration::from_millis(100))?;
        options::docker::mention_ignored(&options);
        run::run(&host, &options, &self.arguments)
    }

    pub(crate) fn settings(&self) -> anyhow::Result<(Host, Options)> {
        let host = Host::discover()?;
        let mut options = config::load(&host, self.config.as_deref(), &self.options)?;
        if self.arguments.no_rate_limit {
            options.rate_limiting.0.enabled = Some(false);
        }
        log::configure(&options.logging);
        Ok((host, options))
    }
}
