//! A run's record under its lock, and the moves between its phases.

mod apply;
mod bring_over;
mod undo;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use crate::apply::journal::{self, Direction, Journal, Remainder};
use crate::apply::write::Writer;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::{During, Error, Result};
use crate::listing::RunInfo;
use crate::lock::Lock;
use crate::outcome::{Disposition, Outcome};
use crate::path::{HostPath, normalize};
use crate::record::{Part, Phase, Record, Setup};
use crate::snapshot::Snapshot;
use crate::store::Store;

/// A past run, which no other process can use while this value lives.
pub struct Run {
    pub(crate) store: Store,
    pub(crate) record: Record,
    pub(crate) setup: Setup,
    lock: Lock,
}

impl Run {
    pub(crate) fn new(store: Store, record: Record, setup: Setup, lock: Lock) -> Self {
        Self { store, record, setup, lock }
    }

    pub fn info(&self) -> RunInfo {
        RunInfo::of(&self.record, Some(&self.lock))
    }

    /// The workspace, then any git directory outside it: all that applying may write to.
    pub fn trees(&self) -> Vec<PathBuf> {
        self.record.summary.trees.iter().map(|path| path.to_path_buf()).collect()
    }

    /// The absolute form of a path that the user typed in `directory`. Outside the workspace, a
    /// relative path counts from its root, as in a summary.
    pub fn locate(&self, directory: &Path, path: &Path) -> PathBuf {
        let workspace = self.record.workspace();
        normalize(&if directory.starts_with(workspace) { directory } else { workspace }.join(path))
    }

    /// Keeps other runs from changing the workspace meanwhile.
    fn lock_workspace(&self) -> Result<Lock> {
        let path = self.record.workspace();
        if !path.exists() {
            return Err(Error::WorkspaceGone { id: self.record.id.clone(), path: path.to_owned() });
        }
        self.store.lock_workspace(path)
    }

    /// Compares the trees with `journals`.
    fn remainder(
        &self,
        files: &Files,
        journals: &[Journal],
        direction: Direction,
    ) -> Result<Remainder> {
        let writer = Writer::new(files, "");
        let paths: BTreeSet<_> = journals.iter().flat_map(|journal| journal.steps.keys()).collect();
        let closed = writer.open_up(paths.into_iter());
        let remainder = journals
            .iter()
            .try_for_each(|journal| Writer::new(files, &journal.token).sweep(&journal.steps))
            .and_then(|()| journal::remainder(files, journals, direction));
        for (path, mode) in closed.into_iter().rev() {
            writer.set_directory_mode(path, mode).during("set the mode of", path)?;
        }
        remainder
    }

    /// Ends a run that leaves no change set behind.
    pub(crate) fn close_empty(&mut self, disposition: Disposition) -> Result<Outcome> {
        let discarded = disposition == Disposition::Discarded;
        self.record.summary.phase = if discarded { Phase::Discarded } else { Phase::Unchanged };
        for part in [
            Part::Changes,
            Part::Pack,
            Part::Moved,
            Part::Base,
            Part::Walk,
            Part::Kept,
            Part::Objects,
        ] {
            self.record.remove(part)?;
        }
        Snapshot::release(&self.record)?;
        self.record.save(Part::Summary, &self.record.summary)?;
        Ok(self.outcome(disposition))
    }

    pub(crate) fn changes(&self) -> Result<ChangeSet> {
        if self.record.has(Part::Changes) {
            self.record.load(Part::Changes)
        } else if self.record.has(Part::Scratch) {
            Err(self
                .record
                .wrong_state("ended before its changes were read; `awf recover` gets them"))
        } else {
            Err(self.record.wrong_state("has no changes"))
        }
    }

    /// The journals whose steps are in the workspace, wholly or in part.
    pub(crate) fn journals(&self) -> Result<Vec<Journal>> {
        let numbers = self.record.summary.journals.clone();
        let open = Some(numbers.end).filter(|&number| self.record.has(Part::Journal(number)));
        numbers.chain(open).map(|number| self.record.load(Part::Journal(number))).collect()
    }

    fn mark(&self) -> Result<()> {
        let marker = self.store.marker(&self.record.id);
        File::create(&marker).map(drop).during("create", &marker)
    }

    fn outcome(&self, disposition: Disposition) -> Outcome {
        Outcome { run_id: self.record.id.clone(), disposition, ..Outcome::default() }
    }

    fn not_applied(&self, error: Error) -> Error {
        Error::NotApplied { id: self.record.id.clone(), source: error.into() }
    }

    fn interrupted(&self, error: Error) -> Error {
        match error {
            Error::Interrupted { .. } => error,
            _ => Error::Interrupted { id: self.record.id.clone(), source: error.into() },
        }
    }
}

/// A later edit is an error, whose message names the `option` that goes round it.
fn refuse_edits(files: &Files, remainder: &Remainder, option: &'static str) -> Result<()> {
    if remainder.edited.is_empty() {
        return Ok(());
    }
    let paths = remainder.edited.iter().map(|path| files.trees.relative(path)).collect();
    Err(Error::EditedLater { paths, option })
}

pub(crate) fn settled(journals: &[Journal]) -> BTreeSet<HostPath> {
    journals.iter().flat_map(|journal| journal.settled.iter().cloned()).collect()
}
