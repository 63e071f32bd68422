//! Puts a plan into words for the user.

use std::path::Path;

use crate::apply::plan::{Inputs, Plan};
use crate::apply::{self, Step};
use crate::node::is_directory;
use crate::outcome::{Finding, Outcome};
use crate::path::{HostPath, PathMap};
use crate::patterns::{Ignores, MAX_IGNORE_BYTES};
use crate::planted;

/// Fills in `outcome`. Call it before applying: it reads the host's ignore files.
pub(crate) fn of(inputs: Inputs<'_>, plan: &Plan, outcome: Outcome) -> Outcome {
    let trees = &inputs.files.trees;
    let finding =
        |path: &Path, reason: &str| Finding { path: trees.relative(path), reason: reason.into() };
    let relative = |paths: &[HostPath]| {
        let mut paths: Vec<_> = paths.iter().map(|path| trees.relative(path)).collect();
        paths.sort();
        paths
    };
    let is_file = |step: &Step| !is_directory(step.after.as_ref().or(step.before.as_ref()));
    let files = plan.steps.iter().filter(|(_, step)| is_file(step));
    let conflicts = plan.conflicts.iter().filter(|_| plan.blocked);
    Outcome {
        changes: apply::count(&plan.steps),
        ignored: count_ignored(inputs, &plan.steps),
        withheld: plan.withheld.iter().map(|(path, (_, reason))| finding(path, reason)).collect(),
        flagged: files
            .map(|(path, _)| trees.relative(path))
            .filter(|path| planted::is_ci_file(path))
            .collect(),
        conflicts: conflicts.map(|(path, reason)| finding(path, reason)).collect(),
        merged: if plan.blocked { Vec::new() } else { relative(&plan.merged) },
        left: relative(&plan.left),
        dropped: relative(&inputs.set.special),
        notes: plan.notes.iter().cloned().collect(),
        ..outcome
    }
}

/// How many of the steps git will ignore once they are taken.
fn count_ignored(inputs: Inputs<'_>, steps: &PathMap<Step>) -> u64 {
    let files = inputs.files;
    let read = |path: &Path| match steps.get(path) {
        Some(step) => files.bytes(path, step.after.as_ref()?, MAX_IGNORE_BYTES).ok()?,
        None => files.trees.read(path, MAX_IGNORE_BYTES),
    };
    let workspace = files.trees.workspace();
    let mut ignores = Ignores::default();
    ignores.enter(workspace, read);
    let mut count = 0;
    for (path, step) in steps {
        let Ok(inner) = path.strip_prefix(workspace) else { continue };
        if inner.iter().any(|name| name == ".git") {
            continue;
        }
        let directory = is_directory(step.after.as_ref().or(step.before.as_ref()));
        count += u64::from(ignores.ignores(path, directory) && step.is_visible());
        if directory {
            ignores.enter(path, read);
        }
    }
    count
}
