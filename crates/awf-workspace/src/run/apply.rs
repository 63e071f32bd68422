//! From a stored change set to the workspace.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use awf_changes::Time;

use super::{Run, refuse_edits, settled};
use crate::apply::journal::{Direction, Journal};
use crate::apply::keep::Reason;
use crate::apply::plan::{self, Inputs, Plan};
use crate::apply::write::Writer;
use crate::apply::{self, ApplyOptions, Side, times};
use crate::baseline::Base;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::dependencies::{self, Dependencies};
use crate::disk::remove_any;
use crate::error::{Error, Result};
use crate::outcome::{Disposition, Outcome};
use crate::path::HostPath;
use crate::record::{Part, Phase};
use crate::report;
use crate::snapshot::Snapshot;
use crate::text::list;

/// If the host edits a path between the plan and the write, the plan is made again this often.
const ATTEMPTS: u32 = 4;

/// A change set with all that is needed to plan it.
pub(crate) struct Loaded {
    pub files: Files,
    pub base: Base,
    pub set: ChangeSet,
    pub unread: RefCell<BTreeSet<HostPath>>,
}

impl Run {
    /// Applies what has not been applied yet, after finishing an interrupted apply or undo.
    pub fn apply(&mut self, options: &ApplyOptions) -> Result<Outcome> {
        let is_kept = |path: &std::path::PathBuf| {
            path.ancestors().any(|path| self.setup.grafts.contains_key(path))
        };
        if options.paths.iter().any(is_kept) {
            return self.bring_over(options);
        }
        let changes = self.changes()?;
        let earlier = self.record.summary.applied;
        let was_applying =
            self.record.is_interrupted() && self.record.summary.phase != Phase::Undoing;
        let note = self.resume(options)?;
        let mut outcome = self.settle(changes, None, options, false)?;
        if was_applying && !outcome.is_conflict() {
            outcome.disposition = Disposition::Applied;
            outcome.changes = self.record.summary.applied.since(earlier);
        }
        outcome.notes.extend(note);
        Ok(outcome)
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
        let _workspace = self.lock_workspace()?;
        let files = Files::open(&self.record)?;
        let journals = [self.record.load(Part::Journal(self.record.summary.journals.end))?];
        let remainder = self.remainder(&files, &journals, Direction::Forward)?;
        if !keep_edits {
            refuse_edits(&files, &remainder, "--take host")?;
        }
        Writer::new(&files, &journals[0].token).perform(&remainder.steps)?;
        self.close_journal(&files, &journals[0])
    }

    pub(crate) fn load(
        &self,
        files: Files,
        set: ChangeSet,
        snapshot: Option<Snapshot>,
    ) -> Result<Loaded> {
        let base = Base::of(&self.record, &files, &self.setup, &set, snapshot)?;
        Ok(Loaded { files, base, set, unread: RefCell::default() })
    }

