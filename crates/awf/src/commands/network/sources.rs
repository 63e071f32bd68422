//! Finds the logs to read.

use crate::commands::workspace::Past;
use crate::host::Host;
use crate::options::Options;
use anyhow::{Context, Result};
use awf_gateway::logs::Source;
use awf_workspace::Status;
use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// In a run's record: the logs, and a link to them if `--proxy-logs-dir` put them elsewhere.
const IN_RECORD: [&str; 2] = [crate::options::network::LOGS_LINK, "logs"];

pub struct Found {
    pub source: Source,
    pub is_running: bool,
    is_here: bool,
}

/// Runs in progress, then `$AWF_LOGS_DIR`, then the rest from newest to oldest. If this workspace has
/// runs, those of the others come last.
pub fn discover(host: &Host, options: &Options) -> Result<Vec<Found>> {
    let past = Past::open(host, options)?;
    let workspace =
        past.here().ok().and_then(|runs| runs.into_iter().next()).map(|run| run.workspace);
    let finished = |source| Found { source, is_running: false, is_here: true };
    let mut found = Vec::new();
    for run in past.store.runs()? {
        let is_here = workspace.as_ref().is_none_or(|workspace| *workspace == run.workspace);
        let source =
            IN_RECORD.iter().find_map(|name| Source::at(&run.dir.join(name).canonicalize().ok()?));
        found.extend(source.map(|source| Found {
            source,
            is_running: run.status == Status::Running,
            is_here,
        }));
    }
    found.extend(temporary(host).iter().filter_map(|dir| Source::at(dir)).map(finished));
    let named = host.variable("AWF_LOGS_DIR").and_then(|dir| Source::at(dir.as_ref()));
    found.extend(named.clone().map(finished));
    found.sort_by_cached_key(|Found { source, is_running, is_here }| {
        Reverse((*is_here, *is_running, Some(source) == named.as_ref(), source.modified()))
    });
    found.dedup_by(|one, other| one.source == other.source);
    Ok(found)
}

/// What earlier releases left in the temporary directory. Anyone can write there, so only the
/// caller's and root's count.
fn temporary(host: &Host) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(std::env::temp_dir()).into_iter().flatten().flatten();
    let ours = entries.filter(|entry| {
        entry.file_name().to_string_lossy().starts_with("squid-logs-")
            && entry.metadata().is_ok_and(|about| [0, host.caller.ids.uid].contains(&about.uid()))
    });
    ours.map(|entry| entry.path()).collect()
}

pub fn choose(host: &Host, options: &Options, given: Option<&Path>) -> Result<Source> {
    let first = |running_only: bool| -> Result<_> {
        let found =
            discover(host, options)?.into_iter().find(|found| found.is_running || !running_only);
        Ok(found.map(|found| found.source))
    };
    match given {
        None => first(false)?.context("No log sources found: start a run, or give --source"),
        Some(path) if path == "running" => first(true)?.context("No run is in progress"),
        Some(path) => Source::at(path).with_context(|| {
            format!("No logs in {path:?}: give access.log, audit.jsonl or their directory")
        }),
    }
}
