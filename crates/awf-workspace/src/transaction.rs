//! A run from launch to copy-back.

use std::cell::OnceCell;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::apply::ApplyOptions;
use crate::changes::ChangeSet;
use crate::error::{During, Result};
use crate::live;
use crate::outcome::{Disposition, Outcome};
use crate::receive::{Limits, Origin, receive};
use crate::record::{Part, Phase};
use crate::run::Run;
use crate::snapshot::Snapshot;
use crate::view::{self, Tree};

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
    snapshot: OnceCell<Option<Snapshot>>,
    changes: Option<ChangeSet>,
}

impl Transaction {
    pub(crate) fn new(run: Run, limits: Limits) -> Result<Self> {
        let trees = view::trees(&run.record, &run.setup)?;
        Ok(Self { run, trees, limits, snapshot: OnceCell::new(), changes: None })
    }

    /// A new run with this one's launch, to receive some of its changes and leave it the rest.
    pub fn split(&self, run_id: &str) -> Result<Self> {
        let Run { store, record, setup, .. } = &self.run;
        let run = store.create(run_id, record.summary.clone(), setup.clone())?;
        for part in
            [Part::Setup, Part::Snapshot, Part::Walk].into_iter().filter(|&part| record.has(part))
        {
            std::fs::hard_link(record.path(part), run.record.path(part))
                .during("link", &record.path(part))?;
        }
        Self::new(run, self.limits)
    }

    pub fn id(&self) -> &str {
        &self.run.record.id
    }

    /// As [`Run::locate`].
    pub fn locate(&self, directory: &Path, path: &Path) -> PathBuf {
        self.run.locate(directory, path)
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

    /// Validates the guest's change stream and stores it durably. On failure nothing is stored.
    /// `layers` are the upper layers, if the stream leaves files in them.
    pub fn receive(&mut self, stream: &mut dyn Read, layers: &[PathBuf]) -> Result<()> {
        let Run { store, record, setup, .. } = &mut self.run;
        store.manage_room();
        let snapshot = || self.snapshot.get_or_init(|| Snapshot::of(record)).as_ref();
        let origin = Origin { setup, snapshot: &snapshot, layers };
        let (changes, moved_bytes) = receive(record, stream, origin, self.limits)?;
        record.summary.kept_bytes = moved_bytes;
        self.changes = Some(changes);
        Ok(())
    }

    /// Whether the record shares files with the upper layers, so that the run must not be finished
    /// until no process of the guest is left.
    pub fn shares_files(&self) -> bool {
        self.run.record.has(Part::Moved)
    }

    /// Ends the run. Without a `receive` before, as in live mode, there are no changes.
    pub fn finish(mut self, mode: CopyBack, exit_code: i32) -> Result<Outcome> {
        let run = &mut self.run;
        run.record.summary.exit_code = Some(exit_code);
        let disarmed = if run.record.summary.is_live {
            live::disarm(run.record.workspace(), &run.setup)?
        } else {
            Vec::new()
        };
        let changes = self.changes.take().filter(|changes| !changes.entries.is_empty());
        let mut outcome = match changes {
            None => run.close_empty(Disposition::Unchanged)?,
            Some(_) if mode == CopyBack::Discard => run.close_empty(Disposition::Discarded)?,
            Some(changes) => {
                let snapshot = self.snapshot.take().flatten();
                run.settle(changes, snapshot, &ApplyOptions::default(), mode == CopyBack::Review)?
            }
        };
        outcome.notes.extend(run.setup.notes.iter().cloned().chain(disarmed));
        match run.store.prune_when_due(run.record.has(Part::Changes)) {
            Ok(note) => outcome.notes.extend(note),
            Err(error) => outcome.notes.push(format!("Old runs were not removed: {error}")),
        }
        Ok(outcome)
    }

    /// Ends a run whose command never started, or whose changes could not be read.
    pub fn abandon(mut self) {
        let record = &mut self.run.record;
        record.summary.phase = Phase::Abandoned;
        // If these fail, the record reads as that of a killed run, which comes to the same.
        let _ = record.save(Part::Summary, &record.summary);
        if !record.has(Part::Scratch) && !record.has(Part::Changes) {
            let _ = Snapshot::release(record);
        }
    }
}
