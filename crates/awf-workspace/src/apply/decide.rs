//! Settles one change against what the host has at its path.

use std::path::Path;

use awf_changes::Attributes;

use super::keep::Reason;
use super::plan::{BOTH_CHANGED, Change, Draft, Inputs, Standing};
use super::{Role, Side, Step, empties, merge};
use crate::baseline::Base;
use crate::error::{Error, Result};
use crate::node::{Blob, DIRECTORY_BITS, FILE_BITS, Kind, Node, is_directory};
use crate::path::{HostPath, below, take_subtree};

impl Draft<'_> {
    /// Drops what the guest merely opened for writing, and what the host already has.
    pub(super) fn drop_idle_changes(&mut self) -> Result<()> {
        let Inputs { files, base, .. } = self.inputs;
        let mut idle = Vec::new();
        for (path, change) in &mut self.changes {
            let after = match &mut change.after {
                Some(Node::Directory(_)) | None => continue,
                Some(after) => after,
            };
            let current = files.trees.current(path)?;
            let untouched = base.is_untouched(path, current.as_ref().map(|(stamp, _)| stamp));
            let is_idle = match (current, &mut *after) {
                (
                    Some((stamp, Node::File { .. })),
                    Node::File { attributes, size, blob: Blob::InPlace },
                ) => {
                    let launched =
                        base.entries.get(path).map_or(*attributes, |seen| seen.stamp.attributes);
                    if attributes.mode == launched.mode & FILE_BITS {
                        attributes.mode = stamp.attributes.mode;
                    }
                    if !untouched {
                        attributes.mtime = stamp.attributes.mtime;
                    }
                    *size = stamp.size;
                    change.standing = Standing::Retouch;
                    *attributes == stamp.attributes
                }
                (_, Node::File { blob: Blob::InPlace, .. }) => true,
                (Some((stamp, node)), after) if files.same(path, &node, after)? => {
                    change.standing = Standing::Retouch;
                    let is_redated = stamp.attributes.mtime != after.attributes().mtime;
                    let is_linked = after.link_group().is_some();
                    // A new time on a file with other names would show outside the workspace.
                    if let Node::File { attributes, blob, .. } = after
                        && !is_linked
                        && files.trees.links(path) == Some(1)
                    {
                        attributes.mode = stamp.attributes.mode;
                        *blob = Blob::InPlace;
                    }
                    // The contents agree, so nothing is lost even if the ctime is too fresh to trust.
                    let is_as_launched =
                        base.entries.get(path).is_some_and(|seen| seen.stamp.same_version(&stamp));
                    !(is_as_launched && (is_redated || is_linked))
                }
                (_, after) => !untouched && guest_left_alone(self.inputs, path, after)?,
            };
            if is_idle {
                idle.push(path.clone());
            }
        }
        for path in idle {
            self.changes.remove(&path);
        }
        Ok(())
    }

    /// Decides every change. Contents come before their directory, whose fate depends on theirs.
    pub(super) fn decide_all(&mut self) -> Result<()> {
        while let Some((path, change)) = self.changes.pop_last() {
            let root = self.inputs.base.ignored.get(&path);
            self.decide(path, change)?;
            if let Some(root) = root.filter(|root| self.plan.kept.contains_key(*root)) {
                let steps = take_subtree(&mut self.plan.steps, root)
                    .into_iter()
                    .filter(|(_, step)| step.is_visible());
                self.keep(root, Reason::BothChanged, steps.map(|(path, step)| (path, step.after)));
            }
        }
        Ok(())
    }

    fn decide(&mut self, path: HostPath, change: Change) -> Result<()> {
        let Inputs { files, base, options, .. } = self.inputs;
        let Change { mut after, standing, mut role } = change;
        let ignored = base.ignored_root(&path);
        if matches!(after, Some(Node::File { blob: Blob::InPlace, .. })) {
            role = Role::Attributes;
        } else if role == Role::Plain && ignored.is_some() {
            role = Role::Output;
        }
        let (stamp, before) = files.trees.current(&path)?.unzip();
        let was_directory = base.entries.get(&path).is_some_and(|seen| seen.stamp.is_directory());
        let from_base = base.is_untouched(&path, stamp.as_ref())
            || before.as_ref().map_or(Ok(false), |node| equals_base(self.inputs, &path, node))?;
        let mut conflict = match standing {
            Standing::Conflict(reason) => Some(reason),
            Standing::Reconciled(seen) if seen != stamp && !is_directory(after.as_ref()) => {
                return Err(Error::EditedMeanwhile(path.0));
            }
            Standing::Reconciled(_) => None,
            _ if role == Role::Attributes => None,
            _ => {
                (!from_base).then(|| conflict_reason(base, &path, before.as_ref(), after.as_ref()))
            }
        };
        match (&before, &after) {
            (None, None) => return Ok(()),
            (Some(Node::Directory(host)), Some(Node::Directory(guest))) => {
                let (attributes, agreed) = directory_attributes(base, &path, *host, *guest);
                after = Some(Node::Directory(attributes));
                conflict = (!agreed).then_some("its mode changed on both sides");
            }
            // The host removed a directory that the guest only passed through.
            (None, Some(Node::Directory(_))) if was_directory => {
                if below(&self.plan.steps, &path).next().is_none() {
                    return Ok(());
                }
                conflict = None;
            }
            (Some(Node::Directory(_)), _) if !empties(&files.trees, &self.plan.steps, &path)? => {
                if after.is_none() {
                    (after, conflict) = (before.clone(), None);
                } else if options.take == Some(Side::Host)
                    || ignored.is_some() && !self.is_named_at_or_above(&path)
                {
                    conflict = Some(BOTH_CHANGED);
                } else {
                    let reason = "the host has files in this directory, which the command replaced; move them away";
                    self.plan.conflicts.insert(path, reason);
                    self.plan.blocked = true;
                    return Ok(());
                }
            }
            _ => {}
        }
        if let Some(reason) = conflict {
            if role == Role::Bookkeeping {
                return Ok(());
            }
            if let Some(root) = ignored.filter(|_| !self.is_named_at_or_above(&path)) {
                self.keep(root, Reason::BothChanged, [(path, after)]);
                return Ok(());
            }
            let mergeable = matches!(role, Role::Plain | Role::Output);
            let merged = match (&before, &after) {
                (Some(host), Some(guest)) if mergeable => {
                    merge::text(self.inputs, &path, host, guest)?
                }
                _ => None,
            };
            if merged.is_some() {
                after = merged;
                self.plan.merged.push(path.clone());
            } else if !self.resolve(&path, reason, &before, &mut after) {
                return Ok(());
            }
        }
        self.plan.steps.insert(path, Step { before, after, stamp, role, from_base });
        Ok(())
    }

    /// Records a conflict, and says whether a step is still to be made.
    fn resolve(
        &mut self,
        path: &HostPath,
        reason: &'static str,
        before: &Option<Node>,
        after: &mut Option<Node>,
    ) -> bool {
        self.plan.conflicts.insert(path.clone(), reason);
        match self.inputs.options.take {
            Some(Side::Guest) => {}
            None => self.plan.blocked = true,
            Some(Side::Host) => {
                self.plan.left.push(path.clone());
                if !(is_directory(before.as_ref()) && is_directory(after.as_ref())) {
                    take_subtree(&mut self.plan.steps, path);
                    return false;
                }
                after.clone_from(before);
            }
        }
        true
    }
}

