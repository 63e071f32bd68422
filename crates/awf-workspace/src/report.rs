//! Puts a plan into words for the user.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use crate::apply::keep::{Kept, Reason, STRAYS};
use crate::apply::plan::{Inputs, Plan};
use crate::apply::{self, Step};
use crate::node::is_directory;
use crate::outcome::{Finding, Outcome};
use crate::path::{HostPath, PathMap};
use crate::{dependencies, planted};

/// Fills in `outcome`.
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
    let mut dependencies = Vec::new();
    let mut kept = Vec::new();
    for (path, held) in &plan.kept {
        match held.reason {
            Reason::Dependency => dependencies.push(trees.relative(path)),
            Reason::Stray => kept.extend(
                strays(trees.workspace(), held).map(|path| finding(path, held.reason.text())),
            ),
            reason => kept.push(finding(path, reason.text())),
        }
    }
    dependencies.sort_by_key(|path| dependencies::is_bytecode(path));
    Outcome {
        dependencies,
        kept,
        side_branches: plan.side_branches.clone(),
        pending: plan.why_pending.filter(|_| !plan.blocked).map(|why| (plan.pending, why)),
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

/// The copies of what the command made in the directories above the workspace.
fn strays<'a>(workspace: &Path, kept: &'a Kept) -> impl Iterator<Item = &'a HostPath> {
    let copies = workspace.join(STRAYS);
    let is_above = move |path: &Path| {
        path.strip_prefix(&copies)
            .is_ok_and(|inner| workspace.starts_with(Path::new("/").join(inner)))
    };
    let paths = kept.changes.iter().map(|(path, _)| path);
    paths.filter(move |path| !is_above(path) && path.parent().is_some_and(&is_above))
}

fn count_ignored(inputs: Inputs<'_>, steps: &PathMap<Step>) -> Vec<(PathBuf, u64)> {
    let visible = steps.iter().filter(|(_, step)| step.is_visible());
    let roots: Vec<_> = visible.filter_map(|(path, _)| inputs.base.ignored_root(path)).collect();
    let groups = roots.chunk_by(|one, other| one == other);
    let mut counts: Vec<_> =
        groups.map(|group| (inputs.files.trees.relative(group[0]), group.len() as u64)).collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts
}
