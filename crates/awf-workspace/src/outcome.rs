//! What came of a change set, as data and as a summary for the terminal.

use std::fmt::{self, Display, Formatter};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::text::{Shown, first_few, list};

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
    /// How many of those changes are at or below each path that git ignores, most first.
    pub ignored: Vec<(PathBuf, u64)>,
    /// The dependencies and bytecode that stay on the guest's side.
    pub dependencies: Vec<PathBuf>,
    /// The other changes that stay in the record, as the host is better off without them.
    pub kept: Vec<Finding>,
    /// The names under which commits arrived that could not go on their own branch.
    pub side_branches: Vec<String>,
    /// How many files of a work tree wait for `awf apply`, and why.
    pub pending: Option<(u64, &'static str)>,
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

    /// Whether some of the command's work is not where the user will look for it.
    pub fn needs_attention(&self) -> bool {
        !self.withheld.is_empty()
            || !self.kept.is_empty()
            || !self.side_branches.is_empty()
            || self.pending.is_some()
    }

    pub fn withholds(&self, path: impl AsRef<Path>) -> bool {
        self.withheld.iter().any(|finding| finding.path == path.as_ref())
    }
}

/// Zero or more whole lines, in which nothing from the guest can act on a terminal.
impl Display for Outcome {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let id = &self.run_id;
        let mut changes = self.changes.to_string();
        if !self.ignored.is_empty() {
            let total: u64 = self.ignored.iter().map(|(_, count)| count).sum();
            let places = self
                .ignored
                .iter()
                .map(|(path, count)| format!("{count} in {}", Shown::path(path)));
            changes += &format!(" ({total} in git-ignored paths: {})", first_few(places, 5));
        }
        match self.disposition {
            Disposition::Unchanged => {}
            Disposition::Applied if self.changes.total() == 0 => {}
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
                    "The changes are kept. `awf apply {id} --take host` or `--take guest` decides these, and applies the rest."
                )?;
            }
        }
        self.write_held(out)?;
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

impl Outcome {
    /// What did not come back, and how to get it.
    fn write_held(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let id = &self.run_id;
        if self.disposition == Disposition::Applied && !self.side_branches.is_empty() {
            let names = first_few(self.side_branches.iter().cloned(), 10);
            writeln!(
                out,
                "The host has moved on, so the command's commits are on {names}; merge or rebase from there."
            )?;
        }
        if let Some((count, why)) = self.pending {
            let files = if count == 1 { "file" } else { "files" };
            writeln!(
                out,
                "Its changes to {count} {files} are pending, because {why}. `awf apply {id}` brings them."
            )?;
        }
        if !self.withheld.is_empty() {
            writeln!(out, "Withheld from the workspace:")?;
            findings(out, &self.withheld)?;
            writeln!(
                out,
                "Read them with `awf diff {id} --withheld`; let them through with `awf apply {id} --withheld`, or one by its path."
            )?;
        }
        if !self.kept.is_empty() {
            writeln!(
                out,
                "Kept in the run's record, for `awf diff {id} PATH` and `awf apply {id} PATH`:"
            )?;
            findings(out, &self.kept)?;
        }
        if !self.dependencies.is_empty() {
            let paths =
                first_few(self.dependencies.iter().map(|path| Shown::path(path).to_string()), 3);
            writeln!(
                out,
                "Left on the guest's side: {paths}. `awf apply PATH` or --bring-back brings dependencies over."
            )?;
        }
        Ok(())
    }
}

/// Three or more that have one reason and one directory at the top share a line.
fn findings(out: &mut Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    const LISTED: usize = 20;
    let is_alike = |one: &Finding, other: &Finding| {
        one.reason == other.reason && one.path.iter().next() == other.path.iter().next()
    };
    let mut lines = Vec::new();
    for group in findings.chunk_by(is_alike) {
        let reason = Shown::text(&group[0].reason);
        let common = group[0]
            .path
            .ancestors()
            .find(|above| group.iter().all(|it| it.path.starts_with(above)));
        match common.filter(|_| group.len() >= 3) {
            Some(common) => {
                lines.push(format!("{} files in {}: {reason}", group.len(), Shown::path(common)))
            }
            None => {
                lines.extend(group.iter().map(|it| format!("{}: {reason}", Shown::path(&it.path))))
            }
        }
    }
    lines.iter().take(LISTED).try_for_each(|line| writeln!(out, "  {line}"))?;
    if lines.len() > LISTED {
        writeln!(out, "  and {} more; `awf diff --stat` lists all", lines.len() - LISTED)?;
    }
    Ok(())
}
