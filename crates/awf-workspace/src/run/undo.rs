//! Taking applied changes out of the workspace again.

use std::collections::BTreeSet;
use std::path::PathBuf;

use awf_changes::Time;

use super::{Run, refuse_edits};
use crate::apply::journal::{self, Direction, Journal, Remainder};
use crate::apply::keep::{family, main_file};
use crate::apply::write::Writer;
use crate::apply::{self, Role, times};
use crate::baseline::Base;
use crate::content::Files;
use crate::dependencies::{self, Dependencies};
use crate::disk::remove_any;
use crate::error::{Error, Result};
use crate::git;
use crate::node::{Stamp, is_directory};
use crate::outcome::{Counts, Disposition, Outcome};
use crate::path::HostPath;
use crate::record::{Part, Phase};
use crate::text::list;

impl Run {
    /// Takes all that was applied out of the workspace again. If any of it has been edited since,
    /// nothing is done, unless `keep_edits` says to go round those paths.
    pub fn undo(&mut self, keep_edits: bool) -> Result<Outcome> {
        let _workspace = self.lock_workspace()?;
        let journals = self.applied_journals()?;
        let files = Files::open(&self.record)?;
        let mut base = self.record.load(Part::Base)?;
        let remainder = self.plan_undo(&files, &base, &journals, keep_edits)?;
        self.mark()?;
        self.record.summary.phase = Phase::Undoing;
        self.record.commit(Part::Summary, &self.record.summary)?;
        let first = self.record.summary.journals.start;
        let mut finish = || {
            self.restore(&files, &mut base, &journals, &remainder, true)?;
            let summary = &mut self.record.summary;
            let next = (first..).zip(&journals).last().map_or(first, |(last, _)| last + 1);
            summary.phase = Phase::Undone;
            summary.changed = Some(Time::now());
            summary.journals = next..next;
            summary.applied = Counts::default();
            summary.unapplied = 0;
            self.record.commit(Part::Summary, &self.record.summary)?;
            self.forget(&files, &journals, &remainder, first)
        };
        finish().map_err(|error| self.interrupted(error))?;
        let mut outcome = self.undone(&files, &base, &remainder);
        if let Some(mut kept) = Dependencies::existing(&self.store, &self.setup)? {
            let dropped = kept.forget(&self.record.id)?;
            let dropped = dropped.iter().filter(|path| !dependencies::is_bytecode(path));
            let dropped: Vec<_> = dropped.map(|path| files.trees.relative(path)).collect();
            if !dropped.is_empty() {
                outcome
                    .notes
                    .push(format!("The next run starts from the host's own {}.", list(&dropped)));
            }
        }
        Ok(outcome)
    }

    /// The same for the changes at and below these absolute paths. If it is killed, it can be repeated.
    pub fn undo_paths(&mut self, paths: &[PathBuf], keep_edits: bool) -> Result<Outcome> {
        let _workspace = self.lock_workspace()?;
        if self.record.is_interrupted() {
            return Err(self
                .record
                .wrong_state("is partly applied; run `awf apply` or `awf undo` first"));
        }
        let mut journals = self.applied_journals()?;
        let has = |named: &PathBuf| {
            journals
                .iter()
                .flat_map(|journal| journal.steps.keys())
                .any(|path| path.starts_with(named))
        };
        if let Some(named) = paths.iter().find(|named| !has(named)) {
            return Err(Error::NoSuchChange(named.clone()));
        }
        let parts: Vec<_> = journals.iter_mut().map(|journal| split_off(journal, paths)).collect();
        let files = Files::open(&self.record)?;
        let mut base = self.record.load(Part::Base)?;
        let remainder = self.plan_undo(&files, &base, &parts, keep_edits)?;
        self.restore(&files, &mut base, &parts, &remainder, true)?;
        let mut applied = Counts::default();
        for (number, journal) in self.record.summary.journals.clone().zip(&journals) {
            self.record.commit(Part::Journal(number), journal)?;
            applied.add(apply::count(&journal.steps));
        }
        self.record.summary.applied = applied;
        self.record.commit(Part::Summary, &self.record.summary)?;
        Ok(self.undone(&files, &base, &remainder))
    }

    /// Takes back an apply that failed, whose journal has this number.
    pub(super) fn abort(&mut self, files: &Files, journals: &[Journal], number: u32) -> Result<()> {
        let remainder = self.remainder(files, journals, Direction::Back)?;
        let mut base = self.record.load(Part::Base)?;
        self.restore(files, &mut base, journals, &remainder, false)?;
        self.forget(files, journals, &remainder, number)
    }

    fn applied_journals(&self) -> Result<Vec<Journal>> {
        if self.record.summary.is_live {
            return Err(self.record.wrong_state(
                "wrote straight to the workspace in live mode, so it cannot be undone",
            ));
        }
        let journals = self.journals()?;
        if journals.is_empty() {
            return Err(self.record.wrong_state("has no applied changes to undo"));
        }
        Ok(journals)
    }

