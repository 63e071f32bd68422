//! `awf recover`: has a fresh guest export what a dead one left.

use super::workspace::{Past, Purpose, Selection};
use crate::host::Host;
use crate::options::Options;
use crate::run::guest::{self, Guest, Work};
use crate::run::{catch_signals, new_id, report};
use anyhow::{Context, Result, anyhow};
use awf_runtime::Sandbox;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Recover {
    #[command(flatten)]
    selection: Selection,
}

impl Recover {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let past = Past::open(host, options)?;
        let (ids, paths) = past.candidates(&self.selection, Purpose::Recover)?;
        let mut transaction = past.store.recover(&ids[0])?;
        let only =
            paths.iter().map(|path| inside(&transaction, path)).collect::<Result<Vec<_>>>()?;
        // Some paths come back as a run of their own, and the rest stays recoverable.
        let mut part = if only.is_empty() { None } else { Some(transaction.split(&new_id()?)?) };
        let name = clap::ValueEnum::from_str(transaction.runtime(), false)
            .map_err(|error| anyhow!("{error}"))?;
        let runtime = guest::preflight(host, options, name, &transaction.trees()[0].path)?;

        let signals = catch_signals()?;
        let logs = transaction.dir().join("logs");
        let mut sandbox =
            Sandbox { only: &only, ..Sandbox::for_recovery(&host.caller, &mut transaction) };
        let mut guest = Guest::set_up(host, options, runtime, &sandbox)?;
        let started = guest.start(&mut sandbox, &signals);
        if started.is_ok() {
            guest.collect(part.as_mut().unwrap_or(&mut transaction), true);
        }
        let mut ended = guest.shut_down(&logs);
        ended.errors.extend(started.err().map(Into::into));
        let finished = match part {
            Some(part) if ended.work == Work::Safe => part,
            Some(part) => {
                part.abandon();
                transaction
            }
            None => transaction,
        };
        report::workspace(
            finished,
            &ended,
            options.workspace.copy_back(),
            0,
            &mut Default::default(),
        )
    }
}

/// A path as the user typed it, relative to the workspace.
fn inside(transaction: &awf_workspace::Transaction, path: &Path) -> Result<PathBuf> {
    let absolute = transaction.locate(&std::env::current_dir().unwrap_or_default(), path);
    let inner = absolute.strip_prefix(&transaction.trees()[0].path).ok();
    Ok(inner
        .with_context(|| format!("{} is not in the run's workspace", path.display()))?
        .to_owned())
}
