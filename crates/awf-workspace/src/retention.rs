//! Bounds the store. Each workspace has its own share, and a record that holds unapplied work is
//! never removed here.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::error::Result;
use crate::listing::RunInfo;
use crate::record::Record;
use crate::store::Store;
use crate::text::{Size, first_few};

/// Runs without changes hold only logs, so these are counted over all workspaces too.
const MAX_IDLE_RUNS: usize = 1000;

/// How many finished runs the store keeps of each workspace.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Runs with changes and runs without are counted apart, so idle runs never cost an undo.
    pub runs: usize,
    pub bytes: u64,
    /// This many of the latest runs with changes stay whatever their size.
    pub recent: usize,
    /// Counted from a run's last apply or undo.
    pub age: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { runs: 50, bytes: 4 << 30, recent: 5, age: Duration::from_hours(30 * 24) }
    }
}

#[derive(Default)]
struct Share {
    changed: usize,
    idle: usize,
    bytes: u64,
}

impl Store {
    /// Removes the finished runs that `retention` has no room for, and returns them.
    pub fn prune(&self, retention: Retention) -> Result<Vec<RunInfo>> {
        let mut runs = self.runs()?;
        runs.retain(|run| !run.status.holds_work());
        runs.sort_by_key(|run| std::cmp::Reverse(run.changed));
        let mut shares = HashMap::<PathBuf, Share>::new();
        let mut all_idle = 0;
        let mut removed = Vec::new();
        for run in runs {
            let share = shares.entry(run.workspace.clone()).or_default();
            let size = if run.has_changes { disk_usage(&run.dir) } else { 0 };
            let is_past_bound = if run.has_changes {
                share.changed += 1;
                share.changed > retention.runs
                    || share.changed > retention.recent && share.bytes + size > retention.bytes
            } else {
                share.idle += 1;
                all_idle += 1;
                share.idle > retention.runs || all_idle > MAX_IDLE_RUNS
            };
            let is_old = run.changed.elapsed().is_ok_and(|age| age > retention.age);
            // One record that cannot be removed must not keep all the older ones.
            if (is_past_bound || is_old) && self.remove(&run.id).is_ok() {
                removed.push(run);
            } else {
                share.bytes += size;
            }
        }
        Ok(removed)
    }

    /// Prunes after a run that stored changes, and otherwise one time in sixteen: pruning reads
    /// every record, which would show in the launch time. Says which runs can no longer be undone.
    pub(crate) fn prune_when_due(&self, stored_changes: bool) -> Result<Option<String>> {
        if !stored_changes && fastrand::u8(..16) != 0 {
            return Ok(None);
        }
        let retention = Retention::default();
        let mut removed = self.prune(retention)?;
        self.prune_snapshots(false)?;
        self.prune_dependencies(false)?;
        removed.retain(|run| run.has_changes);
        Ok((!removed.is_empty()).then(|| {
            format!(
                "These runs can no longer be undone, as a workspace keeps {} for {} days and within {}: {}.",
                retention.runs,
                retention.age.as_secs() / (24 * 60 * 60),
                Size(retention.bytes),
                first_few(removed.into_iter().map(|run| run.id), 5)
            )
        }))
    }
}

/// The bytes in a record's own files, with the total that it noted for its directories.
fn disk_usage(record: &Path) -> u64 {
    let entries = fs::read_dir(record).into_iter().flatten().flatten();
    let own: u64 =
        entries.filter_map(|entry| entry.metadata().ok()).map(|m| m.blocks() * 512).sum();
    own + Record::read(record.to_owned()).map_or(0, |record| record.summary.kept_bytes)
}
