//! Finds the logs to read.

use crate::host::Host;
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
}

/// Runs in progress, then `$AWF_LOGS_DIR`, then the rest from newest to oldest.
pub fn discover(host: &Host) -> Result<Vec<Found>> {
    let finished = |source| Found { source, is_running: false };
    let mut found = Vec::new();
    for run in host.store()?.runs()? {
        let source =
            IN_RECORD.iter().find_map(|name| Source::at(&run.dir.join(name).canonicalize().ok()?));
        found.extend(
            source.map(|source| Found { source, is_running: run.status == Status::Running }),
        );
    }
    found.extend(temporary(host).iter().filter_map(|dir| Source::at(dir)).map(finished));
    let named = host.variable("AWF_LOGS_DIR").and_then(|dir| Source::at(dir.as_ref()));
    found.extend(named.clone().map(finished));
    found.sort_by_cached_key(|Found { source, is_running }| {
        Reverse((*is_running, Some(source) == named.as_ref(), source.modified()))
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

pub fn choose(host: &Host, given: Option<&Path>) -> Result<Source> {
    let first = |running_only: bool| -> Result<_> {
        let found = discover(host)?.into_iter().find(|found| found.is_running || !running_only);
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
