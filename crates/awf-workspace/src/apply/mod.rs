//! From a change set to the workspace: [`plan`] decides, [`journal`] remembers, [`write`] acts.

mod create;
mod decide;
pub(crate) mod journal;
pub(crate) mod keep;
pub(crate) mod merge;
pub(crate) mod plan;
pub(crate) mod times;
pub(crate) mod write;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{During, Result};
use crate::node::{DIRECTORY_BITS, Node, Stamp};
use crate::outcome::Counts;
use crate::path::PathMap;
use crate::trees::Trees;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Host,
    Guest,
}

#[derive(Clone, Debug, Default)]
pub struct ApplyOptions {
    /// Absolute paths. If there are any, only the changes at and below them are applied, and
    /// withheld changes at exactly these paths are let through.
    pub paths: Vec<PathBuf>,
    /// Let every withheld change through.
    pub withheld: bool,
    /// Who wins the conflicts that remain. Without it, a conflict stops the whole apply.
    pub take: Option<Side>,
}

/// One path going from one state to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub before: Option<Node>,
    pub after: Option<Node>,
    /// The stamp of `before`, which must still hold when the step is taken.
    pub stamp: Option<Stamp>,
    pub role: Role,
    /// `before` is what was there at launch.
    pub from_base: bool,
}

/// How a path is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    #[default]
    Plain,
    /// Written before anything that may refer to it, and never taken out again.
    Object,
    /// Written under git's lock, and before the loose refs, reftables or shared index that it
    /// replaces go.
    PackedRefs,
    /// Written under git's lock.
    Locked,
    /// A note that git rewrites all the time. The host's version is never in conflict.
    Bookkeeping,
    /// Git ignores it. A later edit stands, and does not stop an undo.
    Output,
    /// Only its mode and mtime change, on the host's own file.
    Attributes,
}

impl Role {
    pub fn is_locked(self) -> bool {
        matches!(self, Self::PackedRefs | Self::Locked)
    }
}

impl Step {
    /// False for a directory that only gets a new mtime, or is passed through.
    pub fn is_visible(&self) -> bool {
        match (&self.before, &self.after) {
            (Some(Node::Directory(before)), Some(Node::Directory(after))) => {
                (before.mode ^ after.mode) & DIRECTORY_BITS != 0
            }
            _ => true,
        }
    }
}

pub(crate) fn count(steps: &PathMap<Step>) -> Counts {
    let mut counts = Counts::default();
    for step in steps.values().filter(|step| step.is_visible()) {
        match (&step.before, &step.after) {
            (None, _) => counts.added += 1,
            (_, None) => counts.removed += 1,
            _ => counts.modified += 1,
        }
    }
    counts
}

/// Whether `steps` remove everything that is in the directory now.
pub(crate) fn empties(trees: &Trees, steps: &PathMap<Step>, directory: &Path) -> Result<bool> {
    let names = trees.names(directory).during("list", directory)?;
    let removes = |path: &Path| steps.get(path).is_some_and(|step| step.after.is_none());
    Ok(names.iter().all(|name| removes(&directory.join(name))))
}
