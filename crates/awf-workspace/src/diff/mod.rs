//! A run's changes, applied or not, for people and for `git apply`.

mod patch;

use std::io::Write;
use std::path::{Path, PathBuf};

pub use patch::Style;

use crate::apply::keep::Reason;
use crate::apply::plan::{self, Inputs};
use crate::apply::{ApplyOptions, Side, Step, journal, merge};
use crate::content::Files;
use crate::error::{Error, Result};
use crate::node::{Blob, Kind, Node, is_directory};
use crate::path::{HostPath, PathMap};
use crate::run::{self, Run};
use crate::trees::Trees;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Applied,
    Pending,
    Withheld,
    Conflict,
    /// It stays in the record, as dependencies do.
    Kept,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Pending => "pending",
            Self::Withheld => "withheld",
            Self::Conflict => "conflict",
            Self::Kept => "kept",
        }
    }
}

/// One changed path.
#[derive(Debug)]
pub struct Difference {
    /// Relative to the workspace, if it is in there.
    pub path: PathBuf,
    pub state: State,
    /// Why it is withheld or in conflict.
    pub reason: Option<String>,
    /// Whether it is one of git's own files.
    pub in_git: bool,
    /// The outermost path at or above it that git ignores, unless the user named one in there.
    pub ignored: Option<PathBuf>,
    named: bool,
    location: HostPath,
    old: Option<Node>,
    new: Option<Node>,
}

impl Difference {
    /// `added`, `modified` or `removed`.
    pub fn change(&self) -> &'static str {
        match (&self.old, &self.new) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "modified",
        }
    }

    /// `file`, `directory`, `symlink` or `special`: what the path becomes, or else what it was.
    pub fn kind(&self) -> &'static str {
        match self.new.as_ref().or(self.old.as_ref()).map(Node::kind) {
            Some(Kind::File) => "file",
            Some(Kind::Directory) => "directory",
            Some(Kind::Symlink) => "symlink",
            _ => "special",
        }
    }

    /// Only its mode or time changed, so its contents need not be read.
    fn is_retouch(&self) -> bool {
        matches!(self.new, Some(Node::File { blob: Blob::InPlace, .. }))
    }

    /// The permission bits before and after.
    pub fn modes(&self) -> [Option<u32>; 2] {
        [&self.old, &self.new].map(|node| node.as_ref().map(|node| node.attributes().mode))
    }

    /// Piping a patch to `git apply` must not let planted code through, and git refuses paths in
    /// its own directory. So these are in the patch only when named, as are ignored paths.
    pub fn is_in_patch(&self) -> bool {
        self.named
            || !(self.in_git
                || self.ignored.is_some()
                || matches!(self.state, State::Withheld | State::Kept))
    }
}

/// It holds no lock, so a pager may keep it open while the run is applied.
pub struct Diff {
    files: Files,
    pub differences: Vec<Difference>,
}

