//! The times that files get, so that make, Cargo and their like rebuild all that they must.
//!
//! A source must be newer than anything that the host built from its old contents. What the guest
//! built must be newer than its sources only if the host has those same sources.

use std::collections::BTreeMap;
use std::path::Path;

use awf_changes::{MAX_DEPTH, Time};
use rustix::fs::{self, AtFlags, OFlags};

use super::plan::{Inputs, Plan};
use super::{Role, Step};
use crate::content::Files;
use crate::disk::times;
use crate::ignores::Ignores;
use crate::node::{Kind, Node, Stamp};
use crate::path::HostPath;

/// Files are dated by a clock that lags by up to one tick.
const TICK_NANOS: i64 = 20_000_000;
/// Older than any source. To some tools, zero means that there is no such file.
const LONG_AGO: Time = Time { seconds: 2, nanos: 0 };

/// Dates what the guest wrote during the run, in the order in which it wrote it. A time that it set
/// on purpose, as `tar` and `touch -d` do, stays.
pub(crate) fn date_applied(inputs: Inputs<'_>, plan: &mut Plan) {
    let during_run = inputs.launch.plus_nanos(-TICK_NANOS)..=Time::now();
    let is_partial = plan.unselected > 0;
    let steps = plan
        .steps
        .iter_mut()
        .filter(|(_, step)| matches!(step.role, Role::Plain | Role::Output | Role::Attributes));
    let mut written: Vec<_> = steps
        .filter_map(|(path, step)| {
            Some((inputs.base.ignored_root(path).is_some(), step.after.as_mut()?))
        })
        .filter(|(_, node)| during_run.contains(&node.attributes().mtime))
        .collect();
    written.sort_by_key(|(_, node)| node.attributes().mtime);

    let has_outputs =
        written.iter().any(|(is_output, node)| *is_output && node.kind() == Kind::File);
    let workspace = inputs.files.trees.workspace();
    let outputs_from = if !has_outputs {
        None
    } else if is_partial {
        Some(LONG_AGO)
    } else {
        // As of the launch, they are older than the edits of both sides and newer than the rest.
        let ignores = Ignores::on_host(workspace, inputs.setup);
        has_edits(inputs, &ignores, workspace, 0).then(|| inputs.launch.plus_nanos(-2 * TICK_NANOS))
    };
    let now = Time::now();
    let same_times = written
        .chunk_by_mut(|(_, one), (_, other)| one.attributes().mtime == other.attributes().mtime);
    for (rank, nodes) in (0..).zip(same_times) {
        for (is_output, node) in nodes {
            node.set_mtime(outputs_from.filter(|_| *is_output).unwrap_or(now).plus_nanos(rank));
        }
    }
}

/// Whether the host has changed anything that git does not ignore since the launch.
fn has_edits(inputs: Inputs<'_>, ignores: &Ignores<'_>, directory: &Path, depth: usize) -> bool {
    let Ok(opened) = inputs.files.trees.open_at(directory, OFlags::RDONLY | OFlags::DIRECTORY)
    else {
        return false;
    };
    if fs::fstat(&opened).is_ok_and(|stat| Stamp::from(&stat).ctime > inputs.launch) {
        return true;
    }
    awf_changes::names_in(&opened).unwrap_or_default().iter().filter(|name| *name != ".git").any(
        |name| {
            let Ok(stat) = fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW) else {
                return true;
            };
            let stamp = Stamp::from(&stat);
            if !stamp.is_directory() && stamp.ctime <= inputs.launch {
                return false;
            }
            let path = directory.join(name);
            !inputs.setup.hides(&path)
                && !ignores.ignores(&path, stamp.is_directory())
                && (!stamp.is_directory()
                    || depth < MAX_DEPTH && has_edits(inputs, ignores, &path, depth + 1))
        },
    )
}

/// Makes the sources that an undo has restored the newest files of all. Outputs keep their old times.
/// An output that git does not ignore was written after its source, so the order is turned round.
pub(crate) fn date_restored(
    files: &Files,
    histories: &BTreeMap<&HostPath, Vec<&Step>>,
    is_left: impl Fn(&HostPath) -> bool,
) {
    let mut restored = Vec::new();
    for (path, history) in histories {
        let is_dated = matches!(history[0].before, Some(Node::File { .. } | Node::Directory(_)));
        if is_dated && history[0].role == Role::Plain && !is_left(path) {
            let written =
                history[history.len() - 1].after.as_ref().map(|node| node.attributes().mtime);
            restored.push((std::cmp::Reverse(written), path));
        }
    }
    restored.sort();
    let now = Time::now();
    for (rank, (_, path)) in (0..).zip(restored) {
        // Another user's file may be ours to replace, yet not ours to date.
        let _ = files.trees.parent(path).and_then(|(parent, name)| {
            fs::utimensat(parent, name, &times(now.plus_nanos(rank)), AtFlags::SYMLINK_NOFOLLOW)
        });
    }
}
