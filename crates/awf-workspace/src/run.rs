//! A run's record under its lock, and the moves between its phases.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::apply::journal::{self, Direction, Journal, Remainder};
use crate::apply::plan::{self, Inputs, Plan};
use crate::apply::write::Writer;
use crate::apply::{self, ApplyOptions, Side};
use crate::baseline::Base;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::{During, Error, Result};
use crate::listing::RunInfo;
use crate::lock::Lock;
use crate::node::Stamp;
use crate::outcome::{Counts, Disposition, Outcome};
use crate::path::{HostPath, normalize};
use crate::record::{Part, Phase, Record, Setup, remove_any};
use crate::report;
use crate::store::Store;

/// A past run, which no other process can use while this value lives.
pub struct Run {
    pub(crate) store: Store,
    pub(crate) record: Record,
    pub(crate) setup: Arc<Setup>,
    lock: Lock,
}

impl Run {
    pub(crate) fn new(store: Store, record: Record, setup: Setup, lock: Lock) -> Self {
        Self { store, record, setup: Arc::new(setup), lock }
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

    /// Applies what has not been applied yet, after finishing an interrupted apply or undo.
    pub fn apply(&mut self, options: &ApplyOptions) -> Result<Outcome> {
        let changes = self.changes()?;
        let earlier = self.record.summary.applied;
        let was_applying =
            self.record.is_interrupted() && self.record.summary.phase != Phase::Undoing;
        let note = self.resume(options)?;
        let mut outcome = self.settle(changes, options, false)?;
        if was_applying && !outcome.is_conflict() {
            outcome.disposition = Disposition::Applied;
            outcome.changes = self.record.summary.applied.since(earlier);
        }
        outcome.notes.extend(note);
        Ok(outcome)
    }

    /// Takes all that was applied out of the workspace again. If any of it has been edited since,
    /// nothing is done, unless `keep_edits` says to go round those paths.
    pub fn undo(&mut self, keep_edits: bool) -> Result<Outcome> {
        let _workspace = self.store.lock_workspace(self.record.workspace())?;
        let journals = self.journals()?;
        if journals.is_empty() {
            return Err(self.record.wrong_state("has no applied changes to undo"));
        }
        let files = Files::open(&self.record)?;
        let refusal = (!keep_edits).then_some("--keep-edits");
        let remainder = self.remainder(&files, &journals, Direction::Back, refusal)?;
        self.mark()?;
        self.record.summary.phase = Phase::Undoing;
        self.record.commit(Part::Summary, &self.record.summary)?;
        let all = self.record.summary.journals.start;
        self.roll_back(&files, &journals, &remainder, all)
            .map_err(|error| self.interrupted(error))?;
        let left = remainder.edited.iter().map(|path| files.trees.relative(path)).collect();
        let changes = apply::count(&remainder.steps);
        Ok(Outcome { changes, left, ..self.outcome(Disposition::Undone) })
    }

    /// Finishes an interrupted apply or undo, and says so.
    pub(crate) fn resume(&mut self, options: &ApplyOptions) -> Result<Option<String>> {
        let keep_edits = options.take == Some(Side::Host);
        if !self.record.is_interrupted() {
            return remove_any(&self.store.marker(&self.record.id)).map(|()| None);
        }
        let (what, finished) = match self.record.summary.phase {
            Phase::Undoing => ("undo", self.undo(keep_edits).map(drop)),
            _ => ("apply", self.finish_applying(keep_edits)),
        };
        finished.map_err(|error| self.interrupted(error))?;
        Ok(Some(format!("Finished the interrupted {what} of run {}.", self.record.id)))
    }

    fn finish_applying(&mut self, keep_edits: bool) -> Result<()> {
        let _workspace = self.store.lock_workspace(self.record.workspace())?;
        let files = Files::open(&self.record)?;
        let journals = [self.record.load(Part::Journal(self.record.summary.journals.end))?];
        let refusal = (!keep_edits).then_some("--take host");
        let remainder = self.remainder(&files, &journals, Direction::Forward, refusal)?;
        Writer::new(&files, &journals[0].token).perform(&remainder.steps)?;
        self.close_journal(&journals[0])
    }

    /// Plans the unapplied changes and, unless they conflict or are only for `review`, applies them.
    pub(crate) fn settle(
        &mut self,
        set: ChangeSet,
        options: &ApplyOptions,
        review: bool,
    ) -> Result<Outcome> {
        let is_first = matches!(self.record.summary.phase, Phase::Started | Phase::Abandoned);
        let _workspace = self.store.lock_workspace(self.record.workspace())?;
        let planned = Files::open(&self.record).and_then(|files| {
            let base = Base::of(&self.record, &self.setup, &set)?;
            let inputs =
                Inputs { files: &files, setup: &self.setup, base: &base, set: &set, options };
            let plan = plan::make(inputs, &settled(&self.journals()?))?;
            let outcome = report::of(inputs, &plan, self.outcome(Disposition::Applied));
            Ok((files, plan, outcome))
        });
        drop(set);
        let (files, plan, mut outcome) = planned.map_err(|error| match error {
            Error::NoSuchChange(_) => error,
            error => self.not_applied(error),
        })?;
        let is_idle = outcome.changes.total() == 0 && plan.conflicts.is_empty();
        let waiting = plan.withheld.len() as u64 + plan.unselected;
        if is_idle && (waiting == 0 || !is_first) {
            outcome.disposition = Disposition::Unchanged;
            if is_first {
                if !review {
                    // Only directories' mtimes are at stake, which need no journal.
                    Writer::new(&files, "").perform(&plan.steps)?;
                }
                self.close_empty(Disposition::Unchanged)?;
            } else if waiting < self.record.summary.unapplied {
                self.execute(&files, plan, waiting)?;
            }
        } else if review || plan.blocked {
            let summary = &mut self.record.summary;
            outcome.disposition = if review { Disposition::Review } else { Disposition::Conflict };
            if summary.journals.is_empty() {
                summary.phase = if review { Phase::Review } else { Phase::Conflict };
                summary.unapplied = outcome.changes.total().max(1) + waiting;
                self.record.commit(Part::Summary, &self.record.summary)?;
            }
        } else {
            self.execute(&files, plan, waiting)?;
        }
        Ok(outcome)
    }

    /// Carries out a plan under a journal. If that fails, it tries to leave the trees as they were.
    fn execute(&mut self, files: &Files, plan: Plan, unapplied: u64) -> Result<()> {
        let number = self.record.summary.journals.end;
        let journals = [Journal::new(files, plan.steps, plan.settled, unapplied)];
        let journal = &journals[0];
        let opened = self.mark().and_then(|()| self.record.commit(Part::Journal(number), journal));
        let performed =
            opened.and_then(|()| Writer::new(files, &journal.token).perform(&journal.steps));
        if let Err(error) = performed {
            let rolled_back = self
                .remainder(files, &journals, Direction::Back, None)
                .and_then(|remainder| self.roll_back(files, &journals, &remainder, number));
            return Err(if rolled_back.is_ok() {
                self.not_applied(error)
            } else {
                self.interrupted(error)
            });
        }
        self.close_journal(journal).map_err(|error| self.interrupted(error))
    }

    fn close_journal(&mut self, journal: &Journal) -> Result<()> {
        let summary = &mut self.record.summary;
        summary.phase = Phase::Applied;
        summary.journals.end += 1;
        summary.applied.add(apply::count(&journal.steps));
        summary.unapplied = journal.unapplied;
        summary.kept_bytes += journal.kept().map(|(.., size)| size).sum::<u64>();
        // Should a power cut lose this, the journal counts as open and is found to be complete.
        self.record.save(Part::Summary, &self.record.summary)?;
        remove_any(&self.store.marker(&self.record.id))
    }

    /// Compares the trees with `journals`. With a `refusal`, which names the option that lifts it,
    /// a later edit is an error.
    fn remainder(
        &self,
        files: &Files,
        journals: &[Journal],
        direction: Direction,
        refusal: Option<&'static str>,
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
        match (remainder?, refusal) {
            (Remainder { edited, .. }, Some(option)) if !edited.is_empty() => {
                let paths = edited.iter().map(|path| files.trees.relative(path)).collect();
                Err(Error::EditedLater { paths, option })
            }
            (remainder, _) => Ok(remainder),
        }
    }

    /// Takes the steps back, and forgets `journals`, of which the first has the number `first`.
    fn roll_back(
        &mut self,
        files: &Files,
        journals: &[Journal],
        remainder: &Remainder,
        first: u32,
    ) -> Result<()> {
        Writer::new(files, &journals[0].token).perform(&remainder.steps)?;
        // Dropping a restored file's second name moves its ctime, so that must come first.
        for (path, name, _) in journals.iter().flat_map(Journal::kept) {
            let kept = files.kept(name);
            if let (Ok(stat), Ok(Some(stamp))) = (rustix::fs::stat(&kept), files.trees.stamp(path))
                && stamp == Stamp::from(&stat)
            {
                remove_any(&kept)?;
            }
        }
        self.restamp_base(files, journals, &remainder.edited)?;
        let numbers = (first..).take(journals.len());
        let summary = &mut self.record.summary;
        if summary.phase == Phase::Undoing {
            let next = numbers.clone().last().map_or(first, |last| last + 1);
            (summary.phase, summary.journals) = (Phase::Undone, next..next);
            (summary.applied, summary.unapplied) = (Counts::default(), 0);
            self.record.commit(Part::Summary, &self.record.summary)?;
        }
        for number in numbers {
            self.record.remove(Part::Journal(number))?;
        }
        // Where an edit was left in place, the kept file is the only copy of what came before it.
        if remainder.edited.is_empty() {
            for (_, name, _) in journals.iter().flat_map(Journal::kept) {
                remove_any(&files.kept(name))?;
            }
        }
        remove_any(&self.store.marker(&self.record.id))
    }

    /// Restored files have new ctimes, which a second apply must not take for edits.
    fn restamp_base(&self, files: &Files, journals: &[Journal], edited: &[HostPath]) -> Result<()> {
        let mut base: Base = self.record.load(Part::Base)?;
        for (path, history) in journal::histories(journals) {
            if history[0].from_base
                && edited.binary_search(path).is_err()
                && let Some(seen) =
                    base.entries.get_mut(path).filter(|seen| !seen.stamp.is_directory())
                && let Ok(Some(stamp)) = files.trees.stamp(path)
            {
                seen.stamp = stamp;
            }
        }
        self.record.commit(Part::Base, &base)
    }

    /// Ends a run that leaves no change set behind.
    pub(crate) fn close_empty(&mut self, disposition: Disposition) -> Result<Outcome> {
        let discarded = disposition == Disposition::Discarded;
        self.record.summary.phase = if discarded { Phase::Discarded } else { Phase::Unchanged };
        for part in [Part::Changes, Part::Pack, Part::Base, Part::Walk] {
            self.record.remove(part)?;
        }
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

pub(crate) fn settled(journals: &[Journal]) -> BTreeSet<HostPath> {
    journals.iter().flat_map(|journal| journal.settled.iter().cloned()).collect()
}