impl Run {
    /// The changes at and below these absolute paths, or all of them.
    pub fn diff(&self, paths: &[PathBuf]) -> Result<Diff> {
        let (set, journals) = (self.changes()?, self.journals()?);
        let trees = Trees::open_or_missing(self.record.summary.trees.iter().map(|path| &**path));
        let loaded = self.load(Files::with(&self.record, trees)?, set, None)?;
        let options = &ApplyOptions { take: Some(Side::Guest), ..ApplyOptions::default() };
        let inputs = self.inputs(&loaded, options);
        let Inputs { files, base, set, .. } = inputs;
        let plan = plan::make(inputs, &run::settled(&journals))?;

        let mut all = PathMap::new();
        let mut add =
            |path: &HostPath, old, new, state, reason: Option<String>, root: Option<&HostPath>| {
                let relative = files.trees.relative(path);
                let in_git = relative.is_absolute() || relative.iter().any(|name| name == ".git");
                let root =
                    root.or_else(|| base.ignored_root(path).filter(|_| state != State::Withheld));
                let is_within = |named: &PathBuf| {
                    root.is_some_and(|root| named.starts_with(&**root) && path.starts_with(named))
                };
                let named =
                    paths.iter().any(|named| **path == *named || is_within(named) && !in_git);
                let is_summed = !named && reason.as_deref() != Some(Reason::Open.text());
                let ignored = root.filter(|_| is_summed).map(|root| files.trees.relative(root));
                let location = path.clone();
                all.insert(
                    path.clone(),
                    Difference {
                        path: relative,
                        state,
                        reason,
                        in_git,
                        ignored,
                        named,
                        location,
                        old,
                        new,
                    },
                );
            };
        for (path, history) in journal::histories(&journals) {
            let whole =
                Step { after: history[history.len() - 1].after.clone(), ..history[0].clone() };
            if whole.is_visible() {
                add(path, whole.before, whole.after, State::Applied, None, None);
            }
        }
        for (path, step) in plan.steps.into_iter().filter(|(_, step)| step.is_visible()) {
            if !plan.conflicts.contains_key(&path) {
                add(&path, step.before, step.after, State::Pending, None, None);
            }
        }
        for (path, reason) in &plan.conflicts {
            let new = set.entries.get(path).and_then(|entry| entry.node.clone());
            add(
                path,
                as_launched(inputs, path)?,
                new,
                State::Conflict,
                Some((*reason).into()),
                None,
            );
        }
        for (path, (new, reason)) in plan.withheld {
            add(&path, as_launched(inputs, &path)?, new, State::Withheld, Some(reason), None);
        }
        for (root, kept) in plan.kept {
            for (path, new) in kept.changes {
                let old = as_launched(inputs, &path)?;
                if !(is_directory(old.as_ref()) && is_directory(new.as_ref())) {
                    add(&path, old, new, State::Kept, Some(kept.reason.text().into()), Some(&root));
                }
            }
        }
        if let Some(named) =
            paths.iter().find(|named| !all.keys().any(|path| path.starts_with(named)))
        {
            return Err(Error::NoSuchChange(named.clone()));
        }
        all.retain(|path, _| paths.is_empty() || paths.iter().any(|named| path.starts_with(named)));
        Ok(Diff { files: loaded.files, differences: all.into_values().collect() })
    }
}

/// The entry as the guest first saw it, if that is known, and otherwise as the host has it now.
fn as_launched(inputs: Inputs<'_>, path: &Path) -> Result<Option<Node>> {
    let Some(seen) = inputs.base.entries.get(path) else { return Ok(None) };
    let overridden = inputs.setup.override_of(path).map(<[u8]>::to_vec);
    if let Some(original) =
        inputs.base.original(inputs.files, path).filter(|_| overridden.is_none())
    {
        return Ok(Some(original));
    }
    match overridden.or_else(|| merge::base_contents(inputs, path)) {
        Some(bytes) => Ok(Some(Node::inline(seen.stamp.attributes, bytes))),
        None => Ok(inputs.files.trees.current(path)?.map(|(_, node)| node)),
    }
}

impl Diff {
    /// Leaves only the withheld changes, as if each had been named.
    pub fn keep_withheld(&mut self) {
        self.differences.retain(|difference| difference.state == State::Withheld);
        self.differences.iter_mut().for_each(|difference| difference.named = true);
    }

    /// How many lines the change adds and removes, if it is one to text.
    pub fn line_counts(&self, difference: &Difference) -> Result<Option<(usize, usize)>> {
        let is_text_change = [&difference.old, &difference.new]
            .iter()
            .any(|node| node.is_some() && !is_directory(node.as_ref()));
        if !is_text_change || difference.is_retouch() {
            return Ok(is_text_change.then_some((0, 0)));
        }
        let [old, new] = patch::versions(&self.files, difference, patch::MAX_TEXT_BYTES)?;
        Ok(patch::line_counts(old.as_ref(), new.as_ref()))
    }

    /// Writes one difference in git's format, even if it is withheld.
    pub fn write_one(&self, one: &Difference, out: &mut dyn Write, style: Style) -> Result<()> {
        patch::write(&self.files, one, out, style)
    }

    /// Writes the differences that are [in the patch](Difference::is_in_patch) in git's format.
    pub fn write_patch(&self, out: &mut dyn Write, style: Style) -> Result<()> {
        let mut included = self.differences.iter().filter(|difference| difference.is_in_patch());
        included.try_for_each(|difference| patch::write(&self.files, difference, out, style))
    }
}
