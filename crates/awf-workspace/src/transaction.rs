//! A run from launch to copy-back.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::apply::ApplyOptions;
use crate::changes::ChangeSet;
use crate::error::{During, Result};
use crate::image::Image;
use crate::live;
use crate::outcome::{Disposition, Outcome};
use crate::receive::{Limits, receive};
use crate::record::{Part, Phase};
use crate::run::Run;
use crate::view::{self, Tree};
use crate::walk::{Census, Walk};

/// What to do with a run's changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CopyBack {
    #[default]
    Apply,
    /// Store them and touch nothing.
    Review,
    Discard,
}

pub struct Transaction {
    run: Run,
    trees: Vec<Tree>,
    limits: Limits,
    walk: Option<Walk>,
    censuses: Option<Vec<Census>>,
    changes: Option<ChangeSet>,
}

impl Transaction {
    pub(crate) fn new(run: Run, limits: Limits) -> Self {
        let trees = view::trees(&run.record.summary.trees, &run.setup);
        Self { run, trees, limits, walk: None, censuses: None, changes: None }
    }

    pub fn id(&self) -> &str {
        &self.run.record.id
    }

    /// The run's record.
    pub fn dir(&self) -> &Path {
        &self.run.record.directory
    }

    /// Where the runtime keeps what the guest writes.
    pub fn scratch(&self) -> PathBuf {
        self.dir().join("scratch")
    }

    /// Exists once [`Self::expect_work`] has been called, and lies in the scratch directory.
    pub fn work_mark(&self) -> PathBuf {
        self.run.record.path(Part::Scratch)
    }

    /// From here on, the run can be recovered for as long as its scratch directory is there.
    pub fn expect_work(&self) -> Result<()> {
        std::fs::write(self.work_mark(), "").during("create", &self.work_mark())
    }

    /// The runtime that the run was started with.
    pub fn runtime(&self) -> &str {
        &self.run.record.summary.runtime
    }

    /// The workspace, then any git directory outside it. The guest sees each at its host path.
    pub fn trees(&self) -> &[Tree] {
        &self.trees
    }

    /// The variables that git needs in the guest: below a repository's root, the way up to it
    /// crosses a mount point.
    pub fn environment(&self) -> Vec<(&'static str, &'static str)> {
        let repository = self.run.setup.repository.as_ref();
        let is_below_root = repository.is_some_and(|(_, root)| **root != self.trees[0].path);
        Vec::from_iter(is_below_root.then_some(("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")))
    }

    /// Starts the background walk. This makes a thread, so call it after forking.
    pub fn watch(&mut self) {
        if self.walk.is_none() && self.censuses.is_none() && !self.run.record.has(Part::Walk) {
            // Whatever needs the walk starts it again, and reports the failure then.
            self.walk = Walk::start(&self.run.record, self.run.setup.clone()).ok();
        }
    }

    /// Writes a tree, without its hidden and overridden files, as an uncompressed EROFS image in
    /// which `owner` owns everything. It waits for the walk, and starts it if need be.
    pub fn write_image(
        &mut self,
        tree: usize,
        destination: &Path,
        mkfs_erofs: &Path,
        limit_bytes: u64,
        owner: (u32, u32),
    ) -> Result<()> {
        let Self { run, trees, walk, censuses, .. } = self;
        let image = Image { tree: &trees[tree], destination, mkfs: mkfs_erofs, limit_bytes, owner };
        image.write(|| {
            let known = match (censuses.take(), walk.take()) {
                (Some(known), _) => known,
                (None, Some(walk)) => walk.wait()?,
                (None, None) => Walk::start(&run.record, run.setup.clone())?.wait()?,
            };
            Ok(censuses.insert(known)[tree].clone())
        })
    }

    /// Validates the guest's change stream and stores it durably. On failure nothing is stored.
    pub fn receive(&mut self, stream: &mut dyn Read) -> Result<()> {
        self.changes = Some(receive(&self.run.record, stream, self.limits)?);
        Ok(())
    }

    /// Ends the run. Without a `receive` before, as in live mode, there are no changes.
    pub fn finish(mut self, mode: CopyBack, exit_code: i32) -> Result<Outcome> {
        let run = &mut self.run;
        run.record.summary.exit_code = Some(exit_code);
        let disarmed = if self.changes.is_none() { live::disarm(&run.setup)? } else { Vec::new() };
        let changes = self.changes.take().filter(|changes| !changes.entries.is_empty());
        let mut outcome = match changes {
            None => run.close_empty(Disposition::Unchanged)?,
            Some(_) if mode == CopyBack::Discard => run.close_empty(Disposition::Discarded)?,
            Some(changes) => {
                // A walk that failed leaves its file unfinished, and is then done again.
                let _ = self.walk.take().map(Walk::wait);
                run.settle(changes, &ApplyOptions::default(), mode == CopyBack::Review)?
            }
        };
        drop(self.walk);
        outcome.notes.extend(run.setup.notes.iter().cloned().chain(disarmed));
        if let Err(error) = run.store.prune_when_due(run.record.has(Part::Changes)) {
            outcome.notes.push(format!("Old runs were not removed: {error}"));
        }
        Ok(outcome)
    }

    /// Ends a run whose command never started, or whose changes could not be read.
    pub fn abandon(mut self) {
        let record = &mut self.run.record;
        record.summary.phase = Phase::Abandoned;
        // If these fail, the record reads as that of a killed run, which comes to the same.
        let _ = record.save(Part::Summary, &record.summary);
        if record.has(Part::Scratch) {
            let _ = self.walk.take().map(Walk::wait);
        } else if !record.has(Part::Changes) {
            let _ = record.remove(Part::Walk);
        }
    }
}