/// Whether `node` has the mode and contents of the launch, as far as the record has those.
fn equals_base(inputs: Inputs<'_>, path: &Path, node: &Node) -> Result<bool> {
    let original = inputs.base.original(inputs.files, path);
    original.map_or(Ok(false), |original| inputs.files.same(path, &original, node))
}

/// Whether the guest's version is the one from the launch, when the host's no longer is.
fn guest_left_alone(inputs: Inputs<'_>, path: &Path, guest: &Node) -> Result<bool> {
    let Some(seen) = inputs.base.entries.get(path).filter(|seen| seen.stamp.kind == Kind::File)
    else {
        return Ok(false);
    };
    match guest {
        _ if inputs.base.original(inputs.files, path).is_some() => equals_base(inputs, path, guest),
        Node::File { attributes, size, .. } => Ok(!seen.fresh
            && *size == seen.stamp.size
            && attributes.mtime == seen.stamp.attributes.mtime
            && attributes.mode == seen.stamp.attributes.mode & FILE_BITS),
        _ => Ok(false),
    }
}

fn conflict_reason(
    base: &Base,
    path: &Path,
    host: Option<&Node>,
    guest: Option<&Node>,
) -> &'static str {
    match (base.entries.contains_key(path), host, guest) {
        (_, None, _) => "removed on the host, changed by the command",
        (_, _, None) => "changed on the host, removed by the command",
        (false, ..) => "created on both sides",
        (true, ..) => BOTH_CHANGED,
    }
}

/// What a directory that both sides have should get, and whether they agree on its mode.
fn directory_attributes(
    base: &Base,
    path: &Path,
    host: Attributes,
    guest: Attributes,
) -> (Attributes, bool) {
    let latest = host.mtime.max(guest.mtime);
    let Some(seen) = base.entries.get(path).filter(|seen| seen.stamp.is_directory()) else {
        return (Attributes { mtime: latest, ..host }, true);
    };
    let original = seen.stamp.attributes;
    let mtime = if host.mtime == original.mtime && !seen.fresh { guest.mtime } else { latest };
    let (original_mode, host_mode) = (original.mode & DIRECTORY_BITS, host.mode & DIRECTORY_BITS);
    if guest.mode == original_mode {
        return (Attributes { mtime, ..host }, true);
    }
    (Attributes { mtime, ..guest }, host_mode == original_mode || host_mode == guest.mode)
}
