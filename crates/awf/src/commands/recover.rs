//! `awf recover`: has a fresh guest export what a dead one left.

use crate::host::Host;
use crate::options::Options;
use crate::run::guest::{self, Guest};
use crate::run::{catch_signals, report};
use anyhow::{Context, Result, anyhow};
use awf_runtime::Sandbox;
use awf_workspace::Status;

#[derive(Debug, clap::Args)]
pub struct Recover {
    /// The run's id, or the start of it [default: this workspace's latest such run]
    run: Option<String>,
}

impl Recover {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let store = host.store()?;
        let id = match &self.run {
            Some(prefix) => store.resolve(prefix)?,
            None => {
                let workspace = options.workspace.locate(host)?;
                let mut runs = store.runs()?.into_iter();
                let run = runs
                    .find(|run| run.workspace == workspace && run.status == Status::Recoverable);
                run.context("no run in this workspace has work to recover")?.id
            }
        };
        let mut transaction = store.recover(&id)?;
        let name = clap::ValueEnum::from_str(transaction.runtime(), false)
            .map_err(|error| anyhow!("{error}"))?;
        let runtime = guest::preflight(host, options, name, &transaction.trees()[0].path)?;

        let signals = catch_signals()?;
        let logs = transaction.dir().join("logs");
        let mut sandbox = Sandbox::for_recovery(&host.caller, &mut transaction);
        let mut guest = Guest::set_up(host, options, runtime, &sandbox)?;
        let started = guest.start(&mut sandbox, &signals);
        if started.is_ok() {
            guest.collect(&mut transaction, true);
        }
        let mut ended = guest.shut_down(&logs);
        ended.errors.extend(started.err().map(Into::into));
        report::workspace(
            transaction,
            &ended,
            options.workspace.copy_back(),
            0,
            &mut Default::default(),
        )
    }
}
