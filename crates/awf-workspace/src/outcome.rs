//! What came of a change set, as data and as a summary for the terminal.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::text::{Shown, list};

/// How many files, symlinks and directories changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub added: u64,
    pub modified: u64,
    pub removed: u64,
}

impl Counts {
    pub fn total(&self) -> u64 {
        self.added + self.modified + self.removed
    }

    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            added: self.added - earlier.added,
            modified: self.modified - earlier.modified,
            removed: self.removed - earlier.removed,
        }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.added += other.added;
        self.modified += other.modified;
        self.removed += other.removed;
    }
}

impl Display for Counts {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let parts = [(self.added, "added"), (self.modified, "modified"), (self.removed, "removed")];
        let parts = parts.iter().filter(|(count, _)| *count > 0);
        let parts: Vec<_> = parts.map(|(count, what)| format!("{count} {what}")).collect();
        out.write_str(
            if parts.is_empty() { "no changes".into() } else { parts.join(", ") }.as_str(),
        )
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Disposition {
    /// There was nothing to apply.
    #[default]
    Unchanged,
    Applied,
    /// Stored for `awf apply`; the workspace was not touched.
    Review,
    /// Stored for `awf apply`, because the host changed the same paths.
    Conflict,
    Discarded,
    Undone,
}

/// A path, relative to the workspace if it is in there, and why it is reported.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub path: PathBuf,
    pub reason: String,
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub run_id: String,
    pub disposition: Disposition,
    /// What was changed in the workspace or, if the changes were only stored, what would be.
    pub changes: Counts,
    /// How many of those changes git ignores, so that `git status` does not show them.
    pub ignored: u64,
    /// Planted code, which only naming its path to `awf apply` lets through.
    pub withheld: Vec<Finding>,
    /// Changed files that CI runs.
    pub flagged: Vec<PathBuf>,
    pub conflicts: Vec<Finding>,
    /// Files in which both sides' edits were combined.
    pub merged: Vec<PathBuf>,
    /// Conflicts and later edits that were left as the host has them.
    pub left: Vec<PathBuf>,
    /// Devices, sockets and FIFOs, which never come back.
    pub dropped: Vec<PathBuf>,
    pub notes: Vec<String>,
}

impl Outcome {
    pub fn is_conflict(&self) -> bool {
        self.disposition == Disposition::Conflict
    }

    pub fn withholds(&self, path: impl AsRef<Path>) -> bool {
        self.withheld.iter().any(|finding| finding.path == path.as_ref())
    }
}

/// Zero or more whole lines, in which nothing from the guest can act on a terminal.
impl Display for Outcome {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let id = &self.run_id;
        let changes = match self.ignored {
            0 => self.changes.to_string(),
            ignored => format!("{} ({ignored} in git-ignored paths)", self.changes),
        };
        match self.disposition {
            Disposition::Unchanged => {}
            Disposition::Applied => {
                writeln!(out, "Applied to the workspace: {changes}. To revert: awf undo {id}")?
            }
            Disposition::Review => writeln!(
                out,
                "Kept for review: {changes}. See `awf diff {id}`, then `awf apply {id}`."
            )?,
            Disposition::Discarded => {
                writeln!(out, "Discarded the command's changes to the workspace.")?
            }
            Disposition::Undone => {
                writeln!(out, "Undid run {id}: {changes}. To redo: awf apply {id}")?
            }
            Disposition::Conflict => {
                writeln!(out, "Nothing was applied, because of a conflict with the host:")?;
                findings(out, &self.conflicts)?;
                writeln!(
                    out,
                    "The changes are kept. `awf apply {id}` merges what it can; add `--take host` or `--take guest` to decide the rest."
                )?;
            }
        }
        if !self.withheld.is_empty() {
            writeln!(out, "Withheld from the workspace:")?;
            findings(out, &self.withheld)?;
            writeln!(
                out,
                "Read one with `awf diff {id} PATH`; let it through with `awf apply {id} PATH`."
            )?;
        }
        for (paths, heading) in [
            (&self.merged, "Merged"),
            (&self.left, "Left as the host has them"),
            (&self.flagged, "CI files changed; read them before you push"),
            (&self.dropped, "Devices, sockets and FIFOs are not copied back"),
        ] {
            if !paths.is_empty() {
                writeln!(out, "{heading}: {}", list(paths))?;
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "{}", Shown::text(note)))
    }
}

fn findings(out: &mut Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    const LISTED: usize = 20;
    for Finding { path, reason } in findings.iter().take(LISTED) {
        writeln!(out, "  {}: {}", Shown::path(path), Shown::text(reason))?;
    }
    if findings.len() > LISTED {
        writeln!(out, "  and {} more; `awf diff --stat` lists all", findings.len() - LISTED)?;
    }
    Ok(())
}
