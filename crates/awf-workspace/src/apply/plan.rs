//! Decides, without writing, what a change set does to the trees as they are now.

use std::collections::BTreeSet;
use std::path::Path;

use awf_changes::Attributes;

use super::{ApplyOptions, Role, Side, Step, empties, merge};
use crate::baseline::Base;
use crate::changes::ChangeSet;
use crate::content::Files;
use crate::error::{Error, Result};
use crate::node::{DIRECTORY_BITS, FILE_BITS, Kind, Node, Stamp, is_directory};
use crate::path::{HostPath, PathMap, below, take_subtree};
use crate::record::Setup;
use crate::{git, planted};

/// All that a plan is made from.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub files: &'a Files,
    pub setup: &'a Setup,
    pub base: &'a Base,
    pub set: &'a ChangeSet,
    pub options: &'a ApplyOptions,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub steps: PathMap<Step>,
    /// The guest's version of each withheld path, and the reason.
    pub withheld: PathMap<(Option<Node>, String)>,
    /// With their reasons. Those that `take` decided are in `steps` or `left` as well.
    pub conflicts: PathMap<&'static str>,
    /// Some conflict is undecided, so the plan must not be carried out.
    pub blocked: bool,
    pub merged: Vec<HostPath>,
    pub left: Vec<HostPath>,
    /// The paths that no later apply needs to look at.
    pub settled: Vec<HostPath>,
    /// How many changes lie outside the selected paths.
    pub unselected: u64,
    pub notes: BTreeSet<String>,
}

/// A wanted change on its way through the checks.
pub(crate) struct Change {
    pub after: Option<Node>,
    pub standing: Standing,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standing {
    /// In conflict if the host changed the path.
    ByPath,
    /// The host already has these contents; only the mtime or a hard link is new.
    Retouch,
    /// `after` already takes in the host's version, which had this stamp.
    Reconciled(Option<Stamp>),
    Conflict(&'static str),
}

pub(crate) struct Draft<'a> {
    pub inputs: Inputs<'a>,
    pub changes: PathMap<Change>,
    pub plan: Plan,
}

pub(crate) const BOTH_CHANGED: &str = "changed on both sides";

/// Plans the changes that are selected and not among those `settled` by an earlier apply.
pub(crate) fn make(inputs: Inputs<'_>, settled: &BTreeSet<HostPath>) -> Result<Plan> {
    let mut draft = Draft { inputs, changes: PathMap::new(), plan: Plan::default() };
    draft.select(settled)?;
    draft.drop_idle_changes()?;
    let repositories = git::Repositories::find(&draft)?;
    planted::withhold(&mut draft, &repositories)?;
    git::reconcile(&mut draft, &repositories)?;
    // Contents come before their directory, whose fate depends on theirs.
    while let Some((path, change)) = draft.changes.pop_last() {
        draft.decide(path, change)?;
    }
    let Plan { settled, withheld, .. } = &mut draft.plan;
    settled.retain(|path| !path.ancestors().any(|path| withheld.contains_key(path)));
    Ok(draft.plan)
}

impl Change {
    pub fn new(after: Option<Node>) -> Self {
        Self { after, standing: Standing::ByPath, role: Role::Plain }
    }
}

impl Draft<'_> {
    /// Whether the user asked for this very path.
    pub fn is_named(&self, path: &Path) -> bool {
        self.inputs.options.paths.iter().any(|named| named == path)
    }

    /// Takes the change at `path`, and all below it, out of the plan, unless the user named it.
    pub fn withhold(&mut self, path: &Path, reason: impl Into<String>) {
        if !self.is_named(path)
            && let Some((path, change)) = take_subtree(&mut self.changes, path).into_iter().next()
            && change.standing != Standing::Retouch
        {
            self.plan.withheld.insert(path, (change.after, reason.into()));
        }
    }