    pub(crate) fn inputs<'a>(
        &'a self,
        loaded: &'a Loaded,
        options: &'a ApplyOptions,
    ) -> Inputs<'a> {
        let Loaded { files, base, set, unread } = loaded;
        let summary = &self.record.summary;
        Inputs {
            files,
            setup: &self.setup,
            base,
            set,
            options,
            run_id: &self.record.id,
            launch: summary.started,
            is_repeated: !summary.journals.is_empty(),
            unread,
        }
    }

    /// Plans the unapplied changes and, unless they conflict or are only for `review`, applies them.
    pub(crate) fn settle(
        &mut self,
        set: ChangeSet,
        snapshot: Option<Snapshot>,
        options: &ApplyOptions,
        review: bool,
    ) -> Result<Outcome> {
        let _workspace = self.lock_workspace()?;
        let loaded = Files::open(&self.record).and_then(|files| self.load(files, set, snapshot));
        let mut loaded = loaded.map_err(|error| self.not_applied(error))?;
        let mut attempts = 1;
        loop {
            match self.attempt(&loaded, options, review) {
                Err(Error::NotApplied { source, .. })
                    if matches!(*source, Error::EditedMeanwhile(_)) && attempts < ATTEMPTS =>
                {
                    attempts += 1;
                    loaded.base = self.record.load(Part::Base)?;
                }
                outcome => return outcome,
            }
        }
    }

    fn attempt(
        &mut self,
        loaded: &Loaded,
        options: &ApplyOptions,
        review: bool,
    ) -> Result<Outcome> {
        let is_first = matches!(self.record.summary.phase, Phase::Started | Phase::Abandoned);
        let inputs = self.inputs(loaded, options);
        let planned = self.journals().and_then(|journals| plan::make(inputs, &settled(&journals)));
        let mut plan = planned.map_err(|error| match error {
            Error::NoSuchChange(_) => error,
            error => self.not_applied(error),
        })?;
        let mut outcome = report::of(inputs, &plan, self.outcome(Disposition::Applied));
        let is_idle = outcome.changes.total() == 0 && plan.conflicts.is_empty();
        // Bytecode is not worth a place among the runs that `awf undo` steps back through.
        let holds_nothing =
            plan.waiting() == 0 && plan.kept.keys().all(|path| dependencies::is_bytecode(path));
        let is_stored_only = (review || plan.blocked) && !(is_idle && holds_nothing);
        if is_stored_only {
            let summary = &mut self.record.summary;
            outcome.disposition = if review { Disposition::Review } else { Disposition::Conflict };
            if summary.journals.is_empty() {
                summary.phase = if review { Phase::Review } else { Phase::Conflict };
                summary.changed = Some(Time::now());
                summary.unapplied = outcome.changes.total().max(1) + plan.waiting();
                self.record.commit(Part::Summary, &self.record.summary)?;
            }
            return Ok(outcome);
        }

        let dependencies = plan.kept.iter().filter(|(_, kept)| kept.reason == Reason::Dependency);
        let is_whole = !review && plan.pending == 0 && options.paths.is_empty();
        let dependencies: Vec<_> =
            dependencies.filter(|_| is_whole).map(|(path, _)| path.clone()).collect();
        let is_empty = is_first && is_idle && holds_nothing;
        times::date_applied(inputs, &mut plan);
        if is_empty {
            if !review {
                // Only directories' mtimes are at stake, which need no journal.
                Writer::new(&loaded.files, "").perform(&plan.steps)?;
            }
        } else if is_first || !is_idle || plan.waiting() < self.record.summary.unapplied {
            self.execute(&loaded.files, plan)?;
        }
        if is_empty || is_idle && !is_first {
            outcome.disposition = Disposition::Unchanged;
        }
        outcome.notes.extend(self.keep_dependencies(self.inputs(loaded, options), &dependencies));
        if is_empty {
            self.close_empty(Disposition::Unchanged)?;
        }
        Ok(outcome)
    }

    /// Hands them to the workspace's next run, or says why not.
    fn keep_dependencies(&self, inputs: Inputs<'_>, roots: &[HostPath]) -> Option<String> {
        if roots.is_empty() {
            return None;
        }
        let keep = |mut store: Dependencies| store.keep(inputs, roots);
        let (mut lost, why) = match Dependencies::open(&self.store, &self.setup)
            .and_then(|store| store.map(keep).transpose())
        {
            Ok(Some(outdated)) => {
                (outdated, "the host or another run has changed it meanwhile".to_owned())
            }
            Ok(None) => {
                (roots.to_vec(), "CI is set and no variable says which job this is".to_owned())
            }
            Err(error) => (roots.to_vec(), awf_sys::chain(&error)),
        };
        lost.retain(|path| !dependencies::is_bytecode(path));
        let lost: Vec<_> = lost.iter().map(|path| inputs.files.trees.relative(path)).collect();
        (!lost.is_empty())
            .then(|| format!("The next run will not have this one's {}: {why}.", list(&lost)))
    }

    /// Carries out a plan under a journal. If that fails, it tries to leave the trees as they were.
    fn execute(&mut self, files: &Files, plan: Plan) -> Result<()> {
        let number = self.record.summary.journals.end;
        let waiting = plan.waiting();
        let journals = [Journal::new(files, plan.steps, plan.settled, waiting)];
        let journal = &journals[0];
        let opened = self.mark().and_then(|()| self.record.commit(Part::Journal(number), journal));
        let performed =
            opened.and_then(|()| Writer::new(files, &journal.token).perform(&journal.steps));
        if let Err(error) = performed {
            return Err(match self.abort(files, &journals, number) {
                Ok(()) => self.not_applied(error),
                Err(_) => self.interrupted(error),
            });
        }
        self.close_journal(files, journal).map_err(|error| self.interrupted(error))
    }

    fn close_journal(&mut self, files: &Files, journal: &Journal) -> Result<()> {
        let summary = &mut self.record.summary;
        summary.phase = Phase::Applied;
        summary.changed = Some(Time::now());
        summary.journals.end += 1;
        summary.applied.add(apply::count(&journal.steps));
        summary.unapplied = journal.unapplied;
        let room = |name| files.kept(name).metadata().map_or(0, |file| file.blocks() * 512);
        summary.kept_bytes += journal.kept().map(|(_, name)| room(name)).sum::<u64>();
        // Should a power cut lose this, the journal counts as open and is found to be complete.
        self.record.save(Part::Summary, &self.record.summary)?;
        remove_any(&self.store.marker(&self.record.id))
    }
}