    fn plan_undo(
        &self,
        files: &Files,
        base: &Base,
        journals: &[Journal],
        keep_edits: bool,
    ) -> Result<Remainder> {
        let mut remainder = self.remainder(files, journals, Direction::Back)?;
        git::check_undo(files, base, &mut remainder)?;
        if !keep_edits {
            refuse_edits(files, &remainder, "--keep-edits")?;
        }
        let open = leave_open_files(files, &mut remainder);
        if !keep_edits && !open.is_empty() {
            return Err(Error::OpenForWriting(open));
        }
        Ok(remainder)
    }

    /// Takes the steps back. With `redate`, a build will see that the files have changed.
    fn restore(
        &self,
        files: &Files,
        base: &mut Base,
        journals: &[Journal],
        remainder: &Remainder,
        redate: bool,
    ) -> Result<()> {
        Writer::new(files, &journals[0].token).perform(&remainder.steps)?;
        // Dropping a restored file's second name moves its ctime, so that must come first.
        for (path, name) in journals.iter().flat_map(Journal::kept) {
            let kept = files.kept(name);
            if let (Ok(stat), Ok(Some(stamp))) = (rustix::fs::stat(&kept), files.trees.stamp(path))
                && stamp == Stamp::from(&stat)
            {
                remove_any(&kept)?;
            }
        }
        let histories = journal::histories(journals);
        let is_left = |path: &HostPath| {
            [&remainder.edited, &remainder.rebuilt]
                .iter()
                .any(|left| left.binary_search(path).is_ok())
        };
        if redate {
            times::date_restored(files, &histories, is_left);
        }
        // Restored files have new stamps, which a second apply must not take for edits.
        for (path, history) in histories {
            if history[0].from_base
                && !is_left(path)
                && let Some(seen) =
                    base.entries.get_mut(path).filter(|seen| !seen.stamp.is_directory())
                && let Ok(Some(stamp)) = files.trees.stamp(path)
            {
                seen.stamp = stamp;
            }
        }
        self.record.commit(Part::Base, base)
    }

    /// Removes `journals`, of which the first has the number `first`.
    fn forget(
        &self,
        files: &Files,
        journals: &[Journal],
        remainder: &Remainder,
        first: u32,
    ) -> Result<()> {
        for number in (first..).take(journals.len()) {
            self.record.remove(Part::Journal(number))?;
        }
        // Where an edit was left in place, the kept file is the only copy of what came before it.
        if remainder.edited.is_empty() && remainder.rebuilt.is_empty() {
            for (_, name) in journals.iter().flat_map(Journal::kept) {
                remove_any(&files.kept(name))?;
            }
        }
        remove_any(&self.store.marker(&self.record.id))
    }

    fn undone(&self, files: &Files, base: &Base, remainder: &Remainder) -> Outcome {
        let rebuilt: BTreeSet<_> =
            remainder.rebuilt.iter().map(|path| base.ignored_root(path).unwrap_or(path)).collect();
        let left =
            remainder.edited.iter().chain(rebuilt).map(|path| files.trees.relative(path)).collect();
        Outcome {
            changes: apply::count(&remainder.steps),
            left,
            ..self.outcome(Disposition::Undone)
        }
    }
}

/// Moves the steps at and below `paths` to a journal of their own, with those that took away a
/// directory above them.
fn split_off(journal: &mut Journal, paths: &[PathBuf]) -> Journal {
    let steps = journal.steps.extract_if(.., |path, step| {
        paths.iter().any(|named| {
            path.starts_with(named)
                || named.starts_with(&**path) && !is_directory(step.after.as_ref())
        })
    });
    let steps: crate::path::PathMap<_> = steps.collect();
    journal.settled.retain(|path| !steps.contains_key(path));
    Journal {
        token: journal.token.clone(),
        steps,
        packed_refs: journal.packed_refs.clone(),
        settled: Vec::new(),
        unapplied: 0,
    }
}

/// Takes out the steps for files that a program is writing, and returns those that are no outputs.
fn leave_open_files(files: &Files, remainder: &mut Remainder) -> Vec<PathBuf> {
    let steps =
        remainder.steps.iter().filter(|(_, step)| matches!(step.role, Role::Plain | Role::Output));
    let mains = steps.map(|(path, _)| main_file(path).unwrap_or(path));
    let in_use: BTreeSet<_> =
        mains.filter(|main| files.trees.has_writer(main)).map(PathBuf::from).collect();
    let mut open = Vec::new();
    for path in in_use.iter().flat_map(|main| family(main)) {
        match remainder.steps.remove(&*path).map(|step| step.role) {
            Some(Role::Output) => remainder.rebuilt.push(HostPath(path)),
            Some(_) => {
                remainder.note_edit(&path);
                open.push(files.trees.relative(&path));
            }
            None => {}
        }
    }
    remainder.rebuilt.sort();
    open
}
