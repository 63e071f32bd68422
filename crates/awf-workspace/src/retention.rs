//! Bounds the store. A record that holds unapplied work is never removed here.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use crate::error::Result;
use crate::store::Store;

/// How many finished runs the store keeps.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    /// Runs with changes and runs without are counted apart, so idle runs never cost an undo.
    pub runs: usize,
    /// The newest run with changes stays even if it alone is larger.
    pub bytes: u64,
    pub age: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { runs: 50, bytes: 4 << 30, age: Duration::from_secs(30 * 24 * 60 * 60) }
    }
}

impl Store {
    /// Removes the finished runs that `retention` has no room for, and returns their ids.
    pub fn prune(&self, retention: Retention) -> Result<Vec<String>> {
        let (mut changed, mut idle, mut bytes) = (0, 0, 0);
        let mut removed = Vec::new();
        for run in self.runs()?.into_iter().filter(|run| !run.status.holds_work()) {
            let count = if run.has_changes { &mut changed } else { &mut idle };
            *count += 1;
            let size = if run.has_changes { disk_usage(&run.dir) } else { 0 };
            let expired = *count > retention.runs
                || run.started.elapsed().is_ok_and(|age| age > retention.age)
                || (*count > 1 && size > 0 && bytes + size > retention.bytes);
            // One record that cannot be removed must not keep all the older ones.
            if expired && self.remove(&run.id).is_ok() {
                removed.push(run.id);
            } else {
                bytes += size;
            }
        }
        Ok(removed)
    }

    /// Prunes after a run that stored changes, and otherwise one time in sixteen: pruning reads
    /// every record, which would show in the launch time.
    pub(crate) fn prune_when_due(&self, stored_changes: bool) -> Result<()> {
        if stored_changes || fastrand::u8(..16) == 0 {
            self.prune(Retention::default())?;
        }
        Ok(())
    }
}

/// The bytes in a record's own files, with the total that applying noted for the kept ones.
fn disk_usage(record: &Path) -> u64 {
    let entries = fs::read_dir(record).into_iter().flatten().flatten();
    let own: u64 =
        entries.filter_map(|entry| entry.metadata().ok()).map(|m| m.blocks() * 512).sum();
    let kept = crate::record::Record::read(record.to_owned());
    own + kept.map_or(0, |record| record.summary.kept_bytes)
}