    fn select(&mut self, settled: &BTreeSet<HostPath>) -> Result<()> {
        let Inputs { set, base, setup, options, .. } = self.inputs;
        let mut unmatched: Vec<_> = options.paths.iter().collect();
        let mut passed = Vec::new();
        for (path, after) in set.wanted(base, setup) {
            let selected = options.paths.is_empty()
                || options.paths.iter().any(|named| path.starts_with(named));
            let open = !settled.contains(&path);
            if selected && open {
                unmatched.retain(|named| !path.starts_with(named));
                self.plan.settled.push(path.clone());
                self.changes.insert(path, Change::new(after));
            } else if is_directory(after.as_ref()) {
                self.plan.unselected += u64::from(open && !base.entries.contains_key(&path));
                passed.push((path, after));
            } else {
                self.plan.unselected += u64::from(open);
            }
        }
        for (path, after) in passed {
            if below(&self.changes, &path).next().is_some() {
                self.changes.insert(path, Change::new(after));
            }
        }
        unmatched.first().map_or(Ok(()), |named| Err(Error::NoSuchChange(named.to_path_buf())))
    }

    /// Drops what the guest merely opened for writing, and what the host already has.
    fn drop_idle_changes(&mut self) -> Result<()> {
        let Inputs { files, base, .. } = self.inputs;
        let mut idle = Vec::new();
        for (path, change) in &mut self.changes {
            let after = match &change.after {
                Some(Node::Directory(_)) | None => continue,
                Some(after) => after,
            };
            let current = files.trees.current(path)?;
            let untouched = base.is_untouched(path, current.as_ref().map(|(stamp, _)| stamp));
            match current {
                Some((stamp, node)) if files.same(path, &node, after)? => {
                    let retouched = stamp.attributes.mtime != after.attributes().mtime
                        || after.link_group().is_some();
                    if untouched && retouched {
                        change.standing = Standing::Retouch;
                    } else {
                        idle.push(path.clone());
                    }
                }
                _ if !untouched && guest_left_alone(self.inputs, path, after)? => {
                    idle.push(path.clone())
                }
                _ => {}
            }
        }
        for path in idle {
            self.changes.remove(&path);
        }
        Ok(())
    }

    fn decide(&mut self, path: HostPath, change: Change) -> Result<()> {
        let Inputs { files, base, options, .. } = self.inputs;
        let Change { mut after, standing, role } = change;
        let (stamp, before) = files.trees.current(&path)?.unzip();
        let was_directory = base.entries.get(&path).is_some_and(|seen| seen.stamp.is_directory());
        let from_base = base.is_untouched(&path, stamp.as_ref())
            || before.as_ref().map_or(Ok(false), |node| equals_base(self.inputs, &path, node))?;
        let mut conflict = match standing {
            Standing::Conflict(reason) => Some(reason),
            Standing::Reconciled(seen) => (seen != stamp).then_some(BOTH_CHANGED),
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
                } else if options.take == Some(Side::Host) {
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
            let mergeable = options.merge && role == Role::Plain;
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

/// Whether `node` has the mode and contents that the walk saw, as far as it kept a copy.
fn equals_base(inputs: Inputs<'_>, path: &Path, node: &Node) -> Result<bool> {
    match inputs.base.entries.get(path).zip(inputs.base.copy(path)) {
        Some((seen, copy)) => {
            inputs.files.same(path, &Node::inline(seen.stamp.attributes, copy.to_vec()), node)
        }
        None => Ok(false),
    }
}

/// Whether the guest's version is the one from the launch, when the host's no longer is.
fn guest_left_alone(inputs: Inputs<'_>, path: &Path, guest: &Node) -> Result<bool> {
    let Some(seen) = inputs.base.entries.get(path).filter(|seen| seen.stamp.kind == Kind::File)
    else {
        return Ok(false);
    };
    match guest {
        _ if seen.copy.is_some() => equals_base(inputs, path, guest),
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
